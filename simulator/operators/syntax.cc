#include "simulator/operators/syntax.h"

#include <algorithm>
#include <array>
#include <mutex>

#include "absl/container/node_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "tracing/status.h"

namespace dryrun {
namespace {

// Throws StatusError.
class ExpressionParser {
 public:
  explicit ExpressionParser(absl::string_view text) : rest_(text) { Advance(); }

  Expression Whole(bool is_definition) {
    Expression result = is_definition ? Definition() : Choice();
    if (!token_.empty()) Fail("the end");
    return result;
  }

 private:
  using Kind = Expression::Kind;

  // Each token may add a level to the tree, which is walked by recursion.
  static constexpr int kMostTokens = 1000;
  static constexpr int kMostBrackets = 20;
  // By precedence, lowest first. `not` and a minus sign come before levels 2 and 5.
  static constexpr std::array<std::array<absl::string_view, 9>, 6> kOperators = {
      {{"or"},
       {"and"},
       {"==", "!=", "<", "<=", ">", ">=", "in", "not", "is"},
       {"+", "-"},
       {"*", "/", "//", "%"},
       {"**"}}};

  template <typename... Parts>
  static Expression Node(Kind kind, absl::string_view word, Parts... parts) {
    Expression node{kind, std::string(word)};
    (node.parts.push_back(std::move(parts)), ...);
    return node;
  }

  static bool InWord(char letter) { return absl::ascii_isalnum(letter) || letter == '_'; }

  [[noreturn]] void Fail(absl::string_view expected) const {
    throw StatusError(absl::InvalidArgumentError(absl::StrCat(
        "expected ", expected, ", not ", token_.empty() ? "the end" : token_.substr(0, 20))));
  }

  size_t TokenLength() const {
    const auto run_of = [this](auto belongs) {
      return static_cast<size_t>(std::ranges::find_if_not(rest_, belongs) - rest_.begin());
    };
    if (rest_.empty()) return 0;
    if (absl::ascii_isdigit(rest_[0])) return run_of([](char c) { return InWord(c) || c == '.'; });
    if (InWord(rest_[0])) return run_of(InWord);
    if (rest_[0] == '\'') return std::min(rest_.find('\'', 1), rest_.size() - 1) + 1;
    const auto begins = [this](const char* pair) { return absl::StartsWith(rest_, pair); };
    return std::ranges::any_of(std::array{"==", "!=", "<=", ">=", "//", "**"}, begins) ? 2 : 1;
  }

  absl::string_view Advance() {
    if (++tokens_ > kMostTokens) Fail("a shorter expression");
    rest_ = absl::StripLeadingAsciiWhitespace(rest_);
    const absl::string_view next = rest_.substr(0, TokenLength());
    rest_.remove_prefix(next.size());
    return std::exchange(token_, next);
  }

  bool Take(absl::string_view token) {
    if (token_ != token) return false;
    Advance();
    return true;
  }

  void Expect(absl::string_view token) {
    if (!Take(token)) Fail(token);
  }

  absl::string_view Name() {
    if (token_.empty() || !InWord(token_[0]) || absl::ascii_isdigit(token_[0])) Fail("a name");
    return Advance();
  }

  Expression Definition() {
    Expression definition = Node(Kind::kDefinition, Name());
    if (Take("(")) {
      do definition.parts.push_back(Node(Kind::kName, Name()));
      while (Take(","));
      Expect(")");
    }
    Expect("=");
    definition.parts.push_back(Choice());
    return definition;
  }

  Expression Choice() {
    if (++brackets_ > kMostBrackets) Fail("fewer brackets");
    Expression result = Level(0);
    if (Take("if")) {
      Expression condition = Level(0);
      Expect("else");
      result = Node(Kind::kChoice, "", std::move(condition), std::move(result), Choice());
    }
    --brackets_;
    return result;
  }

