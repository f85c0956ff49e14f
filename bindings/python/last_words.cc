#include "bindings/python/last_words.h"

#include <unistd.h>

#include <csignal>
#include <cstring>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "simulator/session.h"
#include "tracing/report.h"

namespace dryrun::python {
namespace {

pid_t reporting_process = 0;
const std::string* report_path = nullptr;

// Not async-signal-safe, and so a best effort: a second crash or the alarm ends the process.
void OnFatalSignal(int signal) {
  const std::shared_ptr<Simulator> simulator = CurrentSimulator();
  if (getpid() != reporting_process || simulator == nullptr) {
    std::raise(signal);
    return;
  }
  std::signal(SIGALRM, SIG_DFL);
  alarm(10);
  const Report report = simulator->MakeReport(
      Outcome::kFailed,
      absl::StrCat(strsignal(signal), " in native code",
                   signal == SIGSEGV ? ", which may have read a virtual tensor's data" : ""));
  WriteToStandardError(RenderText(report));
  if (!report_path->empty()) std::ofstream(*report_path) << RenderJson(report);
  _exit(ExitStatus(report));
}

}  // namespace

void ReportOnCrash(const std::string& json_path) {
  reporting_process = getpid();
  delete report_path;
  report_path = new std::string(json_path);
  struct sigaction action{};
  action.sa_handler = OnFatalSignal;
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_NODEFER);
  for (const int signal : {SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL}) {
    sigaction(signal, &action, nullptr);
  }
}

}  // namespace dryrun::python
