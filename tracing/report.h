// A Report for people, for programs and for the shell.
#pragma once

#include <string>

#include "google/protobuf/message.h"
#include "tracing/report.pb.h"

namespace dryrun {

inline constexpr int kReportFormatVersion = 1;

// The verdict first, then the peak, then everything that qualifies them.
std::string RenderText(const Report& report);

// Keeps the field names and prints default values.
std::string RenderJson(const google::protobuf::Message& message);

// 0 fits; 1 the program failed; 3 out of memory, or past a limit that the user set.
int ExitStatus(const Report& report);

}  // namespace dryrun
