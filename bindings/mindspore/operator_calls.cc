// CANN's two ways to run an operator: aclnn, and the older aclop.
//
// Every aclnn kernel has a signature of its own, but all follow one protocol: the caller creates an
// object for each argument, calls aclnnXGetWorkspaceSize with them, and then calls aclnnX. So the
// arguments are whatever the thread created since its last such call. The workspace is always said
// to be empty, because the simulator takes it from its own pool.
#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>

#include "bindings/mindspore/entry_points.h"
#include "bindings/mindspore/runtime.h"

namespace dryrun::cann {
namespace {

// A tensor, a scalar, a list of tensors, or an array that only its kernel would understand.
struct Argument {
  std::vector<Operand> operands;
  // The list that holds a tensor destroys it.
  std::vector<std::unique_ptr<const Argument>> members;
  // Of the kernel that wrote it.
  std::string written_by;
};

using Arguments = std::vector<Argument*>;

thread_local Arguments created;

// Calls whose workspace was asked for, until they are launched or their arguments destroyed.
struct PendingCalls {
  std::mutex mutex;
  std::deque<Arguments> waiting;
};

PendingCalls& GetPendingCalls() {
  static auto* const pending = new PendingCalls;
  return *pending;
}

Argument* Create(std::vector<Operand> operands) {
  return created.emplace_back(new Argument{.operands = std::move(operands)});
}

Argument* CreateTensor(const int64_t* shape, uint64_t rank, int type, const int64_t* strides,
                       int64_t offset, int /*format*/, const int64_t* storage_shape,
                       uint64_t storage_rank, void* storage) {
  Operand tensor = Operand::Dense(Shape(shape, shape + rank), DataType::Of(type));
  if (strides != nullptr) tensor.strides.assign(strides, strides + rank);
  tensor.offset = offset;
  tensor.address = reinterpret_cast<Address>(storage);
  tensor.whole = tensor.elements() == ElementCount({storage_shape, storage_rank});
  return Create({std::move(tensor)});
}

Argument* CreateScalar(const std::byte* value, int code) {
  const DataType type = DataType::Of(code);
  if (type.kind == DataType::Kind::kOther) return Create({});
  return Create({{.type = type, .value = type.Load(value)}});
}

Argument* CreateList(Argument* const* tensors, uint64_t count) {
  Argument* list = Create({});
  for (Argument* tensor : std::span(tensors, count)) {
    if (tensor == nullptr) continue;
    std::erase(created, tensor);
    list->operands.push_back(tensor->operands.at(0));
    list->members.emplace_back(tensor);
  }
  return list;
}

int Destroy(Argument* argument) {
  std::erase(created, argument);
  const std::scoped_lock lock(GetPendingCalls().mutex);
  std::erase_if(GetPendingCalls().waiting, [argument](const Arguments& call) {
    return std::ranges::find(call, argument) != call.end();
  });
  delete argument;
  return 0;
}

int GetWorkspaceSize(const void* first_argument) {
  Arguments arguments = std::exchange(created, {});
  // Compilers differ in the order in which they evaluate a call's arguments.
  if (!arguments.empty() && arguments.front() != first_argument) std::ranges::reverse(arguments);
  const std::scoped_lock lock(GetPendingCalls().mutex);
  GetPendingCalls().waiting.push_back(std::move(arguments));
  return 0;
}

int Launch(const char* name) {
  KernelCall call{.name = name};
  {
    const std::scoped_lock lock(GetPendingCalls().mutex);
    std::deque<Arguments>& waiting = GetPendingCalls().waiting;
    if (waiting.empty())
      return ErrorCode(absl::InternalError("the kernel has not asked for its workspace"));
    for (const Argument* argument : waiting.front()) {
      std::ranges::copy(argument->operands, std::back_inserter(call.operands));
    }
    if (!waiting.front().empty()) waiting.front().back()->written_by = name;
    waiting.pop_front();
  }
  return ErrorCode(Runtime::Get().Launch(call));
}

// MindSpore asks after a kernel whose output shape depends on data. It has allocated for the
// largest result, and that is the guess.
int GetViewShape(const Argument* tensor, int64_t** shape, uint64_t* rank) {
  const Shape& largest = tensor->operands.at(0).shape;
  if (!tensor->written_by.empty()) Runtime::Get().GuessShape(tensor->written_by, largest);
  *shape = new int64_t[largest.size()];
  *rank = std::ranges::copy(largest, *shape).out - *shape;
  return 0;
}

void AddAclnnCalls(EntryPoints& calls) {
  calls.Add("aclCreateTensor", CreateTensor);
  calls.Add("aclCreateScalar", CreateScalar);
  calls.Add("aclCreateTensorList", CreateList);
  for (const char* name : {"aclCreateIntArray", "aclCreateFloatArray", "aclCreateBoolArray"}) {
    calls.Add(name, +[] { return Create({}); });
  }
  for (const char* name : {"aclDestroyTensor", "aclDestroyScalar", "aclDestroyTensorList",
                           "aclDestroyIntArray", "aclDestroyFloatArray", "aclDestroyBoolArray"}) {
    calls.Add(name, Destroy);
  }
  calls.Add("aclGetViewShape", GetViewShape);
  // Failing makes MindSpore describe the arguments anew for each launch.
  calls.Add("aclSetAclOpExecutorRepeatable", +[] { return 1; });
  calls.Add("dryrunGetWorkspaceSize", GetWorkspaceSize);
  calls.Add("dryrunLaunch", Launch);
}

std::atomic<bool> aclop_compiles = false;

KernelCall AclopCall(const char* name, std::span<Operand* const> inputs, Address* const* input_data,
                     std::span<Operand* const> outputs, Address* const* output_data) {
  KernelCall call{.name = name, .compiles = aclop_compiles};
  const auto append = [&call](std::span<Operand* const> tensors, Address* const* data) {
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (tensors[i] == nullptr || data[i] == nullptr) continue;
      call.operands.emplace_back(*tensors[i]).address = *data[i];
    }
    return call.operands.size();
  };
  const size_t input_count = append(inputs, input_data);
  call.output_count = append(outputs, output_data) - input_count;
  return call;
}

// The second version is for operators whose output shapes depend on data.
template <int kVersion>
int Execute(const char* name, int input_count, Operand* const* inputs, Address* const* input_data,
            int output_count, Operand* const* outputs, Address* const* output_data) {
  const KernelCall call = AclopCall(name, std::span(inputs, input_count), input_data,
                                    std::span(outputs, output_count), output_data);
  if (kVersion == 2 && call.output_count > 0) {
    Runtime::Get().GuessShape(name, call.operands.back().shape);
  }
  return ErrorCode(Runtime::Get().Launch(call));
}

void AddAclopCalls(EntryPoints& calls) {
  calls.Add(
      "aclCreateTensorDesc", +[](int type, int rank, const int64_t* shape) {
        return new Operand(Operand::Dense(Shape(shape, shape + rank), DataType::Of(type)));
      });
  calls.Add("aclDestroyTensorDesc", +[](const Operand* tensor) { delete tensor; });
  calls.Add("aclGetTensorDescNumDims", +[](const Operand* tensor) { return tensor->shape.size(); });
  calls.Add(
      "aclGetTensorDescDimV2", +[](const Operand* tensor, size_t dim, int64_t* length) {
        *length = tensor->shape[dim];
        return 0;
      });
  calls.Add("aclCreateDataBuffer", +[](Address start) { return new Address(start); });
  calls.Add(
      "aclDestroyDataBuffer", +[](const Address* buffer) {
        delete buffer;
        return 0;
      });
  calls.Add(
      "aclSetCompileopt", +[](int option, const char* value) {
        constexpr int kJitCompile = 10;
        if (option == kJitCompile) aclop_compiles = absl::string_view(value) == "enable";
        return 0;
      });
  calls.Add("aclopCompileAndExecute", Execute<1>);
  calls.Add("aclopCompileAndExecuteV2", Execute<2>);
}

}  // namespace

void AddOperatorCalls(EntryPoints& entry_points) {
  AddAclnnCalls(entry_points);
  AddAclopCalls(entry_points);
}

}  // namespace dryrun::cann
