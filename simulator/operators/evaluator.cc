#include "simulator/operators/evaluator.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tracing/status.h"

namespace dryrun {
namespace {

using List = Value::List;

constexpr int kDeepest = 200;
constexpr int64_t kMostWork = 2'000'000;
constexpr double kLargestAmount = 0x1p56;

template <typename... Parts>
[[noreturn]] void Reject(const Parts&... parts) {
  throw StatusError(absl::InvalidArgumentError(absl::StrCat(parts...)));
}

template <typename T>
const T& Expected(const T* found, const char* kind, const Value& value) {
  if (found == nullptr) Reject(Spell(value), " is not ", kind);
  return *found;
}

const List& AsList(const Value& value) { return Expected(value.list(), "a list", value); }

template <typename T>
Value Number(T number) {
  return Value(static_cast<double>(number));
}

Value ListOf(const Shape& sizes) {
  List list;
  for (const int64_t size : sizes) list.push_back(Number(size));
  return Value(std::move(list));
}

bool AreEqual(const Value& left, const Value& right) {
  if (left.number() && right.number()) return *left.number() == *right.number();
  if (left.text() && right.text()) return *left.text() == *right.text();
  if (left.list() && right.list()) return std::ranges::equal(*left.list(), *right.list(), AreEqual);
  return left.tensor() ? left.tensor() == right.tensor() : left.is_none() && right.is_none();
}

// -1 if `whole` lacks it.
int64_t PositionIn(const Value& whole, const Value& part) {
  if (whole.text()) return static_cast<int64_t>(whole.text()->find(AsText(part)));
  const List& list = AsList(whole);
  const auto found = std::ranges::find_if(list, std::bind_front(AreEqual, part));
  return found == list.end() ? -1 : found - list.begin();
}

Shape StridesOf(const TensorSpec& tensor) {
  if (!tensor.strides.empty()) return tensor.strides;
  Shape strides(tensor.shape.size());
  std::exclusive_scan(tensor.shape.rbegin(), tensor.shape.rend(), strides.rbegin(), int64_t{1},
                      std::multiplies());
  return strides;
}

Value Attribute(const TensorSpec& tensor, absl::string_view name) {
  if (name == "shape") return ListOf(tensor.shape);
  if (name == "strides") return ListOf(StridesOf(tensor));
  if (name == "rank") return Number(tensor.shape.size());
  if (name == "elements") return Number(tensor.elements());
  if (name == "bytes") return Number(tensor.bytes());
  if (name == "element_bytes") return Number(tensor.element_bytes);
  if (name == "dtype") return Value(tensor.dtype);
  if (name == "contiguous") return Number(tensor.contiguous);
  if (name == "matrix_layout") return Number(tensor.matrix_layout);
  if (name == "format") return Number(static_cast<int>(tensor.format));
  if (name == "read") return Number(tensor.read);
  if (name == "written") return Number(tensor.written);
  Reject("a tensor has no ", name);
}

Value Slice(const Value& whole, const Value& from, const Value& to) {
  const int64_t length = whole.text() ? std::ssize(*whole.text()) : std::ssize(AsList(whole));
  const auto place = [length](const Value& given, int64_t otherwise) {
    const int64_t at = given.is_none() ? otherwise : AsSize(given);
    return std::clamp<int64_t>(at < 0 ? at + length : at, 0, length);
  };
  const int64_t first = place(from, 0);
  const int64_t end = std::max(first, place(to, length));
  if (whole.text()) return Value(whole.text()->substr(first, end - first));
  return Value(List(whole.list()->begin() + first, whole.list()->begin() + end));
}

Value Element(const List& list, int64_t index) {
  if (index < -std::ssize(list) || index >= std::ssize(list)) {
    Reject("a list of ", list.size(), " has no element ", index);
  }
  return list[index < 0 ? index + std::ssize(list) : index];
}

double Arithmetic(absl::string_view word, double left, double right) {
  if (word == "+") return left + right;
  if (word == "-") return left - right;
  if (word == "*") return left * right;
  if (word == "**") return std::pow(left, right);
  if (word == "<") return left < right;
  if (word == "<=") return left <= right;
  if (word == ">") return left > right;
  if (word == ">=") return left >= right;
  if (right == 0) Reject("division by zero");
  if (word == "/") return left / right;
  const double quotient = std::floor(left / right);
  return word == "//" ? quotient : left - quotient * right;
}

// Over several arguments, or over one list.
std::optional<Value> Fold(absl::string_view name, const List& arguments) {
  const List& items =
      arguments.size() == 1 && arguments[0].list() ? *arguments[0].list() : arguments;
  const auto fold = [&items](double start, auto combine) {
    for (const Value& item : items) start = combine(start, AsNumber(item));
    return Value(start);
  };
  if (name == "any") return Number(std::ranges::any_of(items, IsTrue));
  if (name == "all") return Number(std::ranges::all_of(items, IsTrue));
  if (name == "sum") return fold(0, std::plus());
  if (name == "product") return fold(1, std::multiplies());
  if (name == "min") return fold(AsNumber(Element(items, 0)), std::ranges::min);
  if (name == "max") return fold(AsNumber(Element(items, 0)), std::ranges::max);
  return std::nullopt;
}

Value BuiltInFunction(absl::string_view name, const List& arguments) {
  if (std::optional<Value> folded = Fold(name, arguments)) return *std::move(folded);
  const Value& first = arguments[0];
  if (name == "index") return Number(PositionIn(first, Element(arguments, 1)));
  if (name == "len") return Number(first.text() ? first.text()->size() : AsList(first).size());
  if (name == "listed") return Value(Flatten(Value(arguments)));
  if (name == "is_tensor") return Number(first.tensor() != nullptr);
  if (name == "abs") return Value(std::abs(AsNumber(first)));
  if (name == "log2") return Value(std::log2(AsNumber(first)));
  if (name == "upper") return Value(absl::AsciiStrToUpper(AsText(first)));
  if (name == "size_of") return Number(SizeOfDtype(AsText(first)));
  if (name != "range") Reject("there is no function ", name);
  const int64_t start = arguments.size() > 1 ? AsSize(first) : 0;
  const int64_t end = AsSize(arguments.back());
  if (end - start > kMostWork) Reject("the range is too long");
  List list;
  for (int64_t i = start; i < end; ++i) list.push_back(Number(i));
  return Value(std::move(list));
}

// Counts shared lists once for each place that holds them, as any walk over it would.
int64_t Weight(const Value& value) {
  if (value.list() == nullptr) return 1;
  int64_t weight = 1;
  for (const Value& element : *value.list()) {
    weight += Weight(element);
    if (weight > kMostWork) break;
  }
  return weight;
}

}  // namespace

Value Evaluator::Evaluate(absl::string_view text) {
  work_ = 0;
  return Visit(*ValueOrThrow(ParseExpression(text)), {});
}

std::string Evaluator::Fill(absl::string_view text) {
  const size_t open = text.find('{');
  const size_t close = text.find('}', open);
  if (close == absl::string_view::npos) return std::string(text);
  return absl::StrCat(text.substr(0, open),
                      Spell(Evaluate(text.substr(open + 1, close - open - 1))),
                      Fill(text.substr(close + 1)));
}

Value Evaluator::Visit(const Expression& node, const Locals& locals) {
  const absl::Cleanup leave = [this] { --depth_; };
  if (++depth_ > kDeepest) Reject("its definitions go too deep, or round in a circle");
  Value value = Compute(node, locals);
  work_ += node.kind == Expression::Kind::kName ? 1 : Weight(value);
  if (work_ > kMostWork) Reject("it takes too long to work out");
  return value;
}

Value Evaluator::Compute(const Expression& node, const Locals& locals) {
  using Kind = Expression::Kind;
  const auto part = [&](size_t index) { return Visit(node.parts[index], locals); };
  List list;
  switch (node.kind) {
    case Kind::kName:
      return Named(node.word, locals);
    case Kind::kList:
    case Kind::kCall:
      for (size_t i = 0; i < node.parts.size(); ++i) list.push_back(part(i));
      return node.kind == Kind::kList ? Value(std::move(list)) : Call(node.word, list);
    case Kind::kComprehension: {
      const Value source = part(1);
      Locals inner = locals;
      inner.emplace_back(node.word, Value());
      for (const Value& element : AsList(source)) {
        inner.back().second = element;
        if (IsTrue(Visit(node.parts[2], inner))) list.push_back(Visit(node.parts[0], inner));
      }
      return Value(std::move(list));
    }
    case Kind::kAttribute:
      return Attribute(AsTensor(part(0)), node.word);
    case Kind::kIndex:
      return Element(AsList(part(0)), AsSize(part(1)));
    case Kind::kSlice:
      return Slice(part(0), part(1), part(2));
    case Kind::kOperator:
      return Operate(node, locals);
    case Kind::kChoice:
      return part(IsTrue(part(0)) ? 1 : 2);
    default:
      return node.constant;
  }
}

Value Evaluator::Named(absl::string_view name, const Locals& locals) {
  const auto local = std::find_if(locals.rbegin(), locals.rend(),
                                  [name](const auto& each) { return each.first == name; });
  if (local != locals.rend()) return local->second;
  if (const auto found = known_.find(name); found != known_.end()) return found->second;
  Value value = definitions_.contains(name) ? Call(name, {}) : given_(name);
  return known_[name] = std::move(value);
}

Value Evaluator::Call(absl::string_view name, const List& arguments) {
  const auto found = definitions_.find(name);
  if (found == definitions_.end()) return BuiltInFunction(name, arguments);
  const std::vector<Expression>& parts = found->second->parts;
  if (arguments.size() + 1 != parts.size()) Reject(name, " takes ", parts.size() - 1, " arguments");
  Locals parameters;
  for (size_t i = 0; i < arguments.size(); ++i)
    parameters.emplace_back(parts[i].word, arguments[i]);
  return Visit(parts.back(), parameters);
}

Value Evaluator::Operate(const Expression& node, const Locals& locals) {
  const std::string& word = node.word;
  Value left = Visit(node.parts[0], locals);
  if (word == "not") return Number(!IsTrue(left));
  const bool is_logic = word == "and" || word == "or";
  if (is_logic && IsTrue(left) == (word == "or")) return left;
  Value right = Visit(node.parts[1], locals);
  if (is_logic) return right;
  if (word == "==" || word == "!=") return Number(AreEqual(left, right) == (word == "=="));
  if (word == "in") return Number(PositionIn(right, left) >= 0);
  if (word != "+" || !left.list()) return Value(Arithmetic(word, AsNumber(left), AsNumber(right)));
  List joined = *left.list();
  std::ranges::copy(AsList(right), std::back_inserter(joined));
  return Value(std::move(joined));
}

bool IsTrue(const Value& value) {
  if (value.number()) return *value.number() != 0;
  if (value.text()) return !value.text()->empty();
  return value.list() ? !value.list()->empty() : !value.is_none();
}

double AsNumber(const Value& value) { return Expected(value.number(), "a number", value); }

int64_t AsSize(const Value& value) {
  const double number = std::ceil(AsNumber(value));
  if (!(std::abs(number) <= kLargestAmount)) Reject(number, " is out of range");
  return static_cast<int64_t>(number);
}

const std::string& AsText(const Value& value) { return Expected(value.text(), "text", value); }

const TensorSpec& AsTensor(const Value& value) {
  return Expected(value.tensor(), "a tensor", value);
}

Value::List Flatten(const Value& value) {
  if (value.list() == nullptr) return value.is_none() ? List() : List{value};
  List flat;
  for (const Value& element : *value.list()) {
    std::ranges::move(Flatten(element), std::back_inserter(flat));
  }
  return flat;
}

std::string Spell(const Value& value) {
  if (const double* number = value.number()) {
    const bool whole = std::abs(*number) <= kLargestAmount && *number == std::floor(*number);
    return whole ? absl::StrCat(static_cast<int64_t>(*number)) : absl::StrCat(*number);
  }
  if (const TensorSpec* tensor = value.tensor()) {
    return absl::StrCat(tensor->dtype, " ", Spell(ListOf(tensor->shape)));
  }
  if (value.list() == nullptr) return value.text() ? *value.text() : "None";
  const auto append = [](std::string* text, const Value& element) { *text += Spell(element); };
  return absl::StrCat("[", absl::StrJoin(*value.list(), ", ", append), "]");
}

int SizeOfDtype(absl::string_view dtype) {
  // The first number in a name counts its bits.
  int bits = 0;
  for (const char letter : dtype.substr(0, 12)) {
    if (absl::ascii_isdigit(letter) && bits < 100) {
      bits = 10 * bits + (letter - '0');
    } else if (bits > 0) {
      break;
    }
  }
  return std::max(bits / 8, 1);
}

}  // namespace dryrun
