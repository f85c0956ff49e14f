// The device's Python module. dryrun.pytorch builds torch.npu and torch.cuda on it.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings/torch/ascend/derivatives.h"
#include "bindings/torch/ascend/format_cast.h"
#include "bindings/torch/compute_module.h"
#include "bindings/torch/distributed/process_group.h"
#include "bindings/torch/host/model_weights.h"
#include "bindings/torch/host/offloaded_state.h"
#include "bindings/torch/install.h"
#include "bindings/torch/runtime/generator.h"
#include "bindings/torch/runtime/memory_stats.h"
#include "bindings/torch/values/capture.h"
#include "bindings/torch/values/compute_mode.h"
#include "bindings/torch/values/contents.h"

namespace dryrun::pytorch {
namespace {

// Replacing kernels is the point, so PyTorch need not warn of it.
struct QuietRegistration : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

void Install(bool cuda) {
  QuietRegistration quiet;
  const c10::WarningUtils::WarningHandlerGuard guard(&quiet);
  ChooseBackend(cuda);
  InstallAllocator();
  InstallDeviceGuard();
  InstallHooks();
  InstallHostMemory();
  InstallOperators();
  InstallStorageOperators();
  InstallHostReads();
  cuda ? InstallCudaAttention() : InstallAscendOperators();
}

// Returns the tensor's scope, so that its gradient and optimizer state can share it.
ScopeId Tag(py::handle object, Category category, ScopeId scope) {
  if (!THPVariable_Check(object.ptr())) return scope;
  // A DTensor's memory is its shard's.
  if (!THPVariable_CheckExact(object.ptr()) && py::hasattr(object, "_local_tensor")) {
    return Tag(object.attr("_local_tensor"), category, scope);
  }
  const Buffer* buffer = BufferOf(THPVariable_Unpack(object.ptr()));
  if (buffer == nullptr) return scope;
  buffer->simulator->Tag(buffer->allocation, category, scope);
  return buffer->allocation->site.scope;
}

// From its first run on, a model has no weights, however small, unless values are being computed.
void TagModule(py::handle module, uint32_t scope) {
  const py::dict attributes = module.attr("__dict__");
  for (const auto& [kind, is_weight] :
       {std::pair("_parameters", true), std::pair("_buffers", false)}) {
    if (!attributes.contains(kind) || !py::isinstance<py::dict>(attributes[kind])) continue;
    for (const auto& [name, object] : py::dict(attributes[kind])) {
      Tag(object, Category::kParameter, ScopeId{scope});
      if (!is_weight || Computing() || !THPVariable_Check(object.ptr())) continue;
      const at::Tensor& weight = THPVariable_Unpack(object.ptr());
      if (BufferOf(weight) != nullptr && weight.is_floating_point() && weight.numel() > 1)
        Forget(weight);
    }
  }
}

void TagOptimizer(const py::list& groups, const py::dict& state) {
  for (const py::handle group : groups) {
    for (const py::handle parameter : group["params"]) {
      // An integration has said so of master weights.
      const Buffer* own_buffer = BufferOf(THPVariable_Unpack(parameter.ptr()));
      const bool is_master =
          own_buffer != nullptr && own_buffer->allocation->category == Category::kOptimizerState;
      const ScopeId scope = Tag(
          parameter, is_master ? Category::kOptimizerState : Category::kParameter, ScopeId::kNone);
      const at::Tensor& gradient = THPVariable_Unpack(parameter.ptr()).mutable_grad();
      if (const Buffer* buffer = gradient.defined() ? BufferOf(gradient) : nullptr) {
        buffer->simulator->Tag(buffer->allocation, Category::kGradient, scope);
      }
      PyObject* own = PyDict_GetItem(state.ptr(), parameter.ptr());
      if (own == nullptr || !PyDict_Check(own)) continue;
      for (const auto& [name, value] : py::reinterpret_borrow<py::dict>(own)) {
        Tag(value, Category::kOptimizerState, scope);
      }
    }
  }
}

void TranslateError(std::exception_ptr exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const c10::Error&) {
    torch::translate_exception_to_python(exception);
  }
}

}  // namespace

