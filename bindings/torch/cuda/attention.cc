// Chooses among CUDA's attention kernels as PyTorch does, without asking a GPU what it can do.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <c10/util/env.h>

#include "bindings/torch/compat.h"
#include "bindings/torch/install.h"
#include "bindings/torch/runtime/backend.h"

namespace dryrun::pytorch {
namespace {

using at::SDPBackend;

struct AttentionCall {
  const at::Tensor& query;
  const at::Tensor& key;
  const at::Tensor& value;
  bool has_mask;
  double dropout;
  bool is_causal;
  bool grouped;
  double capability = GetSimulator().card().compute_capability();

  bool IsHalf() const {
    return query.scalar_type() == c10::kHalf ||
           (query.scalar_type() == c10::kBFloat16 && capability >= 8);
  }
  bool HasSameHeads() const { return query.sym_size(1) == key.sym_size(1); }
  bool HasAlignedHeads(int64_t unit) const {
    return query.sym_size(3) % unit == 0 && value.sym_size(3) % unit == 0;
  }

  bool SuitsAnyFusedKernel() const {
    const auto is_plain = [this](const at::Tensor& tensor) {
      return tensor.dim() == 4 && tensor.sym_size(0) == query.sym_size(0) &&
             tensor.sym_size(2) > 0 && tensor.sym_stride(3) == 1;
    };
    return GetSimulator().card().has_fused_attention() && is_plain(query) && is_plain(key) &&
           is_plain(value) && query.sym_size(3) == key.sym_size(3) &&
           (HasSameHeads() || grouped ||
            (compat::kEfficientAttentionGroupsHeads && key.sym_size(1) == 1));
  }

  bool SuitsFlash() const {
    const c10::SymInt head = query.sym_size(3);
    const bool trains = c10::GradMode::is_enabled() &&
                        (query.requires_grad() || key.requires_grad() || value.requires_grad());
    // These cards have too little shared memory for its backward pass.
    const bool too_wide =
        trains && capability > 8.5 && capability < 9 && head > 192 && (head <= 224 || dropout > 0);
    return capability >= 8 && IsHalf() && !has_mask && head <= 256 && !too_wide &&
           head == value.sym_size(3) && !(is_causal && query.sym_size(2) != key.sym_size(2));
  }

  bool SuitsEfficient() const {
    return (IsHalf() || query.scalar_type() == c10::kFloat) && HasAlignedHeads(IsHalf() ? 8 : 4) &&
           (HasSameHeads() || compat::kEfficientAttentionGroupsHeads);
  }

  bool SuitsCudnn() const {
    const int64_t widest = capability >= 9 ? 256 : 128;
    return capability >= 8 && IsHalf() && HasAlignedHeads(8) && query.sym_size(3) <= widest &&
           value.sym_size(3) <= widest && key.sym_size(2) > 1 && std::fmod(dropout * 16, 1) == 0;
  }

  bool Takes(SDPBackend backend) const {
    const at::Context& settings = at::globalContext();
    if (backend == SDPBackend::math) return settings.userEnabledMathSDP();
    return SuitsAnyFusedKernel() && ((backend == SDPBackend::flash_attention &&
                                      settings.userEnabledFlashSDP() && SuitsFlash()) ||
                                     (backend == SDPBackend::efficient_attention &&
                                      settings.userEnabledMemEfficientSDP() && SuitsEfficient()) ||
                                     (backend == SDPBackend::cudnn_attention &&
                                      settings.userEnabledCuDNNSDP() && SuitsCudnn()));
  }
};

int64_t Choose(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
               const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
               std::optional<double> /*scale*/, bool grouped) {
  const AttentionCall call{query, key, value, mask && mask->defined(), dropout, is_causal, grouped};
  auto order = at::globalContext().sDPPriorityOrder();
  const bool is_default = order[0] == SDPBackend::flash_attention &&
                          order[1] == SDPBackend::efficient_attention &&
                          order[2] == SDPBackend::math;
  if (compat::kPrefersCudnnAttention && is_default && call.capability >= 9 &&
      call.capability < 11 && c10::utils::check_env("TORCH_CUDNN_SDPA_DEPRIORITIZED") != true) {
    std::ranges::stable_partition(
        order, [](SDPBackend backend) { return backend == SDPBackend::cudnn_attention; });
  }
  const auto chosen =
      std::ranges::find_if(order, [&call](SDPBackend backend) { return call.Takes(backend); });
  TORCH_CHECK(chosen != order.end(), "No available kernel. Aborting execution.");
  return static_cast<int64_t>(*chosen);
}

}  // namespace

void InstallCudaAttention() {
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(Choose);
  Kernels("aten", c10::DispatchKey::CUDA).impl("_fused_sdp_choice", TORCH_FN(Choose));
}

}  // namespace dryrun::pytorch
