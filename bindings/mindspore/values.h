// What is known of the bytes in device memory, under the rules of tensor/values.h. Not thread-safe.
//
// Small tensors keep what the host sent them, and elementwise operators and whole-tensor reductions
// on those are computed. Any other kernel leaves a guess.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/strings/string_view.h"
#include "bindings/mindspore/tensors.h"
#include "simulator/operators/guess.h"
#include "tensor/values.h"

namespace dryrun::cann {

// Stands in for the elements that a kernel would have written.
struct Guess {
  Number At(int64_t index) const;

  DataType type;
  // With neither of these, filler.
  std::optional<Number> constant = 0;
  int64_t choices = 0;
};

// Of one allocation.
class Contents {
 public:
  explicit Contents(Bytes size) : size_(size) {}

  bool written() const { return written_; }
  Knowledge knowledge() const { return written_ ? knowledge_ : Knowledge::kGuessed; }
  // Null if the bytes are absent. Memory that was never written holds zeros.
  std::byte* bytes();

  // Says that the range from `offset` is about to be written, and returns where; null if absent.
  std::byte* Overwrite(Bytes offset, Knowledge knowledge, bool everything = false);
  void Forget(const Guess& guess);
  // The bytes stay, but a kernel may have changed them.
  void Doubt();
  void CopyFrom(const Contents& source, Bytes source_offset, Bytes offset, Bytes size);
  void Read(Bytes offset, std::span<std::byte> destination) const;
  // The value that every element was guessed to have, if the bytes are absent.
  std::optional<Number> uniform() const {
    return knowledge_ == Knowledge::kAbsent && guess_.choices == 0 ? guess_.constant : std::nullopt;
  }
  Bytes size() const { return size_; }

 private:
  Bytes size_;
  bool written_ = false;
  Knowledge knowledge_ = Knowledge::kExact;
  std::vector<std::byte> bytes_;
  Guess guess_;
};

// An operand, and where its storage starts. Scalars and empty tensors have no contents.
struct Placed {
  const Operand* operand = nullptr;
  Contents* contents = nullptr;
  Bytes offset = 0;
};

// `name` is CANN's, without "aclnn". Returns whether the outputs were computed rather than guessed.
bool WriteOutputs(absl::string_view name, GuessRule rule, std::span<const Placed> inputs,
                  std::span<const Placed> outputs);

}  // namespace dryrun::cann
