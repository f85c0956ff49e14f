#include "simulator/replay/replay.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "simulator/card.h"
#include "simulator/profile.pb.h"
#include "simulator/replay/player.h"
#include "tracing/report.h"
#include "tracing/status.h"
#include "tracing/verdict.h"

namespace dryrun {
namespace {

// The allocator that made a recording.
struct Origin {
  Card card;
  std::string settings;
  Playback check;
  int64_t evidence = 0;
};

PlayOptions On(const Card& card, const AllocatorConfig& config) {
  return {config, card.capacity(), card.runtime_overhead(),
          card.profile().allocator().reuses_addresses()};
}

// A snapshot does not name its card, so each kind of allocator tries to reproduce it.
Origin FindOrigin(const Recording& recording, const std::string& stated_settings) {
  std::optional<Origin> best;
  for (const char* name : {"910b3", "a100-80gb"}) {
    Origin origin{Card::Load(name).value(), stated_settings};
    const Profile& profile = origin.card.profile();
    if (origin.settings.empty() || !ParseAllocatorConfig(profile, origin.settings).ok()) {
      origin.settings = recording.expandable ? "expandable_segments:True" : "";
    }
    PlayOptions options = On(origin.card, ParseAllocatorConfig(profile, origin.settings).value());
    options.as_recorded = options.unlimited = true;
    origin.check = Play(recording, options);
    origin.evidence = origin.check.matching_addresses + origin.check.matching_segment_events;
    for (const SnapshotSegment& segment : recording.segments) {
      origin.evidence += std::ranges::count_if(segment.blocks(), [&](const SnapshotBlock& block) {
        return block.size() == options.config.BlockSize(block.requested_size());
      });
    }
    if (!best || origin.evidence > best->evidence) best = std::move(origin);
  }
  return *std::move(best);
}

// Returns what the allocator could reserve in all, if an out-of-memory event shows it.
std::optional<Bytes> Summarize(const Recording& recording, const Playback& check, Replay& replay) {
  Bytes reserved = 0;
  for (const SnapshotSegment& segment : recording.segments) reserved += segment.size();
  replay.set_starts_mid_run(reserved > 0);
  Bytes peak = reserved;
  std::optional<Bytes> usable;
  for (const TraceEvent& event : recording.events) {
    peak = std::max(peak, reserved += ReservedChange(event));
    if (event.action() == TraceEvent::OOM && !usable)
      usable = std::max<Bytes>(reserved, 0) + event.address();
  }
  replay.set_recorded_peak_reserved_bytes(peak);
  replay.set_recorded_out_of_memory(usable.has_value());
  replay.set_requests(check.requests);
  replay.set_matching_addresses(check.matching_addresses);
  replay.set_segment_events(check.segment_events);
  replay.set_matching_segment_events(check.matching_segment_events);
  replay.set_first_divergence(check.first_divergence);
  return usable;
}

std::string Locate(const Snapshot& snapshot, uint32_t stack_id) {
  const auto stack = std::ranges::find(snapshot.stacks(), stack_id, &TraceStack::id);
  if (stack == snapshot.stacks().end() || stack->frames().empty()) return "an unknown line";
  const auto frame = std::ranges::min_element(stack->frames(), {}, [](const TraceFrame& frame) {
    return !absl::EndsWith(frame.file(), ".py") || absl::StrContains(frame.file(), "-packages/");
  });
  return absl::StrCat(frame->file(), ":", frame->line());
}

void Fill(const Playback& playback, const PlayOptions& options, RankReport& rank) {
  rank.set_fits(!playback.failure);
  rank.set_peak_allocated_bytes(playback.peak_allocated);
  rank.set_peak_reserved_bytes(playback.peak_reserved);
  rank.set_outside_allocator_bytes(options.overhead);
  rank.set_capacity_bytes(options.capacity);
  rank.set_headroom_bytes(options.capacity - options.overhead - playback.peak_reserved);
  rank.set_allocation_retries(playback.retries);
}

absl::Status ReplayDevice(const Snapshot& snapshot, const Recording& recording,
                          const ReplayOptions& request, Report& report) {
  const Origin origin = FindOrigin(recording, request.recorded_alloc_conf);
  const absl::StatusOr<Card> card = request.device ? Card::Load(*request.device) : origin.card;
  DRYRUN_RETURN_IF_ERROR(card.status());
  const bool same_kind = card->is_cuda() == origin.card.is_cuda();
  const std::string settings = request.alloc_conf.value_or(same_kind ? origin.settings : "");
  const absl::StatusOr<AllocatorConfig> config = ParseAllocatorConfig(card->profile(), settings);
  DRYRUN_RETURN_IF_ERROR(config.status());

  RankReport& rank = *report.add_ranks();
  Replay& replay = *rank.mutable_replay();
  rank.set_device_index(recording.device);
  replay.set_alloc_conf(settings);
  report.set_device(card->name());
  PlayOptions options = On(*card, *config);
  const std::optional<Bytes> usable = Summarize(recording, origin.check, replay);
  if (!request.device && usable) {
    options.capacity = *usable + options.overhead;
    report.set_device("the recorded card");
  } else if (!request.device) {
    AddNote("card_assumed", Note::CAVEAT,
            absl::StrCat("A snapshot does not name its card; ", card->name(),
                         " is assumed. Choose another with --device."),
            report);
  }
  const auto play = [&](const std::string& conf) {
    options.config = ParseAllocatorConfig(card->profile(), conf).value();
    options.as_recorded = same_kind && conf == origin.settings;
    return Play(recording, options);
  };

  const Playback playback = play(settings);
  Fill(playback, options, rank);
  if (playback.failure) {
    report.set_fits(false);
    OutOfMemory& failure = *rank.mutable_out_of_memory();
    failure.set_location(Locate(snapshot, playback.failure->stack));
    failure.set_requested_bytes(playback.failure->requested);
    failure.set_message(playback.failure->message);
  }
  for (const char* conf : kAlternativeSettings) {
    if (conf == settings || !ParseAllocatorConfig(card->profile(), conf).ok()) continue;
    const Playback other = play(conf);
    Alternative& alternative = *replay.add_alternatives();
    alternative.set_alloc_conf(conf);
    alternative.set_fits(!other.failure);
    alternative.set_peak_reserved_bytes(other.peak_reserved);
    alternative.set_saved_bytes(playback.peak_reserved - other.peak_reserved);
  }

  if (recording.events.empty()) {
    AddNote("no_history", Note::CAVEAT,
            "The snapshot has no history: the figures are for the moment it was taken.", report);
  }
  if (replay.starts_mid_run()) {
    AddNote(
        "starts_mid_run", Note::CAVEAT,
        "The history starts mid-run. Under other settings the blocks in use at its start are laid "
        "out afresh, without the fragmentation that earlier steps may have caused.",
        report);
  }
  if (usable) {
    AddNote("recording_ends_early", Note::CAVEAT,
            "What the program needed after it ran out of memory is unknown.", report);
  }
  if (!same_kind) {
    AddNote("other_card", Note::CAVEAT,
            "The requests are the recorded card's: this card's kernels would ask for others.",
            report);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Report> ReplaySnapshot(const Snapshot& snapshot, const ReplayOptions& options) {
  const absl::StatusOr<std::vector<Recording>> recordings = Rewind(snapshot);
  if (!recordings.ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot replay the snapshot: ", recordings.status().message()));
  }
  Report report;
  report.set_format_version(kReportFormatVersion);
  report.set_simulation_level(1);
  report.set_fits(true);
  for (const Recording& recording : *recordings) {
    DRYRUN_RETURN_IF_ERROR(ReplayDevice(snapshot, recording, options, report));
  }
  return report;
}

}  // namespace dryrun
