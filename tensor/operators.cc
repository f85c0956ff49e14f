#include "tensor/operators.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tracing/status.h"

namespace dryrun {
namespace {

using Inputs = std::vector<Values>;

Tensor Map(const char* name, const Tensor& tensor, DType dtype,
           const std::function<double(double)>& function,
           std::optional<double> compared_with = {}) {
  const auto compute = [&function](const Inputs& inputs) {
    Values values = inputs[0];
    std::ranges::transform(values, values.begin(), function);
    return values;
  };
  return Launch({name, {tensor}, tensor.shape(), dtype, compute, "", {}, compared_with});
}

// The values of a tensor of shape `from`, repeated to fill `to`.
Values Broadcast(const Values& values, const Shape& from, const Shape& to) {
  Values result(ElementCount(to));
  for (int64_t i = 0; i < std::ssize(result); ++i) {
    int64_t at = 0;
    int64_t stride = 1;
    int64_t rest = i;
    for (auto size = from.rbegin(), full = to.rbegin(); size != from.rend(); ++size, ++full) {
      at += rest % *full % *size * stride;
      stride *= *size;
      rest /= *full;
    }
    result[i] = values[at];
  }
  return result;
}

Tensor Combine(const char* name, const Tensor& left, const Tensor& right,
               const std::function<double(double, double)>& function) {
  Shape shape = left.rank() > right.rank() ? left.shape() : right.shape();
  const Shape& shorter = left.rank() > right.rank() ? right.shape() : left.shape();
  for (size_t d = 0; d < shorter.size(); ++d) {
    int64_t& size = shape[d + shape.size() - shorter.size()];
    if (size == 1) size = shorter[d];
  }
  // Expand throws unless the shapes broadcast.
  const DType dtype = std::max(left.Expand(shape).dtype(), right.Expand(shape).dtype());
  return Launch({name, {left, right}, shape, dtype, [&](const Inputs& inputs) {
                   Values values = Broadcast(inputs[0], left.shape(), shape);
                   std::ranges::transform(values, Broadcast(inputs[1], right.shape(), shape),
                                          values.begin(), function);
                   return values;
                 }});
}

Values MapRows(Values values, int64_t length,
               const std::function<void(std::span<double>)>& change) {
  for (int64_t start = 0; start < std::ssize(values); start += length) {
    change(std::span(values).subspan(start, length));
  }
  return values;
}

void Require(bool condition, absl::string_view expected, const Tensor& left, const Tensor& right) {
  if (condition) return;
  throw StatusError(absl::InvalidArgumentError(
      absl::StrCat(expected, ", but got [", absl::StrJoin(left.shape(), ", "), "] and [",
                   absl::StrJoin(right.shape(), ", "), "]")));
}

}  // namespace

Tensor operator+(const Tensor& left, const Tensor& right) {
  return Combine("add", left, right, std::plus());
}

Tensor operator*(const Tensor& left, const Tensor& right) {
  return Combine("mul", left, right, std::multiplies());
}

Tensor operator*(const Tensor& tensor, double factor) {
  const DType dtype = tensor.dtype() <= DType::kInt64 ? DType::kFloat32 : tensor.dtype();
  return Map("mul", tensor, dtype, [factor](double x) { return x * factor; });
}

Tensor operator>(const Tensor& tensor, double threshold) {
  return Map(
      "gt", tensor, DType::kBool, [threshold](double x) { return x > threshold; }, threshold);
}

Tensor operator<(const Tensor& tensor, double threshold) {
  return Map(
      "lt", tensor, DType::kBool, [threshold](double x) { return x < threshold; }, threshold);
}

Tensor Silu(const Tensor& tensor) {
  return Map("silu", tensor, tensor.dtype(), [](double x) { return x / (1 + std::exp(-x)); });
}

Tensor Cast(const Tensor& tensor, DType dtype) {
  return Map("copy_", tensor, dtype, std::identity());
}

Tensor MatMul(const Tensor& left, const Tensor& right) {
  const Shape& a = left.shape();
  const Shape& b = right.shape();
  Require(a.size() >= 2 && b.size() >= 2 && a.back() == b[b.size() - 2] &&
              (b.size() == 2 || std::equal(a.begin(), a.end() - 2, b.begin(), b.end() - 2)),
          "MatMul: expected [..., m, k] and [..., k, n]", left, right);
  Shape shape = a;
  shape.back() = b.back();
  return Launch({"matmul", {left, right}, shape, left.dtype(), [&](const Inputs& inputs) {
                   const int64_t m = a[a.size() - 2];
                   const int64_t k = a.back();
                   const int64_t n = b.back();
                   Values values(ElementCount(shape));
                   for (int64_t i = 0; i < std::ssize(values); ++i) {
                     const int64_t batch = b.size() == 2 ? 0 : i / (m * n);
                     for (int64_t j = 0; j < k; ++j) {
                       values[i] +=
                           inputs[0][i / n * k + j] * inputs[1][(batch * k + j) * n + i % n];
                     }
                   }
                   return values;
                 }});
}

Tensor Softmax(const Tensor& tensor) {
  const int64_t length = tensor.rank() == 0 ? 1 : tensor.shape().back();
  return Launch({"_softmax", {tensor}, tensor.shape(), tensor.dtype(), [&](const Inputs& inputs) {
                   return MapRows(inputs[0], length, [](std::span<double> row) {
                     const double largest = std::ranges::max(row);
                     double total = 0;
                     for (double& x : row) total += x = std::exp(x - largest);
                     for (double& x : row) x /= total;
                   });
                 }});
}

Tensor RmsNorm(const Tensor& tensor, const Tensor& weight, double epsilon) {
  Require(tensor.rank() > 0 && weight.shape() == Shape{tensor.shape().back()},
          "RmsNorm: expected [..., n] and [n]", tensor, weight);
  return Launch(
      {"npu_rms_norm", {tensor, weight}, tensor.shape(), tensor.dtype(), [&](const Inputs& inputs) {
         return MapRows(inputs[0], weight.elements(), [&](std::span<double> row) {
           const double squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
           const double scale = 1 / std::sqrt(squares / static_cast<double>(row.size()) + epsilon);
           for (size_t i = 0; i < row.size(); ++i) row[i] *= scale * inputs[1][i];
         });
       }});
}

Tensor Sum(const Tensor& tensor) {
  return Launch(
      {"sum", {tensor}, {}, std::max(tensor.dtype(), DType::kInt64), [](const Inputs& in) {
         return Values{std::reduce(in[0].begin(), in[0].end())};
       }});
}

Tensor Any(const Tensor& tensor) {
  const auto compute = [](const Inputs& in) {
    return Values{std::ranges::count(in[0], 0.0) < std::ssize(in[0]) ? 1.0 : 0.0};
  };
  return Launch({"any", {tensor}, {}, DType::kBool, compute});
}

Tensor All(const Tensor& tensor) {
  const auto compute = [](const Inputs& in) {
    return Values{std::ranges::count(in[0], 0.0) == 0 ? 1.0 : 0.0};
  };
  return Launch({"all", {tensor}, {}, DType::kBool, compute});
}

}  // namespace dryrun
