// Large host tensors whose pages are never touched unless someone looks.
//
// A 70B model is built on the host before it moves to the card. Filling it would take minutes and
// hundreds of gigabytes, and leaving it unfilled would give silent zeros to a layer that stays
// behind. So one short Pattern of properly initialised values is mapped over the whole tensor again
// and again, copy-on-write. Any reader sees plausible weights, writes work, and so does fork.
#pragma once

#include <memory>
#include <string>

#include "bindings/torch/prelude.h"

namespace dryrun::pytorch {

class Pattern {
 public:
  // Shared among all who ask with the same `recipe`, which must determine what `fill` writes.
  static std::shared_ptr<const Pattern> Get(const std::string& recipe, c10::ScalarType dtype,
                                            int64_t elements,
                                            absl::FunctionRef<void(const at::Tensor&)> fill);
  Pattern(const Pattern&) = delete;
  Pattern& operator=(const Pattern&) = delete;
  ~Pattern();

  // A view of the values, to read.
  at::Tensor Values() const;

  const std::string recipe;
  const c10::ScalarType dtype;
  const int64_t elements;

 private:
  friend struct HostRegion;
  Pattern(std::string full_recipe, c10::ScalarType element_type, int64_t count);
  size_t bytes() const { return elements * c10::elementSize(dtype); }

  const int file_;
};

// The mapping behind one large host storage.
struct HostRegion {
  // Null unless `tensor` is dense and covers such a storage whole.
  static HostRegion* Behind(const at::Tensor& tensor);
  static HostRegion* Behind(const c10::Storage& storage);

  // A pattern length that keeps the number of mappings low.
  int64_t PatternElements(c10::ScalarType dtype) const;
  // Replaces the contents with repeats of `new_pattern`, or with zeros if it is null.
  void Cover(std::shared_ptr<const Pattern> new_pattern);
  // The byte ranges written since Cover, or the whole if the system does not say.
  std::vector<std::pair<size_t, size_t>> WrittenRanges() const;

  char* data;
  size_t bytes;
  bool is_parameter = false;
  // Its fills may be replaced by a pattern.
  bool holds_weights = false;
  // Whether Cover was called.
  bool covered = false;
  std::shared_ptr<const Pattern> pattern;
  // Set while it counts as offloaded state. See offloaded_state.h.
  std::shared_ptr<void> offloaded;
  // Set while it holds real weights that count against the limit of --compute.
  std::shared_ptr<void> counted;
};

// While one lives, this thread's storages get no HostRegion, whose fresh pages are slow to touch.
class OrdinaryHostMemory {
 public:
  OrdinaryHostMemory();
  OrdinaryHostMemory(const OrdinaryHostMemory&) = delete;
  OrdinaryHostMemory& operator=(const OrdinaryHostMemory&) = delete;
  ~OrdinaryHostMemory();
};

// Gives large host storages a HostRegion from now on.
void InstallHostAllocator();

}  // namespace dryrun::pytorch
