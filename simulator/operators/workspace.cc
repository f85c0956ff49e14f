// The scratch memory of one call: copies and casts of its inputs, what its rule lists, and a
// result that cannot go straight into its output.
#include <algorithm>
#include <numeric>
#include <ranges>

#include "simulator/operators/rules.h"
#include "tracing/status.h"

namespace dryrun {
namespace {

// A call is a chain of kernels. A temporary is made by one, and lasts until the last that reads it.
struct Temporary {
  Bytes bytes;
  int made;
  int last_read;
};

class Chain {
 public:
  // Each stage of an input is a kernel that reads the one before. The main kernel reads the last.
  void AddInput(const std::vector<Bytes>& stages) {
    for (size_t i = 0; i < stages.size(); ++i, ++kernels_) {
      temporaries_.push_back({stages[i], kernels_, i + 1 < stages.size() ? kernels_ + 1 : kMain});
    }
  }
  void AddScratch(Bytes bytes) { temporaries_.push_back({bytes, kMain, kMain}); }
  // The main kernel makes the first stage, and one more kernel reads each.
  void AddResult(const std::vector<Bytes>& stages) {
    int kernel = kMain;
    for (const Bytes bytes : stages) {
      temporaries_.push_back({bytes, kernel, kernel + 1});
      ++kernel;
    }
  }

  // CANN gives a temporary the newest slot that is free, whatever its size, and pads each slot.
  Bytes InSlots(Bytes pad) const {
    std::vector<Temporary> slots;
    for (const Temporary& temporary : temporaries_) {
      const Bytes padded = RoundUp(temporary.bytes + pad, 512);
      const auto free = std::find_if(slots.rbegin(), slots.rend(), [&](const Temporary& slot) {
        return slot.last_read < temporary.made;
      });
      Temporary& slot = free == slots.rend() ? slots.emplace_back() : *free;
      slot = {std::max(slot.bytes, padded), temporary.made, temporary.last_read};
    }
    Bytes total = 0;
    for (const Temporary& slot : slots)
      total = AsSize(Value(static_cast<double>(total + slot.bytes)));
    return total;
  }

  std::vector<Bytes> InOrder() const {
    std::vector<Bytes> sizes;
    std::ranges::transform(temporaries_, std::back_inserter(sizes), &Temporary::bytes);
    return sizes;
  }

 private:
  static constexpr int kMain = 1 << 30;

