// aten operators that torch_npu replaces as a whole, with other kernels and other saved tensors.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/empty_like_native.h>
#include <ATen/ops/matmul_backward.h>
#include <ATen/ops/norm_except_dim.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros_like.h>

#include "bindings/torch/install.h"
#include "bindings/torch/operators/operation.h"
#include "simulator/session.h"

namespace dryrun::pytorch {
namespace {

// Calls an operator of the npu namespace with its leading arguments and some named ones.
torch::jit::Stack CallNpu(const c10::OperatorHandle& handle, torch::jit::Stack stack,
                          const std::unordered_map<std::string, c10::IValue>& named = {}) {
  const std::vector<c10::Argument>& declared = handle.schema().arguments();
  for (size_t i = stack.size(); i < declared.size(); ++i) {
    const auto given = named.find(declared[i].name());
    stack.push_back(given != named.end() ? given->second
                                         : declared[i].default_value().value_or(c10::IValue()));
  }
  handle.callBoxed(stack);
  return stack;
}

// matmul is one kernel that saves its inputs as given. Its backward makes the right gradient first.
std::tuple<at::Tensor, at::Tensor> MatmulBackward(const at::Tensor& gradient,
                                                  const at::Tensor& self, const at::Tensor& other,
                                                  std::array<bool, 2> wanted) {
  if (!gradient.defined()) return {};
  at::Tensor grad = other.dim() == 1 ? gradient.unsqueeze(-1) : gradient;
  if (self.dim() == 1) grad = grad.unsqueeze(-2);
  const at::Tensor left = self.dim() == 1 ? self.unsqueeze(0) : self;
  const at::Tensor right = other.dim() == 1 ? other.unsqueeze(-1) : other;
  at::Tensor other_gradient;
  if (wanted[1]) {
    other_gradient = right.dim() == 2
                         ? left.flatten(0, -2).t().matmul(grad.flatten(0, -2)).view(other.sizes())
                         : left.mT().matmul(grad);
  }
  at::Tensor self_gradient;
  if (wanted[0] && left.dim() == 2 && right.dim() > 2) {
    self_gradient =
        grad.movedim(-2, 0).flatten(1).matmul(right.mT().flatten(0, -2)).view(self.sizes());
  } else if (wanted[0]) {
    self_gradient = grad.matmul(right.mT());
    if (self.dim() == 1) self_gradient = self_gradient.squeeze(-2);
  }
  return {self_gradient, other_gradient};
}

// Only a second derivative needs the parts. Otherwise DTensor must see the operator whole.
std::tuple<at::Tensor, at::Tensor> RecordedMatmulBackward(const at::Tensor& gradient,
                                                          const at::Tensor& self,
                                                          const at::Tensor& other,
                                                          std::array<bool, 2> wanted) {
  if (c10::GradMode::is_enabled()) return MatmulBackward(gradient, self, other, wanted);
  const at::AutoDispatchBelowAutograd below;
  return at::matmul_backward(gradient, self, other, wanted);
}

// The mask has one bit for each element.
std::tuple<at::Tensor, at::Tensor> Dropout(const at::Tensor& input, double probability,
                                           std::optional<bool> train) {
  if (!train.value_or(true))
    return {input.clone(), at::ones(input.sizes(), input.options().dtype(c10::kBool))};
  static const c10::OperatorHandle handle = FindOperator("npu::_npu_dropout");
  const torch::jit::Stack results = CallNpu(handle, {input, probability});
  return {results[0].toTensor(), results[1].toTensor()};
}

// Why attention cannot use the fused kernel, or null if it can.
const char* WhyNotFused(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                        const std::optional<at::Tensor>& mask) {
  if (!GetSimulator().card().has_fused_attention()) return "the card has no fused attention";
  if (query.dim() != 4 || key.dim() != 4 || value.dim() != 4) return "its inputs are not 4-D";
  const c10::ScalarType dtype = query.scalar_type();
  const bool aligned = query.sym_size(3) % 4 == 0 && value.sym_size(3) % 4 == 0;
  if (dtype != c10::kHalf && dtype != c10::kBFloat16 && !(dtype == c10::kFloat && aligned)) {
    return "the fused kernel does not take its dtype with this head size";
  }
  if (query.sym_size(1) > 2048 || query.sym_size(3) > 512 || key.sym_size(1) == 0 ||
      query.sym_size(1) % key.sym_size(1) != 0) {
    return "the fused kernel does not take its head count or head size";
  }
  if (mask && mask->scalar_type() != c10::kBool) return "its mask is a float mask, not a bool mask";
  return nullptr;
}

// The kernel wants True for masked out, and one of four shapes.
std::optional<at::Tensor> FusedMask(const at::Tensor& query, const at::Tensor& key,
                                    const std::optional<at::Tensor>& mask, bool is_causal) {
  if (is_causal) {
    TORCH_CHECK(!mask, "The attn_mask should be none when is_causal is true");
    constexpr int64_t kSide = 2048;
    // Left unknown: nothing reads it.
    return query.new_empty({kSide, kSide}, c10::kBool).triu(1);
  }
  if (!mask) return std::nullopt;
  const c10::SymDimVector full = {query.sym_size(0), query.sym_size(1), query.sym_size(2),
                                  key.sym_size(2)};
  const at::Tensor expanded = mask->expand_symint(full);
  const bool square =
      mask->dim() >= 2 && mask->sym_size(-2) == full[2] && mask->sym_size(-1) == full[3];
  const bool accepted =
      square && (mask->dim() == 2 ||
                 (mask->dim() == 4 && (mask->sym_size(0) == full[0] || mask->sym_size(1) == 1)));
  return (accepted ? *mask : expanded).logical_not();
}

at::Tensor Attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const std::optional<at::Tensor>& given_mask, double dropout, bool is_causal,
                     std::optional<double> scale, bool grouped) {
  std::optional<at::Tensor> mask = given_mask && given_mask->defined() ? given_mask : std::nullopt;
  TORCH_CHECK(
      query.dtype() == key.dtype() && query.dtype() == value.dtype(),
      "Expected query, key, and value to have the same dtype, but got query.dtype: ", query.dtype(),
      " key.dtype: ", key.dtype(), " and value.dtype: ", value.dtype(), " instead.");
  TORCH_CHECK(!mask || mask->dtype() == c10::kBool || mask->dtype() == query.dtype(),
              "Expected attn_mask dtype to be bool or to match query dtype, but got "
              "attn_mask.dtype: ",
              mask->dtype(), " and query.dtype: ", query.dtype(), " instead.");
  const char* obstacle = WhyNotFused(query, key, value, mask);
  if (obstacle == nullptr) {
    static const c10::OperatorHandle handle = FindOperator("npu::npu_fusion_attention");
    const int64_t heads = query.sym_size(1).guard_int(__FILE__, __LINE__);
    return CallNpu(handle, {query, key, value, heads, "BNSD"},
                   {{"atten_mask", FusedMask(query, key, mask, is_causal)},
                    {"scale", scale.value_or(
                                  1 / std::sqrt(query.sym_size(3).guard_int(__FILE__, __LINE__)))},
                    {"keep_prob", 1 - dropout},
                    {"sparse_mode", is_causal ? 2 : 0}})[0]
        .toTensor();
  }
  if (mask && mask->scalar_type() == c10::kBool) {
    mask = at::zeros_like(*mask, query.dtype()).masked_fill_(mask->logical_not(), -INFINITY);
  }
  auto [output, weights] = at::_scaled_dot_product_attention_math(
      query, key, value, mask, dropout, is_causal, std::nullopt, scale, grouped);
  if (BufferOf(weights) != nullptr) {
    // The math path keeps its softmax in fp32.
    AddIssue(
        {"quadratic_attention",
         c10::str(
             "attention builds its full score matrix, which is quadratic in the length, because ",
             obstacle),
         weights.numel() * std::max<int64_t>(4, weights.element_size())});
  }
  return output;
}

at::Tensor ToCopy(const at::Tensor& self, std::optional<c10::ScalarType> dtype,
                  std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                  std::optional<bool> pin_memory, bool non_blocking,
                  std::optional<c10::MemoryFormat> format) {
  if (dtype == c10::kDouble && self.scalar_type() != c10::kDouble && !layout && !device) {
    // PyTorch casts in order to print, where torch_npu prints a host copy.
    if (!std::ranges::any_of(FramesOf(CurrentSite().stack), &Frame::quiet)) {
      TORCH_WARN_ONCE("Device do not support double dtype now, dtype cast replace with float.");
      AddIssue({"float64", "a cast to float64 gives float32 on an NPU"});
    }
    dtype = c10::kFloat;
  }
  if (format > c10::MemoryFormat::Preserve) {
    CheckMemoryFormat("_to_copy", *format);
    format = c10::MemoryFormat::Contiguous;
  }
  return at::native::_to_copy(self, dtype, layout, device, pin_memory, non_blocking, format);
}

at::Tensor EmptyLike(const at::Tensor& self, std::optional<c10::ScalarType> dtype,
                     std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                     std::optional<bool> pin_memory, std::optional<c10::MemoryFormat> format) {
  const bool stays = !device || device->type() == GetBackend().type;
  const bool is_strided = format > c10::MemoryFormat::Preserve || !self.is_contiguous();
  if (stays && is_strided &&
      CheckMemoryFormat("empty_like", format.value_or(c10::MemoryFormat::Preserve)) ==
          ResultLayout::kContiguous) {
    format = c10::MemoryFormat::Contiguous;
  }
  return at::native::empty_like(self, dtype, layout, device, pin_memory, format);
}

// The card's "indices" are a mask that only its own kernel can read.
at::Tensor MaxPoolBackward(const at::Tensor& gradient, const at::Tensor& self,
                           c10::IntArrayRef window, c10::IntArrayRef stride,
                           c10::IntArrayRef padding, c10::IntArrayRef dilation, bool ceil_mode,
                           const at::Tensor& /*mask*/) {
  static const c10::OperatorHandle handle = FindOperator("npu::_max_pool2d_backward");
  return CallNpu(handle, {gradient, self, window, stride, padding, dilation, ceil_mode})[0]
      .toTensor();
}

at::Tensor WeightNorm(const at::Tensor& direction, const at::Tensor& gain, int64_t dim) {
  return direction.mul(gain.div(at::norm_except_dim(direction, 2, dim)));
}

// So that Module.to keeps each Parameter object, and with it tied weights and optimizers'
// references.
bool CanSwapData(const at::Tensor& self, const at::Tensor& from) {
  const auto is_plain = [](const at::Tensor& tensor) {
    return (tensor.is_cpu() || OnCard(tensor)) && tensor.layout() == c10::kStrided &&
           !tensor.key_set().has(c10::DispatchKey::Python);
  };
  return (is_plain(self) && is_plain(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

}  // namespace

void InstallAscendOperators() {
  torch::Library& aten = Kernels("aten", GetBackend().key);
  aten.impl("matmul", BoxedKernel(Execute));
  aten.impl("matmul_backward", TORCH_FN(MatmulBackward));
  Kernels("aten", GetBackend().autograd_key)
      .impl("matmul_backward", TORCH_FN(RecordedMatmulBackward));
  aten.impl("_to_copy", TORCH_FN(ToCopy));
  aten.impl("empty_like", TORCH_FN(EmptyLike));
  aten.impl("max_pool2d_with_indices_backward", TORCH_FN(MaxPoolBackward));
  for (const c10::DispatchKey key : {GetBackend().key, GetBackend().autograd_key}) {
    Kernels("aten", key).impl("_weight_norm", TORCH_FN(WeightNorm));
    Kernels("aten", key).impl("scaled_dot_product_attention", TORCH_FN(Attention));
    Kernels("aten", key).impl("_has_compatible_shallow_copy_type", TORCH_FN(CanSwapData));
    Kernels("aten", key).impl("native_dropout", TORCH_FN(Dropout));
  }
}

}  // namespace dryrun::pytorch
