#include "simulator/stacks.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "simulator/catalogue.h"

namespace dryrun {
namespace {

// "2.7.1.post2" gives 2, 7, 1 and 2. What is missing, or is no number, counts as 0.
using Version = std::array<int, 4>;

Version VersionOf(absl::string_view text) {
  Version version{};
  size_t count = 0;
  for (const absl::string_view part : absl::StrSplit(text.substr(0, text.find('+')), '.')) {
    if (count == version.size()) break;
    if (!absl::SimpleAtoi(absl::StripPrefix(part, "post"), &version[count])) version[count] = 0;
    ++count;
  }
  return version;
}

bool GoesWith(const Stack& stack, const Version& installed) {
  return VersionOf(stack.default_from()) <= installed ||
         std::ranges::any_of(stack.first_package(), [&installed](const std::string& package) {
           const Version first = VersionOf(package);
           return first[1] == installed[1] && first <= installed;
         });
}

}  // namespace

absl::StatusOr<std::span<const Stack* const>> StacksUpTo(const CardOptions& options,
                                                         absl::string_view profiles_own) {
  const auto& all = BuiltInCards().stack();
  const std::string name =
      absl::AsciiStrToLower(options.stack.empty() ? profiles_own : options.stack);
  const std::string& installed = options.torch_npu.empty() ? options.pytorch : options.torch_npu;
  for (std::span<const Stack* const> stacks(all.data(), all.size()); !stacks.empty();
       stacks = stacks.first(stacks.size() - 1)) {
    const Stack& stack = *stacks.back();
    const std::string& own = stack.software().name();
    if (name.empty() ? installed.empty() || GoesWith(stack, VersionOf(installed))
                     : name == own || name == absl::StripPrefix(own, "cann-")) {
      return stacks;
    }
  }
  const auto append_name = [](std::string* text, const Stack& stack) {
    absl::StrAppend(text, stack.software().name(), " (torch_npu ", stack.software().torch_npu(),
                    ")");
  };
  return absl::InvalidArgumentError(absl::StrCat("unknown stack '", name, "': give one of ",
                                                 absl::StrJoin(all, ", ", append_name)));
}

}  // namespace dryrun
