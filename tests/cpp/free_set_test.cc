#include "simulator/allocator/free_set.h"

#include <random>
#include <set>

#include "tests/cpp/support.h"

namespace dryrun {
namespace {

TEST(FreeSet, OrdersAndFindsAsAnOrderedSetDoes) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  FreeSet bins;
  std::set<FreeBlock> tree;
  const auto same = [](const FreeBlock& a, const FreeBlock& b) { return !(a < b) && !(b < a); };
  for (int i = 0; i < 5000; ++i) {
    const FreeBlock entry{static_cast<Bytes>(1 + random() % 70) << (random() % 4 * 17),
                          static_cast<Address>(random() % 8), nullptr};
    const auto expected = tree.lower_bound(entry);
    const FreeSet::Iterator found = bins.lower_bound(entry);
    ASSERT_EQ(found == bins.end(), expected == tree.end());
    ASSERT_TRUE(expected == tree.end() || same(*found, *expected));
    ASSERT_EQ(bins.contains(entry), tree.contains(entry));
    if (tree.erase(entry) > 0) {
      bins.erase(entry);
    } else {
      tree.insert(entry);
      bins.insert(entry);
    }
  }
  EXPECT_EQ(bins.size(), tree.size());
  EXPECT_TRUE(std::equal(bins.begin(), bins.end(), tree.begin(), tree.end(), same));
}

}  // namespace
}  // namespace dryrun
