#include "simulator/ledger.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "tracing/report.pb.h"

namespace dryrun {
namespace {

constexpr size_t kHoldersReported = 20;

Category LastingCategory(Phase phase, const Site& site) {
  if (site.converting_weights) return Category::kParameter;
  if (phase == Phase::kBackward) return Category::kGradient;
  return phase == Phase::kOptimizer ? Category::kOptimizerState : Category::kActivation;
}

// "layers.7.mlp" becomes "layers.*.mlp", so that repeated layers add up.
std::string FoldedName(ScopeId scope) {
  std::vector<std::string> parts = absl::StrSplit(NameOf(scope), '.');
  for (std::string& part : parts) {
    if (!part.empty() && std::ranges::all_of(part, absl::ascii_isdigit)) part = "*";
  }
  return absl::StrJoin(parts, ".");
}

template <typename Id>
void ListHolders(const absl::flat_hash_map<Id, Bytes>& bytes_by_id, std::string (*name_of)(Id),
                 google::protobuf::RepeatedPtrField<Holder>& holders) {
  absl::flat_hash_map<std::string, Bytes> by_name;
  for (const auto& [id, bytes] : bytes_by_id) by_name[name_of(id)] += bytes;
  std::vector<std::pair<std::string, Bytes>> rows(by_name.begin(), by_name.end());
  std::ranges::sort(rows, {}, [](const auto& row) { return std::pair(-row.second, row.first); });
  rows.resize(std::min(rows.size(), kHoldersReported));
  for (const auto& [name, bytes] : rows) {
    Holder& holder = *holders.Add();
    holder.set_name(name);
    holder.set_bytes(bytes);
  }
}

}  // namespace

const char* NameOf(Phase phase) {
  return std::array{"setup", "forward", "backward", "optimizer"}[static_cast<size_t>(phase)];
}

Allocation* Ledger::Add(Block* block, const Site& site, std::optional<Category> category) {
  if (spare_records_.empty()) spare_records_.push_back(&records_.emplace_back());
  Allocation* allocation = spare_records_.back();
  spare_records_.pop_back();
  *allocation = {.block = block,
                 .address = block->address,
                 .size = block->size,
                 .site = site,
                 .category = category.value_or(LastingCategory(phase_, site)),
                 .tagged = category.has_value(),
                 .sequence = ++sequence_};
  bytes_ += block->size;
  if (bytes_ > peak_.bytes) {
    peak_ = {bytes_, sequence_, step_, phase_, site.stack};
    for (Allocation* freed : freed_since_peak_) Recycle(freed);
    freed_since_peak_.clear();
  }
  return allocation;
}

void Ledger::Remove(Allocation* allocation) {
  bytes_ -= allocation->size;
  allocation->block = nullptr;
  if (allocation->sequence > peak_.sequence) {
    Recycle(allocation);
    return;
  }
  allocation->category = CategoryIfFreed(*allocation);
  freed_since_peak_.push_back(allocation);
}

Category Ledger::CategoryIfFreed(const Allocation& allocation) const {
  const bool trains = phase_ == Phase::kBackward || phase_ == Phase::kOptimizer;
  return trains && IsScratch(allocation) ? Category::kTemporary : allocation.category;
}

void Ledger::EnterPhase(Phase phase) {
  if (EndsTrainingForward(phase)) {
    for (Allocation* freed : freed_since_peak_) {
      if (IsScratch(*freed) && freed->category == Category::kActivation) {
        freed->category = Category::kTemporary;
      }
    }
    if (peak_.sequence > phase_began_at_) peak_.phase = Phase::kForward;
  }
  phase_ = phase;
  phase_began_at_ = sequence_;
}

void Ledger::Recycle(Allocation* allocation) {
  allocation->sequence = 0;
  spare_records_.push_back(allocation);
}

std::vector<const Allocation*> Ledger::Live() const {
  std::vector<const Allocation*> live;
  for (const Allocation& allocation : records_) {
    if (allocation.block != nullptr) live.push_back(&allocation);
  }
  return live;
}

std::vector<const Allocation*> Ledger::AtPeak() const {
  std::vector<const Allocation*> held;
  for (const Allocation& allocation : records_) {
    if (allocation.sequence != 0 && allocation.sequence <= peak_.sequence) {
      held.push_back(&allocation);
    }
  }
  return held;
}

void Ledger::Describe(Peak& peak) const {
  absl::flat_hash_map<Category, Bytes> by_category;
  absl::flat_hash_map<ScopeId, Bytes> by_scope;
  absl::flat_hash_map<StackId, Bytes> by_stack;
  for (const Allocation* allocation : AtPeak()) {
    const Site& site = allocation->site;
    by_category[allocation->category] += allocation->size;
    by_stack[site.stack] += allocation->size;
    if (site.scope != ScopeId::kNone) by_scope[site.scope] += allocation->size;
  }
  peak.set_step(peak_.step);
  peak.set_phase(NameOf(peak_.phase));
  peak.set_location(LocationOf(peak_.stack));
  peak.set_parameter_bytes(by_category[Category::kParameter]);
  peak.set_gradient_bytes(by_category[Category::kGradient]);
  peak.set_optimizer_state_bytes(by_category[Category::kOptimizerState]);
  peak.set_activation_bytes(by_category[Category::kActivation]);
  peak.set_temporary_bytes(by_category[Category::kTemporary]);
  peak.set_kv_cache_bytes(by_category[Category::kKvCache]);
  ListHolders(by_scope, FoldedName, *peak.mutable_modules());
  ListHolders(by_stack, LocationOf, *peak.mutable_lines());
}

}  // namespace dryrun
