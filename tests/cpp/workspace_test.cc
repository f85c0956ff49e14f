// Where workspaces are allocated, and a profile's short rules for them.
#include "tests/cpp/support.h"

namespace dryrun {
namespace {

// Rules of its own keep these tests apart from the measured figures of the built-in cards.
std::string CardWithRules() {
  return WriteFile("rules.textproto", R"(
      base: "910b3" memory: "110MiB" runtime_overhead: "10MiB"
      workspace { operator_name: "my_*" fixed_bytes: 100 }
      workspace { operator_name: "my_mm" only_element_bytes: 2 only_dimensions_from: 8
                  fixed_bytes: 200 }
      workspace { operator_name: "terms" term { input: 0 element_bytes: 4 } term { output: 0 }
                  term { input: 1 } term { input: 7 } }
      workspace { operator_name: "scratch" term { input: 0 } })");
}

absl::Status UseScratch(Simulator& simulator, Bytes bytes, StreamId stream = StreamId::kDefault) {
  return simulator.Launch(simulator.card().Prepare({"scratch", {{{bytes}, "int8", 1}}}),
                          {.stream = stream});
}

TEST(Workspace, TheLastMatchingRuleDecides) {
  const Card card = Card::Load(CardWithRules()).value();
  EXPECT_EQ(card.Prepare({"my_mm", {Half({8, 8}), Half({3})}})->workspace, 200);
  EXPECT_EQ(card.Prepare({"my_mm", {Half({8, 8}), Half({8, 7})}})->workspace, 100);
  EXPECT_EQ(card.Prepare({"my_mm", {Float({8, 8})}})->workspace, 100);
  EXPECT_TRUE(card.Prepare({"my_other"})->has_workspace_evidence);
  EXPECT_FALSE(card.Prepare({"other"})->has_workspace_evidence);
  EXPECT_EQ(card.Prepare({"terms", {Half({10}), TensorSpec{}}, {Half({3})}})->workspace, 40 + 6);
}

TEST(Workspace, AscendCopiesStridedInputs) {
  TensorSpec strided = Half({16, 16});
  strided.contiguous = false;
  const Card npu = Card::Load("910b3").value();
  EXPECT_EQ(npu.Prepare({"other", {strided, Half({16, 16})}})->workspace, 1024);  // 512 + the pad
  EXPECT_EQ(npu.Prepare({"mm", {strided, strided}})->workspace, 0);
  EXPECT_EQ(Card::Load("h100")->Prepare({"other", {strided}})->workspace, 0);
}

TEST(Workspace, AProfileDecidesWhetherStridedInputsAreCopied) {
  TensorSpec strided = Half({16, 16});
  strided.contiguous = false;
  const auto workspace = [&](const char* profile, const char* name) {
    const Card card = Card::Load(WriteFile("copies.textproto", profile)).value();
    return card.Prepare({name, {strided}, {Half({16, 16})}})->workspace;
  };
  EXPECT_EQ(workspace(R"(base: "910b3" copies_strided_inputs: false)", "other"), 0);
  EXPECT_EQ(workspace(R"(base: "h100" copies_strided_inputs: true)", "other"), 512);
  EXPECT_EQ(workspace(R"(base: "910b3" copies_strided_inputs: true)", "clone"),
            workspace(R"(base: "910b3")", "clone"));
}

TEST(Workspace, IsAShortLivedTensorByDefault) {
  const auto simulator = MakeSimulator({.device = CardWithRules()});
  for (int i = 0; i < 2; ++i) ASSERT_OK(UseScratch(*simulator, 30 * kMiB));
  const RankReport rank = simulator->MakeReport().ranks(0);
  EXPECT_EQ(rank.peak_allocated_bytes(), 30 * kMiB + 512);
  EXPECT_EQ(rank.peak().temporary_bytes(), 30 * kMiB + 512);
}

TEST(Workspace, TaskQueueTwoKeepsOneGrowingBlockForEachStream) {
  const ScopedVariable variable("TASK_QUEUE_ENABLE", "2");
  const auto simulator = MakeSimulator({.device = CardWithRules()});
  for (const Bytes mib : {10, 30, 20}) ASSERT_OK(UseScratch(*simulator, mib * kMiB));
  ASSERT_OK(UseScratch(*simulator, 1, StreamId{1}));
  const RankReport rank = simulator->MakeReport().ranks(0);
  EXPECT_EQ(rank.peak_reserved_bytes(), 0);
  EXPECT_EQ(rank.outside_allocator_bytes(), (10 + 32 + 2) * kMiB);
  // The tensor allocator's retry takes them back.
  ASSERT_OK(simulator->Allocate(90 * kMiB, {}).status());
  EXPECT_TRUE(simulator->MakeReport().fits());
}

TEST(Workspace, TaskQueueTwoFailsWithoutEmptyingTheTensorCache) {
  const ScopedVariable variable("TASK_QUEUE_ENABLE", "2");
  const auto simulator = MakeSimulator({.device = CardWithRules(), .oom = OomPolicy::kRaise});
  simulator->Free(simulator->Allocate(80 * kMiB, {}).value());
  EXPECT_THAT(ErrorOf(UseScratch(*simulator, 30 * kMiB)),
              AllOf(StartsWith("NPU out of memory. NPUWorkspaceAllocator tried to allocate"),
                    HasSubstr("TASK_QUEUE_ENABLE=1")));
}

TEST(Workspace, LaunchBlockingTurnsTaskQueueTwoOff) {
  const ScopedVariable queue("TASK_QUEUE_ENABLE", "2");
  const ScopedVariable blocking("ASCEND_LAUNCH_BLOCKING", "1");
  const auto simulator = MakeSimulator({.device = CardWithRules()});
  ASSERT_OK(UseScratch(*simulator, 1));
  EXPECT_EQ(simulator->progress().peak_reserved, 2 * kMiB);
}

TEST(Workspace, CublasKeepsOneForForwardAndOneForBackward) {
  const auto simulator = MakeSimulator({.device = "a100-80gb"});
  for (const Phase phase : {Phase::kForward, Phase::kBackward, Phase::kForward}) {
    simulator->SetPhase(phase);
    ASSERT_OK(simulator->Launch(simulator->card().Prepare({"mm"}), {}));
  }
  // CUBLAS_WORKSPACE_CONFIG defaults to :4096:2:16:8.
  EXPECT_EQ(simulator->MakeReport().ranks(0).peak_allocated_bytes(),
            2 * (4096 * 2 + 16 * 8) * kKiB);
}

TEST(Workspace, CublasReadsItsSizeFromTheEnvironment) {
  const ScopedVariable config("CUBLAS_WORKSPACE_CONFIG", ":4096:8:16:64");
  const auto simulator = MakeSimulator({.device = "a100-80gb"});
  ASSERT_OK(simulator->Launch(simulator->card().Prepare({"mm"}), {}));
  // 32 + 1 MiB take a segment of 34, whose last 1 MiB is too small to be split off.
  EXPECT_EQ(simulator->MakeReport().ranks(0).peak_allocated_bytes(), 34 * kMiB);
}

TEST(Workspace, ALaterReleaseHoldsCublassOnlyDuringAProduct) {
  const auto simulator = MakeSimulator({.device = "h100"});
  simulator->SetReleaseTraits({.keeps_blas_workspace = false});
  for (const Phase phase : {Phase::kForward, Phase::kBackward}) {
    simulator->SetPhase(phase);
    ASSERT_OK(simulator->Launch(simulator->card().Prepare({"mm"}), {}));
  }
  EXPECT_EQ(simulator->MakeReport().ranks(0).peak_allocated_bytes(), 32 * kMiB);
}

TEST(Portability, SomeOperatorsAreErrors) {
  const auto simulator = MakeSimulator({.device = "910b3-old-stack"});
  const auto launch = [&](const char* name) {
    return ErrorOf(simulator->Launch(simulator->card().Prepare({name}), {}));
  };
  EXPECT_THAT(launch("_native_multi_head_attention"), HasSubstr("is not supported on"));
  const ScopedVariable variable("TORCH_NPU_FALLBACK_CPU_DISABLE", "1");
  EXPECT_THAT(launch("poisson"), HasSubstr("forbids running it on the CPU"));
}

}  // namespace
}  // namespace dryrun
