// The caching allocator alone. Each request frees a random live block and takes a new one, so the
// free sets stay fragmented. Sizes are a training job's: mostly repeats of a few dozen.
#include <benchmark/benchmark.h>

#include <random>
#include <vector>

#include "simulator/allocator/caching_allocator.h"
#include "simulator/card.h"

namespace dryrun {
namespace {

void Requests(benchmark::State& state, const char* settings) {
  Driver driver(Bytes{1} << 50);
  Timeline timeline;
  CachingAllocator allocator(*ParseAllocatorConfig(Card::Load("910b3")->profile(), settings),
                             driver, timeline);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): runs must be comparable
  std::vector<Bytes> sizes(64);
  for (Bytes& size : sizes) size = (1 + static_cast<Bytes>(random() % 8)) << (random() % 25);
  std::vector<Block*> live(state.range(0));
  for (Block*& block : live) block = allocator.Allocate({.size = sizes[random() % sizes.size()]});
  std::vector<std::pair<size_t, Bytes>> script(1 << 18);
  for (auto& [slot, size] : script) {
    slot = random() % live.size();
    size = sizes[random() % sizes.size()];
  }
  size_t next = 0;
  for ([[maybe_unused]] auto iteration : state) {
    const auto [slot, size] = script[next++ % script.size()];
    allocator.Free(live[slot]);
    live[slot] = allocator.Allocate({.size = size});
  }
  state.SetItemsProcessed(state.iterations());
}

BENCHMARK_CAPTURE(Requests, default, "")->Arg(1000)->Arg(10'000);
BENCHMARK_CAPTURE(Requests, expandable, "expandable_segments:True")->Arg(1000)->Arg(10'000);

}  // namespace
}  // namespace dryrun

BENCHMARK_MAIN();
