// Private pools and graph capture.
#include "tests/cpp/allocator_rig.h"

namespace dryrun {
namespace {

constexpr PoolId kGraphPool{1};

TEST(PrivatePools, KeepTheirMemoryUntilTheLastRelease) {
  Rig rig(kCuda);
  for (int graph = 0; graph < 2; ++graph) {
    rig.allocator.RetainPool(kGraphPool);
    rig.Free(rig.Take(40 * kMiB, StreamId::kDefault, kGraphPool));
  }
  rig.Cache({30 * kMiB});
  EXPECT_EQ(rig.reserved(), 70 * kMiB);
  for (const Bytes left : {40 * kMiB, Bytes{0}}) {
    rig.allocator.ReleasePool(kGraphPool);
    rig.allocator.EmptyCache();
    EXPECT_EQ(rig.reserved(), left);
  }
}

TEST(PrivatePools, MayForbidSplitting) {
  Rig rig(kCuda);
  rig.allocator.RetainPool(kGraphPool, {.no_split = true});
  EXPECT_EQ(rig.Take(2 * kMiB, StreamId::kDefault, kGraphPool)->size, 20 * kMiB);
}

absl::Status BeginCapture(Simulator& simulator) {
  return simulator.WithDevice(
      0, [](Device& device) { return device.BeginCapture(kSideStream, kGraphPool); });
}

TEST(Capture, AllocatesFromItsPoolAndEndsOnItsStream) {
  Device device(Card::Load(kNpu).value(), {});
  const Context context{.stream = kSideStream};
  EXPECT_THAT(ErrorOf(device.EndCapture(kSideStream)), HasSubstr("No graph"));
  EXPECT_THAT(ErrorOf(device.BeginCapture(StreamId::kDefault, kGraphPool)),
              HasSubstr("non-default stream"));
  ASSERT_OK(device.BeginCapture(kSideStream, kGraphPool));
  EXPECT_THAT(ErrorOf(device.BeginCapture(kSideStream, PoolId{2})), HasSubstr("already"));
  EXPECT_THAT(ErrorOf(device.CheckHostMayWait()), HasSubstr("stream is capturing"));
  EXPECT_EQ(device.Allocate(1, context).value()->block->pool->owner, kGraphPool);
  EXPECT_THAT(ErrorOf(device.EndCapture(StreamId{2})), HasSubstr("same stream"));
  ASSERT_OK(device.EndCapture(kSideStream));
  EXPECT_OK(device.CheckHostMayWait());
  EXPECT_EQ(device.Allocate(1, context).value()->block->pool->owner, PoolId::kDefault);
}

TEST(Capture, RefusesSettingsThatTheCardRefuses) {
  for (const auto& [name, value, error] :
       {std::tuple("TASK_QUEUE_ENABLE", "2", "TASK_QUEUE_ENABLE = 2"),
        {"PYTORCH_NPU_ALLOC_CONF", "pin_memory_expandable_segments:True", "pin_memory"}}) {
    const ScopedVariable variable(name, value);
    EXPECT_THAT(ErrorOf(BeginCapture(*MakeSimulator())), HasSubstr(error));
  }
}

TEST(Capture, RefusesLegacyAndHostOperators) {
  const auto simulator = MakeSimulator();
  const auto launch = [&](const char* name) {
    return simulator->Launch(simulator->card().Prepare({name}), {.stream = kSideStream});
  };
  ASSERT_OK(BeginCapture(*simulator));
  EXPECT_OK(launch("add"));
  EXPECT_THAT(ErrorOf(launch("npu_transpose")), HasSubstr("Cannot run aclop operators"));
  EXPECT_THAT(ErrorOf(launch("poisson")), HasSubstr("stream is capturing"));
}

}  // namespace
}  // namespace dryrun
