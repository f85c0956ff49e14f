#include "simulator/allocator/config.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "simulator/profile.pb.h"
#include "tracing/status.h"

namespace dryrun {
namespace {

size_t DivisionsIndex(Bytes size) {
  const int log2_mib = static_cast<int>(std::bit_width(static_cast<uint64_t>(size / kMiB))) - 1;
  return std::clamp(log2_mib, 0, 15);
}

bool IsPowerOfTwo(int64_t value) { return std::has_single_bit(static_cast<uint64_t>(value)); }

template <typename... Parts>
absl::Status Require(bool condition, const Parts&... message) {
  return condition ? absl::OkStatus() : absl::InvalidArgumentError(absl::StrCat(message...));
}

class Parser {
 public:
  Parser(const Profile& profile, absl::string_view text) : profile_(profile) {
    config_.request_pad = profile.allocator().request_pad_bytes();
    config_.expandable_alignment = profile.allocator().expandable_alignment_bytes();
    config_.records_own_stream = profile.allocator().records_own_stream();
    config_.out_of_memory_text = profile.allocator().out_of_memory_text();
    bool in_word = false;
    for (const char c : text) {
      if (absl::ascii_isspace(c)) continue;
      const bool is_word = absl::string_view(",:[]").find(c) == absl::string_view::npos;
      if (!is_word || !in_word) tokens_.emplace_back();
      tokens_.back().push_back(c);
      in_word = is_word;
    }
  }

  absl::StatusOr<AllocatorConfig> Parse() && {
    while (next_ < tokens_.size()) {
      key_ = Take();
      DRYRUN_RETURN_IF_ERROR(Require(
          std::ranges::count(profile_.allocator().config_key(), key_) > 0, "Unrecognized key '",
          key_, "' in ", absl::AsciiStrToUpper(profile_.device_type()), " allocator config."));
      DRYRUN_RETURN_IF_ERROR(Expect(":"));
      DRYRUN_RETURN_IF_ERROR(ParseValue());
      if (next_ < tokens_.size()) DRYRUN_RETURN_IF_ERROR(Expect(","));
    }
    config_.max_non_split_rounding = rounding_.value_or(config_.large_segment);
    DRYRUN_RETURN_IF_ERROR(CheckCombination());
    return config_;
  }

 private:
  std::string Take() { return next_ < tokens_.size() ? tokens_[next_++] : ""; }

  absl::Status Expect(absl::string_view expected) {
    const size_t index = next_;
    const std::string token = Take();
    return Require(token == expected, "Error parsing ", key_, ": expected '", expected,
                   "' at index ", index, " in ConfigTokenizer but got '", token, "'");
  }

  absl::Status Invalid() const {
    return Require(false, "CachingAllocator option ", key_, " is invalid.");
  }

  absl::Status Read(bool& value) {
    const size_t index = next_;
    const std::string token = Take();
    value = token == "True";
    return Require(value || token == "False", "Expected 'True' or 'False' at index ", index,
                   " in ConfigTokenizer but got '", token, "'");
  }

  absl::Status Read(double& value) {
    return absl::SimpleAtod(Take(), &value) ? absl::OkStatus() : Invalid();
  }

  absl::Status Read(int64_t& value, Bytes unit) {
    uint32_t count = 0;
    if (!absl::SimpleAtoi(Take(), &count)) return Invalid();
    value = count * unit;
    return absl::OkStatus();
  }

  absl::Status ReadDivisions(int64_t& divisions) {
    DRYRUN_RETURN_IF_ERROR(Read(divisions, 1));
    return Require(divisions == 0 || IsPowerOfTwo(divisions),
                   "For roundups, the divisions has to be power of 2");
  }

