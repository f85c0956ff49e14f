// What the peak is made of.
#include "tests/cpp/support.h"

namespace dryrun {
namespace {

class LedgerTest : public ::testing::Test {
 protected:
  Allocation* Hold(Bytes kib, const Context& context = {}) {
    return simulator_->Allocate(Unpadded(kib * kKiB), context).value();
  }
  Peak peak() { return simulator_->MakeReport().ranks(0).peak(); }
  // Parameters, gradients, optimizer state, activations, temporaries.
  std::vector<Bytes> KiBByCategory() {
    const Peak p = peak();
    return {p.parameter_bytes() / kKiB, p.gradient_bytes() / kKiB, p.optimizer_state_bytes() / kKiB,
            p.activation_bytes() / kKiB, p.temporary_bytes() / kKiB};
  }

  std::shared_ptr<Simulator> simulator_ = MakeSimulator();
};

TEST_F(LedgerTest, CategoriesFollowFromLifetimes) {
  Hold(1, {.site = {.converting_weights = true}});
  simulator_->SetPhase(Phase::kOptimizer);
  Hold(2);
  simulator_->CompleteStep();
  simulator_->SetPhase(Phase::kForward);
  Allocation* saved = Hold(4);
  simulator_->SetPhase(Phase::kBackward);
  Hold(8);
  simulator_->Free(Hold(16, At("loss.py", 7)));
  simulator_->Free(saved);
  Hold(1);  // after the peak
  EXPECT_THAT(KiBByCategory(), ElementsAre(1, 8, 2, 4, 16));
  EXPECT_EQ(peak().step(), 2);
  EXPECT_EQ(peak().phase(), "backward");
  EXPECT_EQ(peak().location(), "loss.py:7");
  EXPECT_EQ(peak().fragmentation_bytes(), 2 * kMiB - 31 * kKiB);
}

TEST_F(LedgerTest, ForwardScratchIsATemporaryOnlyOnceBackwardFollows) {
  Hold(1);
  simulator_->Free(Hold(2));
  EXPECT_THAT(KiBByCategory(), ElementsAre(0, 0, 0, 3, 0));
  simulator_->SetPhase(Phase::kBackward);
  EXPECT_THAT(KiBByCategory(), ElementsAre(0, 0, 0, 1, 2));
  EXPECT_EQ(peak().phase(), "forward");
}

TEST_F(LedgerTest, ATagOverridesTheLifetime) {
  simulator_->Tag(Hold(1), Category::kParameter);
  simulator_->Free(Hold(2, {.category = Category::kActivation}));
  simulator_->SetPhase(Phase::kBackward);
  EXPECT_THAT(KiBByCategory(), ElementsAre(1, 0, 0, 2, 0));
}

TEST_F(LedgerTest, AnEarlierPeakIsForgotten) {
  simulator_->Free(Hold(4, {.category = Category::kGradient}));
  Hold(8);
  EXPECT_THAT(KiBByCategory(), ElementsAre(0, 0, 0, 8, 0));
}

TEST_F(LedgerTest, RepeatedLayersAndLinesAddUp) {
  for (const auto& [scope, line, kib] :
       {std::tuple("head", 9, 3), {"layers.0.fc1", 5, 2}, {"layers.11.fc1", 5, 2}}) {
    Context context = At("model.py", line);
    context.site.scope = InternScope(scope);
    Hold(kib, context);
  }
  ASSERT_EQ(peak().modules_size(), 2);
  EXPECT_EQ(peak().modules(0).name(), "layers.*.fc1");
  EXPECT_EQ(peak().modules(0).bytes(), 4 * kKiB);
  EXPECT_EQ(peak().lines(0).name(), "model.py:5");
  EXPECT_EQ(peak().lines(1).bytes(), 3 * kKiB);
}

}  // namespace
}  // namespace dryrun
