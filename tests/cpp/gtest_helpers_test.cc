// testing/gtest.h, used as docs/ci.md shows it.
#include "gtest/gtest-spi.h"
#include "tensor/operators.h"
#include "testing/gtest.h"

namespace gtest_user {

using dryrun::Tensor;
using ::testing::Not;

class LayerTest : public dryrun::DryRunTest {};

TEST_F(LayerTest, StaysSmall) {
  const Tensor weight = Tensor::Parameter({4096, 4096});
  const Tensor output = MatMul(Tensor::Empty({16, 4096}), weight);
  EXPECT_THAT(report(), dryrun::FitsBudget("128MiB"));
  EXPECT_THAT(report(), dryrun::CompilesAtMost(0));
  EXPECT_THAT(report(), dryrun::MakesNoGuess());
}

TEST_F(LayerTest, StartsFromACleanCard) {
  EXPECT_THAT(report(), dryrun::FitsBudget(0));
  const Tensor weight = Tensor::Parameter({4096, 4096});
  EXPECT_THAT(report(), dryrun::FitsBudget("66 MiB"));
  EXPECT_NONFATAL_FAILURE(EXPECT_THAT(report(), dryrun::FitsBudget("65m")), "reserves 66.00 MiB");
}

class OldCardTest : public dryrun::DryRunTest {
 protected:
  OldCardTest() : DryRunTest({.device = "910a"}) {}
};

TEST_F(OldCardTest, EachShapeCompiles) {
  for (const int64_t length : {8, 16, 8}) Silu(Tensor::Empty({length}));
  EXPECT_THAT(report(), dryrun::CompilesAtMost(2));
  EXPECT_THAT(report(), Not(dryrun::CompilesAtMost(1)));
}

TEST(DryRunTestTest, ATestThatReadAGuessIsNoPlainPass) {
  struct Guessing : dryrun::DryRunTest {
    void TestBody() override {
      Sum(Tensor::Empty({4096, 4096})).Item();
      EXPECT_THAT(report(), Not(dryrun::MakesNoGuess()));
    }
  };
  ::testing::TestPartResultArray results;
  {
    const ::testing::ScopedFakeTestPartResultReporter intercept(&results);
    Guessing().TestBody();
  }
  ASSERT_EQ(results.size(), 1);
  EXPECT_TRUE(results.GetTestPartResult(0).skipped());
  EXPECT_THAT(results.GetTestPartResult(0).message(), ::testing::HasSubstr("GUESSED"));
  EXPECT_EQ(dryrun::CurrentSimulator(), nullptr);
}

}  // namespace gtest_user
