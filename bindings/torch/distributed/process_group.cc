// torch.distributed's backend interface. Every collective is checked and becomes an Exchange.
#include "bindings/torch/distributed/process_group.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "bindings/torch/compat.h"
#include "bindings/torch/distributed/collective_work.h"
#include "bindings/torch/distributed/exchange.h"
#include "bindings/torch/host/offloaded_state.h"
#include "bindings/torch/operators/operation.h"

namespace dryrun::pytorch {
namespace {

using compat::IsAsynchronous;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

std::vector<int64_t> Lengths(const Tensors& tensors) {
  std::vector<int64_t> lengths;
  for (const at::Tensor& tensor : tensors) lengths.push_back(tensor.numel());
  return lengths;
}

Reduction ReductionOf(const c10d::ReduceOp& op) {
  // In the order of c10d's numbers.
  return static_cast<Reduction>(std::min<int>(op.op_, static_cast<int>(Reduction::kOther)));
}

// DistributedDataParallel warns of a device that has no timer.
class NoTimer final : public c10d::Timer {
 public:
  std::optional<int64_t> measureDifference(Event /*start*/, Event /*end*/) override { return {}; }
};

class VirtualBackend final : public compat::CollectiveBackend {
 public:
  VirtualBackend(const GroupSpec& spec, const Communicator::Options& options, int cards,
                 py::object channel)
      : compat::CollectiveBackend(options.rank, static_cast<int>(spec.ranks.size())),
        group_(new Group{{SimulatorIfAny(), spec, options}, cards, Share(std::move(channel))}),
        options_(c10::make_intrusive<Options>(spec.backend)) {
    compat::SetGroupRanks(*options_, spec.ranks);
  }

  // NOLINTNEXTLINE(readability-const-return-type): c10d's signature.
  const std::string getBackendName() const override { return options_->backend; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setTimeout(std::chrono::milliseconds timeout) override { options_->timeout = timeout; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return issued_; }
  void waitForPendingWorks() override {}
  void shutdown() override { group_->communicator.Close(); }
  void abort() override { shutdown(); }

  bool supportsSplitting() const override { return on_host() || GetBackend().is_cuda(); }
  void eagerConnectSingleDevice(at::Device device) override {
    Check(group_->communicator.Connect(CurrentContext(Resolve(device.index()))));
  }
  c10::intrusive_ptr<Backend> split(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                    const std::vector<int>& ranks,
                                    const c10::intrusive_ptr<Options>& options) override {
    const py::gil_scoped_acquire gil;
    const auto [name, description] = compat::GroupNames(*options);
    const py::object part = group_->channel->attr("split")(ranks, name, description);
    if (part.is_none()) return nullptr;
    auto backend = part.cast<c10::intrusive_ptr<VirtualBackend>>();
    if (bound_device_id_) backend->eagerConnectSingleDevice(*bound_device_id_);
    return backend;
  }

  bool supportsCoalescing() const override { return !on_host(); }
  void startCoalescing() override { batch_.emplace(); }
  WorkPtr endCoalescing() override {
    TORCH_CHECK(batch_.has_value(), "no batch of collectives was started");
    return Run(*std::exchange(batch_, std::nullopt), /*asynchronous=*/true, /*batched=*/true);
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    const int root = Member(options.rootRank);
    return Start({.kind = Collective::kBroadcast,
                  .inputs = Dense(tensors),
                  .outputs = root == rank_ ? Tensors() : tensors,
                  .peer = root},
                 IsAsynchronous(options));
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return Start({.kind = Collective::kAllReduce,
                  .inputs = Dense(tensors),
                  .outputs = tensors,
                  .reduction = ReductionOf(options.reduceOp)},
                 IsAsynchronous(options));
  }

  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    return allreduce(tensors, options);
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    const int root = Member(options.rootRank);
    return Start({.kind = Collective::kReduce,
                  .inputs = Dense(tensors),
                  .outputs = root == rank_ ? tensors : Tensors(),
                  .peer = root,
                  .reduction = ReductionOf(options.reduceOp)},
                 IsAsynchronous(options));
  }

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    return Start({.kind = Collective::kAllGather,
                  .inputs = inputs,
                  .outputs = OnePerRank(outputs.at(0)),
                  .output_pieces = Lengths(outputs[0])},
                 IsAsynchronous(options));
  }

