// Operator records: their expressions, the slots of a workspace, refusals and evidence. Each test
// brings records of its own, so that it does not depend on the built-in figures.
#include "simulator/operators/records.h"

#include "absl/container/flat_hash_set.h"
#include "simulator/catalogue.h"
#include "tests/cpp/support.h"

namespace dryrun {
namespace {

std::string CardWithRecords(const std::string& records, const std::string& base = "910b3") {
  return WriteFile("records.textproto", absl::StrCat("base: '", base, "' ", records));
}

// The value, or the error.
std::string Evaluated(absl::string_view text) {
  Definitions definitions;
  for (const char* line : {"twice(x) = 2 * x", "six = twice(3)", "circle = circle + 1"}) {
    const Expression* definition = ValueOrThrow(ParseDefinition(line));
    definitions[definition->word] = definition;
  }
  Evaluator evaluator(definitions, [](absl::string_view name) {
    return name == "x" ? Value(Half({2, 3, 4})) : Value();
  });
  try {
    return Spell(evaluator.Evaluate(text));
  } catch (const StatusError& error) {
    return error.what();
  }
}

TEST(Expressions, MeanWhatTheyDoInPython) {
  for (const auto& [text, value] : {std::pair("1 + 2 * 3 - 4 / 8", "6.5"),
                                    {"[-7 // 2, -7 % 2, -2 ** 2, 2 ** 10]", "[-4, 1, -4, 1024]"},
                                    {"10 - 3 - 2", "5"},
                                    {"[0 or 5, 3 and 4, not 1 == 2]", "[5, 4, 1]"},
                                    {"1 if 0 else 2 if 0 else 3", "3"},
                                    {"['N' in 'BNSD', 2 not in [1, 2], y is None]", "[1, 0, 1]"},
                                    {"[n * n for n in range(1, 6) if n % 2]", "[1, 9, 25]"},
                                    {"x.shape[1:] + x.shape[:-2] + [x.shape[-1]]", "[3, 4, 2, 4]"},
                                    {"[x.strides, x.bytes, x.dtype]", "[[12, 4, 1], 48, float16]"},
                                    {"[max(1, 5, 2), product(x.shape), sum([])]", "[5, 24, 0]"},
                                    {"six + twice(six)", "18"},
                                    {"y and y.shape", "None"}}) {
    EXPECT_EQ(Evaluated(text), value) << text;
  }
}

TEST(Expressions, SayWhatIsWrongWithThem) {
  for (const auto& [text, error] :
       {std::pair("1 +", "not the end"),
        {"y.shape", "None is not a tensor"},
        {"x.shape[3]", "has no element 3"},
        {"1 // 0", "division by zero"},
        {"open('file')", "no function open"},
        {"circle", "round in a circle"},
        {"[[range(9999) for i in range(9999)] for j in range(9999)]", "takes too long"}}) {
    EXPECT_THAT(Evaluated(text), HasSubstr(error)) << text;
  }
}

TEST(Records, TheBuiltInOnesParseAndNameEachOperatorOnce) {
  absl::flat_hash_set<absl::string_view> names;
  for (const OperatorRecord& record : BuiltInRecords().record()) {
    EXPECT_OK(Records::Check(record));
    for (const absl::string_view name : Words(record.name())) {
      EXPECT_TRUE(names.insert(name).second) << name;
    }
  }
  EXPECT_TRUE(names.contains("mm"));
}

TEST(Records, CannsFunctionsLeadToPyTorchsNames) {
  EXPECT_EQ(Card::OperatorOfCannFunction("InplaceAdds"), "add_");
  EXPECT_EQ(Card::OperatorOfCannFunction("BatchMatMul"), "bmm");
  EXPECT_EQ(Card::OperatorOfCannFunction("NeverHeardOf"), "never_heard_of");
}

// A temporary takes its size and 32 bytes more, rounded up to 512.
TEST(Records, TemporariesShareSlots) {
  const Card card = ValueOrThrow(Card::Load(CardWithRecords(R"(record { name: "mine" ascend {
      workspace { cast_to: "'float32'" temporary: "100" unpadded: "7" } } })")));
  const auto workspace = [&card](std::vector<TensorSpec> inputs, const TensorSpec& output) {
    return card.Prepare({"mine", std::move(inputs), {output}})->workspace;
  };
  EXPECT_EQ(workspace({Float({1024})}, Float({1024})), 512 + 7);
  // The cast input, the scratch and the result before its cast are all live in the kernel.
  EXPECT_EQ(workspace({Half({1024})}, Half({1024})), 4608 + 512 + 4608 + 7);
  // The dense copy is dead once it is cast, so the scratch takes its slot.
  TensorSpec strided = Half({1024});
  strided.SetStrides({2});
  EXPECT_EQ(workspace({strided}, Float({1024})), 2560 + 4608 + 7);
}

TEST(Records, OnCudaEachTemporaryIsARequest) {
  const auto simulator = MakeSimulator({.device = CardWithRecords(R"(record { name: "mine" cuda {
      workspace { temporary: "[4096, 1024, -4096, 2048]" } } })",
                                                                  "h100")});
  ASSERT_OK(simulator->Launch(simulator->card().Prepare({"mine"}), {}));
  EXPECT_EQ(simulator->MakeReport().ranks(0).peak_allocated_bytes(), 4096 + 1024);
}

