// The pieces that a caching allocator cuts its segments into.
#pragma once

#include <compare>
#include <cstdint>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "absl/container/inlined_vector.h"
#include "simulator/allocator/driver.h"
#include "simulator/allocator/free_set.h"
#include "simulator/ids.h"
#include "tracing/call_sites.h"

namespace dryrun {

struct Pool;

// The blocks of one segment form a list in address order.
struct Block {
  enum class State : uint8_t {
    kFree,
    kAllocated,
    kAwaitingStreams,  // freed by its owner, but another stream may still use it
    kUnmapped,         // addresses of an expandable segment with no memory behind them
  };

  Address address = 0;
  Bytes size = 0;
  Bytes requested = 0;
  Pool* pool = nullptr;
  Block* previous = nullptr;
  Block* next = nullptr;
  // In an expandable segment, where its pages start and how long they are; else 0.
  Address page_origin = 0;
  Bytes page_size = 0;
  // The pool's search count when the block became free. Garbage collection ages blocks by it.
  int64_t cached_at = 0;
  int pending_events = 0;
  StackId stack = StackId::kUnknown;
  State state = State::kFree;
  absl::InlinedVector<StreamId, 2> other_streams;

  Address end() const { return address + size; }
  bool expandable() const { return page_size != 0; }
  bool split() const { return previous != nullptr || next != nullptr; }
};

// Blocks that can stand in for each other: one owner, one stream, one size class.
struct Pool {
  PoolId owner = PoolId::kDefault;
  StreamId stream = StreamId::kDefault;
  bool small = false;
  FreeSet free;
  absl::btree_map<Address, Block*> unmapped;
};

}  // namespace dryrun
