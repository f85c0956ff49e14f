// Parses the expressions of operator records, which are a small part of Python's. Thread-safe.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "simulator/operation.h"

namespace dryrun {

struct Expression {
  enum class Kind : uint8_t {
    kConstant,
    kName,
    kList,
    kComprehension,  // `word` takes each element; the parts are the item, the list and the filter
    kAttribute,
    kIndex,
    kSlice,
    kCall,
    kOperator,    // `word` spells it
    kChoice,      // the parts are the condition and the two results
    kDefinition,  // of `word`; the parts are its parameters, and then its body
  };

  Kind kind = Kind::kConstant;
  std::string word;
  std::vector<Expression> parts;
  Value constant;
};

// A text is parsed once, and the result lasts for the process.
absl::StatusOr<const Expression*> ParseExpression(absl::string_view text);
// "name = body" or "name(x, y) = body".
absl::StatusOr<const Expression*> ParseDefinition(absl::string_view text);

}  // namespace dryrun
