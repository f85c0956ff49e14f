// The questions that PyTorch's core asks of an accelerator, and pinned memory.
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include <map>

#include "bindings/torch/compat.h"
#include "bindings/torch/install.h"
#include "bindings/torch/runtime/buffer.h"
#include "bindings/torch/runtime/generator.h"

namespace dryrun::pytorch {
namespace {

// Ordinary host memory that answers yes to is_pinned().
class PinnedAllocator final : public compat::HostAllocator {
 public:
  static PinnedAllocator& Get() {
    static auto* const allocator = new PinnedAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {};
    c10::DataPtr data = c10::GetAllocator(c10::kCPU)->allocate(bytes);
    char* start = static_cast<char*>(data.get());
    const std::scoped_lock lock(mutex_);
    ranges_.emplace(start, std::pair(bytes, std::move(data)));
    return {start, start, Release, c10::Device(c10::kCPU)};
  }

  bool Owns(const void* pointer) {
    const auto* address = static_cast<const char*>(pointer);
    const std::scoped_lock lock(mutex_);
    const auto after = ranges_.upper_bound(address);
    if (after == ranges_.begin()) return false;
    const auto& [start, block] = *std::prev(after);
    return address < start + block.first;
  }

  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }
  bool record_event(void* /*data*/, void* /*context*/, c10::Stream /*stream*/) override {
    return true;
  }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}

 private:
  static void Release(void* start) {
    const std::scoped_lock lock(Get().mutex_);
    Get().ranges_.erase(static_cast<char*>(start));
  }

  std::mutex mutex_;
  std::map<const char*, std::pair<size_t, c10::DataPtr>> ranges_;
};

template <typename Interface>
struct VirtualHooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return VisibleDevices() > 0; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override { return index < VisibleDevices(); }
  c10::DeviceIndex deviceCount() const override {
    return static_cast<c10::DeviceIndex>(VisibleDevices());
  }
  c10::DeviceIndex getCurrentDevice() const override { return Resolve(-1); }
  void setCurrentDevice(c10::DeviceIndex index) const override { SetCurrentDevice(Resolve(index)); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    const c10::DeviceIndex before = getCurrentDevice();
    setCurrentDevice(index);
    return before;
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override {
    return exchangeDevice(index);
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return DefaultGenerator(index);
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return NewGenerator(Resolve(index));
  }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::Get().Owns(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &PinnedAllocator::Get(); }
};

struct NpuHooks final : VirtualHooks<at::PrivateUse1HooksInterface> {
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    ResizeStorage(storage, bytes);
  }
};

// It reports no cuDNN, so that PyTorch's composite operators choose the plain kernels.
struct CudaHooks final : VirtualHooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override { return isAvailable(); }
  c10::DeviceIndex current_device() const override { return getCurrentDevice(); }
  int getNumGPUs() const override { return VisibleDevices(); }
  c10::Allocator* getCUDADeviceAllocator() const override { return DeviceAllocator(); }
  void deviceSynchronize(c10::DeviceIndex index) const override {
    c10::impl::getDeviceGuardImpl(c10::kCUDA)->synchronizeDevice(index);
  }
  double batchnormMinEpsilonCuDNN() const override { return 0; }
  std::string showConfig() const override { return "  - A virtual CUDA device (npu-dryrun)\n"; }
};

}  // namespace

void InstallHooks() {
  compat::SetHostAllocator(GetBackend().type, &PinnedAllocator::Get());
  if (!GetBackend().is_cuda()) {
    at::RegisterPrivateUse1HooksInterface(new NpuHooks);
    return;
  }
  // `import torch` has already picked its CUDA hooks for good, so ours take that object's place.
  // Both consist of nothing but a pointer to their methods. The standard does not let PyTorch's
  // pointer reach the new object, but the Itanium ABI does, and PyTorch has no way to swap hooks.
  static_assert(sizeof(CudaHooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) CudaHooks;
}

}  // namespace dryrun::pytorch
