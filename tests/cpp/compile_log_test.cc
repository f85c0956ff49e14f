#include "tests/cpp/support.h"

namespace dryrun {
namespace {

class CompileLogTest : public ::testing::Test {
 protected:
  void Launch(Operation operation, const Context& context = {}) {
    ASSERT_OK(simulator_->Launch(simulator_->card().Prepare(std::move(operation)), context));
  }
  // One step of a model with two operators.
  void Encode(int64_t length) {
    Launch({"embedding", {Half({8, length})}}, first_line_);
    Launch({"relu", {Half({8, length, 64})}}, second_line_);
    simulator_->CompleteStep();
  }
  Compilations compilations() { return simulator_->MakeReport().compilations(); }

  std::shared_ptr<Simulator> simulator_ = MakeSimulator({.device = "910a", .max_compilations = 2});
  Context first_line_ = At("model.py", 1);
  Context second_line_ = At("model.py", 2);
};

TEST_F(CompileLogTest, EachPartOfTheSignatureCounts) {
  TensorSpec tiled = Half({4});
  tiled.format = Format::kNC1HWC0;
  for (int round = 0; round < 2; ++round) {
    Launch({"add", {Half({4})}});
    Launch({"add", {Half({5})}});
    Launch({"add", {Float({4})}});
    Launch({"add", {tiled}});
    Launch({"add", {Half({4})}, {}, "alpha=2"});
    Launch({"abs", {Half({4})}});
  }
  EXPECT_EQ(compilations().count(), 6);
  EXPECT_EQ(compilations().cache_hits(), 6);
  EXPECT_EQ(compilations().by_operator(0).name(), "add");
  EXPECT_EQ(compilations().by_operator(0).count(), 5);
}

TEST_F(CompileLogTest, WithJitOffOnlyLegacyOperatorsCompile) {
  simulator_->set_jit_compile(false);
  simulator_->set_internal_formats(false);
  TensorSpec tiled = Half({16, 16});
  tiled.format = Format::kFractalNZ;
  Launch({"add", {Half({4})}});
  Launch({"mm", {tiled, tiled}});
  Launch({"convolution"});
  EXPECT_EQ(compilations().count(), 0);
  Launch({"npu_transpose"});
  Launch({"add", {tiled}});
  simulator_->set_internal_formats(true);
  Launch({"convolution"});
  EXPECT_EQ(compilations().count(), 3);
}

TEST_F(CompileLogTest, TwentyLengthsAreAStorm) {
  for (int64_t length = 10; length < 30; ++length) Encode(length);
  const Report report = simulator_->MakeReport();
  ASSERT_EQ(report.compilations().storms_size(), 2);
  EXPECT_EQ(report.compilations().by_step_size(), 20);
  // Buckets of 16 and 32, for two operators.
  EXPECT_THAT(RenderText(report),
              AllOf(HasSubstr("buckets would leave 4 of 40 compilations"),
                    HasSubstr("embedding at model.py:1: dimension 1 of input 0 takes 20 sizes, "
                              "10 to 29"),
                    HasSubstr("Limit exceeded: 40 compilations, and the limit is 2")));
  EXPECT_EQ(ExitStatus(report), 3);
}

TEST_F(CompileLogTest, OneLengthCompilesOnlyInTheFirstStep) {
  for (int step = 0; step < 20; ++step) Encode(32);
  EXPECT_EQ(compilations().storms_size(), 0);
  ASSERT_EQ(compilations().by_step_size(), 1);
  EXPECT_EQ(compilations().by_step(0).name(), "1");
  EXPECT_EQ(compilations().by_line(0).cache_hits(), 19);
  EXPECT_EQ(ExitStatus(simulator_->MakeReport()), 0);
}

TEST_F(CompileLogTest, AnOptimizersLoopOverWeightsIsNoStormButGenerationIs) {
  simulator_->SetPhase(Phase::kOptimizer);
  for (int64_t size = 1; size < 10; ++size) Launch({"lerp_", {Half({size})}}, first_line_);
  EXPECT_EQ(compilations().storms_size(), 0);
  simulator_->SetPhase(Phase::kForward);
  for (int64_t size = 1; size < 10; ++size) Launch({"cat", {Half({size})}}, second_line_);
  EXPECT_EQ(compilations().storms_size(), 1);
}

TEST_F(CompileLogTest, GraphsCountAndBreaksDoNot) {
  using Kind = GraphCompilerEvent::Kind;
  simulator_->Record({Kind::kGraph, "model.py:1"});
  simulator_->Record({Kind::kGraphBreak, "model.py:2", "print"});
  simulator_->CompleteStep();
  simulator_->Record({Kind::kRecompile, "model.py:1", "size mismatch"});
  EXPECT_EQ(compilations().count(), 2);
  EXPECT_THAT(RenderText(simulator_->MakeReport()),
              HasSubstr("recompile at model.py:1 in step 2: size mismatch"));
}

}  // namespace
}  // namespace dryrun
