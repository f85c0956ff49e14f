// What a graph has captured. A captured kernel does not run, and each replay runs it on other
// inputs. So nothing stays known of the tensors that it writes, unless values are being computed:
// then a replay repeats the calls on the host copies.
#pragma once

#include <memory>
#include <vector>

#include "bindings/torch/values/computation.h"

namespace dryrun::pytorch {

class Capture {
 public:
  // Collects this thread's work from Begin to End.
  static void Begin();
  static Capture End();
  // Null outside a capture.
  static Capture* Current();

  void Add(const Call& call, std::shared_ptr<const Kernel> kernel, Seconds duration);
  // Adds the collectives and copies since the last operator. A replay runs them in line.
  void TakeTransfers();
  // Off for kernels that are launched anew, with other arguments, for each replay.
  void set_timed(bool timed) { timed_ = timed; }
  // For work that a replay cannot repeat on the host.
  void GiveUpValues() { computable_ = false; }

  // Takes the kernels' time on the current stream, and allocates nothing.
  void Replay();

 private:
  using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

  void Pin(const at::Tensor& tensor);
  bool ComputeAgain() const;

  bool computable_ = false;
  bool timed_ = true;
  std::vector<std::pair<std::shared_ptr<const Kernel>, Seconds>> kernels_;
  std::vector<WeakStorage> written_;
  std::vector<HostCall> calls_;
  // Each storage that the calls touch, with the host copy that they know it by.
  std::vector<std::pair<WeakStorage, c10::Storage>> pinned_;
};

}  // namespace dryrun::pytorch
