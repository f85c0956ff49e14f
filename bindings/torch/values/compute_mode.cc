#include "bindings/torch/values/compute_mode.h"

#include "absl/container/flat_hash_set.h"
#include "bindings/torch/runtime/backend.h"
#include "simulator/session.h"
#include "tracing/bytes.h"

namespace dryrun::pytorch {
namespace {

std::atomic<Bytes> compute_limit = 0;
std::atomic<bool> asked_to_fill = false;

struct ReportedCauses {
  std::mutex mutex;
  absl::flat_hash_set<std::string> causes;
};

ReportedCauses& GetReportedCauses() {
  static auto* const reported = new ReportedCauses;
  return *reported;
}

}  // namespace

void SetComputeLimit(Bytes limit) {
  compute_limit = limit;
  const std::scoped_lock lock(GetReportedCauses().mutex);
  GetReportedCauses().causes.clear();
}

bool Computing() { return compute_limit.load(std::memory_order_relaxed) > 0; }

void AskToFillNewMemory(bool asked) { asked_to_fill = asked; }

bool FillsNewMemory() { return asked_to_fill && at::globalContext().deterministicAlgorithms(); }

std::atomic<Bytes>& HeldValueBytes() {
  static std::atomic<Bytes> held = 0;
  return held;
}

bool HasRoomForValues(Bytes bytes) {
  if (!Computing()) return false;
  if (HeldValueBytes() + bytes <= compute_limit) return true;
  ReportUncomputed("compute_limit",
                   c10::str("values need more than ", FormatBytes(compute_limit), " of the host"),
                   "Raise --compute-limit, or use a smaller model.");
  return false;
}

void ReportUncomputed(const std::string& code, const std::string& cause,
                      const std::string& details) {
  {
    const std::scoped_lock lock(GetReportedCauses().mutex);
    if (!GetReportedCauses().causes.insert(cause).second) return;
  }
  const std::string text =
      c10::str("At ", LocationOf(CurrentSite().stack), ", ", cause,
               ", so what follows from there is a guess.", details.empty() ? "" : " ", details);
  GetSimulator().AddNote(code, Severity::kWarning, text);
  WriteToStandardError(c10::str("dryrun: ", text, "\n"));
}

}  // namespace dryrun::pytorch
