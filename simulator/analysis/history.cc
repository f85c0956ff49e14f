#include "simulator/analysis/history.h"

#include <algorithm>
#include <ranges>

#include "tracing/report.pb.h"

namespace dryrun {
namespace {

void Unmap(Address begin, Address end, absl::btree_map<Address, Bytes>& ranges) {
  for (auto above = ranges.lower_bound(end); above != ranges.begin();
       above = ranges.lower_bound(end)) {
    const auto [start, size] = *std::prev(above);
    if (start + size <= begin) return;
    ranges.erase(start);
    if (start < begin) ranges[start] = begin - start;
    if (start + size > end) ranges[end] = start + size - end;
  }
}

void ChangeRanges(const AllocatorEvent& event, absl::btree_map<Address, Bytes>& ranges) {
  using enum AllocatorAction;
  if (event.action == kSegmentFree || event.action == kSegmentUnmap) {
    Unmap(event.address, event.address + event.size, ranges);
    return;
  }
  Address start = event.address;
  Bytes size = event.size;
  // Pages that touch are one run, and a block may span them.
  if (event.action == kSegmentMap) {
    if (auto next = ranges.extract(start + size)) size += next.mapped();
    const auto above = ranges.lower_bound(start);
    if (above != ranges.begin() && std::prev(above)->first + std::prev(above)->second == start) {
      start = std::prev(above)->first;
      size += std::prev(above)->second;
    }
  }
  ranges[start] = size;
}

}  // namespace

void HistoryRecorder::Record(const AllocatorEvent& event) {
  using enum AllocatorAction;
  const bool adds = event.action == kSegmentAlloc || event.action == kSegmentMap;
  if (!adds && event.action != kSegmentFree && event.action != kSegmentUnmap) return;
  reserved_ += adds ? event.size : -event.size;
  ChangeRanges(event, mapped_);
  if (since_peak_) since_peak_->push_back(event);
  if (since_peak_ && since_peak_->size() > mapped_.size()) since_peak_.reset();
}

void HistoryRecorder::RestartSteps() {
  for (Sample& sample : samples_) sample.step = 1;
}

void HistoryRecorder::Add(const Allocation& allocation, Bytes outside) {
  const Sample now{allocation.sequence, ledger_.step(), ledger_.bytes(), reserved_, outside};
  if (now.allocated > peak_) {
    peak_ = now.allocated;
    if (since_peak_) {
      for (const AllocatorEvent& event : *since_peak_) ChangeRanges(event, mapped_at_peak_);
    } else {
      mapped_at_peak_ = mapped_;
    }
    since_peak_.emplace();
  }
  if (samples_.size() == kMostSamples) Halve();
  if (samples_.empty() || samples_.back().sequence / stretch_ != now.sequence / stretch_) {
    samples_.push_back(now);
  } else if (now.allocated > samples_.back().allocated) {
    samples_.back() = now;
  }
}

void HistoryRecorder::Halve() {
  stretch_ *= 2;
  std::vector<Sample> kept;
  for (const Sample& sample : samples_) {
    if (kept.empty() || kept.back().sequence / stretch_ != sample.sequence / stretch_) {
      kept.push_back(sample);
    } else if (sample.allocated > kept.back().allocated) {
      kept.back() = sample;
    }
  }
  samples_ = std::move(kept);
}

void HistoryRecorder::Remove(const Allocation& allocation) {
  const Category category = ledger_.CategoryIfFreed(allocation);
  const bool undecided = category == Category::kActivation && ledger_.IsScratch(allocation);
  for (Sample& sample : std::views::reverse(samples_)) {
    if (sample.sequence < allocation.sequence) break;
    sample.bytes[static_cast<size_t>(category)] += allocation.size;
    if (undecided) sample.forward_scratch += allocation.size;
  }
}

void HistoryRecorder::EnterPhase(Phase phase) {
  if (!ledger_.EndsTrainingForward(phase)) return;
  for (Sample& sample : std::views::reverse(samples_)) {
    if (sample.sequence <= ledger_.phase_began_at()) break;
    sample.bytes[static_cast<size_t>(Category::kActivation)] -= sample.forward_scratch;
    sample.bytes[static_cast<size_t>(Category::kTemporary)] += sample.forward_scratch;
  }
}

void HistoryRecorder::Describe(History& history) const {
  std::vector<Sample> samples = samples_;
  for (const Allocation* allocation : ledger_.Live()) {
    const auto first =
        std::ranges::lower_bound(samples, allocation->sequence, {}, &Sample::sequence);
    for (Sample& sample : std::ranges::subrange(first, samples.end())) {
      sample.bytes[static_cast<size_t>(allocation->category)] += allocation->size;
    }
  }
  for (const Sample& sample : samples) {
    History::Sample& described = *history.add_samples();
    described.set_allocation(sample.sequence);
    described.set_step(sample.step);
    described.mutable_bytes()->Add(sample.bytes.begin(), sample.bytes.end());
    described.set_reserved_bytes(sample.reserved);
    described.set_outside_allocator_bytes(sample.outside);
  }
  DescribeSegments(history);
}

void HistoryRecorder::DescribeSegments(History& history) const {
  std::vector<const Allocation*> blocks = ledger_.AtPeak();
  std::ranges::sort(blocks, {}, &Allocation::address);
  auto block = blocks.begin();
  for (const auto& [start, size] : mapped_at_peak_) {
    History::Segment& segment = *history.add_segments();
    segment.set_size(size);
    for (; block != blocks.end() && (*block)->address < start + size; ++block) {
      History::Block& described = *segment.add_blocks();
      described.set_offset((*block)->address - start);
      described.set_size((*block)->size);
      described.set_category(static_cast<int>((*block)->category));
      described.set_location(LocationOf((*block)->site.stack));
      described.set_module(NameOf((*block)->site.scope));
    }
  }
}

}  // namespace dryrun
