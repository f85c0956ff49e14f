// A collective in flight. The Communicator accounts for it, a Channel from dryrun.cluster.channel
// carries its small values, and they are delivered when the program waits for it.
#pragma once

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "bindings/torch/distributed/exchange.h"
#include "bindings/torch/host/offloaded_state.h"
#include "bindings/torch/operators/operation.h"
#include "bindings/torch/values/contents.h"
#include "bindings/torch/values/sparse_masks.h"

namespace dryrun::pytorch {

using Tensors = std::vector<at::Tensor>;
// May be dropped by a thread that does not hold the GIL.
using SharedObject = std::shared_ptr<py::object>;

inline SharedObject Share(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            if (Py_IsInitialized() == 0) return;
            const py::gil_scoped_acquire gil;
            delete held;
          }};
}

inline Bytes SizeOf(const Tensors& tensors) {
  Bytes bytes = 0;
  for (const at::Tensor& tensor : tensors) bytes += static_cast<Bytes>(tensor.nbytes());
  return bytes;
}

// Only the shards count as parameters.
inline void TagGatheredCopies(const Tensors& outputs) {
  for (const at::Tensor& output : outputs) {
    const Buffer* buffer = BufferOf(output);
    if (buffer != nullptr && !buffer->allocation->tagged) {
      buffer->simulator->Tag(buffer->allocation, Category::kTemporary);
    }
  }
}

struct Group {
  Communicator communicator;
  int cards;
  SharedObject channel;

  Membership membership() const {
    return {communicator.group().ranks, communicator.options().rank, cards};
  }
};

class VirtualWork final : public c10d::Work {
 public:
  explicit VirtualWork(std::shared_ptr<Group> group) : group_(std::move(group)) {}

