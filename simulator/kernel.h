// An operator call without its data, and what it costs on one card.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "simulator/formats.h"
#include "simulator/timeline.h"
#include "tracing/bytes.h"

namespace dryrun {

struct TensorSpec {
  Shape shape;
  // As PyTorch spells it: "bfloat16", "int64".
  std::string dtype;
  // 0 stands for an optional tensor that is absent.
  int element_bytes = 0;
  bool contiguous = true;
  Format format = Format::kND;
  // Its last two dimensions are a row- or column-major matrix, as BLAS can read it.
  bool matrix_layout = true;

  int64_t elements() const { return element_bytes == 0 ? 0 : ElementCount(shape); }
  Bytes bytes() const { return elements() * element_bytes; }
};

struct Operation {
  // PyTorch's name where there is one, without "aten::" and the overload.
  std::string name;
  std::vector<TensorSpec> inputs;
  std::vector<TensorSpec> outputs;
  // Every other argument that a compiler would specialise on.
  std::string attributes;
  // Attention that skips the scores above the diagonal.
  bool causal = false;
};

struct PortabilityIssue {
  std::string kind;
  std::string message;
  Bytes bytes = 0;
};

// Made once for each distinct Operation by Card::Prepare, and launched many times.
struct Kernel {
  Operation operation;
  // Equal for two kernels that one compilation would serve.
  uint64_t signature = 0;
  Bytes workspace = 0;
  bool has_workspace_evidence = false;
  bool uses_blas = false;
  // Has no prebuilt binary for these inputs.
  bool legacy = false;
  bool legacy_if_internal_formats = false;
  bool runs_on_host = false;
  Seconds duration = 0;
  absl::Status support;
  std::vector<PortabilityIssue> issues;
};

}  // namespace dryrun
