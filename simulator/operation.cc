#include "simulator/operation.h"

namespace dryrun {

void TensorSpec::SetStrides(absl::Span<const int64_t> given) {
  strides.assign(given.begin(), given.end());
  const size_t rank = shape.size();
  int64_t expected = 1;
  contiguous = true;
  for (size_t d = rank; d-- > 0; expected *= shape[d]) {
    contiguous &= shape[d] == 1 || strides[d] == expected;
  }
  contiguous |= expected == 0;
  const auto runs_along = [this](size_t inner, size_t outer) {
    return (strides[inner] == 1 || shape[inner] == 1) &&
           (strides[outer] >= shape[inner] || shape[outer] == 1);
  };
  matrix_layout = rank < 2 || runs_along(rank - 1, rank - 2) || runs_along(rank - 2, rank - 1);
}

}  // namespace dryrun
