// Kernels, collectives and steps on the estimated clock. The figures are derived by hand, on a card
// with round speeds.
#include "simulator/communicator.h"
#include "simulator/roofline.h"
#include "tests/cpp/support.h"

namespace dryrun {
namespace {

// Products reach 100 TFLOPS, attention 50 and memory 1 TB/s. A link inside a node reaches 10 GB/s,
// and so does a port.
std::string RoundCard(const std::string& more = "") {
  return WriteFile("round.textproto", absl::StrCat(R"(
    base: "910b3"
    cores: 10
    performance {
      half_tflops: 200 float_tflops: 20 memory_terabytes_per_second: 2
      speeds {
        product {
          microseconds: 5 compute_share: 0.5 memory_share: 0.5 spare_depth: 0 spare_elements: 0
          tile: 100
        }
        attention { microseconds: 5 compute_share: 0.25 memory_share: 0.5 spare_depth: 0 }
        vector {
          microseconds: 2 memory_share: 0.5 cached_megabytes: 0 slower { key: "mul" value: 10 }
        }
        links { microseconds: 0 hop_microseconds: 0 share: 0.5 }
      }
    }
    interconnect { node_gigabytes_per_second: 140 network_gigabytes_per_second: 20 )",
                                                   more, "}"));
}

TEST(KernelTimeTest, KernelsAreBoundByArithmeticOrByMemory) {
  const Card card = Card::Load(RoundCard()).value();
  const auto micros = [&card](const Operation& call) { return 1e6 * KernelSeconds(card, call); };
  const TensorSpec square = Half({10000, 10000});
  EXPECT_NEAR(micros({"mm", {square, square}, {square}}), 5 + 20000, 1);
  // One row more costs a whole tile.
  EXPECT_NEAR(micros({"mm", {Half({10001, 10000}), square}, {Half({10001, 10000})}}), 5 + 20200, 1);
  // One row is padded to 100, which take 200 us, and so does reading the weights.
  EXPECT_NEAR(micros({"mm", {Half({1, 10000}), square}, {Half({1, 10000})}}), 5 + 200 * 1.26, 0.1);
  // Three times 200 MB, in place or not.
  EXPECT_NEAR(micros({"add", {square, square}, {square}}), 2 + 600, 0.1);
  EXPECT_NEAR(micros({"add_", {square, square}}), 2 + 600, 0.1);
  EXPECT_NEAR(micros({"mul", {square, square}, {square}}), 2 + 6000, 0.1);
  EXPECT_NEAR(micros({"embedding", {Half({100000, 4096}), Float({1})}, {Half({1, 4096})}}), 2, 0.1);
  // Two products of 10 heads, each 10,000 by 128 by 10,000.
  const TensorSpec heads = Half({1, 10, 10000, 128});
  Operation attention{"npu_fusion_attention", {heads, heads, heads}, {heads}, "10;BNSD;"};
  EXPECT_NEAR(micros(attention), 5 + 10240, 0.1);
  attention.causal = true;
  EXPECT_NEAR(micros(attention), 5 + 5120, 0.1);
}

TEST(KernelTimeTest, BadSpeedsAreRefused) {
  const auto error = [](const std::string& speeds) {
    return ErrorOf(Card::Load(WriteFile(
        "bad.textproto", absl::StrCat(R"(base: "h100" performance { speeds {)", speeds, "}}"))));
  };
  EXPECT_THAT(error(R"(name: "b7")"), HasSubstr("'b7' are none of a2, a100"));
  EXPECT_THAT(error("links { share: 0 }"), HasSubstr("must be above 0"));
}

Seconds GigabyteSeconds(const std::string& device, Collective kind, const std::vector<int>& ranks) {
  const Card card = Card::Load(device).value();
  return CollectiveSeconds(card, kind, 1'000'000'000, {card, ranks, ranks[0]});
}

TEST(LinkTimeTest, AGroupHasOneLinkForEachOtherRankOfItsNode) {
  const std::string mesh = RoundCard();
  EXPECT_DOUBLE_EQ(GigabyteSeconds(mesh, Collective::kSend, {0, 1}), 0.1);
  EXPECT_DOUBLE_EQ(GigabyteSeconds(mesh, Collective::kAllReduce, {0, 1}), 0.1);
  // Each link carries one rank's quarter.
  EXPECT_DOUBLE_EQ(GigabyteSeconds(mesh, Collective::kAllGather, {0, 1, 2, 3}), 0.025);
  // Half over a link, and then a quarter through the port.
  EXPECT_DOUBLE_EQ(GigabyteSeconds(mesh, Collective::kAllGather, {0, 1, 8, 9}), 0.075);
  EXPECT_DOUBLE_EQ(GigabyteSeconds(mesh, Collective::kAllToAll, {0, 1, 8, 9}), 0.05);
  EXPECT_EQ(GigabyteSeconds(mesh, Collective::kAllReduce, {0}), 0);
}

TEST(LinkTimeTest, BehindASwitchTwoRanksHaveTheWholeSpeed) {
  const std::string switched = RoundCard("direct_links: false");
  EXPECT_DOUBLE_EQ(GigabyteSeconds(switched, Collective::kAllReduce, {0, 1}), 1.0 / 70);
  EXPECT_DOUBLE_EQ(GigabyteSeconds(switched, Collective::kAllGather, {0, 1, 8, 9}), 0.025);
}

class StepTimeTest : public ::testing::Test {
 protected:
  void SetUp() override {
    ASSERT_OK(simulator_->Allocate(kMiB, {}).status());
    simulator_->CompleteStep();
    simulator_->SetPhase(Phase::kForward);
  }
  void Launch(Kernel kernel) {
    ASSERT_OK(simulator_->Launch(std::make_shared<Kernel>(std::move(kernel)), {}));
  }
  // It takes a tenth of a second.
  Transfer Reduce() { return pair_.Issue({Collective::kAllReduce, 1'000'000'000}, {}).value(); }
  Report Finish() {
    simulator_->CompleteStep();
    return simulator_->MakeReport();
  }

  std::shared_ptr<Simulator> simulator_ = MakeSimulator({.device = RoundCard()});
  Communicator pair_{simulator_, {"pair", "hccl", {0, 1}}, {}};
};

TEST_F(StepTimeTest, OnlyWhatNoKernelHidesCountsAsCommunicationOrBubble) {
  Transfer hidden = Reduce();
  Launch({.duration = 0.25});
  pair_.Wait(hidden, {});
  Transfer late = Reduce();
  pair_.Meet(late, 0.75);
  pair_.Wait(late, {});
  Launch({.duration = 0.15});
  const Report report = Finish();
  const StepTime& step = report.ranks(0).step();
  EXPECT_NEAR(report.ranks(0).estimated_step_seconds(), 1, 1e-3);
  EXPECT_NEAR(step.compute_seconds(), 0.4, 1e-3);
  EXPECT_NEAR(step.communication_seconds(), 0.1, 1e-3);
  EXPECT_NEAR(step.bubble_seconds(), 0.5, 1e-3);
  EXPECT_THAT(RenderText(report),
              HasSubstr("40.0%    0.0%                  10.0%   50.0%    0.0%"));
}

TEST_F(StepTimeTest, ShortKernelsWaitForTheHost) {
  for (int i = 0; i < 100; ++i) Launch({.duration = 1e-6});
  EXPECT_NEAR(Finish().ranks(0).step().host_seconds(), 100 * 9e-6, 2e-6);
}

TEST_F(StepTimeTest, ThroughputLeavesOutRecomputationAndTokensThatRanksShare) {
  Launch({.lookup = {.table_rows = 50000, .tokens = 4000}});
  // Positions are no tokens.
  Launch({.lookup = {.table_rows = 512, .tokens = 4000}});
  pair_.Wait(Reduce(), {});
  Launch({.duration = 0.1, .multiply_adds = 5e12});
  simulator_->SetPhase(Phase::kBackward);
  Launch({.duration = 0.3, .multiply_adds = 15e12});
  const Throughput total = Finish().throughput();
  EXPECT_NEAR(total.tokens_per_second(), 2000 / 0.5, 1);
  EXPECT_NEAR(total.mfu(), 30e12 / (200e12 * 0.5), 1e-3);
}

TEST_F(StepTimeTest, TheVocabularyNeedNotBeTheLargestTable) {
  Launch({.lookup = {.table_rows = 65, .tokens = 16384, .table_width = 384}});
  Launch({.lookup = {.table_rows = 256, .tokens = 256, .table_width = 384}});
  Launch({.lookup = {.table_rows = 32, .tokens = 65536, .table_width = 6}});
  EXPECT_EQ(Finish().throughput().tokens_per_step(), 16384);
}

}  // namespace
}  // namespace dryrun