PYBIND11_MODULE(_device, module) {
  py::register_local_exception_translator(TranslateError);
  module.def("install", Install);
  module.def("install_autocast", InstallAutocast);
  module.def("install_fused_operator", InstallFusedOperator);
  module.def("install_derivative",
             [](const std::string& name, std::string backward, std::vector<std::string> gradients,
                std::vector<std::string> outputs, std::vector<std::string> output_gradients) {
               InstallDerivative(name, {std::move(backward), std::move(gradients),
                                        std::move(outputs), std::move(output_gradients)});
             });
  module.def("adopt_operator", AdoptOperator);

  module.attr("most_devices") = Simulator::kMaxDevices;
  module.def("reset_thread", [] {
    ResetThread();
    Capture::End();
  });
  module.def("set_release_traits", [](bool keeps_blas_workspace, bool reads_common_variable,
                                      std::vector<std::string> unknown_keys) {
    GetSimulator().SetReleaseTraits(
        {keeps_blas_workspace, reads_common_variable, std::move(unknown_keys)});
  });
  module.def("is_in_bad_fork", IsInBadFork);
  module.def("set_device_counts", SetDeviceCounts);
  module.def("device_count", VisibleDevices);
  module.def("resolve", Resolve);
  module.def("set_device", [](c10::DeviceIndex index) { SetCurrentDevice(Resolve(index)); });
  module.def("default_generator", DefaultGenerator);
  module.def("resize_storage", ResizeStorage);
  // Frees the storage's own memory. It does not keep that at `address` allocated.
  module.def("point_storage_at", [](const at::Tensor& tensor, uintptr_t address) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): nothing is ever read there.
    tensor.storage().set_data_ptr_noswap({reinterpret_cast<void*>(address), tensor.device()});
  });

  module.def("set_in_optimizer", SetInOptimizer);
  py::enum_<Category>(module, "Category")
      .value("PARAMETER", Category::kParameter)
      .value("GRADIENT", Category::kGradient)
      .value("OPTIMIZER_STATE", Category::kOptimizerState)
      .value("TEMPORARY", Category::kTemporary)
      .value("KV_CACHE", Category::kKvCache);
  module.def("tag", [](const at::Tensor& tensor, Category category) {
    if (const Buffer* buffer = BufferOf(tensor))
      buffer->simulator->Tag(buffer->allocation, category);
  });
  module.def("tag_module", TagModule);
  module.def("tag_optimizer", TagOptimizer);
  module.def("tag_parameter", [](const at::Tensor& parameter) {
    MarkHostWeights(parameter);
    if (const Buffer* buffer = BufferOf(parameter)) {
      buffer->simulator->Tag(buffer->allocation, Category::kParameter);
    }
  });

  module.def("set_constructor_test", [](const py::function& test) {
    SetConstructorTest([test] {
      const py::gil_scoped_acquire gil;
      return test().cast<bool>();
    });
  });
  module.def("restart_weight_count", RestartWeightCount);
  module.def("initialises_lazily", InitialisesLazily);
  module.def("fill_with_weights", FillWithWeights);
  module.def("forget", Forget, py::call_guard<py::gil_scoped_release>());
  // Neither counts as a host read or a launch.
  module.def("known_values", [](const at::Tensor& tensor) {
    const ContentsLock lock;
    const bool known = KnowledgeOf(tensor) != Knowledge::kAbsent && IsSmall(tensor);
    return known ? std::optional(HostView(tensor).clone()) : std::nullopt;
  });
  module.def("guess_if_absent", [](const at::Tensor& tensor, const at::Tensor& values) {
    const ContentsLock lock;
    if (KnowledgeOf(tensor) == Knowledge::kAbsent && IsSmall(tensor) && !Capture::Current())
      Store(tensor, values, Knowledge::kGuessed);
  });
  module.def("storage_has_values", HasValues);
  module.def("has_values", [](const at::Tensor& tensor) { return HasValues(tensor.storage()); });

  module.def("start_offloading", StartOffloading);
  module.def("stop_offloading", StopOffloading);
  module.def("offload", Offload);

  py::class_<Capture>(module, "Capture")
      .def("replay", &Capture::Replay, py::call_guard<py::gil_scoped_release>())
      .def("set_timed", &Capture::set_timed)
      .def("give_up_values", &Capture::GiveUpValues);
  module.def("begin_capture", Capture::Begin);
  module.def("end_capture", [] {
    Capture capture = Capture::End();
    capture.TakeTransfers();
    return capture;
  });
  module.def("current_capture", Capture::Current, py::return_value_policy::reference);

  BindComputing(module);
  BindMemoryStats(module);
  BindProcessGroup(module);

  module.def("format_cast", FormatCast);
  module.def("format_of",
             [](const at::Tensor& tensor) { return static_cast<int>(FormatOf(tensor)); });
}

}  // namespace dryrun::pytorch
