// Lets model code supply a value that a dry run cannot know. It can stay in production code: with
// simulation off it only evaluates the expression.
//
//   if (dryrun::Mock(true, a[0][0] > 0.5)) ...           // compares, but reads nothing
//   if (dryrun::Mock(false, [&] { return Any(a); })) ... // does not even compare
//   const int n = DRYRUN_MOCK(3, Sum(a).Item());         // nor does the macro
#pragma once

#include <functional>
#include <type_traits>
#include <utility>

#include "simulator/session.h"

namespace dryrun {

// Returns `value` while MS_SIMULATION_LEVEL is non-empty, and calls nothing. Otherwise returns
// `expression(args...)`, or `expression` itself if it is not callable, as `value`'s type.
template <typename Value, typename Expression, typename... Args>
[[nodiscard]] Value Mock(Value value, Expression&& expression, Args&&... args) {
  if (SimulationEnabled()) return value;
  if constexpr (std::is_invocable_v<Expression, Args...>) {
    return static_cast<Value>(
        std::invoke(std::forward<Expression>(expression), std::forward<Args>(args)...));
  } else {
    static_assert(sizeof...(Args) == 0, "Mock cannot call its second argument with the others");
    return static_cast<Value>(std::forward<Expression>(expression));
  }
}

}  // namespace dryrun

#define DRYRUN_MOCK(value, ...) ::dryrun::Mock((value), [&] { return __VA_ARGS__; })
