// Advice, growth, the history and steps.
#include "simulator/analysis/history.h"
#include "simulator/replay/request_log.h"
#include "tests/cpp/support.h"

namespace dryrun {
namespace {

using ::testing::IsEmpty;

// Each pass keeps a block in the segment that a larger one has just left, so that no segment can be
// returned.
void Fragment(Simulator& simulator) {
  for (const Bytes mib : {22, 24, 26, 28}) {
    const absl::StatusOr<Allocation*> large = simulator.Allocate(Unpadded(mib * kMiB), {});
    if (!large.ok()) return;
    simulator.Free(*large);
    simulator.Allocate(Unpadded(mib * kMiB / 2 + kMiB), {}).IgnoreError();
  }
}

RankReport RunFragmenting(const char* settings, SimulatorOptions options,
                          Outcome outcome = Outcome::kFinished) {
  const ScopedVariable variable("PYTORCH_NPU_ALLOC_CONF", settings);
  const auto simulator = MakeSimulator(std::move(options));
  Fragment(*simulator);
  return simulator->MakeReport(outcome).ranks(0);
}

std::string SmallCard() {
  return WriteFile("small.textproto", R"(base: "910b3" memory: "94MiB" runtime_overhead: "10MiB")");
}

TEST(AdviceTest, EachSettingGivesWhatARunUnderItGives) {
  const RankReport rank = RunFragmenting(nullptr, {.device = SmallCard()});
  EXPECT_EQ(rank.peak_reserved_bytes(), (22 + 24 + 26 + 28) * kMiB);
  ASSERT_FALSE(rank.fits());
  ASSERT_THAT(rank.advice().alternatives(), Not(IsEmpty()));
  // 12 + 13 + 14 + 28 MiB take four pages of 20.
  EXPECT_EQ(rank.advice().alternatives(0).alloc_conf(), "expandable_segments:True");
  EXPECT_EQ(rank.advice().alternatives(0).saved_bytes(), 20 * kMiB);
  EXPECT_TRUE(rank.advice().alternatives(0).fits());
  for (const Alternative& other : rank.advice().alternatives()) {
    const RankReport rerun = RunFragmenting(other.alloc_conf().c_str(), {.device = SmallCard()});
    EXPECT_EQ(other.peak_reserved_bytes(), rerun.peak_reserved_bytes());
    EXPECT_EQ(other.fits(), rerun.fits());
  }
}

TEST(AdviceTest, ABudgetCountsAndAFitNeedsNone) {
  EXPECT_FALSE(RunFragmenting(nullptr, {}).has_advice());
  EXPECT_TRUE(RunFragmenting(nullptr, {.budget = 80 * kMiB}).advice().alternatives(0).fits());
  EXPECT_FALSE(RunFragmenting(nullptr, {.budget = 79 * kMiB}).advice().alternatives(0).fits());
}

TEST(AdviceTest, ForAProgramThatDiedItCoversTheFatalRequestAndNoMore) {
  const Advice advice = RunFragmenting(nullptr, {.device = SmallCard(), .oom = OomPolicy::kRaise},
                                       Outcome::kDiedOfOutOfMemory)
                            .advice();
  EXPECT_TRUE(advice.partial());
  ASSERT_THAT(advice.alternatives(), Not(IsEmpty()));
  EXPECT_EQ(advice.alternatives(0).peak_reserved_bytes(), 80 * kMiB);
}

TEST(RequestLogTest, RepeatsEmptiedCachesAndLateFreesAndStopsAtItsLimit) {
  const Card card = Card::Load("a100-80gb").value();
  const auto run = [&card](RequestLog log) {
    Driver driver(card.capacity());
    Timeline timeline;
    CachingAllocator allocator({}, driver, timeline);
    allocator.hooks() = {[&log](const AllocatorEvent& event) { log.Record(event); },
                         [&log] { log.RecordEmptyCache(); }};
    const auto allocate = [&](Bytes mib) {
      log.Begin({.size = mib * kMiB});
      return allocator.Allocate({.size = mib * kMiB});
    };
    allocator.Free(allocate(40));
    allocator.EmptyCache();
    Block* shared = allocate(30);
    timeline.Launch(StreamId{1}, 1);
    allocator.RecordStream(shared, StreamId{1});
    log.RecordDeferredFree(shared->address);
    allocator.Free(shared);
    allocate(30);
    return std::pair(log.Replay(card, {}, false).peak_reserved, log.full());
  };
  EXPECT_EQ(run(RequestLog()), std::pair(60 * kMiB, false));
  EXPECT_EQ(run(RequestLog(16)), std::pair(40 * kMiB, true));
}

class GrowthTest : public ::testing::Test {
 protected:
  void Hold(Bytes kib) {
    held_.push_back(simulator_->Allocate(Unpadded(kib * kKiB), line_).value());
  }
  void Release() {
    for (Allocation* allocation : std::exchange(held_, {})) simulator_->Free(allocation);
  }
  RankReport After(int steps, absl::FunctionRef<void(int)> step) {
    for (int i = 0; i < steps; ++i) {
      step(i);
      simulator_->CompleteStep();
    }
    Release();
    return simulator_->MakeReport().ranks(0);
  }

