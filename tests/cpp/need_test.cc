// What a job is said to need once it has overflowed the card.
#include <array>
#include <random>

#include "simulator/replay/replay.h"
#include "tests/cpp/support.h"
#include "tracing/verdict.h"

namespace dryrun {
namespace {

std::string CardOfSize(Bytes capacity) {
  return WriteFile("sized.textproto", absl::StrCat(R"(base: "910b3" runtime_overhead: "10MiB")",
                                                   " memory: \"", capacity, "\""));
}

// Requests of growing sizes and mixed lifetimes, which leave a cache that is of little use.
std::shared_ptr<Simulator> RunGrowingJob(Bytes capacity, int seed, const std::string& trace = "") {
  auto simulator = MakeSimulator({.device = CardOfSize(capacity)});
  if (!trace.empty()) ThrowIfError(simulator->StartTrace(trace));
  std::mt19937_64 random(seed);
  std::array<Allocation*, 6> live{};
  for (int i = 1; i <= 50; ++i) {
    Allocation*& slot = live[random() % live.size()];
    if (slot != nullptr) simulator->Free(slot);
    slot = simulator->Allocate(1 + static_cast<Bytes>(random() % (4 * kMiB * i)), {}).value();
  }
  return simulator;
}

bool GrowingJobFits(Bytes capacity, int seed) {
  bool fits = false;
  ThrowIfError(RunGrowingJob(capacity, seed)->WithDevice(0, [&fits](Device& device) {
    fits = device.allocator().stats().num_ooms == 0;
    return absl::OkStatus();
  }));
  return fits;
}

TEST(Need, IsThatOfTheLargestRequestWhenEachIsFreedBeforeTheNext) {
  const auto simulator = MakeSimulator();
  for (const Bytes size : {61, 62, 63, 64}) {
    simulator->Free(simulator->Allocate(Unpadded(size * kGiB), {}).value());
  }
  const Report report = simulator->MakeReport();
  EXPECT_EQ(report.ranks(0).peak_reserved_bytes(), 64 * kGiB);
  EXPECT_THAT(RenderText(report), StartsWith("dryrun: DOES NOT FIT on 910b3: needs 64.40 GiB"));
}

TEST(Need, IsACardOnWhichTheJobFitsAndNoneMuchSmallerDoes) {
  constexpr Bytes kSmallCard = 200 * kMiB;
  for (const char* settings : {"", "expandable_segments:True", "max_split_size_mb:64"}) {
    const ScopedVariable variable("PYTORCH_ALLOC_CONF", settings);
    for (int seed = 0; seed < 6; ++seed) {
      SCOPED_TRACE(absl::StrCat(settings, " seed ", seed));
      const RankReport rank = RunGrowingJob(kSmallCard, seed)->MakeReport().ranks(0);
      ASSERT_FALSE(rank.fits());
      EXPECT_TRUE(GrowingJobFits(Need(rank), seed));
      // Segments are multiples of 2 MiB, so these are all the cards that behave differently.
      for (Bytes smaller = RoundUp(rank.peak_allocated_bytes(), 2 * kMiB);
           smaller < Need(rank) - Need(rank) / 50; smaller += 2 * kMiB) {
        ASSERT_FALSE(GrowingJobFits(smaller, seed)) << smaller << " of " << Need(rank);
      }
    }
  }
}

TEST(Need, OfAReplayedSnapshotIsThatOfTheJob) {
  for (int seed = 0; seed < 4; ++seed) {
    Snapshot snapshot;
    ASSERT_OK(RunGrowingJob(60 * kGiB, seed, ::testing::TempDir() + "need.trace")
                  ->TakeSnapshot(true, snapshot));
    const Report report = ReplaySnapshot(snapshot, {.device = CardOfSize(200 * kMiB)}).value();
    const Bytes need = Need(report.ranks(0));
    EXPECT_TRUE(ReplaySnapshot(snapshot, {.device = CardOfSize(need)})->fits());
    EXPECT_FALSE(ReplaySnapshot(snapshot, {.device = CardOfSize(need - need / 50)})->fits());
  }
}

TEST(Need, CountsWhatALibraryTakesWhileTheCacheIsFull) {
  const auto simulator = MakeSimulator({.device = TinyCard()});
  simulator->Free(simulator->Allocate(Unpadded(90 * kMiB), {}).value());
  ASSERT_OK(simulator->WithDevice(
      0, [](Device& device) { return device.HoldOutside(30 * kMiB, {}, "a communicator"); }));
  EXPECT_EQ(Need(simulator->MakeReport().ranks(0)), (10 + 90 + 30) * kMiB);
}

}  // namespace
}  // namespace dryrun