  WorkPtr allgather_coalesced(std::vector<Tensors>& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override {
    Tensors flat;
    for (const Tensors& list : outputs) flat.insert(flat.end(), list.begin(), list.end());
    return Start({.kind = Collective::kAllGather, .inputs = inputs, .outputs = flat},
                 IsAsynchronous(options));
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    Tensors outputs{output};
    Tensors inputs{input};
    return allgather_into_tensor_coalesced(outputs, inputs, options);
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    std::vector<Exchange> exchanges;
    for (size_t i = 0; i < inputs.size(); ++i) {
      CheckWholeAndShard(outputs.at(i), inputs[i], "output", "input");
      exchanges.push_back({Collective::kAllGather, Dense({inputs[i]}), Dense({outputs[i]})});
    }
    return StartAll(exchanges, IsAsynchronous(options));
  }

  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override {
    const int root = Member(options.rootRank);
    return Start({.kind = Collective::kGather,
                  .inputs = inputs,
                  .outputs = root == rank_ ? OnePerRank(outputs.at(0)) : Tensors(),
                  .peer = root},
                 IsAsynchronous(options));
  }

  WorkPtr gather_into_tensor(at::Tensor& output, at::Tensor& input,
                             const c10d::GatherOptions& options) override {
    const int root = Member(options.rootRank);
    if (root == rank_) CheckWholeAndShard(output, input, "output", "input");
    return Start({.kind = Collective::kGather,
                  .inputs = {input},
                  .outputs = root == rank_ ? Tensors{output} : Tensors(),
                  .peer = root},
                 IsAsynchronous(options));
  }

  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                  const c10d::ScatterOptions& options) override {
    const int root = Member(options.rootRank);
    return Start({.kind = Collective::kScatter,
                  .inputs = root == rank_ ? OnePerRank(inputs.at(0)) : Tensors(),
                  .outputs = outputs,
                  .peer = root},
                 IsAsynchronous(options));
  }

  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    return Start({.kind = Collective::kReduceScatter,
                  .inputs = OnePerRank(inputs.at(0)),
                  .outputs = outputs,
                  .input_pieces = Lengths(inputs[0]),
                  .reduction = ReductionOf(options.reduceOp)},
                 IsAsynchronous(options));
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    Tensors outputs{output};
    Tensors inputs{input};
    return reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    std::vector<Exchange> exchanges;
    for (size_t i = 0; i < inputs.size(); ++i) {
      CheckWholeAndShard(inputs[i], outputs.at(i), "input", "output");
      exchanges.push_back({.kind = Collective::kReduceScatter,
                           .inputs = Dense({inputs[i]}),
                           .outputs = Dense({outputs[i]}),
                           .reduction = ReductionOf(options.reduceOp)});
    }
    return StartAll(exchanges, IsAsynchronous(options));
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_rows,
                        std::vector<int64_t>& input_rows,
                        const c10d::AllToAllOptions& options) override {
    return Start({Collective::kAllToAll, Dense({input}), Dense({output}), Pieces(input, input_rows),
                  Pieces(output, output_rows)},
                 IsAsynchronous(options));
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    return Start({Collective::kAllToAll, OnePerRank(inputs), OnePerRank(outputs), Lengths(inputs),
                  Lengths(outputs)},
                 IsAsynchronous(options));
  }

  WorkPtr send(Tensors& tensors, int to, int tag) override {
    return Start(
        {.kind = Collective::kSend, .inputs = Dense(tensors), .peer = Member(to), .tag = tag},
        true);
  }

