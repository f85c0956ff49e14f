#include "bindings/torch/runtime/memory_stats.h"

#include "bindings/torch/runtime/backend.h"

namespace dryrun::pytorch {
namespace {

using pybind11::literals::operator""_a;

pybind11::dict ToDict(const Stat& stat) {
  return pybind11::dict("current"_a = stat.current, "peak"_a = stat.peak,
                        "allocated"_a = stat.allocated, "freed"_a = stat.freed);
}

pybind11::dict ToDict(const PooledStat& stat) {
  return pybind11::dict("all"_a = ToDict(stat.all), "small_pool"_a = ToDict(stat.small_pool),
                        "large_pool"_a = ToDict(stat.large_pool));
}

pybind11::dict MemoryStats(c10::DeviceIndex index) {
  AllocatorStats stats;
  WithDevice(index, [&stats](Device& device) { stats = device.allocator().stats(); });
  pybind11::dict all;
  all["num_alloc_retries"] = stats.num_alloc_retries;
  all["num_ooms"] = stats.num_ooms;
  all["num_oom_rejections"] = stats.num_oom_rejections;
  all["max_split_size"] = stats.max_split_size;
  all["num_sync_all_streams"] = stats.num_sync_all_streams;
  all["num_device_alloc"] = stats.num_device_alloc;
  all["num_device_free"] = stats.num_device_free;
  all["allocated_bytes"] = ToDict(stats.allocated_bytes);
  all["reserved_bytes"] = ToDict(stats.reserved_bytes);
  all["active_bytes"] = ToDict(stats.active_bytes);
  all["requested_bytes"] = ToDict(stats.requested_bytes);
  all["allocation"] = ToDict(stats.allocation);
  all["segment"] = ToDict(stats.segment);
  all["active"] = ToDict(stats.active);
  all["inactive_split"] = ToDict(stats.inactive_split);
  all["inactive_split_bytes"] = ToDict(stats.inactive_split_bytes);
  all["oversize_allocations"] = ToDict(stats.oversize_allocations);
  all["oversize_segments"] = ToDict(stats.oversize_segments);
  return all;
}

}  // namespace

void BindMemoryStats(pybind11::module_& module) {
  module.def("memory_stats", MemoryStats);
  module.def("reset_peak_stats", [](c10::DeviceIndex index) {
    WithDevice(index, [](Device& device) { device.allocator().stats().ResetPeaks(); });
  });
  module.def("reset_accumulated_stats", [](c10::DeviceIndex index) {
    WithDevice(index, [](Device& device) { device.allocator().stats().ResetAccumulated(); });
  });
  module.def("empty_cache",
             [] { WithDevice(-1, [](Device& device) { device.allocator().EmptyCache(); }); });
  module.def("release_blas_workspaces",
             [] { WithDevice(-1, [](Device& device) { device.ReleaseBlasWorkspaces(); }); });
  module.def("memory_info", [](c10::DeviceIndex index) {
    std::pair<Bytes, Bytes> info;
    WithDevice(index, [&info](Device& device) {
      info = {device.driver().available(), device.driver().capacity()};
    });
    return info;
  });
}

}  // namespace dryrun::pytorch
