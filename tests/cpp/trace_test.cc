#include <filesystem>

#include "tests/cpp/support.h"
#include "tracing/trace_file.h"

namespace dryrun {
namespace {

std::string TraceOfRequests(int count) {
  std::string path = ::testing::TempDir() + "run.trace";
  const auto simulator = MakeSimulator();
  EXPECT_OK(simulator->StartTrace(path));
  Context context = At("train.py", 4);
  context.device = 1;
  context.stream = StreamId{2};
  for (int i = 0; i < count; ++i) simulator->Free(simulator->Allocate(1000, context).value());
  return path;
}

TEST(Trace, RoundTripsAcrossChunks) {
  Snapshot snapshot;
  ASSERT_OK(ReadTrace(TraceOfRequests(2000), snapshot));
  // One segment, and three events for each request.
  ASSERT_EQ(snapshot.events_size(), 6001);
  EXPECT_EQ(snapshot.events(0).action(), TraceEvent::SEGMENT_ALLOC);
  const TraceEvent& last = snapshot.events(6000);
  EXPECT_EQ(last.action(), TraceEvent::FREE_COMPLETED);
  EXPECT_EQ(last.address(), snapshot.events(0).address());
  EXPECT_THAT((std::vector<int64_t>{last.size(), last.device(), last.stream()}),
              ElementsAre(1000, 1, 2));
  ASSERT_EQ(snapshot.stacks_size(), 1);
  EXPECT_EQ(snapshot.stacks(0).id(), last.stack());
  EXPECT_EQ(snapshot.stacks(0).frames(0).file(), "train.py");
}

TEST(Trace, EveryTruncationIsNoticed) {
  const std::string path = TraceOfRequests(1);
  for (auto size = std::filesystem::file_size(path) - 1; size > 0; --size) {
    std::filesystem::resize_file(path, size);
    Snapshot snapshot;
    EXPECT_THAT(ErrorOf(ReadTrace(path, snapshot)), HasSubstr("is damaged")) << size;
  }
}

TEST(Trace, OtherFilesAreRefused) {
  const auto error = [](const std::string& path) {
    Snapshot snapshot;
    return ErrorOf(ReadTrace(path, snapshot));
  };
  EXPECT_THAT(error(WriteFile("text", "import torch\n")), HasSubstr("not a trace"));
  // A chunk of two bytes, in which field 1 is 99.
  EXPECT_THAT(error(WriteFile("future", "\x02\x08\x63")), HasSubstr("newer dryrun"));
  EXPECT_THAT(error(::testing::TempDir() + "missing"), HasSubstr("cannot read"));
  EXPECT_THAT(error(::testing::TempDir()), HasSubstr("cannot read"));
  EXPECT_THAT(ErrorOf(MakeSimulator()->StartTrace(::testing::TempDir() + "missing/run.trace")),
              HasSubstr("cannot write"));
}

TEST(Trace, ASnapshotTilesItsSegments) {
  const auto simulator = MakeSimulator();
  ASSERT_OK(simulator->Allocate(1000, {}).status());
  Snapshot snapshot;
  ASSERT_OK(simulator->TakeSnapshot(/*with_history=*/true, snapshot));
  ASSERT_EQ(snapshot.segments_size(), 1);
  const SnapshotSegment& segment = snapshot.segments(0);
  ASSERT_EQ(segment.blocks_size(), 2);
  EXPECT_EQ(segment.blocks(0).requested_size(), 1000);
  EXPECT_EQ(segment.blocks(0).state(), SnapshotBlock::ACTIVE_ALLOCATED);
  EXPECT_EQ(segment.blocks(1).size(), 2 * kMiB - 1536);
}

}  // namespace
}  // namespace dryrun
