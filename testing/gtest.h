// Runs GoogleTest tests on a virtual card, and checks what they cost.
//
//   class ModelTest : public dryrun::DryRunTest {};
//
//   TEST_F(ModelTest, StaysSmall) {
//     RunModel();
//     EXPECT_THAT(report(), dryrun::FitsBudget("2GiB"));
//     EXPECT_THAT(report(), dryrun::CompilesAtMost(10));
//     EXPECT_THAT(report(), dryrun::MakesNoGuess());
//   }
#pragma once

#include <cstdlib>
#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "simulator/session.h"
#include "tracing/report.h"
#include "tracing/status.h"

namespace dryrun {

// Makes a failed expectation show the text report.
inline void PrintTo(const Report& report, std::ostream* out) { *out << "\n" << RenderText(report); }

// One line for each call stack that was given a guessed value.
inline std::string ListGuesses(const Report& report) {
  std::string text;
  for (const HostRead& read : report.host_reads()) {
    if (!read.guessed()) continue;
    absl::StrAppend(&text, "\n  ", read.location(), ": ", read.operation(), " gave ", read.value());
  }
  return text;
}

// The card holds the run, and peak reserved memory is at most `size`, such as "56GiB".
MATCHER_P(FitsBudget, size, absl::StrCat(negation ? "passes" : "fits", " a budget of ", size)) {
  const Bytes budget = ValueOrThrow(ParseBytes(absl::StrCat(size)));
  bool fits = arg.fits() && !arg.ranks().empty();
  for (const RankReport& rank : arg.ranks()) {
    *result_listener << "which reserves " << FormatBytes(rank.peak_reserved_bytes()) << " ";
    fits = fits && rank.peak_reserved_bytes() <= budget;
  }
  return fits;
}

MATCHER_P(CompilesAtMost, limit, "") {
  *result_listener << "which compiles " << arg.compilations().count() << " times";
  return arg.compilations().count() <= limit;
}

MATCHER(MakesNoGuess, "") {
  const std::string guesses = ListGuesses(arg);
  if (!guesses.empty()) *result_listener << "which guessed at" << guesses;
  return guesses.empty();
}

// Each test gets a clean card, which throws when it runs out of memory. A test that read a guessed
// value and did not fail is reported as skipped, because it has shown nothing about that value.
class DryRunTest : public ::testing::Test {
 protected:
  explicit DryRunTest(SimulatorOptions options = {.oom = OomPolicy::kRaise})
      : simulator_(ValueOrThrow(Simulator::Create(std::move(options)))),
        previous_(Attach(simulator_)) {
    if (const char* level = std::getenv(kSimulationVariable)) previous_level_ = level;
    setenv(kSimulationVariable, "1", /*replace=*/1);
  }

  // Not TearDown, which a subclass would replace.
  ~DryRunTest() override {
    ReportGuesses();
    Detach(std::move(previous_));
    if (previous_level_) {
      setenv(kSimulationVariable, previous_level_->c_str(), /*replace=*/1);
    } else {
      unsetenv(kSimulationVariable);
    }
  }

  Report report() const { return simulator_->MakeReport(); }

 private:
  void ReportGuesses() const {
    const std::string guesses = ListGuesses(report());
    if (!guesses.empty()) GTEST_SKIP() << "GUESSED: the test read made-up values at" << guesses;
  }

  const std::shared_ptr<Simulator> simulator_;
  std::shared_ptr<Simulator> previous_;
  std::optional<std::string> previous_level_;
};

}  // namespace dryrun
