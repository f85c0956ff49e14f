// One full-size Llama layer on the tensor proxy, with a value check that Mock settles.
#include <cmath>
#include <iostream>

#include "tensor/mock.h"
#include "tensor/operators.h"
#include "tracing/report.h"
#include "tracing/status.h"

namespace {

using dryrun::Tensor;

constexpr int64_t kTokens = 2048;
constexpr int64_t kHeads = 32;
constexpr int64_t kHeadSize = 128;
constexpr int64_t kHidden = kHeads * kHeadSize;
constexpr int64_t kInner = 14336;
constexpr dryrun::DType kDType = dryrun::DType::kBFloat16;

class Layer {
 public:
  Tensor Forward(const Tensor& input) const {
    const Tensor hidden = input + Attend(RmsNorm(input, attention_norm_));
    const Tensor normed = RmsNorm(hidden, mlp_norm_);
    const Tensor gate = Silu(MatMul(normed, gate_));
    return hidden + MatMul(gate * MatMul(normed, up_), down_);
  }

 private:
  Tensor Attend(const Tensor& input) const {
    const auto heads = [&input](const Tensor& weight) {
      return MatMul(input, weight).Reshape({kTokens, kHeads, kHeadSize}).Transpose(0, 1);
    };
    const Tensor query = heads(query_) * (1 / std::sqrt(kHeadSize));
    const Tensor odds = Softmax(MatMul(query, heads(key_).Transpose(1, 2)));
    return MatMul(MatMul(odds, heads(value_)).Transpose(0, 1).Reshape({kTokens, kHidden}), output_);
  }

  Tensor attention_norm_ = Tensor::Parameter({kHidden}, kDType);
  Tensor query_ = Tensor::Parameter({kHidden, kHidden}, kDType);
  Tensor key_ = Tensor::Parameter({kHidden, kHidden}, kDType);
  Tensor value_ = Tensor::Parameter({kHidden, kHidden}, kDType);
  Tensor output_ = Tensor::Parameter({kHidden, kHidden}, kDType);
  Tensor mlp_norm_ = Tensor::Parameter({kHidden}, kDType);
  Tensor gate_ = Tensor::Parameter({kHidden, kInner}, kDType);
  Tensor up_ = Tensor::Parameter({kHidden, kInner}, kDType);
  Tensor down_ = Tensor::Parameter({kInner, kHidden}, kDType);
};

}  // namespace

int main() {
  dryrun::ThrowIfError(dryrun::SetSimulation({.device = "910b3"}));
  const Layer layer;
  const Tensor output = layer.Forward(Tensor::Empty({kTokens, kHidden}, kDType));
  if (dryrun::Mock(false, output[0][0] > 1e4)) std::cout << "the activations exploded\n";
  // Without Mock, this read warns and is guessed.
  std::cout << "sum: " << Sum(output).Item() << "\n";
  const dryrun::Report report = dryrun::CurrentSimulator()->MakeReport();
  std::cerr << dryrun::RenderText(report);
  return dryrun::ExitStatus(report);
}
