// Storage, launches and host reads.
#include "tensor/tensor.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "simulator/session.h"
#include "tracing/status.h"

namespace dryrun {
namespace {

struct DTypeFacts {
  const char* name;
  int bytes;
  int64_t largest_known;
};

const DTypeFacts& FactsOf(DType dtype) {
  static constexpr std::array<DTypeFacts, 5> kFacts = {{{"bool", 1, kLargestKnownMask},
                                                        {"int64", 8, kLargestKnownIndices},
                                                        {"float16", 2, kLargestKnownFloats},
                                                        {"bfloat16", 2, kLargestKnownFloats},
                                                        {"float32", 4, kLargestKnownFloats}}};
  return kFacts[static_cast<size_t>(dtype)];
}

double Convert(double value, DType dtype) {
  if (dtype == DType::kBool) return value != 0 ? 1 : 0;
  return dtype == DType::kInt64 ? std::trunc(value) : static_cast<float>(value);
}

// Null with simulation off. Setting the variable is enough to attach a card.
std::shared_ptr<Simulator> ActiveSimulator() {
  if (!SimulationEnabled()) return nullptr;
  const bool level_zero = absl::NullSafeStringView(std::getenv(kSimulationVariable)) == "0";
  ThrowIfError(AttachIfAbsent({.level = level_zero ? 0 : 1}));
  return CurrentSimulator();
}

Site CallerSite() { return SimulationEnabled() ? CurrentSite() : Site{}; }

std::string Spell(const Values& values, DType dtype) {
  constexpr size_t kShown = 8;
  const std::string text = absl::StrJoin(absl::MakeConstSpan(values).subspan(0, kShown), ", ",
                                         [dtype](std::string* out, double value) {
                                           if (dtype == DType::kBool) {
                                             out->append(value != 0 ? "true" : "false");
                                           } else {
                                             absl::StrAppend(out, value);
                                           }
                                         });
  return values.size() == 1 ? text
                            : absl::StrCat("{", text, values.size() > kShown ? ", ...}" : "}");
}

}  // namespace

struct Tensor::Storage {
  Storage() = default;
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage() {
    if (allocation != nullptr) simulator->Free(allocation);
  }

