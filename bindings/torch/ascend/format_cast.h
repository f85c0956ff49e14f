// torch_npu's casts between storage formats.
#pragma once

#include "bindings/torch/prelude.h"

namespace dryrun::pytorch {

// Returns `tensor` itself unless its storage must change. Both copies are alive at the peak.
at::Tensor FormatCast(const at::Tensor& tensor, int64_t format_id);

}  // namespace dryrun::pytorch