  WorkPtr recv(Tensors& tensors, int from, int tag) override {
    return Start(
        {.kind = Collective::kReceive, .outputs = Dense(tensors), .peer = Member(from), .tag = tag},
        true);
  }

  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    Exchange exchange;
    if (!on_host()) {
      const c10::DeviceIndex index = Resolve(options.device ? options.device->index() : -1);
      exchange.inputs = {Scratch(sizeof(float), index)};
    }
    return Start(std::move(exchange), IsAsynchronous(options));
  }

  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_for_all) override {
    if (!on_host()) return Backend::monitoredBarrier(options, wait_for_all);
    barrier(options)->wait();
  }

  // For an operator that fuses a collective: the transfer alone, with no tensors and no other rank.
  Transfer BeginTransfer(Collective kind, Bytes bytes) {
    const absl::StatusOr<Transfer> transfer = group_->communicator.Issue(
        {.kind = kind, .bytes = bytes, .asynchronous = true}, CurrentContext(Resolve(-1)));
    Check(transfer.status());
    return *transfer;
  }
  void EndTransfer(const Transfer& transfer) {
    group_->communicator.Wait(transfer, CurrentContext(Resolve(-1)));
  }

 private:
  bool on_host() const { return group_->communicator.options().on_host; }

  int Member(int64_t rank) const {
    TORCH_CHECK_VALUE(rank >= 0 && rank < size_, "invalid rank ", rank, " in a group of ", size_);
    return static_cast<int>(rank);
  }

  const Tensors& OnePerRank(const Tensors& list) const {
    TORCH_CHECK_VALUE(std::ssize(list) == size_, "the list has ", list.size(),
                      " tensors, and the group has ", size_, " ranks");
    return list;
  }

  Tensors Dense(Tensors tensors) const {
    for (const at::Tensor& tensor : tensors) {
      TORCH_CHECK_VALUE(on_host() || tensor.is_non_overlapping_and_dense(),
                        "Tensors must be contiguous");
    }
    return tensors;
  }

  void CheckWholeAndShard(const at::Tensor& whole, const at::Tensor& shard, const char* whole_name,
                          const char* shard_name) const {
    TORCH_CHECK_TYPE(whole.dtype() == shard.dtype(),
                     "output tensor must have the same type as input tensor");
    TORCH_CHECK_VALUE(whole.numel() == shard.numel() * size_, whole_name,
                      " tensor size must be equal to world_size times ", shard_name,
                      " tensor size");
  }

  std::vector<int64_t> Pieces(const at::Tensor& tensor, const std::vector<int64_t>& rows) const {
    c10d::checkSplitSizes(rows, tensor, size_);
    std::vector<int64_t> pieces = rows;
    for (int64_t& piece : pieces) piece *= c10::multiply_integers(tensor.sizes().slice(1));
    return pieces;
  }

  static at::Tensor Scratch(Bytes bytes, c10::DeviceIndex index) {
    Context context = CurrentContext(index);
    context.category = Category::kTemporary;
    return NewTensor({{bytes}, {1}, c10::kByte, bytes}, context);
  }

  // Has the card check the call. Returns the copies that its library works on.
  Tensors Stage(const Exchange& exchange) const {
    if (on_host()) return {};
    Operation operation = NewOperation(c10::str("c10d::", NameOf(exchange.kind)));
    for (const at::Tensor& input : exchange.inputs) operation.inputs.push_back(SpecOf(input));
    for (const at::Tensor& output : exchange.outputs) operation.outputs.push_back(SpecOf(output));
    // In the order of Reduction.
    constexpr std::array kReductions = {"SUM",  "AVG", "PRODUCT", "MIN",       "MAX",
                                        "BAND", "BOR", "BXOR",    "PREMUL_SUM"};
    operation.arguments.emplace_back(
        "reduction", Value(std::string(kReductions[static_cast<size_t>(exchange.reduction)])));
    operation.arguments.emplace_back("ranks", Value(size_));
    const Tensors& some = exchange.inputs.empty() ? exchange.outputs : exchange.inputs;
    const c10::DeviceIndex index =
        Resolve(!some.empty() && OnCard(some[0]) ? some[0].device().index() : -1);
    Simulator& simulator = GetSimulator();
    const std::shared_ptr<const Kernel> kernel = simulator.card().Prepare(std::move(operation));
    Check(simulator.Check(kernel, CurrentContext(index)));
    Tensors staging;
    for (const Bytes bytes : kernel->requests) {
      if (bytes > 0) staging.push_back(Scratch(bytes, index));
    }
    return staging;
  }

  WorkPtr Start(Exchange exchange, bool asynchronous) {
    return StartAll({std::move(exchange)}, asynchronous);
  }

  WorkPtr StartAll(const std::vector<Exchange>& exchanges, bool asynchronous) {
    if (!batch_) return Run(exchanges, asynchronous, /*batched=*/false);
    batch_->insert(batch_->end(), exchanges.begin(), exchanges.end());
    return c10::make_intrusive<VirtualWork>(group_);
  }

  // Passing tensors round a ring, as context parallelism does, shows no difference between
  // neighbours.
  static const Exchange* MatchingSend(const Exchange& receive, const std::vector<Exchange>& batch) {
    const auto is_receive = [](const Exchange& other) {
      return other.kind == Collective::kReceive;
    };
    const auto earlier = std::count_if(batch.data(), &receive, is_receive);
    if (2 * std::ranges::count_if(batch, is_receive) != std::ssize(batch)) return nullptr;
    int64_t sends = 0;
    for (const Exchange& send : batch) {
      if (send.kind != Collective::kSend || sends++ != earlier) continue;
      const bool matches =
          send.peer != receive.peer && SizeOf(send.inputs) == SizeOf(receive.outputs);
      return matches ? &send : nullptr;
    }
    return nullptr;
  }

  static bool IsRing(const std::vector<Exchange>& batch) {
    return std::ranges::count(batch, Collective::kReceive, &Exchange::kind) > 0 &&
           std::ranges::all_of(batch, [&batch](const Exchange& exchange) {
             return exchange.kind == Collective::kSend ||
                    (exchange.kind == Collective::kReceive &&
                     MatchingSend(exchange, batch) != nullptr);
           });
  }

  // A rank that has a role of its own differs from this one.
  void Invite(const Exchange& exchange) const {
    const bool collects =
        exchange.kind == Collective::kReduce || exchange.kind == Collective::kGather;
    // Objects are too small for their root's memory to differ.
    const bool collects_tensors = collects && !on_host() && !HoldsPickles(c10::kByte);
    if (collects_tensors && exchange.peer == rank_ && size_ > 1) {
      const py::gil_scoped_acquire gil;
      group_->channel->attr("invite")((rank_ + 1) % size_, /*for_values=*/false);
    }
    if (exchange.peer < 0 || exchange.peer == rank_) return;
    const bool is_source = exchange.kind != Collective::kReduce && !exchange.outputs.empty();
    const bool for_values = is_source && NeedsTrueValues(exchange);
    if (!for_values && !IsPointToPoint(exchange.kind)) return;
    const py::gil_scoped_acquire gil;
    group_->channel->attr("invite")(exchange.peer, for_values);
  }

  // An interleaved pipeline's traffic is a ring too, and its first and last stages differ most.
  void InviteEnds() const {
    const py::gil_scoped_acquire gil;
    for (const int end : {0, size_ - 1}) {
      if (end != rank_) group_->channel->attr("invite")(end, /*for_values=*/false);
    }
  }

  WorkPtr Run(const std::vector<Exchange>& exchanges, bool asynchronous, bool batched) {
    auto work = c10::make_intrusive<VirtualWork>(group_);
    const bool is_ring = IsRing(exchanges);
    if (is_ring) InviteEnds();
    for (const Exchange& exchange : exchanges) {
      ++issued_;
      if (!is_ring) Invite(exchange);
      std::optional<Contribution> echo;
      if (is_ring && exchange.kind == Collective::kReceive) {
        echo = Contribute(*MatchingSend(exchange, exchanges));
      }
      const Bytes bytes = exchange.kind == Collective::kBarrier
                              ? 0
                              : std::max(SizeOf(exchange.inputs), SizeOf(exchange.outputs));
      work->Add(exchange, Stage(exchange),
                {exchange.kind, bytes, exchange.peer, batched, asynchronous},
                echo ? &*echo : nullptr);
    }
    return work;
  }

  const std::shared_ptr<Group> group_;
  const c10::intrusive_ptr<Options> options_;
  std::optional<std::vector<Exchange>> batch_;
  uint64_t issued_ = 0;
};

}  // namespace

