// Feeds seeded mutations of valid input to every parser. Each must answer or refuse, and never
// crash. `make fuzz` runs many more rounds, under the sanitizers.
#include <algorithm>
#include <array>
#include <random>
#include <sstream>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "simulator/profile.pb.h"
#include "simulator/ranks.h"
#include "simulator/replay/replay.h"
#include "tests/cpp/support.h"
#include "tracing/trace_file.h"

namespace dryrun {
namespace {

int Setting(const char* name, int otherwise) {
  int value = 0;
  return absl::SimpleAtoi(absl::NullSafeStringView(std::getenv(name)), &value) ? value : otherwise;
}

class Fuzz : public ::testing::Test {
 protected:
  int Below(int64_t limit) { return static_cast<int>(random_() % limit); }

  template <typename Items>
  auto OneOf(const Items& items) {
    return items[Below(std::ssize(items))];
  }

  std::string Mutate(std::string text) {
    constexpr std::array kPieces = {
        "0",     "1",   "-1",  "2147483648", "4294967295", "9223372036854775807",
        "1e308", "nan", "inf", ",",          ":",          "[",
        "]",     ">",   "-",   ".",          "\"",         "\xff"};
    for (int edits = 1 + Below(3); edits > 0; --edits) {
      const size_t at = Below(std::ssize(text) + 1);
      const size_t digits = std::min(text.find_first_of("0123456789", at), text.size());
      switch (Below(5)) {
        case 0:
          text.erase(at, 1 + Below(8));
          break;
        case 1:
          text.insert(at, OneOf(kPieces));
          break;
        case 2:
          text.replace(digits, text.find_first_not_of("0123456789", digits) - digits,
                       OneOf(kPieces));
          break;
        case 3:
          text.insert(at, text.substr(Below(std::ssize(text) + 1), Below(24)));
          break;
        default:
          text.replace(at, 1, 1, static_cast<char>(random_()));
      }
    }
    return text;
  }

  // A random program on two streams, recorded from some point on.
  Snapshot Record() {
    const ScopedVariable settings("PYTORCH_ALLOC_CONF", OneOf(kAlternativeSettings));
    const auto simulator = MakeSimulator({.device = Below(2) == 0 ? "910b3" : "a100-80gb"});
    std::array<Allocation*, 6> live{};
    const int start = Below(2) * Below(20);
    for (int i = 0; i < 30; ++i) {
      if (i == start) ThrowIfError(simulator->StartTrace(trace_path_));
      Allocation*& slot = live[Below(live.size())];
      if (slot != nullptr) simulator->Free(slot);
      const Bytes size = OneOf(std::array{kKiB, 3 * kMiB, 12 * kMiB, 30 * kMiB, 30 * kMiB + 700});
      slot = simulator->Allocate(size, {.stream = StreamId{Below(8) / 7}}).value();
      if (Below(8) > 0) continue;
      ThrowIfError(simulator->WithDevice(0, [](Device& device) {
        device.allocator().EmptyCache();
        return absl::OkStatus();
      }));
    }
    Snapshot snapshot;
    ThrowIfError(simulator->TakeSnapshot(true, snapshot));
    return snapshot;
  }

  void Mutate(Snapshot& snapshot) {
    const TraceEvent other = OneOf(snapshot.events());
    const int index = Below(snapshot.events_size());
    TraceEvent& event = *snapshot.mutable_events(index);
    SnapshotSegment& segment = *snapshot.mutable_segments(Below(snapshot.segments_size()));
    const Bytes odd = OneOf(std::array<Bytes, 7>{0, 1, -512, 512, 2 * kMiB, 100 * kGiB, INT64_MAX});
    switch (Below(12)) {
      case 0:
        return event.set_address(other.address());
      case 1:
        return event.set_size(other.size());
      case 2:
        return event.set_size(odd);
      case 3:
        return event.set_address(event.address() ^ odd);
      case 4:
        return event.set_action(static_cast<TraceEvent::Action>(Below(9)));
      case 5:
        return event.set_stream(Below(3));
      case 6:
        return event.CopyFrom(other);
      case 7:
        return snapshot.mutable_events()->SwapElements(index, Below(snapshot.events_size()));
      case 8:
        return segment.set_expandable(!segment.expandable());
      case 9:
        return segment.set_small(!segment.small());
      case 10:
        return segment.set_size(segment.size() ^ odd);
      default:
        return segment.mutable_blocks(0)->set_requested_size(odd);
    }
  }

