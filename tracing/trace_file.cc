#include "tracing/trace_file.h"

#include <cerrno>

#include "absl/strings/str_cat.h"
#include "google/protobuf/io/zero_copy_stream_impl.h"
#include "google/protobuf/util/delimited_message_util.h"

namespace dryrun {

constexpr int kEventsPerChunk = 4096;

absl::StatusOr<std::unique_ptr<TraceWriter>> TraceWriter::Create(const std::string& path) {
  std::unique_ptr<TraceWriter> writer(new TraceWriter(path));
  if (!writer->file_) return absl::ErrnoToStatus(errno, absl::StrCat("cannot write ", path));
  return writer;
}

TraceEvent& TraceWriter::Add(StackId stack) {
  if (chunk_.events_size() == kEventsPerChunk) WriteChunk();
  if (written_stacks_.insert(stack).second) *chunk_.add_stacks() = ToTraceStack(stack);
  TraceEvent& event = *chunk_.add_events();
  event.set_stack(static_cast<uint32_t>(stack));
  return event;
}

absl::Status TraceWriter::Flush() {
  WriteChunk();
  return file_ ? absl::OkStatus() : absl::DataLossError(absl::StrCat("cannot write ", path_));
}

void TraceWriter::WriteChunk() {
  chunk_.set_format_version(kTraceFormatVersion);
  google::protobuf::util::SerializeDelimitedToOstream(chunk_, &file_);
  // Leaves nothing buffered for a forked child to write a second time.
  file_.flush();
  chunk_.Clear();
}

absl::Status ReadTrace(const std::string& path, Snapshot& snapshot) {
  std::ifstream file(path, std::ios::binary);
  if (!file) return absl::ErrnoToStatus(errno, absl::StrCat("cannot read ", path));
  google::protobuf::io::IstreamInputStream stream(&file);
  for (bool at_end = false;;) {
    TraceChunk chunk;
    const bool whole =
        google::protobuf::util::ParseDelimitedFromZeroCopyStream(&chunk, &stream, &at_end);
    if (file.bad()) return absl::ErrnoToStatus(errno, absl::StrCat("cannot read ", path));
    if (at_end) return absl::OkStatus();
    if (whole && chunk.format_version() > kTraceFormatVersion) {
      return absl::InvalidArgumentError(absl::StrCat(path, " was written by a newer dryrun"));
    }
    if (!whole || chunk.format_version() < 1) {
      return absl::InvalidArgumentError(absl::StrCat(path, " is damaged, or is not a trace"));
    }
    snapshot.mutable_events()->MergeFrom(chunk.events());
    snapshot.mutable_stacks()->MergeFrom(chunk.stacks());
  }
}

TraceStack ToTraceStack(StackId stack) {
  TraceStack result;
  result.set_id(static_cast<uint32_t>(stack));
  for (const Frame& frame : FramesOf(stack)) {
    TraceFrame& copy = *result.add_frames();
    copy.set_file(frame.file);
    copy.set_line(frame.line);
    copy.set_function(frame.function);
  }
  return result;
}

}  // namespace dryrun
