#include "simulator/profile.pb.h"
#include "tests/cpp/support.h"

namespace dryrun {
namespace {

TEST(Card, NamesAreAcceptedAsPeopleAndToolsWriteThem) {
  for (const auto& [spelling, name] : {std::pair("910B3", "910b3"),
                                       {"Ascend910B4", "910b4"},
                                       {"Ascend910_9382", "910c"},
                                       {"310P3", "310p"},
                                       {"A100_80GB", "a100-80gb"},
                                       {"NVIDIA GeForce RTX 4090", "rtx-4090"}}) {
    EXPECT_EQ(ValueOrThrow(Card::Load(spelling)).name(), name);
  }
}

TEST(Card, AnUnknownNameListsTheKnownOnes) {
  // Ascend910B is a first-generation part, and must not pass for a 910B3.
  for (const char* name : {"", "tpu", "Ascend910B", "npu-family"}) {
    EXPECT_THAT(ErrorOf(Card::Load(name)), AllOf(StartsWith("unknown device"), HasSubstr("910b4")));
  }
}

TEST(Card, EveryBuiltInLoadsByItsNameAndServesARequest) {
  ASSERT_GE(Card::BuiltIn().size(), 13);
  for (const Card& card : Card::BuiltIn()) {
    const auto simulator = MakeSimulator({.device = card.name(), .oom = OomPolicy::kRaise});
    EXPECT_EQ(simulator->card().name(), card.name());
    EXPECT_OK(simulator->Allocate(kGiB, {}).status());
  }
}

TEST(Card, GenerationsHaveTheirDefaults) {
  for (const auto& [name, first] :
       {std::pair("910a", true), {"310p", true}, {"910b2", false}, {"910c", false}}) {
    const auto simulator = MakeSimulator({.device = name});
    EXPECT_EQ(simulator->jit_compile(), first) << name;
    EXPECT_EQ(simulator->internal_formats(), first) << name;
    EXPECT_EQ(simulator->card().profile().bfloat16(), !first) << name;
  }
}

TEST(Card, AFileReplacesFieldsAndAddsToLists) {
  const Card card = ValueOrThrow(
      Card::Load(WriteFile("my card.textproto",
                           "\xEF\xBB\xBF# From Notepad\r\nbase: \"910B3\"\r\nmemory: \"48 GiB\"\r\n"
                           "fused_attention: false\r\nwhole_operator: \"mine\"\r\n")));
  EXPECT_EQ(card.name(), "my card");
  EXPECT_EQ(card.capacity(), 48 * kGiB);
  EXPECT_FALSE(card.has_fused_attention());
  EXPECT_TRUE(card.RunsAsOneKernel("mine"));
  EXPECT_TRUE(card.RunsAsOneKernel("convolution"));
}

TEST(Card, TheStackFollowsTheInstalledPackagesUnlessOneIsNamed) {
  const auto stack = [](const CardOptions& options, const std::string& card = "910b3") {
    return ValueOrThrow(Card::Load(card, options)).profile().software().name();
  };
  EXPECT_EQ(stack({.pytorch = "2.7.1+cpu"}), "cann-8.3");
  EXPECT_EQ(stack({.pytorch = "2.10.0"}), "cann-9.0");
  EXPECT_EQ(stack({.torch_npu = "2.7.1.post2", .pytorch = "2.7.1"}), "cann-8.5");
  EXPECT_EQ(stack({.stack = "CANN-8.0", .pytorch = "2.10.0"}), "cann-8.0");
  const std::string pinned = WriteFile("pinned.textproto", "base: '910b3' stack: 'cann-8.5'");
  EXPECT_EQ(stack({.pytorch = "2.10.0"}, pinned), "cann-8.5");
  EXPECT_EQ(stack({.stack = "9.0"}, pinned), "cann-9.0");
  EXPECT_EQ(stack({.stack = "9.0"}, "h100"), "");
  EXPECT_THAT(ErrorOf(Card::Load("910b3", {.stack = "7"})),
              AllOf(StartsWith("unknown stack '7'"), HasSubstr("cann-8.5 (torch_npu 7.3)")));
}

TEST(Card, AnOlderStackAllowsInternalFormatsOnAnA2Only) {
  EXPECT_TRUE(Card::Load("910b3", {.stack = "cann-8.5"})->profile().internal_formats());
  EXPECT_FALSE(Card::Load("910b3", {.stack = "cann-9.0"})->profile().internal_formats());
  EXPECT_FALSE(Card::Load("910c", {.stack = "cann-8.5"})->profile().internal_formats());
}

TEST(Card, OverlaysGoOverTheCardInOrder) {
  const Card card = ValueOrThrow(Card::Load(
      "910b4", {.overlays = {WriteFile("first.textproto", "memory: '3GiB' runtime_overhead: '7'"),
                             WriteFile("second.textproto", "base: 'h100' memory: '5GiB'")}}));
  EXPECT_EQ(card.name(), "910b4");
  EXPECT_EQ(card.capacity(), 5 * kGiB);
  EXPECT_EQ(card.runtime_overhead(), 7);
  EXPECT_THAT(ErrorOf(Card::Load("910b4", {.overlays = {"absent"}})), HasSubstr("overlay absent"));
}

TEST(Card, ABrokenFileGetsOneLineThatNamesIt) {
  const std::string base = "base: '910b3'\n";
  for (const auto& [text, error] : std::vector<std::pair<std::string, const char*>>{
           {"", "it needs a base"},
           {"base: 'tpu'", "base 'tpu' is no file, and none of"},
           {base + "memroy: '1GiB'", "line 2"},
           {R"({"base": "910b3"})", "line 1"},
           {base + "memory: 'lots'", "memory: 'lots' is not a size"},
           {base + "runtime_overhead: '-1'", "runtime_overhead: '-1' is not a size"},
           {base + "memory: '1MiB'", "must be above runtime_overhead"},
           {base + "memory: '2000TiB'", "at most 1 PiB"},
           {base + "allocator { request_pad_bytes: -1 }", "-1 is out of range"},
           {base + "workspace { term { input: -2 } }", "-2 is out of range"},
           {base + "performance { half_tflops: 0 }", "must be above 0"},
           {std::string("b\0a\0", 4), "not UTF-8"},
           {"base: 'broken.textproto'", "round in a circle"},
           {base + "record { ascend { layout: '1' } }", "a record has no name"},
           {base + "record { name: 'mm' base: 'x' }", "the record of mm: there is no base x"},
           {base + "record { name: 'mm' let: 'x = (1' }", "the record of mm: "},
           {std::string(16 * kMiB + 1, ' '), "it is over"}}) {
    EXPECT_THAT(ErrorOf(Card::Load(WriteFile("broken.textproto", text))),
                AllOf(HasSubstr("broken.textproto: "), HasSubstr(error), Not(HasSubstr("\n"))));
  }
  EXPECT_THAT(ErrorOf(Card::Load(::testing::TempDir())), HasSubstr("directory"));
}

TEST(Sizes, AreReadInBinaryAndDecimalUnits) {
  for (const auto& [text, bytes] : {std::pair("56GiB", 56 * kGiB),
                                    {" 56 gb ", 56'000'000'000},
                                    {"56g", 56 * kGiB},
                                    {"1.5T", 1536 * kGiB},
                                    {"123", 123}}) {
    EXPECT_EQ(ValueOrThrow(ParseBytes(text)), bytes) << text;
  }
  for (const char* text : {"", "GiB", "-1", "1..2", "5 cows", "1e3", "99999999999TiB"}) {
    EXPECT_THAT(ErrorOf(ParseBytes(text)), HasSubstr("is not a size")) << text;
  }
}

TEST(Sizes, ArePrintedAsPyTorchPrintsThem) {
  EXPECT_EQ(FormatBytes(1024), "1024 bytes");
  EXPECT_EQ(FormatBytes(kMiB), "1024.00 KiB");
  EXPECT_EQ(FormatBytes(kGiB), "1024.00 MiB");
  EXPECT_EQ(FormatBytes(kGiB + 1), "1.00 GiB");
}

}  // namespace
}  // namespace dryrun
