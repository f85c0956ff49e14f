// Free blocks in order of size and then address. Not thread-safe.
//
// Searching a tree was most of the allocator's time. Here a block's size picks one of 16 bins for
// each power of two, a bitmap finds the next bin in use, and each bin is a short sorted array.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <iterator>
#include <vector>

#include "simulator/allocator/driver.h"

namespace dryrun {

struct Block;

// Best fit takes the smallest block, and among equals the lowest.
struct FreeBlock {
  Bytes size;
  Address address;
  Block* block;

  friend bool operator<(const FreeBlock& a, const FreeBlock& b) {
    return a.size != b.size ? a.size < b.size : a.address < b.address;
  }
};

// Any change invalidates its iterators.
class FreeSet {
 public:
  struct Iterator {
    using iterator_category = std::forward_iterator_tag;
    using value_type = FreeBlock;
    using difference_type = std::ptrdiff_t;
    using pointer = const FreeBlock*;
    using reference = const FreeBlock&;

    reference operator*() const { return set->bins_[bin][position - 1]; }
    pointer operator->() const { return &**this; }
    Iterator& operator++() { return --position > 0 ? *this : *this = set->FirstFrom(bin + 1); }
    bool operator==(const Iterator&) const = default;

    const FreeSet* set = nullptr;
    size_t bin = 0;
    // Counts down to 1, and is 0 at the end.
    size_t position = 0;
  };

  Iterator begin() const { return FirstFrom(0); }
  Iterator end() const { return {this}; }
  size_t size() const { return size_; }

  Iterator lower_bound(const FreeBlock& key) const {
    const size_t bin = BinOf(key.size);
    const size_t position = bin < bins_.size() ? CountNotBelow(bins_[bin], key) : 0;
    return position > 0 ? Iterator{this, bin, position} : FirstFrom(bin + 1);
  }
  bool contains(const FreeBlock& key) const {
    const Iterator found = lower_bound(key);
    return found != end() && !(key < *found);
  }

  void insert(const FreeBlock& entry) {
    const size_t bin = BinOf(entry.size);
    if (bin >= bins_.size()) bins_.resize(bin + 1);
    Bin& entries = bins_[bin];
    entries.insert(entries.begin() + CountNotBelow(entries, entry), entry);
    in_use_[bin / 64] |= uint64_t{1} << (bin % 64);
    ++size_;
  }
  void erase(const Iterator& at) {
    Bin& entries = bins_[at.bin];
    entries.erase(entries.begin() + at.position - 1);
    in_use_[at.bin / 64] ^= (entries.empty() ? uint64_t{1} : 0) << (at.bin % 64);
    --size_;
  }
  // Requires that it is there.
  void erase(const FreeBlock& entry) { erase(lower_bound(entry)); }

 private:
  // Largest first, so that the best fit comes off the back.
  using Bin = std::vector<FreeBlock>;

  static size_t BinOf(Bytes size) {
    const uint64_t units = static_cast<uint64_t>(size) / 512;
    const size_t shift = std::bit_width(units >> 5);
    return 16 * shift + (units >> shift);
  }

  // A binary search without branches, which would be mispredicted half the time.
  static size_t CountNotBelow(const Bin& entries, const FreeBlock& key) {
    const auto rank = [](const FreeBlock& entry) {
      return static_cast<__int128_t>(entry.size) << 64 | entry.address;
    };
    size_t count = 0;
    for (size_t left = entries.size(); left > 0; left /= 2) {
      const auto not_below = static_cast<size_t>(rank(entries[count + left / 2]) >= rank(key));
      count += not_below * (left - left / 2);
    }
    return count;
  }

  Iterator FirstFrom(size_t bin) const {
    uint64_t mask = ~uint64_t{0} << (bin % 64);
    for (size_t word = bin / 64; word < in_use_.size(); ++word, mask = ~uint64_t{0}) {
      if (const uint64_t found = in_use_[word] & mask; found != 0) {
        const size_t first = 64 * word + std::countr_zero(found);
        return {this, first, bins_[first].size()};
      }
    }
    return end();
  }

  std::vector<Bin> bins_;
  std::array<uint64_t, 14> in_use_{};
  size_t size_ = 0;
};

}  // namespace dryrun
