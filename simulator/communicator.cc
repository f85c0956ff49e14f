#include "simulator/communicator.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "simulator/analysis/analysis.h"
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

}  // namespace

Communicator::Communicator(std::shared_ptr<Simulator> simulator, GroupSpec group,
                           const Options& options)
    : simulator_(std::move(simulator)),
      group_(std::move(group)),
      options_(options),
      placement_(simulator_->card(), group_.ranks, group_.ranks.at(options.rank)) {}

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
    transfer.starts_at = device.timeline().host_time();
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
    const Kernel kernel{.operation = {NameOf(call.kind)},
                        .duration = duration,
                        .activity = Activity::kCommunicating};
    DRYRUN_RETURN_IF_ERROR(device.Launch(kernel, on_link));
    transfer.completes_at = timeline.Record(transfer.stream);
    transfer.starts_at = transfer.completes_at - duration;
    if (!device.capturing()) transfer.span = device.analysis().last_span();
    if (call.kind == Collective::kAllReduce || call.kind == Collective::kReduceScatter) {
      device.analysis().clock().OnReduction(placement_.ranks, call.bytes);
    }
    return absl::OkStatus();
  }));
  if (first_use && !options_.on_host && !traits.caveat().empty()) {
    simulator_->AddNote(traits.caveat());
  }
  return transfer;
}

void Communicator::Meet(Transfer& transfer, Seconds others_ready_at) {
  const Seconds delay = others_ready_at - transfer.starts_at;
  if (delay <= 0 || !(options_.on_host || transfer.span)) return;
  const auto put_off = [&](Device& device) {
    device.analysis().OnWait(transfer.span, transfer.starts_at, delay);
    if (options_.on_host) {
      device.timeline().HostWait(others_ready_at);
    } else {
      device.timeline().StreamWait(transfer.stream, transfer.completes_at += delay);
    }
    return absl::OkStatus();
  };
  simulator_->WithDevice(transfer.device, put_off).IgnoreError();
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

Seconds Communicator::Duration(const CollectiveCall& call) const {
  const Card& card = simulator_->card();
  if (!IsPointToPoint(call.kind)) return CollectiveSeconds(card, call.kind, call.bytes, placement_);
  const int own = group_.ranks[options_.rank];
  return CollectiveSeconds(card, call.kind, call.bytes,
                           {card, {own, group_.ranks[call.peer]}, own});
}

}  // namespace dryrun
