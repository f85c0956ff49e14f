#include "simulator/communicator.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "simulator/profile.pb.h"
#include "tracing/status.h"

namespace dryrun {
namespace {

// Each communicator has a stream, numbered apart from those that a program can ask for.
std::atomic<int64_t> next_stream = 2000;

absl::StatusOr<int64_t> Setting(const std::string& variable, int64_t fallback, int64_t lowest,
                                int64_t highest) {
  const char* text = variable.empty() ? nullptr : std::getenv(variable.c_str());
  if (text == nullptr) return fallback;
  int64_t value = 0;
  if (absl::SimpleAtoi(text, &value) && value >= lowest && value <= highest) return value;
  return absl::InvalidArgumentError(absl::StrCat(variable, " must be a whole number from ", lowest,
                                                 " to ", highest, ", not '", text, "'"));
}

absl::StatusOr<int64_t> Mebibytes(const CommunicatorBuffer& buffer, int64_t lowest) {
  constexpr int64_t kLargest = 1 << 20;
  return Setting(buffer.variable(), buffer.mebibytes(), lowest, kLargest);
}

absl::StatusOr<Protection> ProtectionFor(const CollectiveCall& call, const Interconnect& traits) {
  if (traits.memory_reuse_variable().empty()) {
    return call.asynchronous ? Protection::kHoldUntilWait : Protection::kNone;
  }
  const absl::StatusOr<int64_t> mode = Setting(traits.memory_reuse_variable(), 1, 0, 3);
  DRYRUN_RETURN_IF_ERROR(mode.status());
  if (*mode == 0) return Protection::kRecord;
  // Mode 3 also frees, at the wait, blocks that were released before it. Here they stay until the
  // transfer ends, which errs on the high side.
  return *mode == 2 && !IsPointToPoint(call.kind) ? Protection::kHoldUntilWait
                                                  : Protection::kRecordUntilWait;
}

int NodeOf(int rank, const Card& card) {
  return rank / std::max(card.profile().interconnect().cards_per_node(), 1);
}

bool SpansNodes(const std::vector<int>& ranks, const Card& card) {
  return std::ranges::any_of(
      ranks, [&](int rank) { return NodeOf(rank, card) != NodeOf(ranks.front(), card); });
}

}  // namespace

Communicator::Communicator(std::shared_ptr<Simulator> simulator, GroupSpec group,
                           const Options& options)
    : simulator_(std::move(simulator)),
      group_(std::move(group)),
      options_(options),
      spans_nodes_(SpansNodes(group_.ranks, simulator_->card())) {}

absl::Status Communicator::Connect(const Context& context) {
  if (options_.on_host) return absl::OkStatus();
  return simulator_->WithDevice(context.device, [&](Device& device) {
    return LinkTo(kWholeGroup, device, context).status();
  });
}

absl::StatusOr<Transfer> Communicator::Issue(const CollectiveCall& call, const Context& context,
                                             absl::Span<Allocation* const> tensors) {
  const Interconnect& traits = simulator_->card().profile().interconnect();
  const absl::StatusOr<Protection> protection =
      options_.on_host ? Protection::kNone : ProtectionFor(call, traits);
  DRYRUN_RETURN_IF_ERROR(protection.status());
  Transfer transfer{.device = context.device, .stream = context.stream, .protection = *protection};
  bool first_use = false;
  DRYRUN_RETURN_IF_ERROR(simulator_->WithDevice(context.device, [&](Device& device) {
    Traffic::Group& traffic = TrafficOn(device, context.device);
    first_use = traffic.tallies.empty();
    Traffic::Tally& tally = traffic.tallies[call.kind];
    ++tally.calls;
    tally.bytes += call.bytes;
    if (options_.on_host) return absl::OkStatus();

    const bool pairwise = IsPointToPoint(call.kind) && !call.batched;
    const absl::StatusOr<Link> link = LinkTo(pairwise ? call.peer : kWholeGroup, device, context);
    DRYRUN_RETURN_IF_ERROR(link.status());
    if (call.kind == Collective::kAllToAll && tally.calls == 1) {
      // Every two ranks connect, where a ring connects only neighbours.
      const int64_t neighbours =
          std::min<int64_t>(std::ssize(group_.ranks), traits.cards_per_node());
      const Bytes more =
          traits.all_to_all_mebibytes() * kMiB * std::max<int64_t>(neighbours - 1, 0);
      if (more > 0) DRYRUN_RETURN_IF_ERROR(device.HoldOutside(more, context, "an all-to-all"));
      links_[{context.device, kWholeGroup}].buffer += more;
      traffic.buffer_bytes += more;
    }
    if (transfer.protection != Protection::kNone) transfer.stream = link->stream;
    if (transfer.protection == Protection::kRecord ||
        transfer.protection == Protection::kRecordUntilWait) {
      for (Allocation* tensor : tensors) {
        device.allocator().RecordStream(tensor->block, transfer.stream);
      }
    }
    const Seconds duration = Duration(call);
    tally.seconds += duration;
    Timeline& timeline = device.timeline();
    timeline.StreamWait(transfer.stream, timeline.Record(context.stream));
    Context on_link = context;
    on_link.stream = transfer.stream;
    DRYRUN_RETURN_IF_ERROR(
        device.Launch({.operation = {NameOf(call.kind)}, .duration = duration}, on_link));
    transfer.completes_at = timeline.Record(transfer.stream);
    return absl::OkStatus();
  }));
  if (first_use && !options_.on_host && !traits.caveat().empty()) {
    simulator_->AddNote(traits.caveat());
  }
  return transfer;
}

void Communicator::Wait(const Transfer& transfer, const Context& context,
                        absl::Span<Allocation* const> tensors) {
  if (options_.on_host) return;
  const auto wait = [&](Device& device) {
    device.timeline().StreamWait(context.stream, transfer.completes_at);
    if (transfer.protection != Protection::kRecordUntilWait) return absl::OkStatus();
    for (Allocation* tensor : tensors) {
      auto& streams = tensor->block->other_streams;
      streams.erase(std::ranges::remove(streams, transfer.stream).begin(), streams.end());
    }
    return absl::OkStatus();
  };
  // Only a card's first use can fail.
  simulator_->WithDevice(transfer.device, wait).IgnoreError();
}

void Communicator::Close() {
  for (const auto& [key, link] : std::exchange(links_, {})) {
    const auto release = [bytes = link.buffer](Device& device) {
      device.ReleaseOutside(bytes);
      return absl::OkStatus();
    };
    simulator_->WithDevice(key.first, release).IgnoreError();
  }
}

absl::StatusOr<Communicator::Link> Communicator::LinkTo(int peer, Device& device,
                                                        const Context& context) {
  if (const auto known = links_.find({context.device, peer}); known != links_.end()) {
    return known->second;
  }
  const Interconnect& traits = simulator_->card().profile().interconnect();
  const bool pairwise = peer != kWholeGroup;
  const CommunicatorBuffer& buffer = pairwise ? traits.pair_buffer() : traits.group_buffer();
  absl::StatusOr<int64_t> mebibytes = Mebibytes(buffer, pairwise ? 0 : 1);
  DRYRUN_RETURN_IF_ERROR(mebibytes.status());
  if (pairwise && *mebibytes == 0) return LinkTo(kWholeGroup, device, context);
  if (!pairwise && options_.buffer_mebibytes) mebibytes = *options_.buffer_mebibytes;
  const Link link{StreamId{next_stream++}, *mebibytes * buffer.copies() * kMiB};
  DRYRUN_RETURN_IF_ERROR(device.HoldOutside(
      link.buffer, context, absl::StrCat("the buffers of a ", group_.backend, " communicator")));
  TrafficOn(device, context.device).buffer_bytes += link.buffer;
  return links_[{context.device, peer}] = link;
}

Traffic::Group& Communicator::TrafficOn(Device& device, int index) {
  Traffic::Group*& traffic = traffic_[index];
  if (traffic == nullptr) traffic = &device.traffic().AddGroup(group_);
  return *traffic;
}

// A ring, at the speed of its slowest link. A ring across nodes uses the network ports of all its
// cards in a node at once, and never beats the links inside one.
Seconds Communicator::Duration(const CollectiveCall& call) const {
  const Card& card = simulator_->card();
  const Interconnect& traits = card.profile().interconnect();
  const int own_node = NodeOf(group_.ranks[options_.rank], card);
  const auto size = static_cast<double>(group_.ranks.size());
  double speed = traits.node_gigabytes_per_second();
  double passes = (size - 1) / size;
  if (IsPointToPoint(call.kind)) {
    passes = 1;
    if (NodeOf(group_.ranks[call.peer], card) != own_node) {
      speed = traits.network_gigabytes_per_second();
    }
  } else if (spans_nodes_) {
    const auto neighbours = std::ranges::count_if(
        group_.ranks, [&](int rank) { return NodeOf(rank, card) == own_node; });
    const double ports = call.kind == Collective::kAllToAll ? 1 : static_cast<double>(neighbours);
    speed = std::min(speed, ports * traits.network_gigabytes_per_second());
  }
  if (call.kind == Collective::kAllReduce) passes *= 2;
  constexpr Seconds kLatency = 10e-6;
  constexpr double kShareOfPeak = 0.7;
  if (speed <= 0) return kLatency;
  return kLatency + passes * static_cast<double>(call.bytes) / (kShareOfPeak * speed * 1e9);
}

}  // namespace dryrun
