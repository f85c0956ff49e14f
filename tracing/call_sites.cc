#include "tracing/call_sites.h"

#include <algorithm>
#include <deque>
#include <mutex>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"

namespace dryrun {
namespace {

struct Stack {
  std::function<Frames()> symbolize;
  Frames frames;
};

struct Tables {
  std::mutex mutex;
  absl::flat_hash_map<uint64_t, StackId> stack_ids;
  std::deque<Stack> stacks{Stack{}};
  absl::flat_hash_map<std::string, ScopeId> scope_ids;
  std::vector<std::string> scope_names{""};
};

// Never destroyed: tensors are freed during static destruction.
Tables& GetTables() {
  static auto* const tables = new Tables;
  return *tables;
}

}  // namespace

std::optional<StackId> FindStack(uint64_t hash) {
  Tables& tables = GetTables();
  const std::scoped_lock lock(tables.mutex);
  const auto found = tables.stack_ids.find(hash);
  if (found == tables.stack_ids.end()) return std::nullopt;
  return found->second;
}

StackId InternStack(uint64_t hash, std::function<Frames()> symbolize) {
  Tables& tables = GetTables();
  const std::scoped_lock lock(tables.mutex);
  const auto [entry, is_new] =
      tables.stack_ids.try_emplace(hash, static_cast<StackId>(tables.stacks.size()));
  if (is_new) tables.stacks.push_back({.symbolize = std::move(symbolize)});
  return entry->second;
}

const Frames& FramesOf(StackId stack) {
  Tables& tables = GetTables();
  const std::scoped_lock lock(tables.mutex);
  Stack& entry = tables.stacks[static_cast<size_t>(stack)];
  if (entry.symbolize) entry.frames = std::exchange(entry.symbolize, nullptr)();
  return entry.frames;
}

const Frame* UserFrame(StackId stack) {
  const Frames& frames = FramesOf(stack);
  const auto found = std::ranges::min_element(frames, {}, &Frame::origin);
  return found == frames.end() ? nullptr : &*found;
}

std::string LocationOf(StackId stack) {
  const Frame* frame = UserFrame(stack);
  return frame == nullptr ? "an unknown line" : absl::StrCat(frame->file, ":", frame->line);
}

ScopeId InternScope(absl::string_view name) {
  Tables& tables = GetTables();
  const std::scoped_lock lock(tables.mutex);
  const auto [entry, is_new] =
      tables.scope_ids.try_emplace(name, static_cast<ScopeId>(tables.scope_names.size()));
  if (is_new) tables.scope_names.emplace_back(name);
  return entry->second;
}

std::string NameOf(ScopeId scope) {
  Tables& tables = GetTables();
  const std::scoped_lock lock(tables.mutex);
  return tables.scope_names[static_cast<size_t>(scope)];
}

}  // namespace dryrun
