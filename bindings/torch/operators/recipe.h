// What an operator does with arguments of given shapes, learned once from its Meta kernel.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "bindings/torch/operators/operator.h"

namespace dryrun::pytorch {

struct Recipe {
  // One of the schema's return values: an argument, new tensors, or a constant.
  struct Result {
    int argument = -1;
    bool has_tensors = false;
    bool is_list = false;
    bool on_side_stream = false;
    // The kernel writes a temporary of the same size, and the result is a copy of that.
    bool staged = false;
    // An undefined tensor has an undefined dtype.
    std::vector<Layout> layouts;
    c10::IValue constant;
  };

  c10::DeviceIndex device = 0;
  std::vector<Result> results;
  // By operand: out= tensors that the call reshapes.
  std::vector<std::pair<size_t, Layout>> resizes;
  std::shared_ptr<const Kernel> kernel;
};

// Fills in call.operands. A call seen before, on this thread, runs no Python.
std::shared_ptr<const Recipe> FindRecipe(Call& call);

// Throws what the card would for a bad call.
Recipe MakeRecipe(const Call& call);

}  // namespace dryrun::pytorch
