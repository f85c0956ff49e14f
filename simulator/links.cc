#include "simulator/links.h"

#include <algorithm>
#include <cmath>

#include "simulator/profile.pb.h"

namespace dryrun {
namespace {

// At the links' peak rates.
Seconds TransferSeconds(const Interconnect& links, Collective kind, double bytes, Placement group) {
  const double ranks = group.ranks;
  const double neighbours = group.neighbours;
  double node_speed = links.node_gigabytes_per_second();
  if (links.direct_links())
    node_speed *= (neighbours - 1) / std::max(links.cards_per_node() - 1, 1);
  const auto at = [bytes](double gigabytes_per_second, double share) {
    return gigabytes_per_second > 0 ? share * bytes / (gigabytes_per_second * 1e9) : 0;
  };
  const double port_speed = links.network_gigabytes_per_second();
  if (IsPointToPoint(kind)) return at(neighbours > 1 ? node_speed : port_speed, 1);
  if (kind == Collective::kAllToAll) {
    return std::max(at(node_speed, (neighbours - 1) / ranks),
                    at(port_speed, (ranks - neighbours) / ranks));
  }
  // First within each node, and then between them, where each card carries its own part.
  const Seconds inside = at(node_speed, 1 - 1 / neighbours);
  const Seconds between = at(port_speed, (1 - neighbours / ranks) / neighbours);
  // Behind a switch, rings do both at once.
  return links.direct_links() ? inside + between : std::max(inside, between);
}

}  // namespace

Placement::Placement(const Card& card, const std::vector<int>& ranks, int own_rank)
    : ranks(static_cast<int>(ranks.size())) {
  const int per_node = std::max(card.profile().interconnect().cards_per_node(), 1);
  neighbours = static_cast<int>(std::ranges::count_if(
      ranks, [&](int rank) { return rank / per_node == own_rank / per_node; }));
}

Seconds CollectiveSeconds(const Card& card, Collective kind, Bytes bytes, Placement group) {
  if (group.ranks < 2) return 0;
  const Speeds::Links& speeds = card.profile().performance().speeds().links();
  const double ranks = group.ranks;
  const double passes = kind == Collective::kAllReduce ? 2 : 1;
  const auto amount = static_cast<double>(bytes);
  // Large groups take a tree, or halve and double, where a ring would have more hops.
  const double hops = passes * std::min(ranks - 1, 3 * std::log2(ranks));
  const double latency = speeds.microseconds() + hops * speeds.hop_microseconds() +
                         speeds.ramp_microseconds() * std::sqrt(passes * amount / 1e6);
  const double share = speeds.share() * ranks / (ranks + speeds.spare_ranks());
  return 1e-6 * latency +
         passes * TransferSeconds(card.profile().interconnect(), kind, amount, group) / share;
}

}  // namespace dryrun
