// A Report for people, for programs and for the shell.
#pragma once

#include <array>
#include <string>
#include <utility>

#include "google/protobuf/message.h"
#include "tracing/report.pb.h"

namespace dryrun {

inline constexpr int kReportFormatVersion = 1;

// The rank with least to spare. Requires one.
const RankReport& WorstRank(const Report& report);

// What the peak's need is made of, with labels. The first six are in the order of Category.
std::array<std::pair<const char*, int64_t>, 8> AllPeakParts(const Peak& peak);
// The same, with the KV cache among the activations.
std::array<std::pair<const char*, int64_t>, 7> PeakParts(const Peak& peak);

// "in the first 3 steps" if --steps cut the run short, and otherwise empty.
std::string StepLimitText(const Report& report);

// "1.25 s", "31 ms".
std::string FormatSeconds(double seconds);

// The verdict first, then the peak, then everything that qualifies them.
std::string RenderText(const Report& report);

// Keeps the field names and prints default values.
std::string RenderJson(const google::protobuf::Message& message);

// 0 fits; 1 the program failed or nothing ran; 3 out of memory, or over a limit that the user set.
int ExitStatus(const Report& report);

}  // namespace dryrun
