// What an operator call costs on one card, and whether the card takes it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "simulator/operation.h"
#include "simulator/timeline.h"

namespace dryrun {

struct PortabilityIssue {
  std::string kind;
  std::string message;
  Bytes bytes = 0;
  // A real card raises an error.
  bool refused = false;
};

// How far a workspace's size can be trusted.
enum class Evidence : uint8_t {
  kExact,         // a recording from a real card confirms the rule for such a call
  kRead,          // the rule was read from the kernel's source
  kExtrapolated,  // it was recorded for other shapes or chips, or is an outline
  kUnknown,       // there is no rule
};

enum class ResultLayout : uint8_t { kKept, kContiguous, kChannelsLast };

// Where one of the card's results differs from what PyTorch describes.
struct ResultChange {
  size_t index = 0;
  std::optional<Shape> shape;
  std::optional<std::string> dtype;
  std::optional<Format> format;
  bool on_side_stream = false;
  // The kernel writes a temporary of the same size, and the result is a copy of that.
  bool staged = false;
};

// An embedding's work.
struct Lookup {
  int64_t table_rows = 0;
  int64_t tokens = 0;
  int64_t table_width = 0;
};

// Made once for each distinct Operation by Card::Prepare, and launched many times.
struct Kernel {
  // Without its arguments.
  Operation operation;
  // Equal for two kernels that one compilation would serve.
  uint64_t signature = 0;
  // The most scratch memory that it holds.
  Bytes workspace = 0;
  bool has_workspace_evidence = false;
  bool uses_blas = false;
  // Has no prebuilt binary for these inputs.
  bool legacy = false;
  bool legacy_if_internal_formats = false;
  bool runs_on_host = false;
  Seconds duration = 0;
  // The first refusal among the issues, as an error.
  absl::Status support;
  std::vector<PortabilityIssue> issues;

  Evidence evidence = Evidence::kUnknown;
  // If not empty, the workspace is these requests. A negative one frees the latest of its size.
  std::vector<Bytes> requests;
  Bytes side_stream_bytes = 0;
  // Of its inputs and outputs together.
  Bytes tensor_bytes = 0;
  ResultLayout layout = ResultLayout::kKept;
  std::vector<ResultChange> result_changes;
  // Why one of its record's rules could not be applied.
  std::string rule_error;

  Activity activity = Activity::kComputing;
  double multiply_adds = 0;
  double bytes_moved = 0;
  // If above 0, the duration where the program allows TF32 for its kind of kernel.
  Seconds tf32_duration = 0;
  bool is_convolution = false;
  Lookup lookup;
};

}  // namespace dryrun
