// Outputs and temporaries of Ascend kernels that PyTorch's Meta kernels do not describe.
#include <c10/util/strides.h>

#include "bindings/torch/operators/recipe.h"

namespace dryrun::pytorch {
namespace {

// The "indices" are a bit mask with a row for each position in the window. We keep PyTorch's shape
// and dtype, so that programs can use them, over storage of the mask's size.
void SizePoolingMask(const Call& call, Layout& indices) {
  const std::vector<int64_t> window = call.arguments[1].toIntVector();
  const size_t rank = indices.sizes.size();
  const int64_t positions = indices.sizes[rank - 1] * indices.sizes[rank - 2];
  const int64_t planes = ElementCount(absl::MakeConstSpan(indices.sizes).first(rank - 2));
  const Bytes mask = planes * window.front() * window.back() * (CeilDiv(positions, 16) + 1) * 32;
  indices.storage_bytes = std::max(indices.storage_bytes, mask);
}

// Attention's dropout mask is not saved: backward rebuilds it from the seed.
void AddAttentionDropoutMask(const Call& call, Recipe& recipe) {
  if (call.op.Find(call.arguments, "keep_prob")->toDouble() >= 1) return;
  const at::Tensor& key = call.arguments[1].toTensor();
  const std::string& layout = call.op.Find(call.arguments, "input_layout")->toStringRef();
  const c10::IValue* saved = call.op.Find(call.arguments, "softmax_max");
  // The statistics have 8 entries for each batch, head and query.
  const int64_t rows = saved != nullptr && saved->isTensor()
                           ? saved->toTensor().numel() / 8
                           : ElementCount(recipe.results[1].layouts[0].sizes) / 8;
  const int64_t keys = key.size(layout == "TND" ? 0 : static_cast<int64_t>(layout.find('S')));
  const Bytes bytes = RoundUp(rows * keys, 128) / 8;
  recipe.side_stream_scratch = Layout{{bytes}, {1}, c10::kByte, bytes};
}

}  // namespace

void AdjustForAscend(const Call& call, Recipe& recipe) {
  const std::string& name = call.op.name;
  if (!recipe.results.empty() && recipe.results[0].argument >= 0) return;
  if (name == "max_pool2d_with_indices") {
    SizePoolingMask(call, recipe.results[1].layouts[0]);
  } else if (name == "convolution_backward") {
    // In all 53 layers of the ResNet trace, the weight gradient is the second of two such buffers.
    recipe.results[1].staged = true;
  } else if (name == "_npu_dropout") {
    recipe.results[1].on_side_stream = true;
  } else if (name.starts_with("npu_fusion_attention")) {
    AddAttentionDropoutMask(call, recipe);
  } else if (name == "matmul") {
    Layout& product = recipe.results[0].layouts[0];
    const c10::DimVector strides = c10::contiguous_strides(product.sizes);
    product.strides.assign(strides.begin(), strides.end());
  } else if (name == "convolution" && GetSimulator().internal_formats()) {
    Layout& output = recipe.results[0].layouts[0];
    if (output.dtype == c10::kHalf && output.sizes.size() == 4) output.SetFormat(Format::kNC1HWC0);
  }
}

}  // namespace dryrun::pytorch
