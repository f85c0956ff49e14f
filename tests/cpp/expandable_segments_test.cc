#include "tests/cpp/allocator_rig.h"

namespace dryrun {
namespace {

constexpr const char* kExpandable = "expandable_segments:True";

TEST(ExpandableSegments, MapOnlyTheMissingPages) {
  Rig rig(kCuda, kExpandable);
  const Address end = rig.Take(25 * kMiB)->end();
  // 15 MiB are left of two pages, so 30 need one more.
  EXPECT_EQ(rig.Take(30 * kMiB)->address, end);
  rig.Take(512);
  EXPECT_THAT(rig.MiBOf(AllocatorAction::kSegmentMap), ElementsAre(40, 20, 2));
  EXPECT_EQ(rig.stats().segment.all.peak, 0);
  EXPECT_EQ(rig.stats().inactive_split_bytes.all.peak, 0);
}

TEST(ExpandableSegments, AReserveLimitsEachSegmentAndSoEachBlock) {
  for (const char* reserve : {"5G", "0.078125"}) {
    Rig rig(kCuda, std::string(kExpandable) + ",expandable_segments_reserve:" + reserve);
    const Address end = rig.Take(3 * kGiB)->end();
    EXPECT_NE(rig.Take(3 * kGiB)->address, end);
    EXPECT_EQ(rig.Take(5 * kGiB + 1), nullptr);
    EXPECT_THAT(rig.allocator.OutOfMemoryText(6 * kGiB, 0), HasSubstr("limits to 5.00 GiB"));
  }
  for (const char* ignored : {":lots", ":-1", ":1e30G", "_by_class:[serving:0.01,other:1G]"}) {
    Rig rig(kCuda, std::string(kExpandable) + ",expandable_segments_reserve" + ignored);
    EXPECT_NE(rig.Take(60 * kGiB), nullptr) << ignored;
  }
}

TEST(ExpandableSegments, SplitDownTo512Bytes) {
  EXPECT_EQ(Rig(kCuda, kExpandable).Take(20 * kMiB - 512)->size, 20 * kMiB - 512);
}

TEST(ExpandableSegments, AnInteriorHoleBeatsASmallerOneAtTheEdge) {
  Rig rig(kCuda, kExpandable);
  Block* hole = rig.Take(10 * kMiB);
  const Address address = hole->address;
  rig.Take(6 * kMiB);
  rig.Free(hole);
  EXPECT_EQ(rig.Take(3 * kMiB)->address, address);
}

TEST(ExpandableSegments, ReleaseUnmapsWholePagesAndTheGapIsUsedAgain) {
  Rig rig(kCuda, kExpandable);
  const Address base = rig.Take(10 * kMiB)->address;
  Block* middle = rig.Take(60 * kMiB);
  rig.Take(10 * kMiB);
  rig.Free(middle);
  rig.allocator.EmptyCache();
  // [10, 70) holds the pages [20, 60).
  EXPECT_THAT(rig.MiBOf(AllocatorAction::kSegmentUnmap), ElementsAre(40));
  EXPECT_EQ(rig.Take(62 * kMiB)->address - base, 80 * kMiB);
  EXPECT_EQ(rig.Take(55 * kMiB)->address - base, 10 * kMiB);
  EXPECT_EQ(rig.reserved(), 160 * kMiB);
}

TEST(ExpandableSegments, AscendAlignsBlocksFromTwoMiB) {
  const auto offset_of_second = [](const std::string& more, Bytes size) {
    Rig rig(kNpu, kExpandable + more);
    const Address base = rig.Take(2 * kMiB)->address;  // ends at 2 MiB + 512
    return rig.Take(Unpadded(size))->address - base;
  };
  EXPECT_EQ(offset_of_second("", 2 * kMiB), 2 * kMiB + 16 * kKiB);
  EXPECT_EQ(offset_of_second("", 2 * kMiB - 512), 2 * kMiB + 512);
  // It fills the page, so there is no room for a gap.
  EXPECT_EQ(offset_of_second("", 18 * kMiB - 512), 2 * kMiB + 512);
  EXPECT_EQ(offset_of_second(",base_addr_aligned_kb:4", 2 * kMiB), 2 * kMiB + 4 * kKiB);
  EXPECT_EQ(offset_of_second(",base_addr_aligned_kb:0", 2 * kMiB), 2 * kMiB + 512);
}

TEST(ExpandableSegments, PageSizeFollowsTheSettings) {
  for (const auto& [setting, mib] : {std::pair("segment_size_mb:64", 64),
                                     {"large_segment_size_mb:32", 32},
                                     {"page_size:1g", 1024}}) {
    Rig rig(kNpu, absl::StrCat(kExpandable, ",", setting));
    rig.Take(2 * kMiB);
    rig.Take(1);
    EXPECT_THAT(rig.MiBOf(AllocatorAction::kSegmentMap), ElementsAre(mib, 2)) << setting;
  }
}

TEST(ExpandableSegments, ServeARequestThatFragmentationWouldRefuse) {
  for (const bool expandable : {false, true}) {
    Rig rig(kCuda, expandable ? kExpandable : "", 100 * kMiB);
    rig.Cache({60 * kMiB});
    rig.Take(10 * kMiB);
    EXPECT_EQ(rig.Take(70 * kMiB) != nullptr, expandable);
  }
}

}  // namespace
}  // namespace dryrun
