#include "simulator/card.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "simulator/catalogue.h"
#include "simulator/operators/records.h"
#include "simulator/stacks.h"
#include "tracing/status.h"

namespace dryrun {
namespace {

constexpr Bytes kLargestProfileFile = 16 * kMiB;
constexpr size_t kMostBases = 16;
constexpr Bytes kLargestMemory = Bytes{1} << 50;

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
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
    const auto is_wanted = [&wanted](const std::string& own) { return wanted == Simplify(own); };
    if (!wanted.empty() && (is_wanted(profile.name()) || is_wanted(profile.product_name()) ||
                            std::ranges::any_of(profile.alias(), is_wanted))) {
      return &profile;
    }
  }
  return nullptr;
}

std::string CardNames() {
  return absl::StrJoin(BuiltInCards().card(), ", ",
                       [](std::string* out, const Profile& card) { out->append(card.name()); });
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
  for (const OperatorRecord& record : profile.record()) {
    DRYRUN_RETURN_IF_ERROR(Records::Check(record));
  }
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
  const Speeds& speeds = speed.speeds();
  std::vector<double> rates = {speed.half_tflops(), speed.float_tflops(),
                               speed.memory_terabytes_per_second(), speeds.vector().memory_share(),
                               speeds.links().share()};
  for (const Speeds::Matrix* kind : {&speeds.product(), &speeds.attention(),
                                     &speeds.inference_attention(), &speeds.convolution()}) {
    rates.insert(rates.end(), {kind->compute_share(), kind->memory_share()});
  }
  if (std::ranges::all_of(rates, [](double rate) { return rate > 0; })) return absl::OkStatus();
  return Invalid("every figure under performance must be above 0");
}

// A card and what it starts from, the most general first.
struct Layers {
  std::vector<Profile> families;
  std::vector<Profile> cards;
};

// `folder` is where a base that names a file is looked for.
absl::Status AddWithBases(const Profile& profile, const std::filesystem::path& folder, size_t depth,
                          Layers& layers) {
  const std::string& name = profile.base();
  if (depth > kMostBases) return Invalid("its bases go round in a circle");
  const Profile* family = Find(BuiltInCards().family(), name);
  const Profile* base = family != nullptr ? family : Find(BuiltInCards().card(), name);
  Profile read;
  const std::filesystem::path path = folder / name;
  if (!name.empty() && base == nullptr) {
    if (std::error_code error; !std::filesystem::exists(path, error)) {
      return Invalid("base '", name, "' is no file, and none of ", CardNames());
    }
    if (const absl::Status status = ReadProfile(path, read); !status.ok()) {
      return Invalid("base ", name, ": ", status.message());
    }
    base = &read;
  }
  if (base != nullptr) {
    DRYRUN_RETURN_IF_ERROR(AddWithBases(*base, path.parent_path(), depth + 1, layers));
  }
  if (family != nullptr) {
    layers.families.push_back(std::move(layers.cards.back()));
    layers.cards.pop_back();
  }
  layers.cards.push_back(profile);
  return absl::OkStatus();
}

// For a profile that has no base, and predates these fields.
void FillChip(Profile& profile) {
  const bool newer = profile.fused_attention();
  if (profile.chip().empty()) {
    profile.set_chip(profile.device_type() == "cuda" ? "cuda" : newer ? "a2" : "910");
  }
  if (profile.vector_cores() == 0 && profile.device_type() == "npu") {
    const bool split = profile.chip() == "a2" || profile.chip() == "950";
    profile.set_vector_cores(std::min(profile.cores(), 1 << 20) * (split ? 2 : 1));
  }
}

absl::Status FillSpeeds(Profile& profile) {
  Speeds& own = *profile.mutable_performance()->mutable_speeds();
  if (own.name().empty()) own.set_name(profile.device_type() == "cuda" ? "a100" : "a2");
  const auto& all = BuiltInCards().speeds();
  const auto named = std::ranges::find(all, own.name(), &Speeds::name);
  if (named == all.end()) {
    return Invalid("the speeds '", own.name(), "' are none of ",
                   absl::StrJoin(all, ", ", [](std::string* out, const Speeds& speeds) {
                     out->append(speeds.name());
                   }));
  }
  Speeds merged = *named;
  merged.MergeFrom(own);
  own = std::move(merged);
  return absl::OkStatus();
}

