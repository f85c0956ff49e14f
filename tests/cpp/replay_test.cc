#include "simulator/replay/replay.h"

#include <random>

#include "tests/cpp/support.h"

namespace dryrun {
namespace {

constexpr Address kBase = 1024 * kGiB;

void AddEvent(Snapshot& snapshot, TraceEvent::Action action, Address address, Bytes size) {
  TraceEvent& event = *snapshot.add_events();
  event.set_action(action);
  event.set_address(address);
  event.set_size(size);
}

// One segment, with one block in use at its start.
void AddSegment(Snapshot& snapshot, Bytes size, Bytes block_size, Bytes requested) {
  SnapshotSegment& segment = *snapshot.add_segments();
  segment.set_address(kBase);
  segment.set_size(size);
  SnapshotBlock& block = *segment.add_blocks();
  block.set_address(kBase);
  block.set_size(block_size);
  block.set_requested_size(requested);
  block.set_state(SnapshotBlock::ACTIVE_ALLOCATED);
}

// A CUDA card of 110 MiB caches 60, gives 10 of them out, and cannot find 70.
Snapshot FragmentedCard() {
  Snapshot snapshot;
  AddSegment(snapshot, 60 * kMiB, 10 * kMiB, 10 * kMiB);
  AddEvent(snapshot, TraceEvent::SEGMENT_ALLOC, kBase, 60 * kMiB);
  AddEvent(snapshot, TraceEvent::ALLOC, kBase, 60 * kMiB);
  AddEvent(snapshot, TraceEvent::FREE_REQUESTED, kBase, 60 * kMiB);
  AddEvent(snapshot, TraceEvent::FREE_COMPLETED, kBase, 60 * kMiB);
  AddEvent(snapshot, TraceEvent::ALLOC, kBase, 10 * kMiB);
  AddEvent(snapshot, TraceEvent::OOM, 50 * kMiB, 70 * kMiB);
  return snapshot;
}

// A replay that has diverged may still hold a segment where the recording puts a new one.
TEST(Replay, SurvivesTwoSegmentsAtOneRecordedAddress) {
  Snapshot snapshot;
  const auto release = [&snapshot](Address address) {
    AddEvent(snapshot, TraceEvent::FREE_REQUESTED, address, 30 * kMiB);
    AddEvent(snapshot, TraceEvent::FREE_COMPLETED, address, 30 * kMiB);
  };
  AddEvent(snapshot, TraceEvent::SEGMENT_ALLOC, kBase, 30 * kMiB);
  AddEvent(snapshot, TraceEvent::ALLOC, kBase, 30 * kMiB);
  AddEvent(snapshot, TraceEvent::SEGMENT_ALLOC, kBase, 30 * kMiB);
  AddEvent(snapshot, TraceEvent::ALLOC, kBase + kGiB, 30 * kMiB);
  release(kBase);
  release(kBase + kGiB);
  AddEvent(snapshot, TraceEvent::SEGMENT_FREE, kBase, 30 * kMiB);
  const Report report = ReplaySnapshot(snapshot, {.device = "a100-80gb"}).value();
  EXPECT_EQ(report.ranks(0).peak_reserved_bytes(), 60 * kMiB);
}

// A random program on our own allocator, recorded from request `start` on.
Snapshot RecordedRun(const char* settings, int start, int seed) {
  const ScopedVariable variable("PYTORCH_ALLOC_CONF", settings);
  const auto simulator = MakeSimulator();
  std::mt19937_64 random(seed);
  std::vector<Allocation*> live(8);
  for (int i = 0; i < 40; ++i) {
    if (i == start) ThrowIfError(simulator->StartTrace(::testing::TempDir() + "replay.trace"));
    Allocation*& slot = live[random() % live.size()];
    if (slot != nullptr) simulator->Free(slot);
    const Bytes limit = kMiB << random() % 7;
    slot = simulator->Allocate(static_cast<Bytes>(1 + random() % limit), {}).value();
    if (i != 30) continue;
    ThrowIfError(simulator->WithDevice(0, [](Device& device) {
      device.allocator().EmptyCache();
      return absl::OkStatus();
    }));
  }
  Snapshot snapshot;
  ThrowIfError(simulator->TakeSnapshot(/*with_history=*/true, snapshot));
  return snapshot;
}

TEST(Replay, SaysWhichSettingAvoidsARecordedFailure) {
  const Report report = ValueOrThrow(ReplaySnapshot(FragmentedCard(), {}));
  EXPECT_EQ(ExitStatus(report), 3);
  EXPECT_EQ(report.ranks(0).replay().matching_addresses(), 2);
  EXPECT_THAT(RenderText(report),
              AllOf(HasSubstr("DOES NOT FIT on the recorded card"),
                    HasSubstr("80.00 MiB  expandable_segments:True     avoids the out-of-memory")));
  EXPECT_TRUE(ReplaySnapshot(FragmentedCard(), {.alloc_conf = "expandable_segments:True"})->fits());
}

TEST(Replay, AnotherCardAppliesItsOwnRules) {
  const Report report = ValueOrThrow(ReplaySnapshot(FragmentedCard(), {.device = "910b4"}));
  EXPECT_TRUE(report.fits());
  // The pad adds 2 MiB to a segment of 60. The failed size counts as a block's, with its pad.
  EXPECT_EQ(report.ranks(0).peak_reserved_bytes(), (62 + 70) * kMiB);
  EXPECT_THAT(report.notes(), Contains(HasSubstr("this card's kernels would ask for others")));
}

TEST(Replay, ACardThatKnowsNoSettingsHasNoAlternatives) {
  const std::string card = WriteFile("bare.textproto", R"(
      device_type: "npu" memory: "1GiB" runtime_overhead: "0"
      performance { half_tflops: 1 float_tflops: 1 memory_terabytes_per_second: 1 })");
  const Report report = ValueOrThrow(ReplaySnapshot(FragmentedCard(), {.device = card}));
  EXPECT_EQ(report.ranks(0).replay().alternatives_size(), 0);
}

TEST(Replay, ThePadRevealsAnAscendCardWithoutHistory) {
  Snapshot snapshot;
  AddSegment(snapshot, 22 * kMiB, 20 * kMiB + 512, 20 * kMiB);
  const Report report = ValueOrThrow(ReplaySnapshot(snapshot, {}));
  EXPECT_EQ(report.device(), "910b3");
  EXPECT_EQ(report.ranks(0).peak_allocated_bytes(), 20 * kMiB + 512);
  EXPECT_THAT(report.notes(), Contains(HasSubstr("no history")));
}

TEST(Replay, NamesTheFirstDivergence) {
  Snapshot snapshot;
  AddSegment(snapshot, 20 * kMiB, 2 * kMiB, 2 * kMiB);
  AddEvent(snapshot, TraceEvent::ALLOC, kBase + 8 * kMiB, 2 * kMiB);
  EXPECT_THAT(ValueOrThrow(ReplaySnapshot(snapshot, {})).ranks(0).replay().first_divergence(),
              StartsWith("event 0 is ALLOC of 2097152 bytes"));
}

TEST(Replay, ReproducesARunFromItsStartOrItsMiddle) {
  for (const char* settings : {"", "expandable_segments:True"}) {
    for (int seed = 0; seed < 6; ++seed) {
      SCOPED_TRACE(absl::StrCat("'", settings, "' seed ", seed));
      const int start = seed % 2 * 15;
      const RankReport rank =
          ValueOrThrow(ReplaySnapshot(RecordedRun(settings, start, seed), {})).ranks(0);
      EXPECT_EQ(rank.replay().first_divergence(), "");
      EXPECT_EQ(rank.replay().matching_addresses(), 40 - start);
      EXPECT_EQ(rank.replay().starts_mid_run(), start > 0);
      EXPECT_EQ(rank.peak_reserved_bytes(), rank.replay().recorded_peak_reserved_bytes());
    }
  }
}

TEST(Replay, RefusesWhatCannotBeACard) {
  const auto error = [](const Snapshot& snapshot) { return ErrorOf(ReplaySnapshot(snapshot, {})); };
  EXPECT_THAT(error({}), HasSubstr("no segments and no history"));
  Snapshot overhanging;
  AddSegment(overhanging, kMiB, 2 * kMiB, 1);
  EXPECT_THAT(error(overhanging), HasSubstr("does not lead to its segments"));
  Snapshot negative;
  AddEvent(negative, TraceEvent::ALLOC, kBase, -1);
  EXPECT_THAT(error(negative), HasSubstr("impossible range"));
  Snapshot endless;
  for (int i = 0; i < 20'000; ++i) AddEvent(endless, TraceEvent::ALLOC, i, Bytes{1} << 45);
  EXPECT_THAT(error(endless), HasSubstr("more bytes"));
  Snapshot crowded;
  for (int device = 0; device < 1000; ++device) crowded.add_events()->set_device(device);
  EXPECT_THAT(error(crowded), HasSubstr("1000 cards"));
  EXPECT_THAT(ErrorOf(ReplaySnapshot(FragmentedCard(), {.device = "tpu"})), HasSubstr("unknown"));
  EXPECT_THAT(ErrorOf(ReplaySnapshot(FragmentedCard(), {.alloc_conf = "x:1"})), HasSubstr("'x'"));
}

void Damage(Snapshot& snapshot, std::mt19937_64& random) {
  const auto any = [&](auto& rows) -> auto& { return rows[random() % rows.size()]; };
  TraceEvent& event = any(*snapshot.mutable_events());
  SnapshotSegment& segment = any(*snapshot.mutable_segments());
  const std::vector<int64_t> numbers = {0, 1, 2 * kMiB + 1, Bytes{1} << 45, event.size()};
  const int64_t number = any(numbers);
  const std::vector<std::function<void()>> changes = {
      [&] { event.set_action(static_cast<TraceEvent::Action>(random() % 9)); },
      [&] { event.set_size(number); },
      [&] { event.set_address(event.address() + number); },
      [&] { event.set_stream(1); },
      [&] { event = any(*snapshot.mutable_events()); },
      [&] { AddEvent(snapshot, TraceEvent::SEGMENT_UNMAP, segment.address() + number, number); },
      [&] { AddEvent(snapshot, TraceEvent::SEGMENT_FREE, event.address(), number); },
      [&] { AddEvent(snapshot, TraceEvent::OOM, number, event.size()); },
      [&] { segment.set_size(segment.size() + number); },
      [&] { segment.set_expandable(!segment.expandable()); },
      [&] { segment.set_small(!segment.small()); },
      [&] { segment.clear_blocks(); }};
  any(changes)();
}

TEST(Replay, AnInconsistentSnapshotIsRefusedOrReplayed) {
  const std::vector<Snapshot> sound = {RecordedRun("", 0, 1), RecordedRun("", 25, 2),
                                       RecordedRun("expandable_segments:True", 0, 3),
                                       RecordedRun("expandable_segments:True", 25, 4)};
  int replayed = 0;
  for (int seed = 0; seed < 160; ++seed) {
    std::mt19937_64 random(seed);
    Snapshot snapshot = sound[seed % sound.size()];
    for (int i = 0; i <= seed % 5; ++i) Damage(snapshot, random);
    const absl::StatusOr<Report> report = ReplaySnapshot(snapshot, {});
    if (report.ok()) {
      ++replayed;
      EXPECT_GE(report->ranks(0).peak_reserved_bytes(), report->ranks(0).peak_allocated_bytes());
    } else {
      EXPECT_THAT(ErrorOf(report), StartsWith("cannot replay the snapshot: ")) << seed;
    }
  }
  EXPECT_GT(replayed, 40);
}

}  // namespace
}  // namespace dryrun