  // `staging` is the flat copy that a backend makes of a list of tensors.
  void Add(Exchange exchange, const Tensors& staging, CollectiveCall call,
           const Contribution* echo) {
    Tensors used = staging;
    used.insert(used.end(), exchange.inputs.begin(), exchange.inputs.end());
    used.insert(used.end(), exchange.outputs.begin(), exchange.outputs.end());
    Part& part = parts_.emplace_back();
    for (const at::Tensor& tensor : used) {
      if (OnCard(tensor)) part.storages.push_back(tensor.storage().getWeakStorageImpl());
    }
    const bool on_card = !used.empty() && OnCard(used[0]);
    const Context context = CurrentContext(Resolve(on_card ? used[0].device().index() : -1));
    const absl::StatusOr<Transfer> transfer =
        group_->communicator.Issue(call, context, part.Allocations());
    Check(transfer.status());
    part.transfer = *transfer;
    if (exchange.kind == Collective::kAllGather && IsFromShardingLibrary(context.site.stack)) {
      TagGatheredCopies(exchange.outputs);
    }
    if (transfer->protection == Protection::kHoldUntilWait) part.held = std::move(used);
    const Tensors& results = exchange.outputs.empty() ? exchange.inputs : exchange.outputs;
    results_.insert(results_.end(), results.begin(), results.end());
    is_barrier_ = exchange.kind == Collective::kBarrier;

    part.own = echo != nullptr ? *echo : Contribute(exchange);
    part.ticket = Post(exchange, part.own, transfer->starts_at);
    if (exchange.kind == Collective::kAllGather && exchange.inputs.size() == 1 &&
        exchange.inputs[0].scalar_type() == c10::kBool) {
      exchange.density = DensityOf(exchange.inputs[0]);
    }
    part.exchange = std::move(exchange);
    part.exchange.inputs.clear();
    if (part.ticket == nullptr) return Receive(part);
    // A program that never waits must not find stale values.
    std::ranges::for_each(part.exchange.outputs, BeginAwaiting);
  }

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    for (Part& part : parts_) {
      if (part.ticket != nullptr) Receive(part);
      const auto device = static_cast<c10::DeviceIndex>(part.transfer.device);
      group_->communicator.Wait(part.transfer, {.device = device, .stream = CurrentStream(device)},
                                part.Allocations());
      part.held.clear();
      if (is_barrier_ && !on_host()) WaitForStream(device, CurrentStream(device));
    }
    return true;
  }

  void synchronize() override { wait(kNoTimeout); }
  // Polling waits too, as for events.
  bool isCompleted() override { return wait(kNoTimeout); }
  bool isSuccess() const override { return true; }
  Tensors result() override { return results_; }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    for (Part& part : parts_) {
      if (part.ticket != nullptr) Receive(part);
    }
    std::vector<c10::Device> devices;
    c10::OptionalStreamGuard guard;
    if (!results_.empty() && OnCard(results_[0])) {
      devices.push_back(results_[0].device());
      const auto stream = static_cast<c10::StreamId>(parts_.back().transfer.stream);
      guard.reset_stream(c10::Stream(c10::Stream::UNSAFE, devices[0], stream));
    }
    auto future =
        c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::move(devices));
    future->markCompleted(results_);
    return future;
  }

 private:
  struct Part {
    Exchange exchange;
    Contribution own;
    // Set while other simulated ranks' values are still to be fetched.
    SharedObject ticket;
    Transfer transfer;
    Tensors held;
    std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages;

    std::vector<Allocation*> Allocations() const {
      std::vector<Allocation*> allocations;
      for (const auto& weak : storages) {
        const c10::intrusive_ptr<c10::StorageImpl> storage = weak.lock();
        const Buffer* buffer = storage ? BufferOf(storage->data_ptr()) : nullptr;
        if (buffer != nullptr) allocations.push_back(buffer->allocation);
      }
      return allocations;
    }
  };

  bool on_host() const { return group_->communicator.options().on_host; }

  // The size on which all ranks must agree, or -1 where theirs may differ.
  static Bytes AgreedSize(const Exchange& exchange) {
    if (GathersPickles(exchange)) return -1;
    switch (exchange.kind) {
      case Collective::kAllGather:
      case Collective::kReceive:
      case Collective::kScatter:
        return SizeOf(exchange.outputs);
      case Collective::kAllToAll:
      case Collective::kBarrier:
        return -1;
      default:
        return SizeOf(exchange.inputs);
    }
  }

  // Ranks must reduce in one dtype. Other collectives only move bytes.
  static std::string AgreedDtype(const Exchange& exchange) {
    const bool reduces = exchange.kind == Collective::kAllReduce ||
                         exchange.kind == Collective::kReduce ||
                         exchange.kind == Collective::kReduceScatter;
    return reduces && !exchange.inputs.empty() ? DtypeName(exchange.inputs[0].scalar_type()) : "";
  }

  SharedObject Post(const Exchange& exchange, const Contribution& own, Seconds ready_at) const {
    const py::gil_scoped_acquire gil;
    py::object ticket = group_->channel->attr("post")(
        NameOf(exchange.kind), exchange.peer, on_host() ? exchange.tag : 0, AgreedSize(exchange),
        AgreedDtype(exchange),
        py::make_tuple(static_cast<int>(own.knowledge), py::bytes(own.data), own.pieces, ready_at));
    return ticket.is_none() ? nullptr : Share(std::move(ticket));
  }

  void Receive(Part& part) const {
    const Membership group = group_->membership();
    const int own_rank = group.ranks[group.own];
    Contributions received{.simulated = {own_rank}};
    if (const SharedObject ticket = std::exchange(part.ticket, nullptr)) {
      using Values = std::map<int, std::tuple<int, std::string, std::vector<int64_t>, Seconds>>;
      const py::gil_scoped_acquire gil;
      auto [simulated, values] =
          group_->channel->attr("fetch")(*ticket).cast<std::pair<std::vector<int>, Values>>();
      received.simulated = std::move(simulated);
      Seconds all_ready_at = 0;
      for (auto& [rank, value] : values) {
        auto& [knowledge, data, pieces, ready_at] = value;
        received.values[rank] = {static_cast<Knowledge>(knowledge), std::move(data), pieces};
        all_ready_at = std::max(all_ready_at, ready_at);
      }
      group_->communicator.Meet(part.transfer, all_ready_at);
    }
    // The others settled a reduction before this rank joined, and all must have the same result.
    const bool is_late = part.exchange.kind == Collective::kAllReduce && !received.values.empty() &&
                         !received.values.contains(own_rank);
    if (!is_late) received.values[own_rank] = std::move(part.own);
    Deliver(part.exchange, received, group);
  }

  const std::shared_ptr<Group> group_;
  std::vector<Part> parts_;
  Tensors results_;
  bool is_barrier_ = false;
};

}  // namespace dryrun::pytorch
