// record_stream and deferred frees.
#include "tests/cpp/allocator_rig.h"

namespace dryrun {
namespace {

// Frees 20 MiB that each of `streams` will use for as many seconds as its number.
Address FreeWhileInUse(Rig& rig, const std::vector<int>& streams) {
  Block* block = rig.Take(Unpadded(20 * kMiB));
  const Address address = block->address;
  for (const int stream : streams) {
    rig.timeline.Launch(StreamId{stream}, stream);
    rig.allocator.RecordStream(block, StreamId{stream});
  }
  rig.Free(block);
  return address;
}

TEST(Streams, ASharedBlockWaitsForEveryStream) {
  Rig rig(kCuda);
  const Address address = FreeWhileInUse(rig, {1, 2});
  EXPECT_EQ(rig.allocated(), 0);
  EXPECT_EQ(rig.stats().active_bytes.all.current, 20 * kMiB);
  EXPECT_EQ(rig.allocator.deferred_frees(), 1);
  rig.timeline.HostWait(rig.timeline.Record(StreamId{1}));
  EXPECT_NE(rig.Take(20 * kMiB)->address, address);
  rig.timeline.Synchronize();
  EXPECT_EQ(rig.Take(20 * kMiB)->address, address);
}

TEST(Streams, OnlyAscendWaitsForTheBlocksOwnStream) {
  for (const char* card : {kNpu, kCuda}) {
    Rig rig(card);
    FreeWhileInUse(rig, {0});
    EXPECT_EQ(rig.stats().active.all.current, card == kNpu ? 1 : 0);
  }
}

TEST(Streams, TheRetryWaitsRatherThanFails) {
  Rig rig(kCuda, "", 20 * kMiB);
  FreeWhileInUse(rig, {1});
  EXPECT_NE(rig.Take(20 * kMiB), nullptr);
  EXPECT_EQ(rig.stats().num_alloc_retries, 1);
}

TEST(Streams, LazyReclaimPollsOnlyOnAMiss) {
  Rig rig(kNpu, "multi_stream_lazy_reclaim:True");
  rig.Cache({1});
  const Address address = FreeWhileInUse(rig, {1});
  rig.timeline.Synchronize();
  rig.Take(1);
  EXPECT_EQ(rig.stats().active.large_pool.current, 1);
  EXPECT_EQ(rig.Take(5 * kMiB)->address, address);
}

TEST(Streams, ACaptureNeitherPollsNorRetries) {
  Rig rig(kCuda, "", 20 * kMiB);
  rig.allocator.SetCapturing(true);
  const Address address = FreeWhileInUse(rig, {1});
  rig.timeline.Synchronize();
  EXPECT_EQ(rig.Take(20 * kMiB), nullptr);
  EXPECT_EQ(rig.stats().num_alloc_retries, 0);
  rig.allocator.SetCapturing(false);
  EXPECT_EQ(rig.Take(20 * kMiB)->address, address);
}

TEST(Streams, AWaitingStreamStartsAfterTheEvent) {
  Timeline timeline;
  timeline.Launch(StreamId::kDefault, 1);
  timeline.StreamWait(kSideStream, timeline.Record(StreamId::kDefault));
  timeline.Launch(kSideStream, 2);
  EXPECT_NEAR(timeline.Record(kSideStream), 3, 1e-3);
  EXPECT_FALSE(timeline.Completed(timeline.Record(StreamId::kDefault)));
}

}  // namespace
}  // namespace dryrun
