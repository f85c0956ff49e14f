#include "bindings/torch/distributed/exchange.h"

#include <ATen/EmptyTensor.h>

#include <numeric>

#include "bindings/torch/values/capture.h"
#include "bindings/torch/values/compute_mode.h"
#include "bindings/torch/values/contents.h"
#include "bindings/torch/values/sparse_masks.h"
#include "simulator/ranks.h"

namespace dryrun::pytorch {
namespace {

// Larger host tensors are weights or gradients, and are left as they are.
constexpr Bytes kLargestHostExchange = 64 * kMiB;

thread_local bool ranks_agree = false;

int64_t Elements(const std::vector<at::Tensor>& tensors) {
  int64_t count = 0;
  for (const at::Tensor& tensor : tensors) count += tensor.numel();
  return count;
}

bool AreKept(const std::vector<at::Tensor>& tensors) {
  if (tensors.empty()) return false;
  const at::Tensor& first = tensors.front();
  if (HoldsPickles(first.scalar_type())) return true;
  if (Computing()) return std::ranges::all_of(tensors, IsSmall);
  if (first.is_floating_point() && OnCard(first) && Elements(tensors) > kLargestKnownFloats) {
    return false;
  }
  return Elements(tensors) * first.element_size() <= kLargestHostExchange &&
         std::ranges::all_of(tensors, IsSmall);
}

// Works out one result. It is undefined if it depends on something absent.
class Combiner {
 public:
  Combiner(const Exchange& exchange, const Contributions& received, const Membership& group)
      : exchange_(exchange),
        received_(received),
        group_(group),
        size_(static_cast<int>(group.ranks.size())),
        element_bytes_(exchange.outputs[0].element_size()),
        stand_ins_(group.cards, received.simulated) {}

  at::Tensor Combine() {
    switch (exchange_.kind) {
      case Collective::kAllReduce:
      case Collective::kReduce:
        return Reduce(kWhole);
      case Collective::kReduceScatter:
        return Reduce(group_.own);
      case Collective::kAllGather:
      case Collective::kGather:
        return Join([this](int member) { return Read(SourceFor(member), kWhole); });
      case Collective::kAllToAll:
        return Join([this](int member) { return ReadFromMirror(member); });
      case Collective::kScatter:
        return ToTensor(Read(SourceFor(exchange_.peer), group_.own));
      default:
        return ToTensor(Read(SourceFor(exchange_.peer), kWhole));
    }
  }

  Knowledge knowledge() const { return knowledge_; }

 private:
  // Empty if it is absent.
  using Data = std::optional<std::string_view>;
  static constexpr int kWhole = -1;

  // The global rank whose contribution counts for a member of the group.
  int SourceFor(int member) {
    const int rank = group_.ranks[member];
    if (received_.values.contains(rank)) return rank;
    NoteStandIn();
    const int stand_in = stand_ins_.For(rank);
    return received_.values.contains(stand_in) ? stand_in : received_.values.begin()->first;
  }

  void NoteStandIn() {
    if (ranks_agree) return;
    knowledge_ = std::max(knowledge_, Knowledge::kGuessed);
    if (Computing()) {
      ReportUncomputed("uncomputed", "a collective lacks ranks that do not run",
                       "Name them all with --ranks.");
    }
  }

  // A rank that is not simulated sends back what it is sent. So split sizes add up, match the data
  // that follows them, and a return trip restores the original.
  Data ReadFromMirror(int member) {
    const int rank = group_.ranks[member];
    if (received_.values.contains(rank)) return Read(rank, group_.own);
    NoteStandIn();
    return Read(group_.ranks[group_.own], member);
  }

  Data Read(int rank, int piece) {
    const Contribution& source = received_.values.at(rank);
    knowledge_ = std::max(knowledge_, source.knowledge);
    if (source.knowledge == Knowledge::kAbsent) return std::nullopt;
    const std::string_view data = source.data;
    if (piece == kWhole) return data;
    if (source.pieces.empty()) return data.substr(data.size() / size_ * piece, data.size() / size_);
    const int64_t start = std::reduce(source.pieces.begin(), source.pieces.begin() + piece);
    return data.substr(start * element_bytes_, source.pieces[piece] * element_bytes_);
  }

  at::Tensor ToTensor(Data data) const {
    if (!data) return {};
    at::Tensor values = at::detail::empty_cpu({std::ssize(*data) / element_bytes_},
                                              exchange_.outputs[0].scalar_type());
    data->copy(static_cast<char*>(values.mutable_data_ptr()), values.nbytes());
    return values;
  }

  at::Tensor Join(absl::FunctionRef<Data(int)> piece_from) const {
    std::string joined;
    for (int member = 0; member < size_; ++member) {
      const Data piece = piece_from(member);
      if (!piece) return {};
      joined += *piece;
      if (GathersPickles(exchange_)) {
        joined.resize(Elements(exchange_.outputs) / size_ * (member + 1));
        continue;
      }
      const int64_t count = std::ssize(*piece) / element_bytes_;
      if (exchange_.output_pieces.empty() || count == exchange_.output_pieces[member]) continue;
      TORCH_CHECK(knowledge_ != Knowledge::kExact, NameOf(exchange_.kind), " expects ",
                  exchange_.output_pieces[member], " elements from rank ", group_.ranks[member],
                  ", which sends ", count);
      return {};
    }
    return ToTensor(joined);
  }

