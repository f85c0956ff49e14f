#include "tracing/serving_text.h"

#include "absl/strings/str_format.h"
#include "tracing/bytes.h"

namespace dryrun {
namespace {

void AppendLatency(absl::string_view name, const Latency& latency, std::string& text) {
  absl::StrAppendFormat(&text, "  %-24s %10.1f %10.1f %10.1f %10.1f\n", name, 1e3 * latency.mean(),
                        1e3 * latency.p50(), 1e3 * latency.p90(), 1e3 * latency.p99());
}

void AppendLoad(const ServedLoad& load, std::string& text) {
  absl::StrAppendFormat(
      &text,
      "\nLoad: %d requests, with %d tokens in and %d out; at most %d at once, %d preempted\n",
      load.requests(), load.input_tokens(), load.output_tokens(), load.concurrency(),
      load.preemptions());
  absl::StrAppendFormat(
      &text,
      "  An estimated %.2f s on the cards: %.2f requests and %.0f output tokens a "
      "second\n  Estimated milliseconds         mean     median        90%%        99%%\n",
      load.seconds(), load.requests_per_second(), load.output_tokens_per_second());
  AppendLatency("to the first token", load.first_token(), text);
  AppendLatency("for each later token", load.each_later_token(), text);
  AppendLatency("for a whole request", load.whole_request(), text);
  text += "  The engine's own Python is left out, and makes short steps longer.\n";
  if (load.from_clients()) {
    text += "  A request counts from when the engine saw it. For a steady load, use --load.\n";
  }
}

}  // namespace

std::string RenderServing(const Serving& serving) {
  std::string text = absl::StrFormat(
      "\nServing with %s on %s\n", serving.engine(),
      serving.cards() > 1 ? absl::StrFormat("%d cards, each with", serving.cards()) : "one card");
  const auto add = [&text](Bytes bytes, absl::string_view name) {
    absl::StrAppendFormat(&text, "  %12s  %s\n", FormatBytes(bytes), name);
  };
  add(serving.weight_bytes(), "weights");
  if (serving.peak_activation_bytes() > 0) {
    add(serving.peak_activation_bytes(), "peak activations");
    add(serving.outside_pytorch_bytes(), "outside PyTorch");
  }
  add(serving.graph_bytes(), "graphs");
  add(serving.kv_cache_bytes(),
      absl::StrFormat("KV cache: %d tokens, or %.2f requests of %d", serving.kv_cache_tokens(),
                      serving.full_length_requests(), serving.max_length()));
  if (serving.has_load()) AppendLoad(serving.load(), text);
  return text;
}

}  // namespace dryrun
