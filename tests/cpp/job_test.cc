// One verdict for all the processes of a job, and the limits and notes that go with it.
#include "simulator/cluster_report.h"
#include "tests/cpp/support.h"
#include "tracing/diff.h"
#include "tracing/verdict.h"

namespace dryrun {
namespace {

// On a card of 110 MiB, of which each process's runtime holds 10.
Report Holding(Bytes mebibytes, SimulatorOptions options = {},
               Outcome outcome = Outcome::kFinished) {
  options.device = TinyCard();
  const auto simulator = MakeSimulator(std::move(options));
  if (mebibytes > 0) simulator->Allocate(Unpadded(mebibytes * kMiB), {}).IgnoreError();
  return simulator->MakeReport(outcome, outcome >= Outcome::kInterrupted ? "Oops" : "");
}

Report JobOf(const Report& report, const std::string& error = "") {
  return MergeProcesses({{report, "only.py"}}, error);
}

std::string FirstLine(const Report& report) {
  const std::string text = RenderText(report);
  return text.substr(0, text.find('\n'));
}

TEST(Job, ProcessesThatOverlapAddUpAndOthersTakeTurns) {
  const Report turns = MergeProcesses({{Holding(50), "a", 0, 1}, {Holding(60), "b", 1, 2}}, "");
  EXPECT_TRUE(turns.fits());
  EXPECT_EQ(Need(turns.ranks(0)), 70 * kMiB);

  // The first is alive with each of the others, but they never meet.
  const Report job = MergeProcesses(
      {{Holding(40), "a", 0, 9}, {Holding(60), "b", 1, 2}, {Holding(20), "c", 3, 4}}, "");
  EXPECT_EQ(FirstLine(job),
            "dryrun: DOES NOT FIT on tiny: needs 120.00 MiB of 110.00 MiB, 10.00 MiB too much");
  EXPECT_THAT(job.notes(), Contains(HasSubstr("at once (a, b)")));
  EXPECT_EQ(ExitStatus(job), 3);
}

TEST(Job, TheLimitsApplyToTheTotal) {
  Report one = Holding(20, {.budget = 30 * kMiB, .max_compilations = 3});
  one.mutable_compilations()->set_count(2);
  EXPECT_THAT(MergeProcesses({{one, "a", 0, 2}, {one, "b", 1, 2}}, "").violations(),
              ElementsAre("peak reserved memory is 40.00 MiB, and the budget is 30.00 MiB",
                          "4 compilations, and the limit is 3"));
  Report other_rank = one;
  other_rank.mutable_ranks(0)->set_rank(1);
  EXPECT_EQ(ExitStatus(MergeProcesses({{one, "a", 0, 2}, {other_rank, "b", 1, 2}}, "")), 0);
}

TEST(Job, AProcessThatUsedNoCardGivesOnlyItsWarningsAndItsEnding) {
  Report launcher = Holding(0, {}, Outcome::kFailed);
  AddNote("mine", Note::WARNING, "look out", launcher);
  const Report job = MergeProcesses({{launcher, "launch.py", 0, 9}, {Holding(20), "b", 1, 2}}, "x");
  EXPECT_EQ(FirstLine(job), "dryrun: INCOMPLETE on tiny: needs at least 30.00 MiB of 110.00 MiB");
  EXPECT_EQ(job.error(), "launch.py: Oops");
  EXPECT_FALSE(job.fits());
  EXPECT_THAT(job.notes(),
              AllOf(Contains("Warning: look out"), Not(Contains(HasSubstr("put nothing")))));
}

TEST(Job, TheWorstEndingCounts) {
  const Report died = Holding(200, {.oom = OomPolicy::kRaise}, Outcome::kDiedOfOutOfMemory);
  const Report failed = Holding(20, {}, Outcome::kFailed);
  EXPECT_EQ(ExitStatus(MergeProcesses({{failed, "a", 0, 1}, {died, "b", 1, 2}}, "status 1")), 3);
  const Report job = JobOf(Holding(20), "the command exited with status 2");
  EXPECT_EQ(job.error(), "the command exited with status 2");
  EXPECT_EQ(ExitStatus(job), 1);
}

TEST(Job, NothingRanIsNoFitAndNothingToCompare) {
  const Report idle = JobOf(Holding(0));
  EXPECT_THAT(RenderText(idle), AllOf(StartsWith("dryrun: NOTHING RAN"), HasSubstr("--transfer")));
  EXPECT_FALSE(idle.fits());
  EXPECT_EQ(ExitStatus(idle), 1);
  EXPECT_THAT(RenderText(JobOf(Holding(0, {.transfer = true}))), Not(HasSubstr("--transfer")));
  EXPECT_EQ(Compare(Holding(20), idle, {})->exit_status, 1);
  EXPECT_THAT(Compare(idle, Holding(20), {})->markdown, HasSubstr("The old run put nothing"));

  const auto level_zero = MakeSimulator({.level = 0});
  EXPECT_TRUE(JobOf(level_zero->MakeReport()).nothing_ran());
  ASSERT_OK(level_zero->Launch(level_zero->card().Prepare({"add", {Half({2})}, {Half({2})}}), {}));
  EXPECT_EQ(ExitStatus(JobOf(level_zero->MakeReport())), 0);
}

TEST(Job, AFitMustLeaveTheMargin) {
  EXPECT_TRUE(Holding(60, {.margin = 40 * kMiB}).fits());
  const Report report = Holding(60, {.margin = 41 * kMiB});
  EXPECT_THAT(FirstLine(report), AllOf(HasSubstr("DOES NOT FIT"), HasSubstr("than the margin")));
  EXPECT_EQ(ExitStatus(report), 3);
}

TEST(Job, ThinHeadroomIsTheFirstNote) {
  const auto simulator = MakeSimulator();
  simulator->AddNote("An ordinary note.");
  ASSERT_OK(simulator->Allocate(57 * kGiB, {}).status());
  EXPECT_EQ(simulator->MakeReport().notes(0), "An ordinary note.");
  ASSERT_OK(simulator->Allocate(kGiB, {}).status());
  const Report report = simulator->MakeReport();
  EXPECT_EQ(report.typed_notes(0).code(), "thin_headroom");
  EXPECT_EQ(report.notes(0), "Warning: " + report.typed_notes(0).text());
}

TEST(Job, ACaughtOutOfMemoryErrorFitsOnlyOnceARequestSucceeds) {
  const auto simulator = MakeSimulator({.device = TinyCard(), .oom = OomPolicy::kRaise});
  ASSERT_OK(simulator->Allocate(20 * kMiB, {}).status());
  ASSERT_FALSE(simulator->Allocate(200 * kMiB, {}).ok());
  EXPECT_THAT(FirstLine(simulator->MakeReport()), HasSubstr("DOES NOT FIT"));
  EXPECT_THAT(RenderText(simulator->MakeReport(Outcome::kFailed, "Oops")),
              AllOf(HasSubstr("runs out of memory"), Not(HasSubstr("carried on"))));
  ASSERT_OK(simulator->Allocate(50 * kMiB, {}).status());
  EXPECT_THAT(FirstLine(simulator->MakeReport()), StartsWith("dryrun: FITS"));
}

TEST(Job, ALongListOfFilesIsShortened) {
  Report report = Holding(20);
  Files& files = *report.mutable_files();
  files.set_protection("python");
  files.set_why_not_kernel("no user namespaces");
  for (int i = 0; i < 8; ++i) files.add_left(absl::StrCat("log", i));
  files.set_more_left(100);
  EXPECT_THAT(RenderText(JobOf(report)), AllOf(HasSubstr("the Python layer: no user namespaces"),
                                               HasSubstr("left on disk: log4\n  and 103 more\n")));
}

TEST(History, FollowsTheSegmentsWhileThePeakRises) {
  const auto simulator = MakeSimulator();
  simulator->KeepHistory();
  std::vector<Allocation*> kept(30'000);
  for (Allocation*& each : kept) each = simulator->Allocate(Unpadded(kMiB), {}).value();
  for (Allocation* each : kept) simulator->Free(each);
  ASSERT_OK(simulator->WithDevice(0, [](Device& device) {
    device.allocator().EmptyCache();
    return absl::OkStatus();
  }));
  const Report report = simulator->MakeReport();
  Bytes mapped = 0;
  for (const History::Segment& each : report.ranks(0).history().segments()) mapped += each.size();
  EXPECT_EQ(mapped, report.ranks(0).peak_reserved_bytes());
}

}  // namespace
}  // namespace dryrun
