#include "simulator/formats.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "tracing/bytes.h"

namespace dryrun {
namespace {

constexpr int64_t kTile = 16;

int64_t Tiles(int64_t size) { return CeilDiv(size, kTile); }

// A rank below 4 is placed after the batch dimension.
Shape AsNCHW(absl::Span<const int64_t> shape) {
  Shape result(4, 1);
  std::ranges::copy(shape, result.begin() + (shape.size() < 4 ? 1 : 0));
  return result;
}

int64_t InnerTile(Format format, int element_bytes) {
  switch (format) {
    case Format::kFractalNZ16:
      return 16;
    case Format::kFractalNZ32:
      return 32;
    case Format::kFractalNZ2:
      return 2;
    case Format::kFractalNZ4:
      return 4;
    default:
      return 32 / std::min(element_bytes, 2);
  }
}

}  // namespace

int64_t ElementCount(absl::Span<const int64_t> shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

absl::StatusOr<Format> FormatFromId(int64_t id) {
  for (const int64_t known : {0, 1, 2, 3, 4, 27, 29, 30, 32, 33, 50, 51, 52, 53}) {
    if (id == known) return static_cast<Format>(id);
  }
  return absl::InvalidArgumentError(absl::StrCat("format ", id, " has no known storage shape"));
}

bool IsFractalNZ(Format format) {
  return format == Format::kFractalNZ || format >= Format::kFractalNZ16;
}

bool IsInternal(Format format) {
  return IsFractalNZ(format) || format == Format::kNC1HWC0 || format == Format::kFractalZ ||
         format == Format::kNDC1HWC0 || format == Format::kFractalZ3D;
}

Format BaseFormat(size_t rank) {
  if (rank == 4) return Format::kNCHW;
  return rank == 5 ? Format::kNCDHW : Format::kND;
}

absl::StatusOr<Shape> StorageShape(Format format, absl::Span<const int64_t> shape,
                                   int element_bytes) {
  const size_t rank = shape.size();
  const auto wrong_rank = [&](absl::string_view expected) {
    return absl::InvalidArgumentError(absl::StrCat("format ", static_cast<int>(format), " needs ",
                                                   expected, " dimensions, but got ", rank));
  };
  if (IsFractalNZ(format) && rank >= 2) {
    const int64_t inner = InnerTile(format, element_bytes);
    Shape result(shape.begin(), shape.end() - 2);
    result.insert(result.end(),
                  {CeilDiv(shape[rank - 1], inner), Tiles(shape[rank - 2]), kTile, inner});
    return result;
  }
  if (format == Format::kNC1HWC0 || format == Format::kFractalZ) {
    if (rank > 4) return wrong_rank("at most 4");
    const Shape s = AsNCHW(shape);
    if (format == Format::kNC1HWC0) return Shape{s[0], Tiles(s[1]), s[2], s[3], kTile};
    return Shape{Tiles(s[1]) * s[2] * s[3], Tiles(s[0]), kTile, kTile};
  }
  if (format == Format::kNHWC && rank != 4) return wrong_rank("4");
  if (format == Format::kNDC1HWC0 || format == Format::kFractalZ3D || format == Format::kNDHWC ||
      format == Format::kNCDHW) {
    if (rank != 5) return wrong_rank("5");
    const absl::Span<const int64_t> s = shape;
    if (format == Format::kNDHWC) return Shape{s[0], s[2], s[3], s[4], s[1]};
    if (format == Format::kNDC1HWC0) return Shape{s[0], s[2], Tiles(s[1]), s[3], s[4], kTile};
    if (format == Format::kFractalZ3D) {
      return Shape{s[2] * Tiles(s[1]) * s[3] * s[4], Tiles(s[0]), kTile, kTile};
    }
  }
  return Shape(shape.begin(), shape.end());
}

}  // namespace dryrun
