// Ranges of indices, and their division into blocks.
#pragma once

#include <algorithm>

#include "kernels.h"

namespace pylla::PYLLA_ISA {

constexpr Index ceil_div(Index x, Index y) { return (x + y - 1) / y; }
constexpr Index round_up(Index x, Index multiple) { return ceil_div(x, multiple) * multiple; }

struct Range {
  Index first, count;

  Index end() const { return first + count; }
  // The rows of these examples, where each has `rows` of them.
  Range operator*(Index rows) const { return {first * rows, count * rows}; }
};

// [0, total) in nearly equal blocks of about `limit` indices at most. All but the last are a
// multiple of `grain` long, and if `total` allows, their number is a multiple of `threads`.
class Blocks {
 public:
  Blocks(Index total, Index limit, Index grain = 1, Index threads = 1) : total_(total) {
    const Index wanted = round_up(ceil_div(total, std::max(limit, grain)), threads);
    size_ = total ? round_up(ceil_div(total, wanted), grain) : grain;
    count_ = ceil_div(total, size_);
  }

  Index count() const { return count_; }
  Index size() const { return size_; }
  Range operator[](Index block) const {
    return {block * size_, std::min(size_, total_ - block * size_)};
  }

  struct Iterator {
    const Blocks& blocks;
    Index block;
    Range operator*() const { return blocks[block]; }
    void operator++() { ++block; }
    bool operator!=(const Iterator& other) const { return block != other.block; }
  };
  Iterator begin() const { return {*this, 0}; }
  Iterator end() const { return {*this, count_}; }

 private:
  Index total_, size_, count_;
};

}  // namespace pylla::PYLLA_ISA
