// The caching allocator alone. A request is an allocation and a free. Sizes are a training job's:
// repeats of a few dozen, from bytes to a hundred megabytes.
#include <benchmark/benchmark.h>

#include <array>
#include <random>
#include <vector>

#include "simulator/allocator/caching_allocator.h"
#include "simulator/card.h"

namespace dryrun {
namespace {

struct Fixture {
  explicit Fixture(const char* settings)
      : allocator(*ParseAllocatorConfig(Card::Load("910b3")->profile(), settings), driver,
                  timeline) {
    for (Bytes& size : sizes) size = (1 + static_cast<Bytes>(random() % 8)) << (random() % 25);
  }
  Bytes AnySize() { return sizes[random() % sizes.size()]; }
  Block* Take(Bytes size) { return allocator.Allocate({.size = size}); }

  Driver driver{Bytes{1} << 50};
  Timeline timeline;
  CachingAllocator allocator;
  std::mt19937 random{1};  // NOLINT(bugprone-random-generator-seed): runs must be comparable
  std::array<Bytes, 64> sizes{};
};

// Layers of one shape keep activations beside short-lived temporaries, and backward frees them.
void TrainingSteps(benchmark::State& state, const char* settings) {
  Fixture card(settings);
  std::vector<Block*> kept(state.range(0));
  for ([[maybe_unused]] auto iteration : state) {
    for (size_t i = 0; i < kept.size(); ++i) {
      Block* temporary = card.Take(card.sizes[32 + i % 32]);
      kept[i] = card.Take(card.sizes[i % 32]);
      card.allocator.Free(temporary);
    }
    for (size_t i = kept.size(); i-- > 0;) card.allocator.Free(kept[i]);
  }
  state.SetItemsProcessed(2 * state.range(0) * state.iterations());
}

// The worst case: no pattern, and free sets that stay fragmented.
void RandomFrees(benchmark::State& state, const char* settings) {
  Fixture card(settings);
  std::vector<Block*> live(state.range(0));
  for (Block*& block : live) block = card.Take(card.AnySize());
  std::vector<std::pair<size_t, Bytes>> script(1 << 18);
  for (auto& [slot, size] : script) {
    slot = card.random() % live.size();
    size = card.AnySize();
  }
  while (state.KeepRunningBatch(std::ssize(script))) {
    for (const auto& [slot, size] : script) {
      card.allocator.Free(live[slot]);
      live[slot] = card.Take(size);
    }
  }
  state.SetItemsProcessed(state.iterations());
}

BENCHMARK_CAPTURE(TrainingSteps, default, "")->Arg(1000)->Arg(10'000);
BENCHMARK_CAPTURE(TrainingSteps, expandable, "expandable_segments:True")->Arg(1000)->Arg(10'000);
BENCHMARK_CAPTURE(RandomFrees, default, "")->Arg(1000)->Arg(10'000);
BENCHMARK_CAPTURE(RandomFrees, expandable, "expandable_segments:True")->Arg(1000)->Arg(10'000);

}  // namespace
}  // namespace dryrun

BENCHMARK_MAIN();
