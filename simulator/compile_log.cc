#include "simulator/compile_log.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "absl/container/btree_set.h"
#include "absl/strings/str_cat.h"
#include "tracing/report.pb.h"

namespace dryrun {
namespace {

// One call is a storm once a dimension has taken this many sizes.
constexpr int64_t kStormSizes = 5;

int64_t SizeAt(const Kernel& kernel, size_t input, size_t dimension) {
  const std::vector<TensorSpec>& inputs = kernel.operation.inputs;
  const bool exists = input < inputs.size() && dimension < inputs[input].shape.size();
  return exists ? inputs[input].shape[dimension] : 0;
}

template <typename Counts>
void AddGroup(const std::string& name, const Counts& counts,
              google::protobuf::RepeatedPtrField<CompilationGroup>& groups) {
  CompilationGroup& group = *groups.Add();
  group.set_name(name);
  group.set_count(counts.compiled);
  group.set_cache_hits(counts.hits);
}

template <typename Counts>
void AddLargestFirst(const absl::btree_map<std::string, Counts>& counts_by_name,
                     google::protobuf::RepeatedPtrField<CompilationGroup>& groups) {
  for (const auto& [name, counts] : counts_by_name) AddGroup(name, counts, groups);
  std::stable_sort(groups.pointer_begin(), groups.pointer_end(),
                   [](const auto* a, const auto* b) { return a->count() > b->count(); });
}

// Names the input dimension that takes the most sizes in `series`.
template <typename Compilation>
Storm MostVariedDimension(const std::vector<const Compilation*>& series) {
  Storm storm;
  const Operation& first = series[0]->kernel->operation;
  for (size_t input = 0; input < first.inputs.size(); ++input) {
    for (size_t dimension = 0; dimension < first.inputs[input].shape.size(); ++dimension) {
      absl::btree_set<int64_t> sizes;
      for (const Compilation* one : series) sizes.insert(SizeAt(*one->kernel, input, dimension));
      if (std::ssize(sizes) <= storm.distinct_sizes()) continue;
      storm.set_input(static_cast<int32_t>(input));
      storm.set_dimension(static_cast<int32_t>(dimension));
      storm.set_distinct_sizes(std::ssize(sizes));
      storm.set_smallest_size(*sizes.begin());
      storm.set_largest_size(*sizes.rbegin());
    }
  }
  storm.set_operator_name(first.name);
  storm.set_location(LocationOf(series[0]->site.stack));
  storm.set_count(std::ssize(series));
  return storm;
}

}  // namespace

void CompileLog::Record(const std::shared_ptr<const Kernel>& kernel, const Site& site,
                        Phase phase) {
  const auto [entry, is_new] = by_signature_.try_emplace(kernel->signature, compilations_.size());
  Counts& at_stack = by_stack_[site.stack];
  if (is_new) {
    compilations_.push_back({kernel, site, phase, step_});
    ++at_stack.compiled;
    ++this_step_.compiled;
  } else {
    ++compilations_[entry->second].hits;
    ++at_stack.hits;
    ++this_step_.hits;
  }
}

void CompileLog::Record(GraphCompilerEvent event) {
  if (event.kind != GraphCompilerEvent::Kind::kGraphBreak) ++this_step_.compiled;
  graph_events_.emplace_back(std::move(event), step_);
}

void CompileLog::CompleteStep() {
  if (this_step_.compiled > 0) compiling_steps_[step_] = this_step_;
  this_step_ = {};
  ++step_;
}

void CompileLog::RestartSteps() {
  for (const auto& [step, counts] : std::exchange(compiling_steps_, {})) {
    this_step_.compiled += counts.compiled;
    this_step_.hits += counts.hits;
  }
  for (Compilation& one : compilations_) one.step = 1;
  for (auto& [event, step] : graph_events_) step = 1;
  step_ = 1;
}

void CompileLog::Describe(Compilations& compilations) const {
  absl::btree_map<std::string, Counts> by_operator;
  absl::btree_map<std::string, Counts> by_line;
  for (const Compilation& one : compilations_) {
    Counts& counts = by_operator[one.kernel->operation.name];
    ++counts.compiled;
    counts.hits += one.hits;
  }
  for (const auto& [stack, at_stack] : by_stack_) {
    Counts& counts = by_line[LocationOf(stack)];
    counts.compiled += at_stack.compiled;
    counts.hits += at_stack.hits;
  }
  for (const auto& [event, step] : graph_events_) {
    GraphEvent& entry = *compilations.add_graphs();
    entry.set_kind(
        std::array{"graph", "recompile", "graph break"}[static_cast<size_t>(event.kind)]);
    entry.set_location(event.location);
    entry.set_reason(event.reason);
    entry.set_step(step);
    if (event.kind == GraphCompilerEvent::Kind::kGraphBreak) continue;
    ++by_operator["(graph)"].compiled;
    ++by_line[event.location].compiled;
  }
  for (const auto& [name, counts] : by_operator) {
    compilations.set_count(compilations.count() + counts.compiled);
    compilations.set_cache_hits(compilations.cache_hits() + counts.hits);
  }
  AddLargestFirst(by_operator, *compilations.mutable_by_operator());
  AddLargestFirst(by_line, *compilations.mutable_by_line());
  for (const auto& [step, counts] : compiling_steps_) {
    AddGroup(absl::StrCat(step), counts, *compilations.mutable_by_step());
  }
  if (this_step_.compiled > 0) {
    AddGroup(absl::StrCat(step_), this_step_, *compilations.mutable_by_step());
  }
  DescribeStorms(compilations);
}

// A loop over a model's weights or layers also meets many shapes at one call, but only once.
bool CompileLog::CouldBeStorm(const std::vector<const Compilation*>& series) const {
  const Compilation& first = *series.front();
  if (std::ssize(series) < kStormSizes || first.site.converting_weights) return false;
  if (series.back()->step >= first.step + 2) return true;
  const bool infers = step_ == 1 || first.site.scope != ScopeId::kNone;
  return infers && first.phase <= Phase::kForward &&
         std::ranges::none_of(FramesOf(first.site.stack), &Frame::quiet);
}

void CompileLog::DescribeStorms(Compilations& compilations) const {
  absl::flat_hash_map<std::tuple<std::string, StackId, ScopeId>, size_t> index_of_call;
  std::vector<std::vector<const Compilation*>> all_series;
  for (const Compilation& one : compilations_) {
    const auto [entry, is_new] = index_of_call.try_emplace(
        {one.kernel->operation.name, one.site.stack, one.site.scope}, all_series.size());
    if (is_new) all_series.emplace_back();
    all_series[entry->second].push_back(&one);
  }
  int64_t avoidable = 0;
  for (const std::vector<const Compilation*>& series : all_series) {
    if (!CouldBeStorm(series)) continue;
    const Storm storm = MostVariedDimension(series);
    if (storm.distinct_sizes() < kStormSizes) continue;
    *compilations.add_storms() = storm;
    if (compilations.storms_size() > 1) continue;
    // Each new size sets off the compilations up to the next one. With padding, only the first
    // size in a bucket would.
    absl::btree_set<uint64_t> buckets;
    for (size_t i = 0; i < series.size(); ++i) {
      const int64_t size = SizeAt(*series[i]->kernel, storm.input(), storm.dimension());
      if (buckets.insert(std::bit_ceil(static_cast<uint64_t>(size))).second) continue;
      avoidable += (i + 1 < series.size() ? series[i + 1] : &compilations_.back() + 1) - series[i];
    }
  }
  compilations.set_count_with_buckets(compilations.count() - avoidable);
}

}  // namespace dryrun
