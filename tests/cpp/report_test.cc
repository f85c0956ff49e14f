// The verdict, its text and JSON, and the exit status.
#include "tests/cpp/support.h"

namespace dryrun {
namespace {

std::shared_ptr<Simulator> OnTinyCard(SimulatorOptions options = {}) {
  options.device = TinyCard();
  options.warn = [](absl::string_view) {};
  return MakeSimulator(std::move(options));
}

absl::Status Need(Simulator& simulator, Bytes mib, const Context& context = {}) {
  return simulator.Allocate(Unpadded(mib * kMiB), context).status();
}

TEST(Report, LeadsWithTheVerdictAndTheHeadroom) {
  const auto simulator = OnTinyCard();
  ASSERT_OK(Need(*simulator, 40, {.category = Category::kParameter}));
  const Report report = simulator->MakeReport();
  EXPECT_THAT(
      RenderText(report),
      AllOf(
          StartsWith("dryrun: FITS on tiny: needs 50.00 MiB of 110.00 MiB, 60.00 MiB of headroom"),
          HasSubstr("40.00 MiB   80%  parameters"), HasSubstr("20%  runtime overhead"),
          Not(HasSubstr("optimizer"))));
  EXPECT_EQ(ExitStatus(report), 0);
  simulator->CompleteStep();
  simulator->CompleteStep();
  EXPECT_THAT(RenderText(simulator->MakeReport()), Not(HasSubstr("fewer than two")));
}

TEST(Report, NamesTheFirstFailureAndTheFullNeed) {
  const auto simulator = OnTinyCard();
  ASSERT_OK(Need(*simulator, 100));
  EXPECT_TRUE(simulator->MakeReport().fits());
  ASSERT_OK(Need(*simulator, 20, At("train.py", 2)));
  ASSERT_OK(Need(*simulator, 30, At("train.py", 3)));
  const Report report = simulator->MakeReport();
  EXPECT_THAT(
      RenderText(report),
      AllOf(HasSubstr("DOES NOT FIT on tiny: needs 160.00 MiB of 110.00 MiB, 50.00 MiB too"),
            HasSubstr("out of memory at train.py:2, in step 1"),
            HasSubstr("Tried to allocate 20.00 MiB")));
  EXPECT_FALSE(report.fits());
  EXPECT_EQ(ExitStatus(report), 3);
}

TEST(Report, ARaisedFailureCountsUnlessTheProgramRecovers) {
  // On the second card too, where the failure is all that ever happened.
  for (const int device : {0, 1}) {
    const auto simulator = OnTinyCard({.oom = OomPolicy::kRaise});
    ASSERT_OK(Need(*simulator, 20));
    EXPECT_TRUE(absl::IsResourceExhausted(Need(*simulator, 200, {.device = device})));
    EXPECT_FALSE(simulator->MakeReport().fits());
    ASSERT_OK(Need(*simulator, 40, {.device = device}));
    EXPECT_TRUE(simulator->MakeReport().fits());
    EXPECT_THAT(simulator->MakeReport().notes(), Contains(HasSubstr("caught an out-of-memory")));
    const Report died = simulator->MakeReport(Outcome::kDiedOfOutOfMemory);
    EXPECT_FALSE(died.fits());
    EXPECT_THAT(RenderText(died), StartsWith("dryrun: DOES NOT FIT on tiny: needs at least"));
    EXPECT_EQ(ExitStatus(died), 3);
  }
}

TEST(Report, AnExabyteIsRefusedAtEveryLevel) {
  for (const int level : {0, 1}) {
    const auto simulator = OnTinyCard({.level = level});
    EXPECT_THAT(ErrorOf(simulator->Allocate(Bytes{1} << 60, {})), HasSubstr("more than 1EB"));
    EXPECT_EQ(ExitStatus(simulator->MakeReport(Outcome::kDiedOfOutOfMemory)), 3);
  }
}

TEST(Report, CarryingOnStopsBeforeTheCountersOverflow) {
  const auto simulator = OnTinyCard();
  absl::Status status;
  for (int i = 0; i < 64 && status.ok(); ++i) {
    status = simulator->Allocate(Bytes{1} << 58, {}).status();
  }
  EXPECT_TRUE(absl::IsResourceExhausted(status));
  EXPECT_LT(simulator->MakeReport().ranks(0).headroom_bytes(), 0);
}

TEST(Report, AProgramThatEndsEarlyHasNoVerdict) {
  const auto simulator = OnTinyCard();
  const Report report = simulator->MakeReport(Outcome::kFailed, "KeyError");
  EXPECT_THAT(RenderText(report), AllOf(StartsWith("dryrun: INCOMPLETE"), HasSubstr("KeyError"),
                                        HasSubstr("put nothing on the virtual npu")));
  EXPECT_EQ(ExitStatus(report), 1);
  EXPECT_EQ(ExitStatus(simulator->MakeReport(Outcome::kInterrupted)), 1);
  EXPECT_EQ(ExitStatus(simulator->MakeReport(Outcome::kStepLimit)), 0);
}

TEST(Report, TheBudgetLimitsReservedMemory) {
  const auto simulator = OnTinyCard({.budget = 40 * kMiB});
  ASSERT_OK(Need(*simulator, 40));
  EXPECT_EQ(ExitStatus(simulator->MakeReport()), 0);
  ASSERT_OK(Need(*simulator, 1));
  const Report report = simulator->MakeReport();
  EXPECT_FALSE(report.fits());
  EXPECT_EQ(ExitStatus(report), 3);
  EXPECT_THAT(RenderText(report), AllOf(StartsWith("dryrun: OVER BUDGET"),
                                        HasSubstr("is 42.00 MiB, and the budget is 40.00 MiB")));
}

TEST(Report, StrictFailsOnAGuessAndNotOnAnExactRead) {
  const auto simulator = OnTinyCard({.strict = true});
  for (const bool guessed : {false, true}) {
    simulator->host_reads().Record({StackId::kUnknown, "item", guessed}, [] { return "1"; });
    EXPECT_EQ(ExitStatus(simulator->MakeReport()), guessed ? 3 : 0);
  }
}

TEST(Report, LevelZeroLeavesMemoryOut) {
  const auto simulator = OnTinyCard({.level = 0, .oom = OomPolicy::kRaise, .budget = 1});
  ASSERT_OK(Need(*simulator, 500));
  const Report report = simulator->MakeReport();
  EXPECT_EQ(report.ranks_size(), 0);
  EXPECT_THAT(RenderText(report), StartsWith("dryrun: RAN on tiny (level 0"));
  EXPECT_EQ(ExitStatus(report), 0);
}

TEST(Report, EachCardHasItsOwnMemory) {
  const auto simulator = OnTinyCard();
  for (const int device : {0, 15}) ASSERT_OK(Need(*simulator, 80, {.device = device}));
  for (const int device : {-1, 16}) {
    EXPECT_TRUE(absl::IsOutOfRange(Need(*simulator, 1, {.device = device})));
  }
  EXPECT_THAT(RenderText(simulator->MakeReport()),
              AllOf(StartsWith("dryrun: FITS"), HasSubstr("== Rank 0, card 15 ==")));
}

TEST(Report, ListsNotesAndDiversionsOnceAndCountsMissingEvidence) {
  const auto simulator = OnTinyCard();
  for (const char* name : {"neg", "unheard_of"}) {
    simulator->AddNote("A note.");
    simulator->AddDiversion("torch.save", "model.pt");
    ASSERT_OK(simulator->Launch(simulator->card().Prepare({name, {Half({2})}, {Half({2})}}), {}));
  }
  const Report report = simulator->MakeReport();
  EXPECT_THAT(report.notes(), Contains("A note.").Times(1));
  EXPECT_EQ(report.diverted_size(), 1);
  EXPECT_THAT(report.operators().names_without_workspace_evidence(), ElementsAre("unheard_of"));
  EXPECT_THAT(RenderText(report),
              AllOf(HasSubstr("torch.save: model.pt"), HasSubstr("1 have no workspace evidence")));
}

TEST(Report, JsonKeepsFieldNamesAndDefaults) {
  const auto simulator = OnTinyCard();
  ASSERT_OK(Need(*simulator, 128));
  const std::string json = RenderJson(simulator->MakeReport());
  for (const char* field :
       {R"("fits": false)", R"("rank": 0)", R"("peak_allocated_bytes": "134217728")",
        R"("outside_allocator_bytes": "10485760")", R"("host_reads": [])", R"("count": "0")"}) {
    EXPECT_THAT(json, HasSubstr(field));
  }
}

}  // namespace
}  // namespace dryrun
