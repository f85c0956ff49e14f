// Ready operators, enough for a transformer layer. Describe any other one to Launch.
#pragma once

#include "tensor/tensor.h"

namespace dryrun {

// These broadcast as NumPy does, and give the wider dtype.
Tensor operator+(const Tensor& left, const Tensor& right);
Tensor operator*(const Tensor& left, const Tensor& right);

Tensor operator*(const Tensor& tensor, double factor);
Tensor operator>(const Tensor& tensor, double threshold);
Tensor operator<(const Tensor& tensor, double threshold);
Tensor Silu(const Tensor& tensor);
Tensor Cast(const Tensor& tensor, DType dtype);

// [..., m, k] by [k, n], or by [..., k, n] with the same leading dimensions.
Tensor MatMul(const Tensor& left, const Tensor& right);

// Along the last dimension.
Tensor Softmax(const Tensor& tensor);
Tensor RmsNorm(const Tensor& tensor, const Tensor& weight, double epsilon = 1e-6);

// Of all elements. On absent data, Any guesses false and All true, as checks of a healthy run go.
Tensor Sum(const Tensor& tensor);
Tensor Any(const Tensor& tensor);
Tensor All(const Tensor& tensor);

}  // namespace dryrun
