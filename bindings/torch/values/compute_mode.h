// The switch behind --compute, and the host memory that values may take under it. Thread-safe.
#pragma once

#include <memory>
#include <string>

#include "bindings/torch/prelude.h"

namespace dryrun::pytorch {

// With a limit, every tensor on the card gets real values while they fit in it. Zero turns it off.
void SetComputeLimit(Bytes limit);
bool Computing();

// Under deterministic algorithms, PyTorch fills new memory with NaN or the largest integer.
// As in torch_npu, that starts only once the program has set fill_uninitialized_memory.
void AskToFillNewMemory(bool asked);
bool FillsNewMemory();

// What the values on the host take now. Whoever holds some adds and subtracts their size.
std::atomic<Bytes>& HeldValueBytes();
// Whether values are being computed and `bytes` more would fit. The first refusal is reported.
bool HasRoomForValues(Bytes bytes);

// Warns, once for each `cause` in a run, that values are guesses from the current line on.
void ReportUncomputed(const std::string& code, const std::string& cause,
                      const std::string& details = "");

}  // namespace dryrun::pytorch
