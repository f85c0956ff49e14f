// Mock, and turning simulation on.
#include "tests/cpp/dry_run_fixture.h"

namespace user {
namespace {

TEST_F(DryRun, MockGivesTheValueAndReadsNothing) {
  const Tensor a = Tensor::Full({2, 2}, 0);
  const auto any = [&] { return Any(a < 0.5); };
  EXPECT_TRUE(Mock(true, a[0][0] > 0.5));
  EXPECT_FALSE(Mock(false, any));
  EXPECT_EQ(DRYRUN_MOCK(3, Sum(a).Item()), 3);
  EXPECT_EQ(report().host_reads_size(), 0);
}

TEST_F(DryRun, MockEvaluatesWithSimulationOff) {
  level_.Set(nullptr);
  const Tensor a = Tensor::Full({2, 2}, 0);
  const auto any = [&] { return Any(a < 0.5); };
  EXPECT_FALSE(Mock(true, a[0][0] > 0.5));
  EXPECT_TRUE(Mock(false, any));
  EXPECT_TRUE(Mock(false, Any, a < 0.5));
  EXPECT_EQ(DRYRUN_MOCK(3, Sum(a).Item()), 0);
  EXPECT_EQ(Mock(0, std::plus(), 2, 5), 7);
}

TEST_F(DryRun, MockReadsTheVariableAtEachCall) {
  int calls = 0;
  for (const char* level : {"0", "1", "3"}) {
    level_.Set(level);
    EXPECT_EQ(DRYRUN_MOCK(-1, ++calls), -1);
  }
  level_.Set("");
  EXPECT_EQ(DRYRUN_MOCK(-1, ++calls), 1);
}

TEST_F(DryRun, SetSimulationTwiceIsHarmless) {
  const auto first = CurrentSimulator();
  ASSERT_OK(SetSimulation({.device = "310p"}));
  EXPECT_EQ(CurrentSimulator(), first);
  EXPECT_STREQ(std::getenv("MS_SIMULATION_LEVEL"), "1");
}

TEST_F(DryRun, ABadDeviceLeavesSimulationOff) {
  Detach();
  level_.Set(nullptr);
  EXPECT_THAT(ErrorOf(SetSimulation({.device = "tpu"})), HasSubstr("unknown device"));
  EXPECT_FALSE(SimulationEnabled());
}

TEST_F(DryRun, TheVariableAloneAttachesACardAndSaysSo) {
  Detach();
  level_.Set("0");
  ::testing::internal::CaptureStderr();
  const Tensor sum = Tensor::Ones({}) + Tensor::Ones({});
  EXPECT_EQ(::testing::internal::GetCapturedStderr(),
            "dryrun: simulating a virtual 910b3; nothing is really computed on it\n");
  EXPECT_EQ(report().simulation_level(), 0);
}

}  // namespace
}  // namespace user
