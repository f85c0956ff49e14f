// Every call passes the BackendSelect key, which lets us see host operators before their kernels
// do.
#include "bindings/torch/host/model_weights.h"

#include <ATen/CPUGeneratorImpl.h>

#include "bindings/torch/host/lazy_pages.h"
#include "bindings/torch/host/offloaded_state.h"
#include "bindings/torch/install.h"
#include "bindings/torch/operators/operator.h"
#include "bindings/torch/values/compute_mode.h"
#include "bindings/torch/values/contents.h"

namespace dryrun::pytorch {
namespace {

using torch::jit::Stack;

// A model up to this size gets the very weights that a real run would, from the same seed.
constexpr int64_t kReallyInitialisedBytes = 128 * kMiB;
std::atomic<int64_t> weight_bytes = 0;
constexpr int kSamples = 7;

std::function<bool()>& ConstructorTest() {
  static auto* const test = new std::function<bool()>([] { return false; });
  return *test;
}

// Before a random fill.
bool ExpectWeights(HostRegion& region) {
  if (!region.holds_weights && !region.is_parameter && !Computing() &&
      weight_bytes + static_cast<int64_t>(region.bytes) > kReallyInitialisedBytes) {
    region.holds_weights = ConstructorTest()();
  }
  return region.holds_weights;
}

void NotePatterns() {
  GetSimulator().AddNote(
      "Large weights on the host repeat a short sample of their initial distribution, so values "
      "computed from them there differ from a real run's.");
}

// The scalar arguments as text, or nothing if the result depends on more than those.
std::optional<std::string> DescribeFill(const c10::OperatorHandle& handle,
                                        c10::ArrayRef<c10::IValue> arguments) {
  std::string recipe = c10::toString(handle.operator_name());
  for (const c10::IValue& argument : arguments.slice(1)) {
    if (argument.isGenerator()) continue;
    if (argument.isTensor() && (argument.toTensor().dim() > 0 || !argument.toTensor().is_cpu())) {
      return std::nullopt;
    }
    recipe +=
        c10::str(" ", argument.isTensor() ? c10::IValue(argument.toTensor().item()) : argument);
  }
  return recipe;
}

// Applies an in-place operator to one pattern, in place of the whole tensor.
bool UpdatePattern(const c10::OperatorHandle& handle, c10::ArrayRef<c10::IValue> arguments,
                   HostRegion& region) {
  const at::Tensor& self = arguments[0].toTensor();
  const Operator op(handle);
  if (op.is_fill && (arguments.size() == 1 || arguments[1].toScalar().toComplexDouble() == 0.0)) {
    region.Cover(nullptr);
    return true;
  }
  if (op.is_random) ExpectWeights(region);
  const bool reads_self = op.overwritten == 0;
  const std::shared_ptr<const Pattern> before = reads_self ? region.pattern : nullptr;
  if (reads_self ? before == nullptr || before->dtype != self.scalar_type() ||
                       !region.WrittenRanges().empty()
                 : !region.holds_weights) {
    return false;
  }
  std::optional<std::string> recipe = DescribeFill(handle, arguments);
  if (!recipe) return false;
  // A constructor may draw again until it likes the values, so its draws take turns.
  static std::atomic<int> draws = 0;
  if (op.is_random && !region.is_parameter) *recipe += c10::str(" sample ", draws++ % kSamples);
  region.Cover(Pattern::Get(
      (before ? before->recipe : "") + *recipe, self.scalar_type(),
      before ? before->elements : region.PatternElements(self.scalar_type()),
      [&](const at::Tensor& values) {
        // The sample is no weight itself.
        const OrdinaryHostMemory ordinary;
        // Half-precision sampling is slow.
        const at::Tensor work =
            before ? before->Values().clone()
                   : values.new_empty(
                         values.sizes(),
                         c10::promoteTypes(self.scalar_type(),
                                           op.is_random ? c10::kFloat : self.scalar_type()));
        Stack stack(arguments.begin(), arguments.end());
        stack[0] = work;
        handle.callBoxed(stack);
        values.copy_(work);
      }));
  if (op.is_random) NotePatterns();
  return true;
}

// A cast or a deep copy repeats the same pattern, and really copies only what was written since.
bool CopyPattern(const at::Tensor& to, const at::Tensor& from, HostRegion& region) {
  const HostRegion* source = HostRegion::Behind(from);
  if (source == nullptr || source == &region || !source->covered || to.sizes() != from.sizes() ||
      to.strides() != from.strides()) {
    return false;
  }
  std::shared_ptr<const Pattern> pattern = source->pattern;
  if (pattern != nullptr && to.scalar_type() != from.scalar_type()) {
    if (pattern->dtype != from.scalar_type()) return false;
    pattern = Pattern::Get(
        pattern->recipe, to.scalar_type(), pattern->elements,
        [source](const at::Tensor& values) { values.copy_(source->pattern->Values()); });
  }
  region.Cover(std::move(pattern));
  region.holds_weights = source->holds_weights;
  for (const auto& [start, end] : source->WrittenRanges()) {
    const auto first = static_cast<int64_t>(start / from.itemsize());
    const auto count = static_cast<int64_t>((end - start) / from.itemsize());
    if (count == from.numel()) return false;
    to.as_strided({count}, {1}, first).copy_(from.as_strided({count}, {1}, first));
  }
  return true;
}

// As in `randn(...) * 0.02`. Returns an undefined tensor for any other product or quotient.
at::Tensor ScalePattern(const c10::OperatorHandle& handle, const at::Tensor& self,
                        const at::Tensor& factor, const HostRegion& region) {
  if (!region.holds_weights || region.pattern == nullptr || !self.is_floating_point() ||
      factor.dim() > 0 || factor.is_complex()) {
    return {};
  }
  const at::Tensor result = self.clone();
  return handle.schema().name() == "aten::mul" ? result.mul_(factor) : result.div_(factor);
}

// The result, or an undefined tensor if the real kernel must run.
at::Tensor RunOnPattern(const c10::OperatorHandle& handle, c10::ArrayRef<c10::IValue> arguments,
                        HostRegion& region) {
  const PlainDispatch plain;
  const at::Tensor& self = arguments[0].toTensor();
  if (!handle.schema().is_mutable()) {
    return ScalePattern(handle, self, arguments[1].toTensor(), region);
  }
  const bool is_done = handle.schema().name() == "aten::copy_"
                           ? CopyPattern(self, arguments[1].toTensor(), region)
                           : UpdatePattern(handle, arguments, region);
  return is_done ? self : at::Tensor();
}

void Intercept(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack* stack) {
  if (RunOffloaded(handle, *stack)) return;
  keys =
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  const size_t count = handle.schema().arguments().size();
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(*stack, count);
  HostRegion* region =
      keys.highestPriorityTypeId() == c10::DispatchKey::CPU && SimulatorIfAny() != nullptr
          ? HostRegion::Behind(arguments[0].toTensor())
          : nullptr;
  at::Tensor result = region != nullptr ? RunOnPattern(handle, arguments, *region) : at::Tensor();
  if (!result.defined()) return handle.redispatchBoxed(keys, stack);
  torch::jit::drop(*stack, count);
  stack->emplace_back(std::move(result));
}

}  // namespace

void MarkHostWeights(const at::Tensor& tensor) {
  HostRegion* region = HostRegion::Behind(tensor);
  if (region == nullptr) return;
  region->is_parameter = true;
  if (region->holds_weights || region->counted != nullptr) return;
  const auto bytes = static_cast<Bytes>(region->bytes);
  if (HasRoomForValues(bytes)) {
    HeldValueBytes() += bytes;
    region->counted = {region, [bytes](void*) { HeldValueBytes() -= bytes; }};
  } else {
    region->holds_weights = Computing() || (weight_bytes += bytes) > kReallyInitialisedBytes;
  }
}

void SetConstructorTest(std::function<bool()> test) { ConstructorTest() = std::move(test); }

void RestartWeightCount() { weight_bytes = 0; }

bool InitialisesLazily(const at::Tensor& tensor) {
  HostRegion* region = HostRegion::Behind(tensor);
  return region != nullptr && ExpectWeights(*region);
}

bool FillLazily(const at::Tensor& tensor, const std::optional<c10::Scalar>& value) {
  HostRegion* region = HostRegion::Behind(tensor);
  if (region == nullptr) return false;
  const c10::ScalarType dtype = tensor.scalar_type();
  const PlainDispatch plain;
  region->Cover(Pattern::Get(value ? c10::str(c10::IValue(*value)) : "filler", dtype,
                             region->PatternElements(dtype), [&](const at::Tensor& values) {
                               value ? values.fill_(*value)
                                     : values.copy_(Filler(values.sizes(), dtype));
                             }));
  return true;
}

void FillWithWeights(const at::Tensor& tensor) {
  const PlainDispatch plain;
  if (tensor.dim() < 2 || !tensor.is_floating_point()) {
    if (!FillLazily(tensor, std::nullopt)) {
      tensor.copy_(Filler(tensor.sizes(), tensor.scalar_type()));
    }
    return;
  }
  // Its own generator leaves the program's sequence as a real load would.
  const auto draw = [](const at::Tensor& values) {
    values.copy_(values.new_empty(values.sizes(), c10::kFloat)
                     .normal_(0, 0.02, at::detail::createCPUGenerator()));
  };
  HostRegion* region = HostRegion::Behind(tensor);
  if (region == nullptr) return draw(tensor);
  const c10::ScalarType dtype = tensor.scalar_type();
  region->Cover(Pattern::Get("weights", dtype, region->PatternElements(dtype), draw));
  region->holds_weights = true;
}

bool HasValues(const c10::Storage& storage) {
  if (!storage.device().is_cpu()) {
    const Buffer* buffer = Computing() ? BufferOf(storage.data_ptr()) : nullptr;
    const auto bytes = static_cast<Bytes>(storage.nbytes());
    return bytes < kMiB || (buffer != nullptr && buffer->contents.knowledge == Knowledge::kExact &&
                            (buffer->contents.host || HasRoomForValues(bytes)));
  }
  const HostRegion* region = HostRegion::Behind(storage);
  if (region == nullptr || region->pattern == nullptr) return true;
  const auto written = region->WrittenRanges();
  return written.size() == 1 && written[0].second - written[0].first == region->bytes;
}

void InstallHostMemory() {
  InstallHostAllocator();
  for (const char* name :
       {"uniform_", "normal_", "fill_.Scalar", "zero_", "copy_", "erfinv_", "clamp_", "mul_.Tensor",
        "div_.Tensor", "add_.Tensor", "mul.Tensor", "div.Tensor"}) {
    Kernels("aten", c10::DispatchKey::BackendSelect)
        .impl(name, torch::CppFunction::makeFromBoxedFunction<Intercept>());
  }
}

}  // namespace dryrun::pytorch