  std::shared_ptr<Simulator> simulator_ = MakeSimulator();
  const Context line_ = At("train.py", 12);
  std::vector<Allocation*> held_;
};

TEST_F(GrowthTest, ThreeStepsShowALeakEvenIfItIsFreedAtTheEnd) {
  const RankReport rank = After(3, [this](int) { Hold(64); });
  ASSERT_EQ(rank.growth_size(), 1);
  EXPECT_EQ(rank.growth(0).location(), "train.py:12");
  EXPECT_EQ(rank.growth(0).bytes_per_step(), 64 * kKiB);
  EXPECT_EQ(rank.growth(0).held_bytes(), 192 * kKiB);
  EXPECT_THAT(RenderText(simulator_->MakeReport()), HasSubstr("grows by 64.00 KiB every step"));
}

TEST_F(GrowthTest, ALeakBesideTwoOptimizersIsAveraged) {
  const RankReport rank = After(8, [this](int step) {
    if (step % 2 == 0) Hold(64);
  });
  ASSERT_EQ(rank.growth_size(), 1);
  EXPECT_EQ(rank.growth(0).bytes_per_step(), 32 * kKiB);
}

TEST_F(GrowthTest, ABufferThatIsFlushedIsNoLeak) {
  const auto step = [this](int number) {
    if (number % 5 == 0) Release();
    Hold(1);
  };
  EXPECT_THAT(After(20, step).growth(), IsEmpty());
}

TEST_F(GrowthTest, AQueueThatHasFilledIsNoLeak) {
  const auto step = [this](int number) {
    if (number < 6) Hold(1);
  };
  EXPECT_THAT(After(9, step).growth(), IsEmpty());
}

TEST_F(GrowthTest, OneGrowingTensorNeedsFiveSteps) {
  int kib = 0;
  const auto step = [&](int) {
    Release();
    Hold(++kib);
  };
  EXPECT_THAT(After(4, step).growth(), IsEmpty());
  EXPECT_EQ(After(1, step).growth_size(), 1);
}

TEST(HistoryTest, ALongRunKeepsItsPeakWithTheLedgersCategories) {
  const auto simulator = MakeSimulator();
  simulator->KeepHistory();
  const auto hold = [&](Bytes kib) {
    return simulator->Allocate(Unpadded(kib * kKiB), {}).value();
  };
  simulator->Tag(hold(1), Category::kParameter);
  for (int step = 0; step < 3000; ++step) {
    simulator->SetPhase(Phase::kForward);
    Allocation* saved = hold(2);
    simulator->Free(hold(step == 1234 ? 64 : 4));
    simulator->SetPhase(Phase::kBackward);
    simulator->Free(saved);
    simulator->CompleteStep();
  }
  const History history = simulator->MakeReport().ranks(0).history();
  EXPECT_LE(history.samples_size(), HistoryRecorder::kMostSamples);
  const auto peak = std::ranges::find(history.samples(), 1235, &History::Sample::step);
  ASSERT_NE(peak, history.samples().end());
  EXPECT_THAT(peak->bytes(), ElementsAre(kKiB, 0, 0, 2 * kKiB, 64 * kKiB, 0));
  EXPECT_THAT(history.samples(500).bytes(), ElementsAre(kKiB, 0, 0, 2 * kKiB, 4 * kKiB, 0));
}

TEST(HistoryTest, TheSegmentsAreThoseOfThePeak) {
  for (const char* settings : {"", "expandable_segments:True"}) {
    const ScopedVariable variable("PYTORCH_NPU_ALLOC_CONF", settings);
    const auto simulator = MakeSimulator();
    simulator->KeepHistory();
    Allocation* first = simulator->Allocate(Unpadded(4 * kMiB), {}).value();
    Allocation* second = simulator->Allocate(Unpadded(6 * kMiB), At("model.py", 3)).value();
    simulator->Free(first);
    simulator->Free(second);
    ASSERT_OK(simulator->WithDevice(0, [](Device& device) {
      device.allocator().EmptyCache();
      return absl::OkStatus();
    }));
    ASSERT_OK(simulator->Allocate(1, {}).status());
    const History history = simulator->MakeReport().ranks(0).history();
    ASSERT_EQ(history.segments_size(), 1);
    EXPECT_EQ(history.segments(0).size(), 20 * kMiB);
    ASSERT_EQ(history.segments(0).blocks_size(), 2);
    EXPECT_EQ(history.segments(0).blocks(1).offset(), 4 * kMiB);
    EXPECT_EQ(history.segments(0).blocks(1).location(), "model.py:3");
  }
}

TEST(StepTest, AStepTakesAsLongAsItsKernelsOnceTheSetUpIsOver) {
  const auto simulator = MakeSimulator();
  const auto kernel = std::make_shared<Kernel>(Kernel{.duration = 0.25});
  for (const int launches : {10, 4}) {
    EXPECT_FALSE(simulator->MakeReport().ranks(0).has_estimated_step_seconds());
    for (int i = 0; i < launches; ++i) ASSERT_OK(simulator->Launch(kernel, {}));
    simulator->CompleteStep();
  }
  EXPECT_NEAR(simulator->MakeReport().ranks(0).estimated_step_seconds(), 1, 1e-3);
}

}  // namespace
}  // namespace dryrun
