#include <cmath>

#include "tests/cpp/dry_run_fixture.h"

namespace user {
namespace {

using ::testing::FloatEq;

Tensor TwoByThree() { return Tensor::FromValues({2, 3}, {1, 2, 3, 4, 5, 6}); }

std::vector<float> Floats(const Tensor& tensor) {
  const Values values = tensor.ToVector();
  return {values.begin(), values.end()};
}

// Small tensors have the same values with simulation on and off.
class TensorValues : public DryRun, public ::testing::WithParamInterface<const char*> {
 protected:
  TensorValues() { level_.Set(GetParam()); }
};
INSTANTIATE_TEST_SUITE_P(OffAndOn, TensorValues, ::testing::Values("", "1"));

TEST_P(TensorValues, Views) {
  const Tensor a = TwoByThree();
  EXPECT_EQ(a[-1][0].Item(), 4);
  EXPECT_THAT(a.Slice(1, 1, 3).ToVector(), ElementsAre(2, 3, 5, 6));
  EXPECT_THAT(a.Transpose(0, -1).Reshape({6}).ToVector(), ElementsAre(1, 4, 2, 5, 3, 6));
  EXPECT_THAT(a[1].Reshape({3, 1}).Expand({3, 2}).ToVector(), ElementsAre(4, 4, 5, 5, 6, 6));
  EXPECT_THAT(a.Slice(0, 1, 1).ToVector(), ElementsAre());
}

TEST_P(TensorValues, Operators) {
  const Tensor a = TwoByThree();
  EXPECT_THAT((a + a[0]).ToVector(), ElementsAre(2, 4, 6, 5, 7, 9));
  EXPECT_THAT((a.Slice(1, 0, 1) * a[0]).ToVector(), ElementsAre(1, 2, 3, 4, 8, 12));
  EXPECT_THAT(Cast(a * 0.5, DType::kInt64).ToVector(), ElementsAre(0, 1, 1, 2, 2, 3));
  EXPECT_THAT(MatMul(a, a.Transpose(0, 1)).ToVector(), ElementsAre(14, 32, 32, 77));
  EXPECT_THAT(MatMul(a.Reshape({2, 1, 3}), a.Reshape({2, 3, 1})).ToVector(), ElementsAre(14, 77));
  EXPECT_THAT(Floats(Softmax(Tensor::FromValues({2}, {0, std::log(3.0)}))),
              ElementsAre(FloatEq(0.25), FloatEq(0.75)));
  // The root of the mean of 1 and 49 is 5.
  EXPECT_THAT(Floats(RmsNorm(Tensor::FromValues({2}, {1, 7}), Tensor::Full({2}, 10), 0)),
              ElementsAre(FloatEq(2), FloatEq(14)));
  EXPECT_NEAR(Silu(Tensor::Ones({})).Item(), 0.7310586, 1e-6);
  EXPECT_EQ(static_cast<int>(Sum(a > 2)), 4);
  EXPECT_TRUE(static_cast<bool>(Any(a < 2)));
  EXPECT_FALSE(static_cast<bool>(All(a < 6)));
  EXPECT_EQ(Sum(a).knowledge(), Knowledge::kExact);
}

TEST_P(TensorValues, ErrorsNameTheOperation) {
  const Tensor a = TwoByThree();
  for (const auto& [misuse, error] : std::vector<std::pair<std::function<void()>, const char*>>{
           {[&] { a[2]; }, "operator[]: expected one of 2"},
           {[&] { a[0][0][0]; }, "operator[]"},
           {[&] { a.Slice(1, 2, 4); }, "Slice: expected a range within 3"},
           {[&] { a.Reshape({4}); }, "Reshape: cannot view [2, 3] as [4]"},
           {[&] { a.Reshape({-2, -3}); }, "Reshape"},
           {[&] { a.Expand({-1, 2, 3}); }, "Expand"},
           {[&] { a + a.Transpose(0, 1); }, "cannot view"},
           {[&] { MatMul(a, a); }, "MatMul: expected"},
           {[&] { RmsNorm(a, a); }, "RmsNorm: expected"},
           {[&] { a.Item(); }, "Item: expected one element"},
           {[] { Tensor::FromValues({2}, {1}); }, "FromValues: expected 2 values"},
           {[] { Tensor::Empty({-1}); }, "out of range"},
           {[] { Tensor::Empty({kGiB, kGiB, kGiB}); }, "out of range"}}) {
    EXPECT_THAT(misuse, ::testing::ThrowsMessage<StatusError>(HasSubstr(error)));
  }
}

TEST_F(DryRun, StorageLivesAsLongAsItsLastView) {
  std::optional<Tensor> view;
  {
    const Tensor whole = Tensor::Empty({1024, 16384}, DType::kBFloat16);
    view = whole.Transpose(0, 1)[3];
  }
  EXPECT_FALSE(view->is_contiguous());
  EXPECT_EQ(allocated(), 32 * kMiB + 512);
  view = Tensor::Empty({0});
  EXPECT_EQ(allocated(), 0);
  EXPECT_THAT(warnings_, ElementsAre());
}

TEST_F(DryRun, LargeTensorsAreNeverComputedAndGuessAHealthyRun) {
  const Tensor weight = Tensor::Parameter({65536, 65536}, DType::kFloat16);
  const Tensor product = MatMul(weight, weight);
  EXPECT_EQ(product.knowledge(), Knowledge::kAbsent);
  EXPECT_EQ((Sum(product) * 2).knowledge(), Knowledge::kGuessed);
  EXPECT_EQ((Sum(product) * 2).Item(), 2 * kTypicalValue);
  EXPECT_FALSE(static_cast<bool>(Any(product > 1e4)));
  EXPECT_TRUE(static_cast<bool>(All(product < 1e4)));
  EXPECT_EQ(report().ranks(0).peak().parameter_bytes(), 8 * kGiB + 512);
  EXPECT_TRUE(report().host_reads(0).guessed());
}

TEST_F(DryRun, AnyOperatorCanBeLaunched) {
  const Tensor output = Launch({.name = "mine", .output_shape = {2}, .guess = 7});
  EXPECT_THAT(output.ToVector(), ElementsAre(7, 7));
  EXPECT_THAT(report().operators().names_without_workspace_evidence(), ElementsAre("mine"));
}

TEST_F(DryRun, AWarningNamesTheUsersLine) {
  const Tensor a = Tensor::Empty({2, 2});
  const int line = __LINE__ + 1;
  for (int i = 0; i < 3; ++i) static_cast<void>(static_cast<bool>(a[0][0] > 0.5));
  EXPECT_THAT(warnings_,
              ElementsAre(AllOf(HasSubstr(absl::StrCat("tests/cpp/tensor_test.cc:", line, ": ")),
                                HasSubstr("gave true (a guess)"), HasSubstr("DRYRUN_MOCK(true"))));
  EXPECT_EQ(report().host_reads(0).count(), 3);
}

double ReadParameter(const Tensor& tensor) { return tensor.Item(); }

TEST_F(DryRun, TwoCallersOfOneHelperAreTwoStacks) {
  const Tensor one = Tensor::Ones({});
  EXPECT_EQ(ReadParameter(one), 1);
  EXPECT_EQ(ReadParameter(one), 1);
  ASSERT_THAT(warnings_, ElementsAre(HasSubstr("(exact)"), HasSubstr("(exact)")));
  EXPECT_EQ(report().host_reads(0).location(), report().host_reads(1).location());
}

TEST_F(DryRun, AReadDuringACaptureFails) {
  const Tensor one = Tensor::Ones({});
  ASSERT_OK(CurrentSimulator()->WithDevice(
      0, [](Device& device) { return device.BeginCapture(StreamId{1}, PoolId{1}); }));
  EXPECT_THROW(one.Item(), StatusError);
}

TEST_F(DryRun, OnlyADryRunGuesses) {
  level_.Set(nullptr);
  EXPECT_THROW(Tensor::Empty({}).Item(), StatusError);
  EXPECT_EQ(allocated(), 0);
}

}  // namespace
}  // namespace user