  // One count, or "[256:1,512:2,>:4]". The first entry also covers the sizes below it.
  absl::Status ReadPower2Divisions() {
    auto& table = config_.power2_divisions;
    int64_t divisions = 0;
    if (next_ == tokens_.size() || tokens_[next_] != "[") {
      DRYRUN_RETURN_IF_ERROR(ReadDivisions(divisions));
      table.fill(divisions);
      return absl::OkStatus();
    }
    size_t filled = 0;
    do {
      ++next_;
      size_t from = filled;
      size_t to = table.size();
      if (next_ < tokens_.size() && tokens_[next_] == ">") {
        ++next_;
      } else {
        Bytes size = 0;
        DRYRUN_RETURN_IF_ERROR(Read(size, kMiB));
        DRYRUN_RETURN_IF_ERROR(
            Require(IsPowerOfTwo(size), "For roundups, the intervals have to be power of 2"));
        to = DivisionsIndex(size) + 1;
        from = filled == 0 ? 0 : to - 1;
        filled = to;
      }
      DRYRUN_RETURN_IF_ERROR(Expect(":"));
      DRYRUN_RETURN_IF_ERROR(ReadDivisions(divisions));
      std::fill(table.begin() + from, table.begin() + to, divisions);
    } while (next_ < tokens_.size() && tokens_[next_] == ",");
    return Expect("]");
  }

  // "0.5" or "40G". PyTorch ignores anything else.
  void ReadReserve() {
    const std::string token = absl::AsciiStrToUpper(Take());
    absl::string_view number = token;
    const bool in_gibibytes = absl::ConsumeSuffix(&number, "G");
    double value = 0;
    if (!absl::SimpleAtod(number, &value) || !std::isfinite(value) || value <= 0) return;
    config_.reserve_bytes = in_gibibytes ? value * kGiB : 0;
    config_.reserve_fraction = in_gibibytes ? 0 : value;
  }

  // Only C++ code can give a stream a class, so these reserves apply to none of ours.
  absl::Status SkipReservesByClass() {
    DRYRUN_RETURN_IF_ERROR(Expect("["));
    while (next_ < tokens_.size() && tokens_[next_] != "]") ++next_;
    return Expect("]");
  }

  absl::Status ParseValue() {
    AllocatorConfig& c = config_;
    if (key_ == "expandable_segments") return Read(c.expandable_segments);
    if (key_ == "multi_stream_lazy_reclaim") return Read(c.lazy_reclaim);
    if (key_ == "pin_memory_expandable_segments") return Read(c.expandable_pinned_memory);
    if (key_ == "throw_on_npumalloc_oom" || key_ == "throw_on_cudamalloc_oom") {
      return Read(c.reject_early);
    }
    if (key_ == "max_split_size_mb") return Read(c.max_split_size, kMiB);
    if (key_ == "max_non_split_rounding_mb") return Read(rounding_.emplace(), kMiB);
    if (key_ == "roundup_power2_divisions") return ReadPower2Divisions();
    if (key_ == "expandable_segments_reserve_by_class") return SkipReservesByClass();
    if (key_ == "expandable_segments_reserve") {
      ReadReserve();
      return absl::OkStatus();
    }
    if (key_ == "large_segment_size_mb") {
      DRYRUN_RETURN_IF_ERROR(Read(c.large_segment, kMiB));
      return Require(c.large_segment > kOwnSegmentFrom,
                     "CachingAllocator option large_segment_size_mb must be > 10 MB");
    }
    if (key_ == "segment_size_mb") {
      DRYRUN_RETURN_IF_ERROR(Read(c.large_page, kMiB));
      return Require(c.large_page >= 20 * kMiB && c.large_page <= 512 * kMiB,
                     "CachingAllocator option segment_size_mb error, must be [20, 512], dtype is "
                     "int");
    }
    if (key_ == "base_addr_aligned_kb") {
      DRYRUN_RETURN_IF_ERROR(Read(c.expandable_alignment, kKiB));
      return Require(c.expandable_alignment <= 16 * kKiB,
                     "CachingAllocator option base_addr_aligned_kb error, must be [0~16], dtype is "
                     "int");
    }
    if (key_ == "garbage_collection_threshold") {
      DRYRUN_RETURN_IF_ERROR(Read(c.garbage_collection_threshold));
      return Require(c.garbage_collection_threshold > 0 && c.garbage_collection_threshold < 1,
                     "garbage_collect_threshold is invalid, set it in (0.0, 1.0)");
    }
    if (key_ == "per_process_memory_fraction") {
      DRYRUN_RETURN_IF_ERROR(Read(c.memory_fraction));
      return Require(c.memory_fraction >= 0 && c.memory_fraction <= 1,
                     "per_process_memory_fraction is invalid, set it in [0.0, 1.0]");
    }
    const std::string value = Take();
    if (key_ == "page_size") {
      c.gigabyte_pages = true;
      return Require(value == "1g", "Unsupported page_size value: ", value);
    }
    if (key_ == "backend") {
      return Require(value == "native",
                     value == "cudaMallocAsync"
                         ? "dryrun simulates backend:native only, not cudaMallocAsync"
                         : "Unknown allocator backend, options are native and cudaMallocAsync");
    }
    // The remaining keys concern locking and host memory.
    return value.empty() ? Invalid() : absl::OkStatus();
  }