void BindProcessGroup(py::module_& module) {
  py::enum_<Collective>(module, "Collective")
      .value("ALL_GATHER", Collective::kAllGather)
      .value("ALL_REDUCE", Collective::kAllReduce)
      .value("ALL_TO_ALL", Collective::kAllToAll)
      .value("REDUCE_SCATTER", Collective::kReduceScatter);
  py::class_<Transfer>(module, "Transfer").def_readonly("completes_at", &Transfer::completes_at);
  py::class_<VirtualBackend, c10d::Backend, c10::intrusive_ptr<VirtualBackend>>(module,
                                                                                "ProcessGroup")
      .def(py::init([](const std::string& name, const std::string& backend,
                       const std::vector<int>& ranks, int rank, int cards, bool on_host,
                       std::optional<int64_t> buffer_mebibytes, py::object channel) {
        return c10::make_intrusive<VirtualBackend>(
            GroupSpec{name, backend, ranks}, Communicator::Options{rank, on_host, buffer_mebibytes},
            cards, std::move(channel));
      }))
      .def("begin_transfer", &VirtualBackend::BeginTransfer)
      .def("end_transfer", &VirtualBackend::EndTransfer)
      // A rank that takes no part in a split has nothing to tell the others.
      .def("perform_nocolor_split", [](const VirtualBackend& /*self*/, py::handle /*device*/) {});
  module.def("set_ranks_agree", SetRanksAgree);
  module.def("set_moving_objects", SetMovingObjects);
  module.def("install_reducer_timer", [] {
    static std::once_flag once;
    std::call_once(once, [] {
      c10d::TimerRegistry()->Register(
          GetBackend().type, [](c10::Device /*device*/) { return std::make_unique<NoTimer>(); },
          c10::REGISTRY_PREFERRED);
    });
  });
}

}  // namespace dryrun::pytorch
