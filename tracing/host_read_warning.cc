#include "tracing/host_read_warning.h"

#include <algorithm>
#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace dryrun {
namespace {

std::string SourceLine(const Frame& frame) {
  std::ifstream file(frame.file);
  std::string text;
  for (int line = 0; line < frame.line; ++line) {
    if (!std::getline(file, text)) return "";
  }
  return std::string(absl::StripAsciiWhitespace(text));
}

// The postfix expression that `text` ends with, such as `(a > 0).sum()` or `x[0].y`.
absl::string_view TrailingOperand(absl::string_view text) {
  size_t start = text.size();
  int depth = 0;
  for (; start > 0; --start) {
    const char c = text[start - 1];
    if (c == ')' || c == ']') {
      ++depth;
    } else if (depth > 0) {
      if (c == '(' || c == '[') --depth;
    } else if (!absl::ascii_isalnum(c) && c != '_' && c != '.') {
      break;
    }
  }
  // An open bracket, or a leading dot, means that the expression began on an earlier line.
  text.remove_prefix(start);
  return depth > 0 || absl::StartsWith(text, ".") ? "" : text;
}

}  // namespace

std::string SuggestMock(absl::string_view source_line, absl::string_view value) {
  // A description, such as <[2, 3] values>, is no code.
  if (absl::StartsWith(value, "<")) value = "<your value>";
  for (const absl::string_view method :
       {".item", ".tolist", ".numpy", ".asnumpy", ".cpu", ".nonzero"}) {
    const size_t call = source_line.find(absl::StrCat(method, "()"));
    if (call == absl::string_view::npos) continue;
    const absl::string_view operand = TrailingOperand(source_line.substr(0, call));
    if (operand.empty()) continue;
    // A read earlier in the chain would run before mock does.
    const bool reads_earlier = absl::StrContains(operand, ".cpu()");
    return reads_earlier ? absl::StrFormat("mock(%s, lambda: %s%s())", value, operand, method)
                         : absl::StrFormat("mock(%s, %s%s)", value, operand, method);
  }
  for (const absl::string_view keyword : {"if ", "elif ", "while "}) {
    if (absl::StartsWith(source_line, keyword) && absl::EndsWith(source_line, ":")) {
      source_line.remove_prefix(keyword.size());
      source_line.remove_suffix(1);
      return absl::StrFormat("mock(%s, lambda: %s)", value, source_line);
    }
  }
  return absl::StrFormat("mock(%s, lambda: <the expression>)", value);
}

std::string HostReadWarning(const HostReadLog::Read& read, absl::string_view value) {
  std::string details;
  if (const Frame* user = UserFrame(read.stack)) {
    const std::string source = SourceLine(*user);
    if (!source.empty()) absl::StrAppend(&details, "    ", source, "\n");
    const Frames& frames = FramesOf(read.stack);
    const auto reader = std::ranges::find_if(
        frames, [](const Frame& frame) { return frame.origin != Frame::Origin::kFramework; });
    const bool in_library = reader != frames.end() && &*reader != user && !user->native;
    if (in_library) {
      absl::StrAppendFormat(&details, "  made by %s at %s:%d\n", reader->function, reader->file,
                            reader->line);
    }
    // Nobody should edit an installed package.
    if (user->native || (!in_library && user->origin == Frame::Origin::kUser)) {
      absl::StrAppend(&details, "  to choose the value: ",
                      user->native ? absl::StrFormat("DRYRUN_MOCK(%s, <the expression>)", value)
                                   : SuggestMock(source, value),
                      "\n");
    }
  }
  return absl::StrFormat("dryrun: host read at %s: %s gave %s (%s)\n%s", LocationOf(read.stack),
                         read.operation, value, read.guessed ? "a guess" : "exact",
                         absl::StrReplaceAll(details, {{"host read", "host-read"}}));
}

}  // namespace dryrun