  const int rounds_ = Setting("FUZZ_ROUNDS", 200);
  const std::string trace_path_ = ::testing::TempDir() + "fuzz.trace";
  std::mt19937_64 random_{static_cast<uint64_t>(Setting("FUZZ_SEED", 1))};
};

TEST_F(Fuzz, Snapshots) {
  int replayed = 0;
  for (int round = 0; round < rounds_; ++round) {
    Snapshot snapshot = Record();
    for (int edits = 1 + Below(6); edits > 0; --edits) Mutate(snapshot);
    ReplayOptions options;
    if (Below(4) == 0) options.device = TinyCard();
    const absl::StatusOr<Report> report = ReplaySnapshot(snapshot, options);
    if (!report.ok()) {
      ASSERT_THAT(ErrorOf(report), StartsWith("cannot replay")) << round;
      continue;
    }
    ++replayed;
    ASSERT_GE(report->ranks(0).peak_reserved_bytes(), report->ranks(0).peak_allocated_bytes())
        << round;
    ASSERT_THAT(RenderText(*report), StartsWith("dryrun: "));
  }
  // Otherwise only the first checks are being tested.
  EXPECT_GT(replayed, rounds_ / 5);
}

TEST_F(Fuzz, TraceFiles) {
  const google::protobuf::LogSilencer quiet;
  Record();
  std::stringstream valid;
  valid << std::ifstream(trace_path_, std::ios::binary).rdbuf();
  for (int round = 0; round < rounds_; ++round) {
    Snapshot snapshot;
    absl::Status status = ReadTrace(WriteFile("mutated.trace", Mutate(valid.str())), snapshot);
    if (status.ok()) status = ReplaySnapshot(snapshot, {}).status();
    ASSERT_TRUE(status.ok() || absl::IsInvalidArgument(status)) << round << status;
  }
}

TEST_F(Fuzz, AllocatorSettings) {
  constexpr std::array kValid = {
      "roundup_power2_divisions:[256:1,512:2,>:4],max_split_size_mb:128",
      "expandable_segments:True,segment_size_mb:40,base_addr_aligned_kb:16",
      "large_segment_size_mb:32,max_non_split_rounding_mb:64,roundup_power2_divisions:8",
      "garbage_collection_threshold:0.6,per_process_memory_fraction:0.5,page_size:1g"};
  const std::array cards = {Card::Load("910b3").value(), Card::Load("a100-80gb").value()};
  for (int round = 0; round < 10 * rounds_; ++round) {
    const std::string text = Mutate(OneOf(kValid));
    const absl::StatusOr<AllocatorConfig> config =
        ParseAllocatorConfig(OneOf(cards).profile(), text);
    if (!config.ok()) continue;
    for (const Bytes size : {Bytes{1}, kMiB, 5 * kMiB, 300 * kMiB, 50 * kGiB}) {
      ASSERT_GE(config->BlockSize(size), size) << text;
      ASSERT_GE(config->SegmentSize(config->BlockSize(size)), config->BlockSize(size)) << text;
    }
  }
}

TEST_F(Fuzz, SizesAndRanks) {
  for (int round = 0; round < 10 * rounds_; ++round) {
    const std::string size = Mutate(OneOf(std::array{"56GiB", " 1.5 tb", "512"}));
    ASSERT_GE(ParseBytes(size).value_or(0), 0) << size;
    const std::string list = Mutate(OneOf(std::array{"0,8-11,63", "all"}));
    const std::vector<int> ranks = ParseRanks(list, 64).value_or(std::vector{0});
    ASSERT_TRUE(std::ranges::is_sorted(ranks) && ranks.at(0) >= 0 && ranks.back() < 64) << list;
  }
}

TEST_F(Fuzz, Expressions) {
  constexpr std::array kValid = {
      "sum([up(x.bytes, 512) for x in inputs if x.shape[-1] > 1]) // 3",
      "[2 ** 20, self.shape[0:1] + range(3)] if 'float' in self.dtype and not cores else 4",
      "max(index(self.shape, 8), log2(self.elements) % 5, len(upper(chip)) / 2)"};
  for (int round = 0; round < 2 * rounds_; ++round) {
    const std::string text = Mutate(OneOf(kValid));
    const absl::StatusOr<Card> card = Card::Load(WriteFile(
        "fuzz.textproto", absl::StrCat("base: '910b3' record { name: 'mine' ascend { workspace { ",
                                       "temporary: '", absl::CEscape(text), "' } } }")));
    if (card.ok()) {
      ASSERT_GE(card->Prepare({"mine", {Half({4, 8})}})->workspace, 0) << text;
    }
  }
}

TEST_F(Fuzz, Profiles) {
  const std::string valid = R"(base: "910b3" name: "mine" memory: "8GiB" runtime_overhead: "1GiB"
      blas_workspace_bytes: 1024
      allocator { request_pad_bytes: 32 expandable_alignment_bytes: 16384 }
      performance { half_tflops: 100 float_tflops: 50 memory_terabytes_per_second: 1 })";
  ASSERT_OK(Card::Load(WriteFile("fuzz.textproto", valid)).status());
  for (int round = 0; round < 5 * rounds_; ++round) {
    const std::string text = Mutate(valid);
    const auto simulator = Simulator::Create({.device = WriteFile("fuzz.textproto", text)});
    if (!simulator.ok()) continue;
    ASSERT_OK((*simulator)->Allocate(9 * kGiB, {}).status()) << text;
    const Report report = (*simulator)->MakeReport();
    ASSERT_TRUE(Report().ParseFromString(report.SerializeAsString())) << text;
    ASSERT_GE(report.ranks(0).peak_reserved_bytes(), 9 * kGiB) << text;
  }
}

}  // namespace
}  // namespace dryrun
