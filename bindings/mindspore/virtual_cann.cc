#include "bindings/mindspore/virtual_cann.h"

#include <pybind11/stl.h>

#include "bindings/mindspore/entry_points.h"
#include "bindings/mindspore/runtime.h"
#include "simulator/session.h"
#include "tracing/status.h"

namespace dryrun::python {
namespace {

namespace py = pybind11;
using cann::Runtime;
using py::literals::operator""_a;

void Configure(Runtime& runtime, const Simulator& simulator, const std::string& product_name,
               const std::string& alloc_conf) {
  Runtime::Settings settings = runtime.settings();
  ThrowIfError(DynamicPoolConfig::Parse(simulator.card().profile(), alloc_conf).status());
  settings.alloc_conf = alloc_conf;
  settings.product_name = product_name;
  settings.thread_has_site = [] { return PyGILState_GetThisThreadState() != nullptr; };
  runtime.Configure(std::move(settings));
}

void LimitOwnPool(Runtime& runtime, Bytes free) {
  Runtime::Settings settings = runtime.settings();
  settings.own_pool_limit = free;
  runtime.Configure(std::move(settings));
}

void SetSizes(Runtime& runtime, std::optional<Bytes> initial, std::optional<Bytes> increase,
              std::optional<Bytes> most) {
  Runtime::Settings settings = runtime.settings();
  DynamicPoolConfig::Sizes& sizes = settings.sizes;
  sizes = {initial.value_or(sizes.initial), increase.value_or(sizes.increase),
           most ? most : sizes.most};
  runtime.Configure(std::move(settings));
}

// With the keys of mindspore.runtime.memory_stats.
py::dict MemoryStats(Runtime& runtime) {
  std::map<std::string, Bytes> totals;
  absl::btree_map<Address, DynamicPool::Segment> segments;
  Bytes increase = 0;
  ThrowIfError(runtime.WithPool([&](const DynamicPool& pool) {
    totals = {{"total_reserved_memory", pool.reserved().current},
              {"total_allocated_memory", pool.allocated().current},
              {"total_idle_memory", pool.idle_bytes()},
              {"total_eager_free_memory", pool.unmapped_bytes()},
              {"max_reserved_memory", pool.reserved().peak},
              {"max_allocated_memory", pool.allocated().peak}};
    segments = pool.segments();
    increase = pool.config().sizes.increase;
  }));
  py::dict stats = py::cast(totals);
  for (const bool persistent : {false, true}) {
    const py::dict blocks;
    for (const auto& [address, segment] : segments) {
      if (segment.persistent != persistent) continue;
      blocks[py::int_(address)] =
          py::dict("block_stream_id"_a = static_cast<int64_t>(segment.stream),
                   "block_memory_size"_a = segment.size);
    }
    stats[persistent ? "persistent_mem_pool_stats" : "common_mem_pool_stats"] =
        py::dict("block_unit_size"_a = persistent ? kGiB : increase,
                 "block_counts"_a = blocks.size(), "blocks_info"_a = blocks);
  }
  return stats;
}

template <auto kMethod>
void OnPool(Runtime& runtime) {
  ThrowIfError(runtime.WithPool([](DynamicPool& pool) { (pool.*kMethod)(); }));
}

}  // namespace

void BindVirtualCann(py::module_& module) {
  py::class_<Runtime, std::unique_ptr<Runtime, py::nodelete>>(module, "VirtualCann")
      .def_static("get", Runtime::Get, py::return_value_policy::reference)
      .def_static("entry_point_names", cann::EntryPointNames)
      .def_static("entry_point_finder",
                  [] { return reinterpret_cast<uintptr_t>(cann::FindEntryPoint); })
      .def("configure", Configure)
      .def("limit_own_pool", LimitOwnPool)
      .def("set_sizes", SetSizes)
      .def("memory_stats", MemoryStats)
      .def("empty_cache", OnPool<&DynamicPool::EmptyCache>)
      .def("reset_peak_allocated", OnPool<&DynamicPool::ResetPeakAllocated>)
      .def("reset_peak_reserved", OnPool<&DynamicPool::ResetPeakReserved>)
      .def_static("begin_reading", Runtime::BeginReading)
      .def_static("end_reading",
                  [] {
                    const Runtime::Reading reading = Runtime::EndReading();
                    return std::pair(reading.copied, reading.guessed);
                  })
      .def("record_read", &Runtime::RecordRead)
      .def_static("set_phase",
                  [](int phase) {
                    if (const auto simulator = CurrentSimulator()) {
                      simulator->SetPhase(static_cast<Phase>(phase));
                    }
                  })
      .def_static("scope_named",
                  [](const std::string& name) { return static_cast<uint32_t>(InternScope(name)); })
      .def("set_scope", [](Runtime& runtime, uint32_t scope) { runtime.set_scope(ScopeId{scope}); })
      .def("synchronize", &Runtime::Synchronize)
      .def("tag",
           [](Runtime& runtime, Address address, int category, uint32_t scope) {
             runtime.Tag(address, static_cast<Category>(category), ScopeId{scope});
           })
      .def("last_use", &Runtime::LastUse)
      .def_property_readonly("launches", &Runtime::launches)
      .def_property_readonly("persistent_allocations", &Runtime::persistent_allocations)
      .def_property_readonly("out_of_memory", &Runtime::out_of_memory);
}

}  // namespace dryrun::python
