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
  const at::Tensor* mask;
  double dropout;
  bool is_causal;
  bool grouped;
  double capability = GetSimulator().card().compute_capability();

  bool IsHalf() const {
    return query.scalar_type() == c10::kHalf ||
           (query.scalar_type() == c10::kBFloat16 && capability >= 8);
  }
  bool Trains() const {
    return c10::GradMode::is_enabled() &&
           (query.requires_grad() || key.requires_grad() || value.requires_grad());
  }
  bool HasSameHeads() const { return query.sym_size(1) == key.sym_size(1); }
  bool HasAlignedHeads(int64_t unit) const {
    return query.sym_size(3) % unit == 0 && value.sym_size(3) % unit == 0;
  }

  bool SuitsAnyFusedKernel() const {
    const auto is_plain = [this](const at::Tensor& tensor) {
      return tensor.dim() == 4 && tensor.sym_size(0) == query.sym_size(0) &&
             tensor.sym_size(1) > 0 && tensor.sym_size(2) > 0 && tensor.sym_stride(3) == 1;
    };
    return GetSimulator().card().has_fused_attention() && is_plain(query) && is_plain(key) &&
           is_plain(value) && query.sym_size(3) == key.sym_size(3) &&
           key.sym_size(1) == value.sym_size(1) &&
           (HasSameHeads() || (grouped && query.sym_size(1) % key.sym_size(1) == 0) ||
            (compat::kEfficientAttentionGroupsHeads && key.sym_size(1) == 1));
  }

  bool SuitsFlash() const {
    const c10::SymInt head = query.sym_size(3);
    // These cards have too little shared memory for its backward pass.
    const bool is_small = (capability > 8.5 && capability < 9) || capability >= 12;
    const bool too_wide = is_small && Trains() && head > 192 && (head <= 224 || dropout > 0);
    return capability >= 8 && IsHalf() && mask == nullptr && head <= 256 && !too_wide &&
           head == value.sym_size(3) && !(is_causal && query.sym_size(2) != key.sym_size(2));
  }

  bool HasPlainMask() const {
    return mask == nullptr || (mask->dim() > 0 && mask->sym_stride(-1) == 1);
  }

  bool SuitsEfficient() const {
    return (IsHalf() || query.scalar_type() == c10::kFloat) && HasAlignedHeads(IsHalf() ? 8 : 4) &&
           HasPlainMask() && (HasSameHeads() || compat::kEfficientAttentionGroupsHeads);
  }

  bool HasHeadsForCudnn() const {
    const c10::SymInt head = query.sym_size(3);
    const c10::SymInt value_head = value.sym_size(3);
    if (head <= 128 && value_head <= 128) return true;
    if (capability < 9 || capability >= 11 || head > 256 || value_head > 256) return false;
    return !Trains() || (head == 192 && value_head == 128) || (head == 256 && value_head == 256);
  }

  bool SuitsCudnn() const {
    const at::Context& settings = at::globalContext();
    if (settings.deterministicAlgorithms() && !settings.deterministicAlgorithmsWarnOnly()) {
      return false;
    }
    constexpr int64_t kLargestCount = 65535;
    const bool takes_mask = mask == nullptr || (HasPlainMask() && !mask->requires_grad() &&
                                                (mask->dim() == 2 || mask->dim() == 4));
    return capability >= 8 && IsHalf() && HasAlignedHeads(8) && HasHeadsForCudnn() && takes_mask &&
           query.sym_size(0) <= kLargestCount && query.sym_size(1) <= kLargestCount &&
           key.sym_size(2) > 1 && std::fmod(dropout * 16, 1) == 0 &&
           (dropout == 0 || query.sym_size(2) > 1);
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
  const at::Tensor* given_mask = mask && mask->defined() ? &*mask : nullptr;
  const AttentionCall call{query, key, value, given_mask, dropout, is_causal, grouped};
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
