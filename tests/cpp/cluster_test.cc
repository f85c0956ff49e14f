// Ranks, communicators, and the report of a cluster.
#include "simulator/cluster_report.h"
#include "simulator/communicator.h"
#include "simulator/ranks.h"
#include "tests/cpp/support.h"

namespace dryrun {
namespace {

TEST(RanksTest, ReadsAndWritesLists) {
  EXPECT_THAT(ParseRanks("8-9, 0,8", 16).value(), ElementsAre(0, 8, 9));
  EXPECT_THAT(ParseRanks("all", 2).value(), ElementsAre(0, 1));
  for (const char* bad : {"", "-1", "3-1", "1,", "1-2-3", "16", "99999999999", "one"}) {
    EXPECT_FALSE(ParseRanks(bad, 16).ok()) << bad;
  }
  EXPECT_EQ(FormatRanks({0, 1, 2, 8, 9, 20}), "0-2,8-9,20");
  EXPECT_EQ(FormatRanks({1, 5, 9, 13, 17, 18}), "1,5,...,17,18");
}

TEST(RanksTest, StagesStandForTheirPlaceOnTheMesh) {
  // A 2 x 2 x 2 mesh with the stages on each axis in turn.
  EXPECT_THAT(StandIns(8, {0, 4}).RepresentedBy(4), ElementsAre(4, 5, 6, 7));
  EXPECT_THAT(StandIns(8, {0, 2}).RepresentedBy(2), ElementsAre(2, 3, 6, 7));
  EXPECT_THAT(StandIns(8, {0, 1}).RepresentedBy(1), ElementsAre(1, 3, 5, 7));
  EXPECT_THAT(StandIns(8, {3, 7}).RepresentedBy(3), ElementsAre(0, 1, 2, 3, 4, 5, 6));
}

class CommunicatorTest : public ::testing::Test {
 protected:
  Communicator& Group(std::vector<int> ranks) {
    return groups_.emplace_back(simulator_, GroupSpec{"group", "hccl", std::move(ranks)},
                                Communicator::Options{});
  }
  RankReport rank() { return simulator_->MakeReport().ranks(0); }

  std::shared_ptr<Simulator> simulator_ = Simulator::Create({}).value();
  std::deque<Communicator> groups_;
};

// The first of two pipeline stages, with two replicas, held 1,241.7 MiB for HCCL on a real card.
// The buffers' sizes were fitted to that figure, so this guards them and does not check them.
TEST_F(CommunicatorTest, BuffersKeepTheirFitToARealPipelineStage) {
  const Bytes before = rank().outside_allocator_bytes();
  ASSERT_TRUE(Group({0, 1, 2, 3}).Issue({}, {}).ok());
  ASSERT_TRUE(Group({0, 1}).Issue({Collective::kAllReduce, kMiB}, {}).ok());
  Communicator& stages = Group({0, 2});
  ASSERT_TRUE(stages.Issue({Collective::kBroadcast, kMiB, 0}, {}).ok());
  ASSERT_TRUE(stages.Issue({Collective::kSend, kMiB, 1}, {}).ok());
  ASSERT_TRUE(stages.Issue({Collective::kReceive, kMiB, 1}, {}).ok());
  EXPECT_NEAR(static_cast<double>(rank().outside_allocator_bytes() - before) / kMiB, 1241.7, 2);
}

TEST_F(CommunicatorTest, PairsCanShareTheGroupsBuffers) {
  const ScopedVariable off("P2P_HCCL_BUFFSIZE", "0");
  Communicator& stages = Group({0, 1, 2});
  ASSERT_TRUE(stages.Issue({Collective::kSend, kMiB, 1}, {}).ok());
  ASSERT_TRUE(stages.Issue({Collective::kSend, kMiB, 2}, {}).ok());
  EXPECT_EQ(rank().groups(0).buffer_bytes(), 400 * kMiB);
}

TEST_F(CommunicatorTest, ABadSettingIsNamed) {
  const ScopedVariable size("HCCL_BUFFSIZE", "200MB");
  EXPECT_THAT(std::string(Group({0, 1}).Issue({}, {}).status().message()),
              HasSubstr("HCCL_BUFFSIZE must be a whole number"));
}

// Two cards of a real A2 node gathered 220.2 MB each in 11.3 ms. The share was fitted to such
// calls.
TEST_F(CommunicatorTest, TwoCardsHaveOneLink) {
  ASSERT_TRUE(Group({0, 1}).Issue({Collective::kAllGather, 440'466'432}, {}).ok());
  EXPECT_NEAR(rank().groups(0).collectives(0).estimated_seconds(), 11.3e-3, 0.4e-3);
}

Report ReportOf(Bytes held, Outcome outcome = Outcome::kFinished, const std::string& error = "") {
  const std::shared_ptr<Simulator> simulator = Simulator::Create({}).value();
  simulator->Free(simulator->Allocate(held, {}).value());
  simulator->AddNote("shared");
  simulator->AddNote(FormatBytes(held));
  return simulator->MakeReport(outcome, error);
}

TEST(ClusterReportTest, TheWorstRankDecides) {
  const Report report =
      MergeReports({{4, true, ReportOf(70 * kGiB)}, {0, true, ReportOf(kMiB)}}, 8);
  EXPECT_EQ(ExitStatus(report), 3);
  EXPECT_THAT(report.notes(), Contains("shared"));
  EXPECT_THAT(report.notes(), Contains("Rank 4: 70.00 GiB"));
  EXPECT_THAT(RenderText(report), HasSubstr("does not fit  4-7"));
}

TEST(ClusterReportTest, TheFirstFailureIsTheCauseEvenInAnUnreportedRank) {
  const Report report =
      MergeReports({{0, false, ReportOf(70 * kGiB, Outcome::kFailed, "KeyError")},
                    {1, true, ReportOf(kMiB, Outcome::kInterrupted, "it was interrupted")}},
                   2);
  EXPECT_EQ(report.error(), "rank 0: KeyError");
  EXPECT_TRUE(report.fits());
  EXPECT_EQ(ExitStatus(report), 1);
}

}  // namespace
}  // namespace dryrun
