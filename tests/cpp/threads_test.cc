// One Simulator under many threads. Run it with --config=tsan.
#include <thread>

#include "tests/cpp/dry_run_fixture.h"
#include "tracing/trace.pb.h"

namespace user {
namespace {

constexpr int kThreads = 8;
constexpr int kRounds = 40;

void InParallel(const std::function<void(int thread, int round)>& work) {
  std::vector<std::jthread> threads(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    threads[thread] = std::jthread([&work, thread] {
      for (int round = 0; round < kRounds; ++round) work(thread, round);
    });
  }
}

TEST_F(DryRun, ThreadsShareOneSimulator) {
  Simulator& simulator = *CurrentSimulator();
  simulator.set_jit_compile(true);
  ASSERT_OK(simulator.StartTrace(::testing::TempDir() + "threads.trace"));
  InParallel([&](int thread, int round) {
    const Context context{.device = thread % 2,
                          .stream = StreamId{thread % 3},
                          .site = {.scope = InternScope(absl::StrCat("layer.", round))}};
    Allocation* allocation = simulator.Allocate(1 + round * kMiB / 4, context).value();
    simulator.Tag(allocation, Category::kGradient);
    simulator.SetPhase(static_cast<Phase>(round % 4));
    EXPECT_OK(simulator.Launch(simulator.card().Prepare({"sum", {Half({round})}}), context));
    simulator.Free(allocation);
    simulator.CompleteStep();
    if (round % 10 != 0) return;
    Snapshot snapshot;
    EXPECT_OK(simulator.TakeSnapshot(/*with_history=*/thread == 0, snapshot));
    EXPECT_TRUE(simulator.MakeReport().fits());
  });
  EXPECT_EQ(allocated(), 0);
  EXPECT_EQ(report().steps(), kThreads * kRounds);
  EXPECT_EQ(report().compilations().count(), kRounds);
}

TEST_F(DryRun, ThreadsOnOneStackWarnOnce) {
  const Tensor shared = Tensor::Empty({kThreads});
  InParallel([&](int thread, int /*round*/) { EXPECT_GT((shared[thread] * 2).Item(), 0); });
  EXPECT_EQ(warnings_.size(), 1);
  EXPECT_EQ(report().host_reads(0).count(), kThreads * kRounds);
}

TEST_F(DryRun, ThreadsAttachOneCard) {
  Detach();
  InParallel([](int /*thread*/, int /*round*/) { Tensor::Ones({4}); });
  EXPECT_EQ(report().operators().launched(), kThreads * kRounds);
}

}  // namespace
}  // namespace user
