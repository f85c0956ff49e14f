#include "absl/strings/str_split.h"
#include "tests/cpp/support.h"
#include "tracing/host_read_warning.h"

namespace dryrun {
namespace {

class HostReadTest : public ::testing::Test {
 protected:
  void Read(StackId stack, bool guessed) {
    log_.Record({stack, "item", guessed}, [&] { return guessed ? "0.75" : "3"; });
  }
  HostRead first_entry() {
    Report report;
    log_.AddTo(report);
    return report.host_reads(0);
  }

  std::vector<std::string> warnings_;
  HostReadLog log_{[this](absl::string_view text) { warnings_.emplace_back(text); }};
  const Frame user_{.file = WriteFile("train.py", "import torch\r\n  n = x[0].item()\r\n"),
                    .line = 2};
  const Frame library_{.file = WriteFile("mask.py", "if mask.all():  \n"),
                       .line = 1,
                       .function = "make_mask",
                       .origin = Frame::Origin::kLibrary};
  const Frame framework_{.file = "_tensor.py", .origin = Frame::Origin::kFramework};
};

TEST_F(HostReadTest, WarnsOnceWithTheLineTheValueAndTheCure) {
  const StackId stack = StackOf({framework_, user_});
  for (int i = 0; i < 3; ++i) Read(stack, true);
  EXPECT_THAT(warnings_, ElementsAre("dryrun: host read at " + user_.file +
                                     ":2: item gave 0.75 (a guess)\n"
                                     "    n = x[0].item()\n"
                                     "  to choose the value: mock(0.75, x[0].item)\n"));
  EXPECT_EQ(first_entry().count(), 3);
}

TEST_F(HostReadTest, ALaterGuessIsRecordedWithoutASecondWarning) {
  const StackId stack = StackOf({user_});
  for (const bool guessed : {false, true, false}) Read(stack, guessed);
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("gave 3 (exact)")));
  EXPECT_TRUE(first_entry().guessed());
  EXPECT_EQ(first_entry().value(), "0.75");
}

TEST_F(HostReadTest, ALibraryIsQuietUntilItGuesses) {
  const StackId stack = StackOf({framework_, library_, user_});
  Read(stack, false);
  EXPECT_TRUE(first_entry().quiet());
  Read(stack, true);
  EXPECT_THAT(warnings_, ElementsAre(AllOf(HasSubstr("train.py:2: "), HasSubstr("by make_mask"),
                                           Not(HasSubstr("mock")))));
}

TEST_F(HostReadTest, PrintingIsRecordedQuietly) {
  Read(StackOf({{.origin = Frame::Origin::kFramework, .quiet = true}, user_}), true);
  EXPECT_THAT(warnings_, ElementsAre());
  EXPECT_TRUE(first_entry().guessed());
}

TEST_F(HostReadTest, TheWordsHostReadStandOnce) {
  Read(StackOf({{.file = WriteFile("comment.py", "x.item()  # a host read"), .line = 1}}), true);
  const std::vector<std::string> parts = absl::StrSplit(warnings_.at(0), "host read");
  EXPECT_EQ(parts.size(), 2);
}

TEST_F(HostReadTest, SurvivesAMissingFileAndAnEmptyStack) {
  Read(StackOf({{.file = "<stdin>", .line = 9}}), true);
  Read(StackId::kUnknown, true);
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("<stdin>:9"), HasSubstr("at an unknown line")));
}

TEST(SuggestMock, NeverRunsTheRead) {
  for (const auto& [line, suggestion] :
       {std::pair("total += loss.item()", "mock(1, loss.item)"),
        {"print(f((a > 0).sum().item()))", "mock(1, (a > 0).sum().item)"},
        {"ids = out[0, 1:].tolist()", "mock(1, out[0, 1:].tolist)"},
        {"y = x.cpu().numpy()", "mock(1, lambda: x.cpu().numpy())"},
        {"while a[0, 0] > 0.5:", "mock(1, lambda: a[0, 0] > 0.5)"},
        {"n = int(x)", "mock(1, lambda: <the expression>)"},
        {".item()", "mock(1, lambda: <the expression>)"},
        {").item()", "mock(1, lambda: <the expression>)"}}) {
    EXPECT_EQ(SuggestMock(line, "1"), suggestion);
  }
}

TEST(CallSites, AreSymbolizedOnceAndOnlyWhenNeeded) {
  constexpr uint64_t kHash = 0xC0FFEE;
  static int calls = 0;
  const StackId stack =
      InternStack(kHash, [] { return Frames{{.file = "a.py", .line = ++calls}}; });
  EXPECT_EQ(FindStack(kHash), stack);
  EXPECT_EQ(calls, 0);
  for (int i = 0; i < 2; ++i) EXPECT_EQ(LocationOf(stack), "a.py:1");
}

}  // namespace
}  // namespace dryrun
