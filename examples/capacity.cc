// The Simulator on its own: how many sequences' KV caches fit beside a model's weights?
#include <iostream>
#include <vector>

#include "simulator/simulator.h"
#include "tracing/report.h"

int main(int argc, char** argv) {
  using dryrun::kGiB;
  const auto created = dryrun::Simulator::Create(
      {.device = argc > 1 ? argv[1] : "910b4", .oom = dryrun::OomPolicy::kRaise});
  if (!created.ok()) {
    std::cerr << created.status().message() << "\n";
    return 2;
  }
  dryrun::Simulator& card = **created;
  if (!card.Allocate(15 * kGiB, {.category = dryrun::Category::kParameter}).ok()) return 3;
  int sequences = 0;
  while (card.Allocate(kGiB, {}).ok()) ++sequences;
  std::cout << sequences << " sequences fit\n";
  std::cerr << dryrun::RenderText(card.MakeReport());
}
