// Works out expressions, with Python's meaning. Not thread-safe.
//
// Everything here throws StatusError when a value is of the wrong kind, such as the shape of an
// absent tensor, or when an expression takes too long.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "simulator/operators/syntax.h"

namespace dryrun {

using Definitions = absl::flat_hash_map<absl::string_view, const Expression*>;

class Evaluator {
 public:
  // A name is a definition's, or else `given` supplies it. `definitions` must outlive this.
  Evaluator(const Definitions& definitions, std::function<Value(absl::string_view)> given)
      : definitions_(definitions), given_(std::move(given)) {}

  Value Evaluate(absl::string_view text);
  // Replaces each {expression} in `text` with its value.
  std::string Fill(absl::string_view text);

 private:
  using Locals = std::vector<std::pair<absl::string_view, Value>>;

  Value Visit(const Expression& node, const Locals& locals);
  Value Compute(const Expression& node, const Locals& locals);
  Value Named(absl::string_view name, const Locals& locals);
  Value Call(absl::string_view name, const Value::List& arguments);
  Value Operate(const Expression& node, const Locals& locals);

  const Definitions& definitions_;
  const std::function<Value(absl::string_view)> given_;
  absl::flat_hash_map<std::string, Value> known_;
  int depth_ = 0;
  int64_t work_ = 0;
};

bool IsTrue(const Value& value);
double AsNumber(const Value& value);
// Rounded up. Also throws if it is beyond what any card holds.
int64_t AsSize(const Value& value);
const std::string& AsText(const Value& value);
const TensorSpec& AsTensor(const Value& value);
// A list's elements at any depth, or a lone value, without any that are None.
Value::List Flatten(const Value& value);
std::string Spell(const Value& value);

// The bytes of one element of a dtype, from its name.
int SizeOfDtype(absl::string_view dtype);

}  // namespace dryrun