  std::shared_ptr<Simulator> simulator;
  Allocation* allocation = nullptr;
  Knowledge knowledge = Knowledge::kAbsent;
  Values values;
  std::optional<double> guess;
};

Tensor::Tensor(const Shape& shape, DType dtype, const Site& site, std::optional<Category> category)
    : storage_(std::make_shared<Storage>()), shape_(shape), strides_(shape.size()), dtype_(dtype) {
  int64_t stride = 1;
  for (int64_t i = rank() - 1; i >= 0; --i) {
    strides_[i] = stride;
    if (shape[i] < 0 || __builtin_mul_overflow(stride, shape[i], &stride) || stride >> 59 != 0) {
      throw StatusError(absl::InvalidArgumentError(
          absl::StrCat("Tensor: the shape [", absl::StrJoin(shape, ", "), "] is out of range")));
    }
  }
  storage_->simulator = ActiveSimulator();
  if (storage_->simulator != nullptr && elements() > 0) {
    storage_->allocation = ValueOrThrow(
        storage_->simulator->Allocate(Spec().bytes(), {.site = site, .category = category}));
  }
}

Tensor Tensor::Empty(const Shape& shape, DType dtype) { return {shape, dtype, CallerSite()}; }

Tensor Tensor::Parameter(const Shape& shape, DType dtype) {
  return {shape, dtype, CallerSite(), Category::kParameter};
}

Tensor Tensor::Full(const Shape& shape, double value, DType dtype) {
  return Launch({.name = "fill_",
                 .output_shape = shape,
                 .output_dtype = dtype,
                 .compute = [&](const auto&) { return Values(ElementCount(shape), value); },
                 .guess = value});
}

Tensor Tensor::Ones(const Shape& shape, DType dtype) { return Full(shape, 1, dtype); }

Tensor Tensor::FromValues(const Shape& shape, Values values, DType dtype) {
  if (std::ssize(values) != ElementCount(shape)) {
    throw StatusError(absl::InvalidArgumentError(absl::StrCat(
        "FromValues: expected ", ElementCount(shape), " values, but got ", values.size())));
  }
  return Launch({.name = "copy_",
                 .output_shape = shape,
                 .output_dtype = dtype,
                 .compute = [&values](const auto&) { return std::move(values); }});
}

Knowledge Tensor::knowledge() const { return storage_->knowledge; }

TensorSpec Tensor::Spec() const {
  return {shape_, FactsOf(dtype_).name, FactsOf(dtype_).bytes, is_contiguous()};
}

Tensor Launch(const OperatorCall& call) {
  const Site site = CallerSite();
  Tensor output(call.output_shape, call.output_dtype, site);
  Tensor::Storage& storage = *output.storage_;
  Knowledge knowledge = call.compute ? Knowledge::kExact : Knowledge::kAbsent;
  Operation operation{call.name, {}, {output.Spec()}, call.attributes};
  bool inputs_are_small = true;
  for (const Tensor& input : call.inputs) {
    operation.inputs.push_back(input.Spec());
    knowledge = std::max(knowledge, input.knowledge());
    inputs_are_small &= input.elements() <= kLargestGuessedFloats;
  }
  if (const std::shared_ptr<Simulator>& simulator = storage.simulator) {
    ThrowIfError(
        simulator->Launch(simulator->card().Prepare(std::move(operation)), {.site = site}));
    if (output.elements() > FactsOf(call.output_dtype).largest_known) {
      knowledge = Knowledge::kAbsent;
    } else if (knowledge == Knowledge::kAbsent && call.compute && inputs_are_small) {
      knowledge = Knowledge::kGuessed;
    }
  }
  storage.knowledge = knowledge;
  storage.guess = call.guess;
  if (knowledge == Knowledge::kAbsent && !call.guess && storage.simulator && !call.inputs.empty()) {
    const Tensor& input = call.inputs[0];
    const bool is_absent = input.knowledge() == Knowledge::kAbsent;
    storage.guess =
        GuessValue(storage.simulator->card().GuessRuleOf(call.name),
                   {input.dtype() > DType::kInt64, input.elements(), output.elements(),
                    is_absent ? input.storage_->guess : std::nullopt, call.compared_with});
  }
  if (knowledge == Knowledge::kAbsent) return output;
  std::vector<Values> inputs;
  inputs.reserve(call.inputs.size());
  for (const Tensor& input : call.inputs) inputs.push_back(input.Gather());
  storage.values = call.compute(inputs);
  if (std::ssize(storage.values) != output.elements()) {
    throw StatusError(absl::InvalidArgumentError(
        absl::StrCat(call.name, ": expected compute to give ", output.elements(),
                     " values, but it gave ", storage.values.size())));
  }
  for (double& value : storage.values) value = Convert(value, call.output_dtype);
  return output;
}

Values Tensor::Gather() const {
  Values values(elements());
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    int64_t at = offset_;
    for (int64_t rest = i, d = rank() - 1; d >= 0; rest /= shape_[d--]) {
      at += rest % shape_[d] * strides_[d];
    }
    values[i] = knowledge() == Knowledge::kAbsent
                    ? Convert(storage_->guess.value_or(FillerValue(at)), dtype_)
                    : storage_->values[at];
  }
  return values;
}

Values Tensor::Read(absl::string_view operation) const {
  const std::shared_ptr<Simulator>& simulator = storage_->simulator;
  if (simulator == nullptr && knowledge() == Knowledge::kAbsent) {
    throw StatusError(absl::FailedPreconditionError(absl::StrCat(
        operation, ": the tensor's contents were never given, and only a dry run guesses")));
  }
  Values values = Gather();
  if (simulator != nullptr) {
    ThrowIfError(simulator->WithDevice(0, [](Device& device) {
      DRYRUN_RETURN_IF_ERROR(device.CheckHostMayWait());
      device.timeline().HostWait(device.timeline().Record(StreamId::kDefault));
      return absl::OkStatus();
    }));
    simulator->host_reads().Record(
        {CurrentSite().stack, operation, knowledge() != Knowledge::kExact},
        [&] { return Spell(values, dtype_); });
  }
  return values;
}

double Tensor::Item() const {
  if (elements() != 1) {
    throw StatusError(absl::InvalidArgumentError(
        absl::StrCat("Item: expected one element, but the tensor has ", elements())));
  }
  return Read("Item")[0];
}

Values Tensor::ToVector() const { return Read("ToVector"); }

}  // namespace dryrun
