// One rank's end of a process group: the buffers, streams and time that its collectives cost the
// card. It moves no data. Thread-safe.
//
//   Communicator world(simulator, {.name = "world", .backend = "hccl", .ranks = {0, 1, 2, 3}}, {});
//   Transfer transfer = world.Issue({.kind = Collective::kAllReduce, .bytes = kGiB}, {}).value();
//   world.Wait(transfer, {});
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "absl/types/span.h"
#include "simulator/links.h"
#include "simulator/simulator.h"
#include "simulator/traffic.h"

namespace dryrun {

struct CollectiveCall {
  Collective kind = Collective::kBarrier;
  // The larger of this rank's input and output, as bandwidth benchmarks count it.
  Bytes bytes = 0;
  // The other end of a send or a receive, as a rank of the group.
  int peer = -1;
  // Part of a batch, which uses the group's own communicator even for sends and receives.
  bool batched = false;
  bool asynchronous = false;
};

// How a collective's tensors are kept from being reused while another stream works on them.
enum class Protection : uint8_t {
  kNone,             // it runs on the caller's stream
  kRecord,           // record_stream
  kRecordUntilWait,  // record_stream, taken back by the wait
  kHoldUntilWait,    // the caller keeps them alive
};

struct Transfer {
  int device = 0;
  StreamId stream = StreamId::kDefault;
  Seconds completes_at = 0;
  Protection protection = Protection::kNone;
  // When this rank was ready for it.
  Seconds starts_at = 0;
  std::optional<int64_t> span;
};

class Communicator {
 public:
  struct Options {
    // Within the group.
    int rank = 0;
    // A group such as gloo's, which costs the card nothing.
    bool on_host = false;
    // In place of the buffer size that the environment or the profile gives.
    std::optional<int64_t> buffer_mebibytes;
  };

  Communicator(std::shared_ptr<Simulator> simulator, GroupSpec group, const Options& options);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() { Close(); }

  const GroupSpec& group() const { return group_; }
  const Options& options() const { return options_; }

  // Takes the group's buffers now, and not at its first collective.
  absl::Status Connect(const Context& context);
  // `tensors` are the allocations that the collective reads or writes.
  absl::StatusOr<Transfer> Issue(const CollectiveCall& call, const Context& context,
                                 absl::Span<Allocation* const> tensors = {});
  // Puts the transfer off until the last of the other ranks is ready. All ranks share one clock.
  void Meet(Transfer& transfer, Seconds others_ready_at);
  // Makes the context's stream wait. `tensors` are those of Issue that are still allocated.
  void Wait(const Transfer& transfer, const Context& context,
            absl::Span<Allocation* const> tensors = {});
  // Gives the buffers back.
  void Close();

 private:
  static constexpr int kWholeGroup = -1;

  struct Link {
    StreamId stream;
    Bytes buffer;
  };

  // These run with sole access to a card, which also guards the members below.
  absl::StatusOr<Link> LinkTo(int peer, Device& device, const Context& context);
  Traffic::Group& TrafficOn(Device& device, int index);
  Seconds Duration(const CollectiveCall& call) const;

  const std::shared_ptr<Simulator> simulator_;
  const GroupSpec group_;
  const Options options_;
  const Placement placement_;
  // By card, and then by peer.
  std::map<std::pair<int, int>, Link> links_;
  std::map<int, Traffic::Group*> traffic_;
};

}  // namespace dryrun
