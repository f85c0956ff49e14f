// What a collective's outputs contain. Simulated ranks exchange their small values, and each also
// contributes for the ranks it stands for, which makes the result a guess.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "bindings/torch/runtime/backend.h"
#include "simulator/communicator.h"
#include "tensor/values.h"

namespace dryrun::pytorch {

enum class Reduction : uint8_t { kSum, kAverage, kProduct, kMin, kMax, kAnd, kOr, kXor, kOther };

// One rank's side of a collective. Inputs, and outputs, count as one run of elements each.
struct Exchange {
  Collective kind = Collective::kBarrier;
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> outputs;
  // Where they hold a piece for each rank of the group, the pieces' lengths. Empty if equal.
  std::vector<int64_t> input_pieces;
  std::vector<int64_t> output_pieces;
  // The root, or the other end of a send or a receive, as a rank of the group.
  int peer = -1;
  int tag = 0;
  Reduction reduction = Reduction::kSum;
  // Of a mask that is being gathered. The other ranks' are taken to be like it.
  std::optional<double> density;
};

// A rank's inputs, as they travel between processes.
struct Contribution {
  Knowledge knowledge = Knowledge::kAbsent;
  std::string data;
  std::vector<int64_t> pieces;
};

struct Contributions {
  // The ranks of the whole job that are simulated, ascending.
  std::vector<int> simulated;
  // By global rank.
  std::map<int, Contribution> values;
};

Contribution Contribute(const Exchange& exchange);

// Ranks pad their pickles to the longest. One that joins late may have a longer one than those
// that the others agreed on, so their sizes may differ.
bool GathersPickles(const Exchange& exchange);

// Whether the outputs are integers that will be kept. Sizes, flags and pickles travel that way, and
// no guess can replace them.
bool NeedsTrueValues(const Exchange& exchange);

struct Membership {
  const std::vector<int>& ranks;
  int own;
  int cards;
};

// `received` must hold this rank's own contribution, or for an all-reduce at least one.
void Deliver(const Exchange& exchange, const Contributions& received, const Membership& group);

// While on, this thread's ranks are known to agree, so a stand-in's value is as good as the true
// one.
void SetRanksAgree(bool agree);

}  // namespace dryrun::pytorch
