#include "tracing/host_read_log.h"

#include <algorithm>
#include <cstdio>

#include "tracing/host_read_warning.h"
#include "tracing/report.pb.h"

namespace dryrun {
namespace {

bool IsQuiet(const HostReadLog::Read& read) {
  const Frames& frames = FramesOf(read.stack);
  if (std::ranges::any_of(frames, &Frame::quiet)) return true;
  const auto reader = std::ranges::find_if(frames, [](const Frame& frame) {
    return frame.origin != Frame::Origin::kFramework || frame.reads_for_itself;
  });
  if (read.guessed || reader == frames.end() || reader->native) return false;
  return reader->origin != Frame::Origin::kUser;
}

}  // namespace

void WriteToStandardError(absl::string_view text) {
  std::fwrite(text.data(), 1, text.size(), stderr);
}

void HostReadLog::Record(const Read& read, absl::FunctionRef<std::string()> value) {
  std::unique_lock lock(mutex_);
  Entry& entry = entries_[read.stack];
  const bool is_first_guess = read.guessed && !entry.guessed;
  if (++entry.count > 1 && !is_first_guess) return;
  entry.guessed = read.guessed;
  entry.operation = std::string(read.operation);
  entry.value = value();
  if (entry.warned || IsQuiet(read)) return;
  entry.warned = true;
  const std::string warning = HostReadWarning(read, entry.value);
  lock.unlock();
  sink_(warning);
}

void HostReadLog::AddTo(Report& report) const {
  const std::scoped_lock lock(mutex_);
  for (const auto& [stack, entry] : entries_) {
    HostRead& read = *report.add_host_reads();
    read.set_location(LocationOf(stack));
    read.set_count(entry.count);
    read.set_guessed(entry.guessed);
    read.set_operation(entry.operation);
    read.set_value(entry.value);
    read.set_quiet(!entry.warned);
  }
}

}  // namespace dryrun
