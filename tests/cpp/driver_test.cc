// A device address must fault on every host, or a stray native kernel would damage the program.
#include "simulator/allocator/driver.h"

#include <sys/mman.h>

#include "gtest/gtest.h"
#include "simulator/simulator.h"

namespace dryrun {
namespace {

constexpr Address kWithoutTopByte = (Address{1} << 56) - 1;

TEST(Driver, AddressesAreBeyondEveryHostAndEveryOtherCard) {
  // From Linux's memory maps: user space ends at 2^56 with five-level paging on x86-64, and at 2^52
  // with large virtual addresses on arm64, which ignores the top byte.
  Address previous_end = Address{1} << 56;
  for (int card = 0; card < Simulator::kMaxDevices; ++card) {
    Driver driver(kGiB, /*reuses_addresses=*/false, card);
    constexpr Bytes kSixtyPebibytes = Bytes{60} << 50;
    const Address first = driver.TakeAddresses(kSixtyPebibytes);
    const Address last = first + kSixtyPebibytes - 1;
    EXPECT_GE(first, previous_end);
    EXPECT_GE(first & kWithoutTopByte, Address{1} << 52);
    EXPECT_EQ(first & ~kWithoutTopByte, last & ~kWithoutTopByte);
    previous_end = last + 1;
  }
}

// NOLINTBEGIN(performance-no-int-to-ptr)
void MapTheAliasAndRead(Address address) {
  [[maybe_unused]] const void* const mapped =
      mmap(reinterpret_cast<void*>(address & kWithoutTopByte), kMiB, PROT_READ,
           MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  static_cast<void>(*reinterpret_cast<const volatile char*>(address));
}
// NOLINTEND(performance-no-int-to-ptr)

TEST(DriverDeathTest, ReadingAnAddressFaultsWhateverTheHostHasMapped) {
  Driver driver(64 * kGiB);
  driver.TakeAddresses(kGiB);
  EXPECT_DEATH(MapTheAliasAndRead(driver.TakeAddresses(kMiB)), "");
}

}  // namespace
}  // namespace dryrun
