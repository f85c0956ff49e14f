// Everything that differs in C++ between the releases of PyTorch.
//
// The device is written against the newest interfaces. For an older release, a base class here
// declares the methods that it lacks, and PyTorch then never calls them.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <torch/version.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#define DRYRUN_TORCH_AT_LEAST(major, minor) \
  (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= (major) * 100 + (minor))

namespace dryrun::pytorch::compat {

using DeviceStats = c10::CachingDeviceAllocator::DeviceStats;

#if DRYRUN_TORCH_AT_LEAST(2, 10)
using PoolId = c10::MempoolId_t;
using DeviceAllocator = c10::DeviceAllocator;
#elif DRYRUN_TORCH_AT_LEAST(2, 9)
using PoolId = c10::MempoolId_t;
struct DeviceAllocator : c10::DeviceAllocator {
  virtual std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) = 0;
};
#else
using PoolId = std::pair<uint64_t, uint64_t>;
struct DeviceAllocator : c10::Allocator {
  virtual bool initialized() = 0;
  virtual void emptyCache(PoolId pool) = 0;
  virtual void recordStream(const c10::DataPtr& data, c10::Stream stream) = 0;
  virtual DeviceStats getDeviceStats(c10::DeviceIndex index) = 0;
  virtual void resetAccumulatedStats(c10::DeviceIndex index) = 0;
  virtual void resetPeakStats(c10::DeviceIndex index) = 0;
  virtual std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) = 0;
};
#endif

inline bool AllowsTf32(bool for_convolution) {
  const at::Context& settings = at::globalContext();
#if DRYRUN_TORCH_AT_LEAST(2, 10)
  const at::Float32Op kind = for_convolution ? at::Float32Op::CONV : at::Float32Op::MATMUL;
  return settings.float32Precision(at::Float32Backend::CUDA, kind) == at::Float32Precision::TF32;
#elif DRYRUN_TORCH_AT_LEAST(2, 9)
  return settings.float32Precision("cuda", for_convolution ? "conv" : "matmul") == "tf32";
#else
  return for_convolution ? settings.allowTF32CuDNN() : settings.allowTF32CuBLAS();
#endif
}

inline void SetOomRejections([[maybe_unused]] DeviceStats& stats, [[maybe_unused]] int64_t count) {
#if DRYRUN_TORCH_AT_LEAST(2, 12)
  stats.num_oom_rejections = count;
#endif
}

#if DRYRUN_TORCH_AT_LEAST(2, 8)
using HostAllocator = at::HostAllocator;
inline void SetHostAllocator(c10::DeviceType type, HostAllocator* allocator) {
  at::setHostAllocator(type, allocator, /*priority=*/1);
}
#else
struct HostAllocator : c10::Allocator {
  virtual bool record_event(void* data, void* context, c10::Stream stream) = 0;
  virtual void empty_cache() = 0;
  virtual at::HostStats get_stats() = 0;
  virtual void reset_accumulated_stats() = 0;
  virtual void reset_peak_stats() = 0;
};
// Such a release finds it through the accelerator's hooks alone.
inline void SetHostAllocator(c10::DeviceType /*type*/, HostAllocator* /*allocator*/) {}
#endif

// CUDA's efficient attention takes fewer key heads than query heads.
inline constexpr bool kEfficientAttentionGroupsHeads = DRYRUN_TORCH_AT_LEAST(2, 14);
// The wheels come with a cuDNN above 9.15, whose attention then comes first on the newest cards.
inline constexpr bool kPrefersCudnnAttention = DRYRUN_TORCH_AT_LEAST(2, 11);

#if DRYRUN_TORCH_AT_LEAST(2, 14)
using CollectiveBackend = c10d::Backend;
#else
struct CollectiveBackend : c10d::Backend {
  CollectiveBackend(int rank, int size) : c10d::Backend(rank, size) {}
  virtual c10::intrusive_ptr<c10d::Work> gather_into_tensor(at::Tensor& output, at::Tensor& input,
                                                            const c10d::GatherOptions& options) = 0;
#if !DRYRUN_TORCH_AT_LEAST(2, 9)
  virtual c10::intrusive_ptr<Options> getBackendOptions() = 0;
  virtual void setTimeout(std::chrono::milliseconds timeout) = 0;
  virtual c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                                  const std::vector<int>& ranks,
                                                  const c10::intrusive_ptr<Options>& options) = 0;
#endif
};
#endif

inline void SetGroupRanks([[maybe_unused]] c10d::Backend::Options& options,
                          [[maybe_unused]] const std::vector<int>& ranks) {
#if DRYRUN_TORCH_AT_LEAST(2, 9)
  options.global_ranks_in_group.assign(ranks.begin(), ranks.end());
#endif
}

// The name and the description of a group that is being split off.
inline std::pair<std::string, std::string> GroupNames(
    [[maybe_unused]] const c10d::Backend::Options& options) {
#if DRYRUN_TORCH_AT_LEAST(2, 12)
  return {options.group_name, options.group_desc};
#elif DRYRUN_TORCH_AT_LEAST(2, 9)
  return {options.group_name, "undefined"};
#else
  return {"", "undefined"};
#endif
}

template <typename Options>
bool IsAsynchronous(const Options& options) {
  return options.asyncOp;
}

#if !DRYRUN_TORCH_AT_LEAST(2, 8)
// These always ran on the group's own stream, and Python waited for them afterwards.
inline bool IsAsynchronous(const c10d::AllreduceOptions& /*options*/) { return true; }
inline bool IsAsynchronous(const c10d::ReduceOptions& /*options*/) { return true; }
inline bool IsAsynchronous(const c10d::GatherOptions& /*options*/) { return true; }
inline bool IsAsynchronous(const c10d::AllToAllOptions& /*options*/) { return true; }
inline bool IsAsynchronous(const c10d::BarrierOptions& /*options*/) { return true; }
#endif

}  // namespace dryrun::pytorch::compat
