#include "simulator/card.h"

#include <filesystem>
#include <fstream>
#include <sstream>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "google/protobuf/io/tokenizer.h"
#include "google/protobuf/text_format.h"
#include "simulator/profile.pb.h"
#include "tracing/status.h"

namespace dryrun {
namespace {

constexpr Bytes kLargestProfileFile = kMiB;
constexpr Bytes kLargestMemory = Bytes{1} << 50;

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

absl::Status ParseText(const std::string& text, google::protobuf::Message& message) {
  struct FirstError : google::protobuf::io::ErrorCollector {
#if GOOGLE_PROTOBUF_VERSION >= 4022000
    void RecordError(int line, int /*column*/, absl::string_view what) override {
#else
    void AddError(int line, int /*column*/, const std::string& what) override {
#endif
      status.Update(Invalid("line ", line + 1, ": ", what));
    }
    absl::Status status;
  } error;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  parser.ParseFromString(text, &message);
  return error.status;
}

const Catalogue& GetCatalogue() {
  static const Catalogue* const catalogue = [] {
    auto* result = new Catalogue;
    const absl::Status status = ParseText(
#include "simulator/cards.inc"
        , *result);
    ThrowIfError(status);
    return result;
  }();
  return *catalogue;
}

std::string Simplify(absl::string_view name) {
  return absl::StrReplaceAll(
      absl::AsciiStrToLower(name),
      {{"ascend", ""}, {"nvidia", ""}, {"geforce", ""}, {" ", ""}, {"-", ""}, {"_", ""}});
}

const Profile* Find(const google::protobuf::RepeatedPtrField<Profile>& profiles,
                    absl::string_view name) {
  const std::string wanted = Simplify(name);
  for (const Profile& profile : profiles) {
    if (wanted == Simplify(profile.name()) ||
        (!wanted.empty() && wanted == Simplify(profile.product_name()))) {
      return &profile;
    }
  }
  return nullptr;
}

std::string CardNames() {
  return absl::StrJoin(GetCatalogue().card(), ", ",
                       [](std::string* out, const Profile& card) { out->append(card.name()); });
}

absl::Status MergeWithBases(const Profile& profile, Profile& result) {
  if (!profile.base().empty()) {
    const Profile* base = Find(GetCatalogue().card(), profile.base());
    if (base == nullptr) base = Find(GetCatalogue().family(), profile.base());
    if (base == nullptr) return Invalid("base '", profile.base(), "' is none of ", CardNames());
    DRYRUN_RETURN_IF_ERROR(MergeWithBases(*base, result));
  }
  result.MergeFrom(profile);
  result.clear_base();
  return absl::OkStatus();
}

// The text format lets any bytes through, and the binary one does not.
bool HasOnlyUtf8(const Profile& profile) {
  const google::protobuf::LogSilencer quiet;
  return Profile().ParseFromString(profile.SerializeAsString());
}

absl::Status ReadProfile(const std::filesystem::path& path, Profile& profile) {
  std::error_code error;
  const auto size = static_cast<Bytes>(std::filesystem::file_size(path, error));
  if (error) return Invalid(error.message());
  if (size > kLargestProfileFile) return Invalid("it is over ", FormatBytes(kLargestProfileFile));
  std::ifstream file(path);
  if (!file) return Invalid("it cannot be read");
  std::stringstream text;
  text << file.rdbuf();
  if (text.str().find('\0') != std::string::npos) return Invalid("it is not UTF-8 text");
  DRYRUN_RETURN_IF_ERROR(
      ParseText(std::string(absl::StripPrefix(text.str(), "\xEF\xBB\xBF")), profile));
  if (!HasOnlyUtf8(profile)) return Invalid("it is not UTF-8 text");
  if (profile.name().empty()) profile.set_name(path.stem().string());
  // A file's name may be in any encoding.
  if (!HasOnlyUtf8(profile)) profile.set_name(absl::CHexEscape(profile.name()));
  return absl::OkStatus();
}

absl::Status CheckAmounts(const Profile& profile) {
  std::vector<int64_t> amounts = {profile.allocator().request_pad_bytes(),
                                  profile.allocator().expandable_alignment_bytes(),
                                  profile.blas_workspace_bytes()};
  for (const WorkspaceRule& rule : profile.workspace()) {
    amounts.push_back(rule.fixed_bytes());
    for (const WorkspaceTerm& term : rule.term()) {
      amounts.insert(amounts.end(), {term.input(), term.output(), term.element_bytes()});
    }
  }
  for (const int64_t amount : amounts) {
    if (amount < 0 || amount > kLargestMemory) return Invalid(amount, " is out of range");
  }
  const Performance& speed = profile.performance();
  if (speed.half_tflops() > 0 && speed.float_tflops() > 0 &&
      speed.memory_terabytes_per_second() > 0) {
    return absl::OkStatus();
  }
  return Invalid("every figure under performance must be above 0");
}

}  // namespace

absl::StatusOr<Card> Card::FromProfile(const Profile& profile) {
  auto merged = std::make_shared<Profile>();
  DRYRUN_RETURN_IF_ERROR(MergeWithBases(profile, *merged));
  if (merged->device_type() != "npu" && merged->device_type() != "cuda") {
    return Invalid("it needs a base, such as base: \"910b3\", or a device_type of npu or cuda");
  }
  const absl::StatusOr<Bytes> capacity = ParseBytes(merged->memory());
  if (!capacity.ok()) return Invalid("memory: ", capacity.status().message());
  const absl::StatusOr<Bytes> overhead = ParseBytes(merged->runtime_overhead());
  if (!overhead.ok()) return Invalid("runtime_overhead: ", overhead.status().message());
  if (*capacity <= *overhead || *capacity > kLargestMemory) {
    return Invalid("memory is ", FormatBytes(*capacity), ", but must be above runtime_overhead (",
                   FormatBytes(*overhead), ") and at most 1 PiB");
  }
  DRYRUN_RETURN_IF_ERROR(CheckAmounts(*merged));
  Card card;
  card.profile_ = std::move(merged);
  card.capacity_ = *capacity;
  card.runtime_overhead_ = *overhead;
  return card;
}

absl::StatusOr<Card> Card::Load(absl::string_view name_or_path) {
  if (const Profile* built_in = Find(GetCatalogue().card(), name_or_path)) {
    return FromProfile(*built_in);
  }
  const std::filesystem::path path{std::string(name_or_path)};
  if (std::error_code error; !std::filesystem::exists(path, error)) {
    return Invalid("unknown device '", name_or_path, "': give a profile file or one of ",
                   CardNames());
  }
  Profile profile;
  const absl::Status read = ReadProfile(path, profile);
  absl::StatusOr<Card> card = read.ok() ? FromProfile(profile) : read;
  if (!card.ok()) return Invalid("profile ", name_or_path, ": ", card.status().message());
  return card;
}

std::vector<Card> Card::BuiltIn() {
  std::vector<Card> cards;
  for (const Profile& profile : GetCatalogue().card()) {
    cards.push_back(FromProfile(profile).value());
  }
  return cards;
}

const std::string& Card::name() const { return profile_->name(); }
bool Card::is_cuda() const { return profile_->device_type() == "cuda"; }
bool Card::has_fused_attention() const { return profile_->fused_attention(); }

}  // namespace dryrun