constexpr const char* kLimited = R"(record { name: "mine" cann_name: "Mine" ascend {
    takes { of: "self" dtypes: "float16 bfloat16" }
    takes { chips: "950" of: "self" dtypes: "bfloat16" }
    limit { holds: "self.rank < 3" message: "takes no rank of {self.rank}" remedy: "Flatten it." }
    limit { holds: "self.elements < 9" message: "is for small inputs" documented: true } } })";

absl::Status LaunchMine(Simulator& simulator, const TensorSpec& input, int line = 1) {
  return simulator.Launch(simulator.card().Prepare({"mine", {input}}), At("model.py", line));
}

TEST(Refusals, NameTheOperatorTheLimitAndAWayRound) {
  const auto simulator = MakeSimulator({.device = CardWithRecords(kLimited)});
  EXPECT_OK(LaunchMine(*simulator, Half({2})));
  EXPECT_EQ(ErrorOf(LaunchMine(*simulator, Half({1, 1, 1}))),
            "mine (aclnnMine) on records takes no rank of 3. Flatten it.");
  EXPECT_THAT(ErrorOf(LaunchMine(*simulator, Float({2}))),
              HasSubstr("takes its input as float16 or bfloat16, and not as float32 (DT_FLOAT)"));
  // The program caught them, as it could on a card.
  EXPECT_EQ(ExitStatus(simulator->MakeReport()), 0);
  EXPECT_THAT(
      ErrorOf(LaunchMine(*MakeSimulator({.device = CardWithRecords(kLimited, "950")}), Half({2}))),
      HasSubstr("takes its input as bfloat16,"));
}

TEST(Refusals, CanBeListedAllAtOnce) {
  const auto simulator =
      MakeSimulator({.device = CardWithRecords(kLimited), .report_refusals = true});
  for (const int line : {1, 1, 2}) ASSERT_OK(LaunchMine(*simulator, Float({2}), line));
  const Report report = simulator->MakeReport();
  EXPECT_EQ(ExitStatus(report), 1);
  EXPECT_THAT(RenderText(report), AllOf(StartsWith("dryrun: WOULD FAIL"), HasSubstr("(2 times)"),
                                        HasSubstr("model.py:1: mine"), HasSubstr("model.py:2")));
}

TEST(Refusals, ADocumentGivesOnlyAFinding) {
  for (const bool fails : {false, true}) {
    const auto simulator =
        MakeSimulator({.device = CardWithRecords(kLimited), .fail_on_findings = fails});
    ASSERT_OK(LaunchMine(*simulator, Half({9})));
    const Report report = simulator->MakeReport();
    EXPECT_THAT(report.findings(0).message(), HasSubstr("is for small inputs"));
    EXPECT_EQ(ExitStatus(report), fails ? 3 : 0);
  }
}

TEST(Refusals, AProfileCanLiftThem) {
  const std::string lifted = absl::StrCat(kLimited, "record { name: 'mine' unchecked: true }");
  EXPECT_OK(LaunchMine(*MakeSimulator({.device = CardWithRecords(lifted)}), Float({1, 1, 1})));
}

TEST(Evidence, IsCountedAndTheDoubtfulOperatorsNearThePeakAreNamed) {
  const auto simulator = MakeSimulator({.device = CardWithRecords(R"(
      record { name: "read" ascend { workspace { recorded: "self.rank == 2" } } }
      record { name: "fitted" ascend { workspace { basis: RECORDING } } })")});
  const auto launch = [&simulator](const char* name, const TensorSpec& input) {
    ASSERT_OK(simulator->Launch(simulator->card().Prepare({name, {input}}), At("model.py", 4)));
  };
  launch("early", Half({kMiB}));
  ASSERT_OK(simulator->Allocate(100 * kMiB, {}).status());
  launch("read", Half({kMiB, 4}));
  launch("read", Half({4 * kMiB}));
  launch("fitted", Half({8 * kMiB}));
  launch("tiny", Half({8}));
  launch("large", Half({2 * kMiB}));
  const OperatorCounts counts = simulator->MakeReport().operators();
  EXPECT_THAT((std::array{counts.exact(), counts.read_from_source(), counts.extrapolated(),
                          counts.without_workspace_evidence()}),
              ElementsAre(1, 1, 1, 3));
  std::vector<std::string> near_peak;
  for (const DoubtfulOperator& row : counts.near_peak()) near_peak.push_back(row.name());
  EXPECT_THAT(near_peak, ElementsAre("large", "fitted"));
}

}  // namespace
}  // namespace dryrun