absl::StatusOr<Profile> Compose(const Profile& top, const std::filesystem::path& folder,
                                const CardOptions& options) {
  Layers layers;
  DRYRUN_RETURN_IF_ERROR(AddWithBases(top, folder, 0, layers));
  for (const std::string& path : options.overlays) {
    Profile& overlay = layers.cards.emplace_back();
    if (const absl::Status status = ReadProfile(path, overlay); !status.ok()) {
      return Invalid("overlay ", path, ": ", status.message());
    }
    overlay.clear_name();
  }
  Profile merged;
  for (const Profile& family : layers.families) merged.MergeFrom(family);
  Profile own;
  for (const Profile& card : layers.cards) own.MergeFrom(card);
  const absl::StatusOr<std::span<const Stack* const>> stacks = StacksUpTo(options, own.stack());
  DRYRUN_RETURN_IF_ERROR(stacks.status());
  if ((own.device_type().empty() ? merged : own).device_type() == "npu") {
    // A profile that starts from no built-in one says everything itself.
    for (const Stack* stack : *stacks) {
      if (!layers.families.empty()) merged.MergeFrom(stack->profile());
    }
    *own.mutable_software() = stacks->back()->software();
    own.set_stack(own.software().name());
  }
  merged.MergeFrom(own);
  merged.clear_base();
  merged.clear_alias();
  FillChip(merged);
  DRYRUN_RETURN_IF_ERROR(FillSpeeds(merged));
  return merged;
}

}  // namespace

absl::StatusOr<Card> Card::FromProfile(const Profile& merged) {
  if (merged.device_type() != "npu" && merged.device_type() != "cuda") {
    return Invalid("it needs a base, such as base: \"910b3\", or a device_type of npu or cuda");
  }
  const absl::StatusOr<Bytes> capacity = ParseBytes(merged.memory());
  if (!capacity.ok()) return Invalid("memory: ", capacity.status().message());
  const absl::StatusOr<Bytes> overhead = ParseBytes(merged.runtime_overhead());
  if (!overhead.ok()) return Invalid("runtime_overhead: ", overhead.status().message());
  if (*capacity <= *overhead || *capacity > kLargestMemory) {
    return Invalid("memory is ", FormatBytes(*capacity), ", but must be above runtime_overhead (",
                   FormatBytes(*overhead), ") and at most 1 PiB");
  }
  DRYRUN_RETURN_IF_ERROR(CheckAmounts(merged));
  Card card;
  card.profile_ = std::make_shared<const Profile>(merged);
  card.records_ = std::make_shared<const Records>(card.profile_);
  card.capacity_ = *capacity;
  card.runtime_overhead_ = *overhead;
  return card;
}

absl::StatusOr<Card> Card::Load(absl::string_view name_or_path) { return Load(name_or_path, {}); }

absl::StatusOr<Card> Card::Load(absl::string_view name_or_path, const CardOptions& options) {
  const std::filesystem::path path{std::string(name_or_path)};
  const auto from = [&](const Profile& top) -> absl::StatusOr<Card> {
    const absl::StatusOr<Profile> merged = Compose(top, path.parent_path(), options);
    return merged.ok() ? FromProfile(*merged) : merged.status();
  };
  if (const Profile* built_in = Find(BuiltInCards().card(), name_or_path)) return from(*built_in);
  if (std::error_code error; !std::filesystem::exists(path, error)) {
    return Invalid("unknown device '", name_or_path, "': give a profile file or one of ",
                   CardNames());
  }
  Profile profile;
  const absl::Status read = ReadProfile(path, profile);
  absl::StatusOr<Card> card = read.ok() ? from(profile) : read;
  if (!card.ok()) return Invalid("profile ", name_or_path, ": ", card.status().message());
  return card;
}

std::vector<Card> Card::BuiltIn() {
  std::vector<Card> cards;
  for (const Profile& profile : BuiltInCards().card())
    cards.push_back(Load(profile.name()).value());
  return cards;
}

const std::string& Card::name() const { return profile_->name(); }
bool Card::is_cuda() const { return profile_->device_type() == "cuda"; }
double Card::compute_capability() const {
  double number = 0;
  return absl::SimpleAtod(profile_->compute_capability(), &number) ? number : 0;
}
bool Card::has_fused_attention() const { return profile_->fused_attention(); }

}  // namespace dryrun
