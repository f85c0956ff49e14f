// Expected values are derived by hand from the pool's rules. tests/python/test_mindspore_pool.py
// compares it with MindSpore's own.
#include "simulator/allocator/dynamic_pool.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "simulator/profile.pb.h"
#include "simulator/simulator.h"
#include "tracing/report.pb.h"

namespace dryrun {
namespace {

using ::testing::HasSubstr;

struct PoolRig {
  PoolRig(const DynamicPoolConfig& config, Bytes budget)
      : driver(budget), pool(config, driver, hooks) {}

  // Takes a block of exactly `size`.
  Block* Take(Bytes size, bool persistent = false, StreamId stream = StreamId::kDefault) {
    return pool.Allocate({.size = size - 32, .stream = stream}, persistent);
  }
  Bytes reserved() const { return pool.reserved().current; }

  Driver driver;
  CachingAllocator::Hooks hooks;
  DynamicPool pool;
};

DynamicPoolConfig Parsed(const char* card, const char* settings) {
  return DynamicPoolConfig::Parse(Card::Load(card)->profile(), settings).value();
}

TEST(DynamicPool, PadsAndRoundsRequests) {
  PoolRig rig({}, kGiB);
  EXPECT_EQ(rig.pool.Allocate({.size = 480}, false)->size, 512);
  EXPECT_EQ(rig.pool.Allocate({.size = 481}, false)->size, 1024);
  EXPECT_EQ(rig.pool.Allocate({.size = kMiB}, false)->size, kMiB + 512);
  EXPECT_EQ(rig.reserved(), 2 * kMiB);
}

TEST(DynamicPool, WithoutVmmStartsWithTwoSegmentsAndDoublesTheUnit) {
  PoolRig rig({.vmm = false}, 9 * kGiB);
  EXPECT_EQ(rig.reserved(), 2 * kGiB);
  ASSERT_NE(rig.Take(2 * kGiB + 512), nullptr);
  EXPECT_EQ(rig.reserved(), 6 * kGiB);
  // The next would be 4 GiB too, but is cut to what is left.
  ASSERT_NE(rig.Take(2 * kGiB + 512), nullptr);
  EXPECT_EQ(rig.reserved(), 9 * kGiB);
  EXPECT_EQ(rig.Take(2 * kGiB), nullptr);
}

TEST(DynamicPool, WithoutVmmTheArenasLendToEachOther) {
  PoolRig persistent_first({.vmm = false}, 4 * kGiB);
  ASSERT_NE(persistent_first.Take(kGiB, true), nullptr);
  ASSERT_NE(persistent_first.Take(kGiB, true), nullptr);
  EXPECT_EQ(persistent_first.reserved(), 2 * kGiB);

  // A common request borrows only once the pool cannot grow.
  PoolRig common_first({.vmm = false}, 3 * kGiB);
  for (const Bytes expected : {2 * kGiB, 3 * kGiB, 3 * kGiB}) {
    ASSERT_NE(common_first.Take(kGiB), nullptr);
    EXPECT_EQ(common_first.reserved(), expected);
  }
  EXPECT_EQ(common_first.Take(512), nullptr);
}

TEST(DynamicPool, AHoleCountsInThePeakWithFragments) {
  PoolRig rig({.vmm = false}, 4 * kGiB);
  Block* first = rig.Take(100 * kMiB);
  ASSERT_NE(rig.Take(kMiB), nullptr);
  rig.pool.Free(first);
  ASSERT_NE(rig.Take(200 * kMiB), nullptr);
  EXPECT_EQ(rig.pool.allocated().peak, 201 * kMiB);
  EXPECT_EQ(rig.pool.peak_with_fragments(), 301 * kMiB);
}

TEST(DynamicPool, VmmExtendsAnIdleBlockBeforeUsingFreshAddresses) {
  PoolRig rig({}, kGiB);
  Block* first = rig.Take(10 * kMiB);
  const Address start = first->address;
  rig.pool.Free(first);
  EXPECT_EQ(rig.Take(15 * kMiB)->address, start);
  EXPECT_EQ(rig.reserved(), 16 * kMiB);
}

TEST(DynamicPool, VmmMovesIdlePagesWhenItRunsOut) {
  PoolRig rig({}, 100 * kMiB);
  Block* first = rig.Take(41 * kMiB);
  ASSERT_NE(rig.Take(kMiB), nullptr);
  rig.pool.Free(first);
  // 20 of the hole's pages come free; the 21st also holds the block behind it.
  EXPECT_EQ(rig.Take(98 * kMiB + 512), nullptr);
  EXPECT_NE(rig.Take(98 * kMiB), nullptr);
  EXPECT_EQ(rig.reserved(), 100 * kMiB);
}

TEST(DynamicPool, PastItsBudgetVmmShowsTheLeastThatWouldDo) {
  PoolRig rig({}, 100 * kMiB);
  rig.driver.Overcommit();
  Block* first = rig.Take(80 * kMiB);
  ASSERT_NE(rig.Take(2 * kMiB), nullptr);
  rig.pool.Free(first);
  ASSERT_NE(rig.Take(300 * kMiB), nullptr);
  EXPECT_EQ(rig.pool.peak_with_fragments(), 302 * kMiB);
}

TEST(DynamicPool, StreamsDoNotShareBlocks) {
  PoolRig rig({}, kGiB);
  rig.pool.Free(rig.Take(10 * kMiB));
  ASSERT_NE(rig.Take(10 * kMiB, false, StreamId{1}), nullptr);
  EXPECT_EQ(rig.reserved(), 20 * kMiB);
  EXPECT_EQ(rig.pool.EmptyCache(), 10 * kMiB);
}

TEST(DynamicPool, KeepsItsInvariantsUnderRandomUse) {
  for (int variant = 0; variant < 8; ++variant) {
    PoolRig rig({.vmm = variant % 2 == 0, .page_size = 6 * kMiB, .small_pool = variant >= 4},
                3 * kGiB);
    if (variant % 4 >= 2) rig.driver.Overcommit();
    std::mt19937 random(variant);
    std::vector<Block*> live;
    for (int turn = 0; turn < 2000; ++turn) {
      if (random() % 100 == 0) rig.pool.EmptyCache();
      if (!live.empty() && random() % 100 < 45) {
        std::swap(live[random() % live.size()], live.back());
        rig.pool.Free(live.back());
        live.pop_back();
      } else {
        const Bytes size = 64 + static_cast<Bytes>(random() % (1 << (10 + random() % 20)));
        Block* block = rig.Take(size, random() % 4 == 0, static_cast<StreamId>(random() % 2));
        ASSERT_TRUE(block != nullptr || !rig.driver.overcommitted());
        if (block != nullptr) live.push_back(block);
      }
      ASSERT_EQ(rig.pool.CheckInvariants(), absl::OkStatus()) << variant << " " << turn;
      ASSERT_EQ(rig.driver.available(), std::max<Bytes>(3 * kGiB - rig.reserved(), 0));
    }
    for (Block* block : live) rig.pool.Free(block);
    rig.pool.EmptyCache();
    EXPECT_EQ(rig.reserved(), 0);
  }
}

TEST(DynamicPoolConfig, FollowsTheCardAndTheVariable) {
  EXPECT_TRUE(Parsed("910b3", "").vmm);
  EXPECT_FALSE(Parsed("910a", "memory_tracker:True").vmm);
  EXPECT_FALSE(Parsed("910b3", "\"enable_vmm: False\"").vmm);
  EXPECT_EQ(Parsed("910a", "enable_vmm:true,vmm_align_size:8MB").page_size, 8 * kMiB);
  for (const char* size : {"3MB", "0MB", "4", "4GB", "", "99999999999MB"}) {
    const std::string settings = std::string("vmm_align_size:") + size;
    EXPECT_FALSE(DynamicPoolConfig::Parse(Profile(), settings).ok()) << size;
  }
}

TEST(DynamicPoolConfig, BudgetIsFifteenSixteenthsLessTenMebibytes) {
  EXPECT_EQ(DynamicPoolConfig().Budget(64 * kGiB).value(), 61430 * kMiB);
  EXPECT_EQ(DynamicPoolConfig{.sizes = {.most = 58 * kGiB}}.Budget(64 * kGiB).value(), 58 * kGiB);
  EXPECT_FALSE(DynamicPoolConfig{.sizes = {.most = 64 * kGiB}}.Budget(64 * kGiB).ok());
}

TEST(DynamicPoolReport, AJobPastTheBudgetDoesNotFitThoughTheCardIsLarger) {
  const std::shared_ptr<Simulator> simulator = Simulator::Create({.device = "910a"}).value();
  const absl::Status started = simulator->WithDevice(
      0, [](Device& device) { return device.StartDynamicPool({.sizes = {.most = 8 * kGiB}}); });
  ASSERT_EQ(started, absl::OkStatus());
  ASSERT_TRUE(simulator->Allocate(9 * kGiB - 32, {.source = Source::kCommonPool}).ok());
  const RankReport rank = simulator->MakeReport().ranks(0);
  EXPECT_FALSE(rank.fits());
  EXPECT_EQ(rank.headroom_bytes(), -kGiB);
  EXPECT_EQ(rank.outside_allocator_bytes(), 24 * kGiB);
  EXPECT_EQ(rank.dynamic_pool().peak_with_fragments_bytes(), 9 * kGiB);
  EXPECT_THAT(rank.out_of_memory().message(), HasSubstr("8.00 GiB budget"));
}

}  // namespace
}  // namespace dryrun
