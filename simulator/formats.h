// Ascend's storage formats. The internal ones tile a tensor into blocks of 16 and pad the edges,
// which changes its storage and leaves its logical shape alone.
#pragma once

#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace dryrun {

using Shape = absl::InlinedVector<int64_t, 6>;

// Numbered as CANN's aclFormat.
enum class Format : int8_t {
  kNCHW = 0,
  kNHWC = 1,
  kND = 2,
  kNC1HWC0 = 3,
  kFractalZ = 4,
  kNDHWC = 27,
  kFractalNZ = 29,
  kNCDHW = 30,
  kNDC1HWC0 = 32,
  kFractalZ3D = 33,
  kFractalNZ16 = 50,
  kFractalNZ32 = 51,
  kFractalNZ2 = 52,
  kFractalNZ4 = 53,
};

int64_t ElementCount(absl::Span<const int64_t> shape);

absl::StatusOr<Format> FormatFromId(int64_t id);
bool IsInternal(Format format);
bool IsFractalNZ(Format format);

// The format of a tensor that was never cast.
Format BaseFormat(size_t rank);

// Fails if the format does not exist for the shape's rank.
absl::StatusOr<Shape> StorageShape(Format format, absl::Span<const int64_t> shape,
                                   int element_bytes);

}  // namespace dryrun