  std::vector<Temporary> temporaries_;
  int kernels_ = 0;
};

bool Holds(const Value::List& tensors, const TensorSpec& wanted) {
  return std::ranges::any_of(tensors, [&wanted](const Value& each) {
    const TensorSpec& tensor = AsTensor(each);
    return tensor.shape == wanted.shape && tensor.strides == wanted.strides &&
           tensor.dtype == wanted.dtype && tensor.contiguous == wanted.contiguous;
  });
}

Value::List CopiedInputs(RecordedCall& call) {
  const std::string& name = call.operation.name;
  const Profile& profile = call.profile;
  if (ProfileLists(profile.strided_operator(), name)) return {};
  if (ProfileLists(profile.copying_operator(), name)) return Flatten(call.Evaluate("inputs"));
  // The records describe an NPU that copies as a rule, and an NVIDIA card that does not.
  const bool is_npu = profile.device_type() != "cuda";
  const std::string& copies = call.behaviour.copies();
  if (profile.has_copies_strided_inputs() && profile.copies_strided_inputs() != is_npu) {
    if (is_npu) return {};
    if (copies == "[]") return Flatten(call.Evaluate("inputs"));
  }
  return Flatten(call.Evaluate(copies));
}

void AddInputs(const Workspace& rule, const Value& dtype, RecordedCall& call, Chain& chain) {
  const Value::List copied = CopiedInputs(call);
  const Value::List cast = dtype.is_none()        ? Value::List()
                           : rule.casts().empty() ? Flatten(call.Evaluate("inputs"))
                                                  : Flatten(call.Evaluate(rule.casts()));
  for (const TensorSpec& input : call.operation.inputs) {
    if (!input.read || input.elements() == 0) continue;
    std::vector<Bytes> stages;
    if (!input.contiguous && Holds(copied, input)) {
      // CANN broadcasts a bool tensor as int32.
      const bool widens = !call.behaviour.separate_requests() && input.dtype == "bool" &&
                          std::ranges::count(input.strides, 0) > 0;
      if (widens) stages.push_back(4 * input.elements());
      stages.push_back(input.bytes());
    }
    if (Holds(cast, input) && input.dtype != AsText(dtype)) {
      stages.push_back(input.elements() * SizeOfDtype(AsText(dtype)));
    }
    chain.AddInput(stages);
  }
}

void AddResult(const Workspace& rule, const Value& dtype, RecordedCall& call, Chain& chain) {
  const Value result = call.Evaluate("result");
  if (result.is_none() || AsTensor(result).elements() == 0) return;
  const TensorSpec& output = AsTensor(result);
  const Value made = rule.result_dtype().empty() ? dtype : call.Evaluate(rule.result_dtype());
  std::vector<Bytes> stages;
  if (!made.is_none() && AsText(made) != output.dtype) {
    stages.push_back(output.elements() * SizeOfDtype(AsText(made)));
  }
  if (!output.contiguous && call.Holds("stages_strided_result")) stages.push_back(output.bytes());
  chain.AddResult(stages);
}

Evidence EvidenceFor(const Workspace& rule, RecordedCall& call) {
  if (call.Holds("rules_are_borrowed") && !rule.complete()) return Evidence::kExtrapolated;
  if (call.Holds(rule.recorded())) return Evidence::kExact;
  return rule.basis() == Workspace::SOURCE ? Evidence::kRead : Evidence::kExtrapolated;
}

// The most that is held at once.
Bytes PeakOfRequests(const std::vector<Bytes>& requests) {
  Bytes held = 0;
  Bytes peak = 0;
  for (const Bytes bytes : requests) {
    held = AsSize(Value(static_cast<double>(held + bytes)));
    peak = std::max(peak, held);
  }
  return peak;
}

void Apply(const Workspace& rule, RecordedCall& call, Kernel& kernel) {
  Chain chain;
  const Value dtype = rule.cast_to().empty() ? Value() : call.Evaluate(rule.cast_to());
  if (!rule.complete()) AddInputs(rule, dtype, call, chain);
  for (const std::string& text : rule.temporary()) {
    for (const Value& size : Flatten(call.Evaluate(text))) {
      const Bytes bytes = AsSize(size);
      if (bytes > 0 || (bytes < 0 && call.behaviour.separate_requests())) chain.AddScratch(bytes);
    }
  }
  if (!rule.complete()) AddResult(rule, dtype, call, chain);
  const Bytes unpadded =
      rule.unpadded().empty() ? 0 : std::max<Bytes>(AsSize(call.Evaluate(rule.unpadded())), 0);
  if (!call.behaviour.separate_requests()) {
    kernel.workspace = chain.InSlots(call.profile.allocator().request_pad_bytes()) + unpadded;
    return;
  }
  if (unpadded > 0) chain.AddScratch(unpadded);
  kernel.workspace = PeakOfRequests(chain.InOrder());
  kernel.requests = chain.InOrder();
}

}  // namespace

void SizeWorkspace(RecordedCall& call, Kernel& kernel) {
  // What is true of any kernel stands, should the rule fail.
  Workspace general;
  const std::optional<Bytes> from_profile = ProfileWorkspace(call.profile, call.operation);
  if (from_profile) general.set_unpadded(std::to_string(*from_profile));
  Apply(general, call, kernel);
  if (from_profile) {
    kernel.evidence = Evidence::kExtrapolated;
    return;
  }
  const auto& rules = call.behaviour.workspace();
  const auto rule = std::find_if(rules.rbegin(), rules.rend(), [&call](const Workspace& each) {
    return call.Applies(each.when());
  });
  if (rule == rules.rend()) return;
  Apply(*rule, call, kernel);
  kernel.evidence = EvidenceFor(*rule, call);
}

}  // namespace dryrun