  absl::Status CheckCombination() const {
    for (const auto& [key, value] :
         {std::pair("max_split_size_mb", config_.max_split_size),
          std::pair("max_non_split_rounding_mb", config_.max_non_split_rounding)}) {
      DRYRUN_RETURN_IF_ERROR(Require(value >= config_.large_segment, "CachingAllocator option ",
                                     key, " too small, must be >= ", config_.large_segment / kMiB));
    }
    const bool limits_cache =
        config_.max_split_size != kUnlimited || config_.garbage_collection_threshold > 0;
    return Require(
        !(profile_.allocator().exclusive_settings() && config_.expandable_segments && limits_cache),
        "`max_split_size_mb` or `garbage_collection_threshold`, cannot be enabled with "
        "`expandable_segments`, please set `expandable_segments` to `False`.");
  }

  const Profile& profile_;
  std::vector<std::string> tokens_;
  size_t next_ = 0;
  std::string key_;
  std::optional<Bytes> rounding_;
  AllocatorConfig config_;
};

}  // namespace

Bytes AllocatorConfig::BlockSize(Bytes request) const {
  const Bytes padded = request + request_pad;
  const int64_t divisions = power2_divisions[DivisionsIndex(padded)];
  if (divisions <= 1 || padded <= kMinBlock * divisions) return RoundUp(padded, kMinBlock);
  return RoundUp(padded,
                 static_cast<Bytes>(std::bit_floor(static_cast<uint64_t>(padded))) / divisions);
}

Bytes AllocatorConfig::SegmentSize(Bytes block_size) const {
  if (block_size <= kLargestSmallBlock) return kSmallSegment;
  if (gigabyte_pages) return RoundUp(block_size, kGiB);
  return block_size < kOwnSegmentFrom ? large_segment : RoundUp(block_size, kSegmentUnit);
}

Bytes AllocatorConfig::PageSize(bool small_pool) const {
  if (small_pool) return kSmallSegment;
  if (gigabyte_pages) return kGiB;
  return large_segment != kDefaultLargeSegment ? large_segment : large_page;
}

Bytes AllocatorConfig::SegmentReserve(Bytes capacity) const {
  const double bytes = reserve_bytes + reserve_fraction * static_cast<double>(capacity);
  const bool limits = bytes > 0 && bytes < static_cast<double>(capacity);
  return limits ? RoundUp(static_cast<Bytes>(std::ceil(bytes)), PageSize(false)) : kUnlimited;
}

absl::StatusOr<AllocatorConfig> ParseAllocatorConfig(const Profile& profile,
                                                     absl::string_view text) {
  return Parser(profile, text).Parse();
}

absl::StatusOr<std::string> AllocatorSettingsFromEnvironment(const Profile& profile) {
  const std::string& variable = profile.allocator().config_variable();
  const char* own = std::getenv(variable.c_str());
  const char* common =
      profile.allocator().ignores_common_variable() ? nullptr : std::getenv("PYTORCH_ALLOC_CONF");
  if (own == nullptr) return common == nullptr ? "" : common;
  DRYRUN_RETURN_IF_ERROR(Require(common == nullptr || !profile.allocator().exclusive_settings(),
                                 "Both ", variable,
                                 " and PYTORCH_ALLOC_CONF have been set, please set only one of "
                                 "them."));
  return own;
}

}  // namespace dryrun
