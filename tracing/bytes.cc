#include "tracing/bytes.h"

#include <cmath>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"

namespace dryrun {
namespace {

std::optional<double> UnitSize(absl::string_view unit) {
  if (unit.empty() || unit == "b") return 1;
  const size_t prefix = absl::string_view("kmgt").find(unit.front());
  if (prefix == absl::string_view::npos) return std::nullopt;
  unit.remove_prefix(1);
  if (unit == "b") return std::pow(1000, prefix + 1);
  if (unit.empty() || unit == "i" || unit == "ib") return std::pow(1024, prefix + 1);
  return std::nullopt;
}

}  // namespace

std::string FormatBytes(Bytes bytes) {
  const auto in_units = [bytes](Bytes unit) {
    return static_cast<double>(bytes) / static_cast<double>(unit);
  };
  if (bytes <= kKiB) return absl::StrFormat("%d bytes", bytes);
  if (bytes <= kMiB) return absl::StrFormat("%.2f KiB", in_units(kKiB));
  if (bytes <= kGiB) return absl::StrFormat("%.2f MiB", in_units(kMiB));
  return absl::StrFormat("%.2f GiB", in_units(kGiB));
}

absl::StatusOr<Bytes> ParseBytes(absl::string_view text) {
  const std::string lower = absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  const size_t digits = std::min(lower.find_first_not_of("0123456789."), lower.size());
  const std::optional<double> unit = UnitSize(absl::StripAsciiWhitespace(lower.substr(digits)));
  double number = 0;
  if (!unit || !absl::SimpleAtod(lower.substr(0, digits), &number) || number * *unit >= 0x1p62) {
    return absl::InvalidArgumentError(
        absl::StrFormat("'%s' is not a size; write it like 56GiB, 56GB or 512MiB", text));
  }
  return std::llround(number * *unit);
}

}  // namespace dryrun
