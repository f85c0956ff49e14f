// Chooses among CUDA's attention kernels as PyTorch does, without asking a GPU what it can do.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>

#include "bindings/torch/install.h"
#include "bindings/torch/runtime/backend.h"

namespace dryrun::pytorch {
namespace {

int64_t Choose(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
               const std::optional<at::Tensor>& mask, double /*dropout*/, bool is_causal,
               std::optional<double> /*scale*/, bool grouped) {
  const at::Context& settings = at::globalContext();
  const c10::ScalarType dtype = query.scalar_type();
  const bool half = dtype == c10::kHalf || dtype == c10::kBFloat16;
  const bool has_mask = mask && mask->defined();
  at::SDPBackend choice = at::SDPBackend::math;
  const auto is_plain = [&query](const at::Tensor& tensor) {
    return tensor.dim() == 4 && tensor.sym_size(0) == query.sym_size(0) && tensor.sym_size(2) > 0 &&
           tensor.sym_stride(3) == 1;
  };
  if (GetSimulator().card().has_fused_attention() && is_plain(query) && is_plain(key) &&
      is_plain(value)) {
    const c10::SymInt head = query.sym_size(3);
    const bool same_heads = query.sym_size(1) == key.sym_size(1);
    const int64_t alignment = half ? 8 : 4;
    if (settings.userEnabledFlashSDP() && half && !has_mask && head <= 256 &&
        head == value.sym_size(3) && (same_heads || grouped) &&
        !(is_causal && query.sym_size(2) != key.sym_size(2))) {
      choice = at::SDPBackend::flash_attention;
    } else if (settings.userEnabledMemEfficientSDP() && (half || dtype == c10::kFloat) &&
               same_heads && head % alignment == 0 && value.sym_size(3) % alignment == 0) {
      choice = at::SDPBackend::efficient_attention;
    } else if (half && !settings.userEnabledMathSDP() && settings.userEnabledCuDNNSDP()) {
      choice = at::SDPBackend::cudnn_attention;
    }
  }
  TORCH_CHECK(choice != at::SDPBackend::math || settings.userEnabledMathSDP(),
              "No available kernel. Aborting execution.");
  return static_cast<int64_t>(choice);
}

}  // namespace

void InstallCudaAttention() {
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(Choose);
  Kernels("aten", c10::DispatchKey::CUDA).impl("_fused_sdp_choice", TORCH_FN(Choose));
}

}  // namespace dryrun::pytorch