  Expression Level(size_t level) {
    if (level == kOperators.size()) return Suffixes(Atom());
    if (level == 2 && Take("not")) return Node(Kind::kOperator, "not", Level(level));
    if (level == 5 && Take("-")) {
      return Node(Kind::kOperator, "-", Expression{.constant = Value(0.0)}, Level(level));
    }
    Expression left = Level(level + 1);
    while (!token_.empty() && std::ranges::count(kOperators[level], token_) > 0) {
      absl::string_view word = Advance();
      const bool negated = word == "not" || (word == "is" && Take("not"));
      if (word == "not") Expect(word = "in");
      left = Node(Kind::kOperator, word == "is" ? "==" : word, std::move(left), Level(level + 1));
      if (negated) left = Node(Kind::kOperator, "not", std::move(left));
      // Comparisons do not chain.
      if (level == 2) break;
    }
    return left;
  }

  Expression Atom() {
    if (Take("(")) {
      Expression inner = Choice();
      Expect(")");
      return inner;
    }
    if (Take("[")) return List();
    if (Take("None")) return {};
    if (token_ == "True" || token_ == "False") {
      return {.constant = Value(Advance() == "True" ? 1.0 : 0.0)};
    }
    if (token_.size() > 1 && token_.front() == '\'' && token_.back() == '\'') {
      const absl::string_view quoted = Advance();
      return {.constant = Value(std::string(quoted.substr(1, quoted.size() - 2)))};
    }
    if (double number = 0;
        !token_.empty() && absl::ascii_isdigit(token_[0]) && absl::SimpleAtod(token_, &number)) {
      Advance();
      return {.constant = Value(number)};
    }
    const absl::string_view name = Name();
    if (!Take("(")) return Node(Kind::kName, name);
    Expression call = Node(Kind::kCall, name);
    do call.parts.push_back(Choice());
    while (Take(","));
    Expect(")");
    return call;
  }

  Expression List() {
    Expression list = Node(Kind::kList, "");
    if (Take("]")) return list;
    do list.parts.push_back(Choice());
    while (Take(","));
    if (list.parts.size() == 1 && Take("for")) {
      list.kind = Kind::kComprehension;
      list.word = std::string(Name());
      Expect("in");
      list.parts.push_back(Level(0));
      list.parts.push_back(Take("if") ? Level(0) : Expression{.constant = Value(1.0)});
    }
    Expect("]");
    return list;
  }

  Expression Suffixes(Expression value) {
    while (true) {
      if (Take(".")) {
        value = Node(Kind::kAttribute, Name(), std::move(value));
      } else if (Take("[")) {
        value = Node(Kind::kIndex, "", std::move(value), token_ == ":" ? Expression() : Choice());
        if (Take(":")) {
          value.kind = Kind::kSlice;
          value.parts.push_back(token_ == "]" ? Expression() : Choice());
        }
        Expect("]");
      } else {
        return value;
      }
    }
  }

  absl::string_view rest_;
  absl::string_view token_;
  int tokens_ = 0;
  int brackets_ = 0;
};

template <bool kIsDefinition>
absl::StatusOr<const Expression*> ParseOnce(absl::string_view text) {
  static auto* const mutex = new std::mutex;
  static auto* const parsed = new absl::node_hash_map<std::string, Expression>;
  const std::scoped_lock lock(*mutex);
  if (const auto found = parsed->find(text); found != parsed->end()) return &found->second;
  try {
    return &parsed->emplace(text, ExpressionParser(text).Whole(kIsDefinition)).first->second;
  } catch (const StatusError& error) {
    return absl::InvalidArgumentError(
        absl::StrCat(error.what(), ", in \"", text.substr(0, 200), "\""));
  }
}

}  // namespace

absl::StatusOr<const Expression*> ParseExpression(absl::string_view text) {
  return ParseOnce<false>(text);
}

absl::StatusOr<const Expression*> ParseDefinition(absl::string_view text) {
  return ParseOnce<true>(text);
}

}  // namespace dryrun
