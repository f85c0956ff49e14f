#include "bindings/torch/ascend/format_cast.h"

#include <c10/util/strides.h>

#include "bindings/torch/operators/operator.h"
#include "bindings/torch/values/contents.h"

namespace dryrun::pytorch {

at::Tensor FormatCast(const at::Tensor& tensor, int64_t format_id) {
  TORCH_CHECK(OnCard(tensor), "npu_format_cast: expected a tensor on the NPU, but it is on ",
              tensor.device());
  const absl::StatusOr<Format> wanted = FormatFromId(format_id);
  Check(wanted.status());
  Format format = *wanted;
  if (IsInternal(format) && !GetSimulator().internal_formats()) {
    TORCH_WARN_ONCE(
        "Cannot create tensor with internal format while allow_internal_format=False, tensor will "
        "be created with base format.");
    format = IsFractalNZ(format) ? Format::kND : BaseFormat(tensor.dim());
  }
  if (IsFractalNZ(format) && tensor.dim() < 2) format = Format::kND;
  Buffer* buffer = BufferOf(tensor);
  if (buffer == nullptr || format == FormatOf(tensor)) return tensor;
  Layout layout = Layout::Like(tensor);
  // A tensor of any rank may be called NHWC.
  if (format != Format::kNHWC || IsInternal(FormatOf(tensor))) layout.SetFormat(format);
  if (!IsInternal(format) && !IsInternal(FormatOf(tensor))) {
    buffer->format = format;
    return tensor;
  }
  const c10::DimVector strides = c10::contiguous_strides(layout.sizes);
  layout.strides.assign(strides.begin(), strides.end());
  at::Tensor result = NewTensor(layout, CurrentContext(tensor.device().index()));
  LaunchWithoutRecipe("npu_format_cast", {tensor}, {result});
  const ContentsLock lock;
  if (KnowledgeOf(tensor) != Knowledge::kAbsent && IsSmall(tensor)) {
    Store(result, HostView(tensor), KnowledgeOf(tensor));
  } else {
    Forget(result);
  }
  return result;
}

}  // namespace dryrun::pytorch