  at::Tensor Reduce(int piece) {
    std::map<int, int64_t> weights;
    for (int member = 0; member < size_; ++member) ++weights[SourceFor(member)];
    at::Tensor result;
    for (const auto& [rank, weight] : weights) {
      const at::Tensor values = ToTensor(Read(rank, piece));
      if (!values.defined() || exchange_.reduction == Reduction::kOther) return {};
      const at::Tensor repeated = Repeat(values, weight);
      result = result.defined() ? Fold(result, repeated) : repeated;
    }
    return exchange_.reduction == Reduction::kAverage ? result.div(size_) : result;
  }

  // The reduction of `count` copies.
  at::Tensor Repeat(const at::Tensor& values, int64_t count) const {
    switch (exchange_.reduction) {
      case Reduction::kSum:
      case Reduction::kAverage:
        return (values.is_floating_point() ? values.to(c10::kDouble) : values).mul(count);
      case Reduction::kProduct:
        return values.pow(count);
      case Reduction::kXor:
        return values.mul(count % 2);
      default:
        return values;
    }
  }

  at::Tensor Fold(const at::Tensor& left, const at::Tensor& right) const {
    switch (exchange_.reduction) {
      case Reduction::kProduct:
        return left.mul(right);
      case Reduction::kMin:
        return left.minimum(right);
      case Reduction::kMax:
        return left.maximum(right);
      case Reduction::kAnd:
        return left.bitwise_and(right);
      case Reduction::kOr:
        return left.bitwise_or(right);
      case Reduction::kXor:
        return left.bitwise_xor(right);
      default:
        return left.add(right);
    }
  }

  const Exchange& exchange_;
  const Contributions& received_;
  const Membership& group_;
  const int size_;
  const int64_t element_bytes_;
  const StandIns stand_ins_;
  Knowledge knowledge_ = Knowledge::kExact;
};

}  // namespace

Contribution Contribute(const Exchange& exchange) {
  const ContentsLock lock;
  if (!AreKept(exchange.inputs) || Capture::Current() != nullptr) return {};
  // Weights and activations stay absent, however small. A loss or a norm gets its guess here.
  const auto is_uncomputed = [](const at::Tensor& input) {
    return KnowledgeOf(input) == Knowledge::kAbsent && input.is_floating_point() &&
           input.numel() > kLargestGuessedFloats;
  };
  if (std::ranges::any_of(exchange.inputs, is_uncomputed)) return {};
  Contribution contribution{.knowledge = Knowledge::kExact, .pieces = exchange.input_pieces};
  for (const at::Tensor& input : exchange.inputs) {
    const at::Tensor values = HostView(input).contiguous();
    contribution.data.append(static_cast<const char*>(values.const_data_ptr()), values.nbytes());
    contribution.knowledge = std::max(contribution.knowledge, KnowledgeOf(input));
  }
  return contribution;
}

bool GathersPickles(const Exchange& exchange) {
  const bool gathers =
      exchange.kind == Collective::kAllGather || exchange.kind == Collective::kGather;
  // Only a root has outputs, and the inputs are dropped once they are posted.
  const auto& tensors = exchange.outputs.empty() ? exchange.inputs : exchange.outputs;
  return gathers && !tensors.empty() && HoldsPickles(tensors[0].scalar_type());
}

bool NeedsTrueValues(const Exchange& exchange) {
  const ContentsLock lock;
  return AreKept(exchange.outputs) && !exchange.outputs[0].is_floating_point();
}

void Deliver(const Exchange& exchange, const Contributions& received, const Membership& group) {
  if (exchange.outputs.empty()) return;
  const ContentsLock lock;
  std::ranges::for_each(exchange.outputs, EndAwaiting);
  // Without the root, the length of its pickle would be whatever the buffer held.
  const bool has_root =
      exchange.kind == Collective::kBroadcast || exchange.kind == Collective::kScatter;
  if (has_root && HoldsPickles(c10::kByte)) {
    const int root = group.ranks[exchange.peer];
    TORCH_CHECK(received.values.contains(root), "these objects come from rank ", root,
                ", which is not simulated; run it too, with `dryrun run --ranks`");
  }
  Combiner combiner(exchange, received, group);
  const at::Tensor result = AreKept(exchange.outputs) ? combiner.Combine() : at::Tensor();
  const bool known = result.defined() && result.numel() == Elements(exchange.outputs);
  if (!OnCard(exchange.outputs[0]) && (!known || combiner.knowledge() != Knowledge::kExact)) {
    GetSimulator().AddNote(
        "Collectives on host tensors gave guesses: ranks that are not simulated repeat their "
        "stand-in's values, and tensors above 64 MiB are left as they are.");
  }
  // Views that make up a whole storage leave nothing of what it held.
  Buffer* shared = BufferOf(exchange.outputs[0]);
  const auto is_part = [shared](const at::Tensor& output) { return BufferOf(output) == shared; };
  if (known && shared != nullptr && std::ranges::all_of(exchange.outputs, is_part) &&
      result.numel() == StorageElements(exchange.outputs[0])) {
    shared->contents = {.blank = true, .host = shared->contents.host};
  }
  int64_t start = 0;
  for (const at::Tensor& output : exchange.outputs) {
    if (!known) {
      exchange.density&& OnCard(output) ? StoreDensity(output, *exchange.density) : Forget(output);
      continue;
    }
    const at::Tensor values = result.narrow(0, start, output.numel()).view(output.sizes());
    start += output.numel();
    if (OnCard(output)) {
      Store(output, values, combiner.knowledge());
    } else {
      output.tensor_data().copy_(values);
    }
  }
}

void SetRanksAgree(bool agree) { ranks_agree = agree; }

}  // namespace dryrun::pytorch
