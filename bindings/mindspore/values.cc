#include "bindings/mindspore/values.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"

namespace dryrun::cann {
namespace {

using Kind = DataType::Kind;

constexpr Bytes kMostPadding = 512 + 32;
constexpr Bytes kLargestKnown = 8 * kLargestKnownFloats + kMostPadding;

// Reads `arity` inputs, from number `first`. A third that is not given is 1, as `alpha` is.
struct Formula {
  size_t first;
  size_t arity;
  Number (*apply)(Number x, Number y, Number z);
};

#define DRYRUN_FORMULA(first, arity, expression)                         \
  Formula {                                                              \
    first, arity,                                                        \
        []([[maybe_unused]] Number x, [[maybe_unused]] Number y,         \
           [[maybe_unused]] Number z) -> Number { return (expression); } \
  }

const Formula* FindElementwise(absl::string_view name) {
  static const auto* const formulas = new absl::flat_hash_map<absl::string_view, Formula>{
      {"Zero", DRYRUN_FORMULA(1, 0, 0)},
      {"One", DRYRUN_FORMULA(1, 0, 1)},
      {"Fill", DRYRUN_FORMULA(1, 1, x)},
      {"Copy", DRYRUN_FORMULA(1, 1, x)},
      {"Assign", DRYRUN_FORMULA(1, 1, x)},
      {"Cast", DRYRUN_FORMULA(0, 1, x)},
      {"Expand", DRYRUN_FORMULA(0, 1, x)},
      {"Identity", DRYRUN_FORMULA(0, 1, x)},
      {"Abs", DRYRUN_FORMULA(0, 1, std::abs(x))},
      {"Neg", DRYRUN_FORMULA(0, 1, -x)},
      {"Floor", DRYRUN_FORMULA(0, 1, std::floor(x))},
      {"Ceil", DRYRUN_FORMULA(0, 1, std::ceil(x))},
      {"Sqrt", DRYRUN_FORMULA(0, 1, std::sqrt(x))},
      {"Rsqrt", DRYRUN_FORMULA(0, 1, 1 / std::sqrt(x))},
      {"Reciprocal", DRYRUN_FORMULA(0, 1, 1 / x)},
      {"Exp", DRYRUN_FORMULA(0, 1, std::exp(x))},
      {"Log", DRYRUN_FORMULA(0, 1, std::log(x))},
      {"Cos", DRYRUN_FORMULA(0, 1, std::cos(x))},
      {"Sin", DRYRUN_FORMULA(0, 1, std::sin(x))},
      {"IsFinite", DRYRUN_FORMULA(0, 1, std::isfinite(x))},
      {"IsInf", DRYRUN_FORMULA(0, 1, std::isinf(x))},
      {"LogicalNot", DRYRUN_FORMULA(0, 1, x == 0)},
      {"LogicalAnd", DRYRUN_FORMULA(0, 2, x != 0 && y != 0)},
      {"LogicalOr", DRYRUN_FORMULA(0, 2, x != 0 || y != 0)},
      {"Add", DRYRUN_FORMULA(0, 2, x + (y * z))},
      {"Adds", DRYRUN_FORMULA(0, 2, x + (y * z))},
      {"AssignAdd", DRYRUN_FORMULA(0, 2, x + y)},
      {"Sub", DRYRUN_FORMULA(0, 2, x - (y * z))},
      {"Subs", DRYRUN_FORMULA(0, 2, x - (y * z))},
      {"Mul", DRYRUN_FORMULA(0, 2, x * y)},
      {"Muls", DRYRUN_FORMULA(0, 2, x * y)},
      {"Div", DRYRUN_FORMULA(0, 2, x / y)},
      {"Divs", DRYRUN_FORMULA(0, 2, x / y)},
      {"FloorDivide", DRYRUN_FORMULA(0, 2, std::floor(x / y))},
      {"FloorDivides", DRYRUN_FORMULA(0, 2, std::floor(x / y))},
      {"Remainder", DRYRUN_FORMULA(0, 2, x - (y * std::floor(x / y)))},
      {"Pow", DRYRUN_FORMULA(0, 2, std::pow(x, y))},
      {"Maximum", DRYRUN_FORMULA(0, 2, std::isnan(y) ? y : std::max(x, y))},
      {"Minimum", DRYRUN_FORMULA(0, 2, std::isnan(y) ? y : std::min(x, y))},
      {"Eq", DRYRUN_FORMULA(0, 2, x == y)},
      {"Ne", DRYRUN_FORMULA(0, 2, x != y)},
      {"Gt", DRYRUN_FORMULA(0, 2, x > y)},
      {"Ge", DRYRUN_FORMULA(0, 2, x >= y)},
      {"Lt", DRYRUN_FORMULA(0, 2, x < y)},
      {"Le", DRYRUN_FORMULA(0, 2, x <= y)},
      {"SWhere", DRYRUN_FORMULA(0, 3, x != 0 ? y : z)},
  };
  const auto found = formulas->find(name);
  return found == formulas->end() ? nullptr : &found->second;
}

#undef DRYRUN_FORMULA

// The elementwise formula that folds a tensor to one value.
const Formula* FindReduction(absl::string_view name) {
  static const auto* const folds = new absl::flat_hash_map<absl::string_view, absl::string_view>{
      {"ReduceSum", "Add"}, {"Mean", "Add"},      {"Prod", "Mul"},
      {"Max", "Maximum"},   {"Amax", "Maximum"},  {"Min", "Minimum"},
      {"Amin", "Minimum"},  {"Any", "LogicalOr"}, {"All", "LogicalAnd"}};
  const auto found = folds->find(name);
  return found == folds->end() ? nullptr : FindElementwise(found->second);
}

// "InplacePowTensorScalar" is "Pow".
absl::string_view Stem(absl::string_view name) {
  absl::ConsumePrefix(&name, "Inplace");
  while (absl::ConsumeSuffix(&name, "Scalar") || absl::ConsumeSuffix(&name, "Tensor")) {
  }
  return name;
}

Bytes PositionOf(const Placed& placed, const Shape& shape, int64_t index) {
  const Operand& operand = *placed.operand;
  int64_t element = operand.offset;
  for (size_t back = 1; back <= operand.shape.size(); ++back) {
    const int64_t length = shape[shape.size() - back];
    const size_t dim = operand.shape.size() - back;
    if (operand.shape[dim] > 1) element += index % length * operand.strides[dim];
    index /= length;
  }
  return placed.offset + element * operand.type.bytes;
}

bool IsSmall(const Placed& placed) {
  const Operand& operand = *placed.operand;
  const int64_t elements = operand.elements();
  return placed.contents != nullptr && operand.type.kind != Kind::kOther && elements > 0 &&
         elements <= kLargestKnownFloats && placed.contents->size() <= kLargestKnown &&
         PositionOf(placed, operand.shape, elements - 1) < placed.contents->size();
}

bool Broadcasts(const Shape& from, const Shape& to) {
  return from.size() <= to.size() &&
         std::equal(from.rbegin(), from.rend(), to.rbegin(),
                    [](int64_t have, int64_t want) { return have == 1 || have == want; });
}

Knowledge KnowledgeOf(const Placed& placed) {
  if (placed.operand->value) return Knowledge::kExact;
  return IsSmall(placed) ? placed.contents->knowledge() : Knowledge::kAbsent;
}

// Element `index` of the operand, broadcast to `shape`.
Number Element(const Placed& placed, const Shape& shape, int64_t index) {
  if (placed.operand->value) return *placed.operand->value;
  return placed.operand->type.Load(placed.contents->bytes() + PositionOf(placed, shape, index));
}

// A scalar is rounded to the type of the floating-point tensor that it is compared with.
Number AsTypeOf(const Operand& tensor, Number scalar) {
  if (tensor.type.kind != Kind::kFloat) return scalar;
  std::array<std::byte, sizeof(double)> element{};
  tensor.type.Store(scalar, element.data());
  return tensor.type.Load(element.data());
}

template <typename Function>
void Store(const Placed& output, Knowledge knowledge, Function value_at) {
  const Operand& operand = *output.operand;
  // The output may overlap an input.
  std::vector<Number> values(operand.elements());
  for (int64_t index = 0; index < operand.elements(); ++index) values[index] = value_at(index);
  const bool everything = operand.whole && operand.elements() * operand.type.bytes + kMostPadding >
                                               output.contents->size();
  std::byte* bytes = output.contents->Overwrite(0, knowledge, everything);
  for (int64_t index = 0; bytes != nullptr && index < operand.elements(); ++index) {
    operand.type.Store(values[index], bytes + PositionOf(output, operand.shape, index));
  }
}

bool ComputeElementwise(const Formula& formula, std::span<const Placed> inputs,
                        const Placed& output) {
  if (inputs.size() < formula.first + formula.arity) return false;
  inputs = inputs.subspan(formula.first);
  inputs = inputs.first(std::min<size_t>(inputs.size(), formula.arity == 2 ? 3 : formula.arity));
  const Shape& shape = output.operand->shape;
  Knowledge knowledge = Knowledge::kExact;
  for (const Placed& input : inputs) {
    if (!Broadcasts(input.operand->shape, shape)) return false;
    knowledge = std::max(knowledge, KnowledgeOf(input));
  }
  if (knowledge == Knowledge::kAbsent) return false;
  const bool compares_with_scalar =
      output.operand->type.kind == Kind::kBool && inputs.size() == 2 && inputs[1].operand->value;
  Store(output, knowledge, [&](int64_t index) {
    std::array<Number, 3> values = {0, 0, 1};
    for (size_t i = 0; i < inputs.size(); ++i) values[i] = Element(inputs[i], shape, index);
    if (compares_with_scalar) values[1] = AsTypeOf(*inputs[0].operand, values[1]);
    return formula.apply(values[0], values[1], values[2]);
  });
  return true;
}

bool Compute(absl::string_view name, std::span<const Placed> inputs, const Placed& output) {
  if (!IsSmall(output)) return false;
  if (const Formula* formula = FindElementwise(name)) {
    return ComputeElementwise(*formula, inputs, output);
  }
  if (name == "Arange" && inputs.size() == 3 && inputs[0].operand->value &&
      inputs[2].operand->value) {
    Store(output, Knowledge::kExact,
          [start = Element(inputs[0], {}, 0), step = Element(inputs[2], {}, 0)](int64_t index) {
            return start + step * index;
          });
    return true;
  }
  const Formula* fold = FindReduction(name);
  if (fold == nullptr || inputs.empty() || output.operand->elements() != 1 ||
      KnowledgeOf(inputs[0]) == Knowledge::kAbsent) {
    return false;
  }
  const Operand& input = *inputs[0].operand;
  Number result = Element(inputs[0], input.shape, 0);
  for (int64_t index = 1; index < input.elements(); ++index) {
    result = fold->apply(result, Element(inputs[0], input.shape, index), 1);
  }
  if (name == "Mean") result /= input.elements();
  Store(output, KnowledgeOf(inputs[0]), [result](int64_t /*index*/) { return result; });
  return true;
}

bool IsOneOf(absl::string_view name, std::initializer_list<absl::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

// A healthy run: nothing overflows, masks let everything through, and choices are spread evenly.
GuessFacts FactsOf(std::span<const Placed> inputs, const Operand& output) {
  const Operand& input = *inputs[0].operand;
  GuessFacts facts{input.type.kind == Kind::kFloat, input.elements(), output.elements()};
  if (inputs[0].contents != nullptr) facts.uniform = inputs[0].contents->uniform();
  if (inputs.size() > 1) {
    facts.compared_with = inputs[1].operand->value;
    facts.compared_with_itself = inputs[1].operand->address == input.address;
  }
  return facts;
}

Guess GuessOutput(absl::string_view name, GuessRule rule, std::span<const Placed> inputs,
                  const Operand& output) {
  Guess guess{.type = output.type};
  if (name == "Zero" || rule == GuessRule::kOverflowCheck) return guess;
  const bool is_mask = output.type.kind == Kind::kBool;
  if (name == "One" || is_mask) {
    guess.constant = 1;
  } else if (output.type.kind == Kind::kFloat) {
    guess.constant = std::nullopt;
  }
  if (inputs.empty()) return guess;
  const GuessFacts facts = FactsOf(inputs, output);
  if (rule == GuessRule::kChoice && !is_mask && guess.constant) {
    // The dimension is not known: a reduction removes it, and otherwise it is taken to be the last.
    const Shape& shape = inputs[0].operand->shape;
    const bool keeps_it =
        !shape.empty() && output.shape.size() == shape.size() && output.shape.back() > 1;
    guess.choices =
        keeps_it ? shape.back() : facts.elements / std::max<int64_t>(output.elements(), 1);
  } else if (const std::optional<double> value = GuessValue(rule, facts)) {
    guess.constant = *value;
  }
  return guess;
}

}  // namespace

Number Guess::At(int64_t index) const {
  if (choices > 0) return GuessedIndex(index, choices);
  return constant.value_or(FillerValue(index));
}

std::byte* Contents::bytes() {
  if (knowledge_ == Knowledge::kAbsent || size_ > kLargestKnown) return nullptr;
  bytes_.resize(size_);
  return bytes_.data();
}

std::byte* Contents::Overwrite(Bytes offset, Knowledge knowledge, bool everything) {
  written_ = true;
  knowledge_ = everything ? knowledge : std::max(knowledge_, knowledge);
  if (size_ > kLargestKnown) knowledge_ = Knowledge::kAbsent;
  std::byte* start = bytes();
  return start == nullptr ? nullptr : start + offset;
}

void Contents::Forget(const Guess& guess) {
  written_ = true;
  knowledge_ = Knowledge::kAbsent;
  bytes_.clear();
  guess_ = guess;
}

void Contents::Doubt() { Overwrite(0, Knowledge::kGuessed); }

void Contents::CopyFrom(const Contents& source, Bytes source_offset, Bytes offset, Bytes size) {
  std::byte* destination = Overwrite(offset, source.knowledge());
  if (destination == nullptr) {
    Forget(source.guess_);
    return;
  }
  std::vector<std::byte> copy(size);
  source.Read(source_offset, copy);
  std::ranges::copy(copy, destination);
}

void Contents::Read(Bytes offset, std::span<std::byte> destination) const {
  if (!bytes_.empty()) {
    std::memcpy(destination.data(), bytes_.data() + offset, destination.size());
    return;
  }
  const size_t step = guess_.type.bytes;
  const bool zeros =
      guess_.type.kind == Kind::kOther || (guess_.choices == 0 && guess_.constant == 0);
  // A large guess repeats, so that reading it costs no more than a copy.
  const size_t period = zeros ? 0 : std::min(destination.size() / step, size_t{4096}) * step;
  for (size_t at = 0; at < period; at += step) {
    guess_.type.Store(guess_.At(static_cast<int64_t>(at / step)), &destination[at]);
  }
  if (period == 0) std::ranges::fill(destination, std::byte{0});
  for (size_t at = period; period > 0 && at < destination.size(); at += period) {
    std::memcpy(&destination[at], destination.data(), std::min(period, destination.size() - at));
  }
}

bool WriteOutputs(absl::string_view name, GuessRule rule, std::span<const Placed> inputs,
                  std::span<const Placed> outputs) {
  name = Stem(name);
  if (outputs.size() == 1 && Compute(name, inputs, outputs[0])) return true;
  for (const Placed& output : outputs) {
    if (output.contents == nullptr) continue;
    const Operand& operand = *output.operand;
    const Guess guess =
        GuessOutput(name, outputs.size() > 1 ? WithIndices(rule) : rule, inputs, operand);
    const bool worth_keeping =
        operand.type.kind != Kind::kFloat || operand.elements() <= kLargestGuessedFloats;
    if (IsSmall(output) && worth_keeping) {
      Store(output, Knowledge::kGuessed, [&guess](int64_t index) { return guess.At(index); });
    } else {
      output.contents->Forget(guess);
    }
  }
  return false;
}

}  // namespace dryrun::cann
