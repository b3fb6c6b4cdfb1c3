// A large result, computed block by block in the cache and written once.
#pragma once

#include <cmath>

#include "algebra/tile.h"

namespace pylla::PYLLA_ISA {

// Calls body(rows, cols, part, block), which fills that part of a block of `out`. Of a symmetric
// result only one triangle is asked for. Blocks start on whole tiles, if `tiled`.
template <class Real, class Body>
void fill_by_blocks(const Dense<Real>& out, bool symmetric, bool tiled, int threads,
                    const Body& body) {
  constexpr Index kSide = 384;  // each block packs its operands anew
  const Index down = tiled ? kTileRows : 1, across = tiled ? kTileCols<Real> : 1;
  const bool tall = out.rows >= out.cols;
  // A triangle of k × k blocks is the work of k² / 2 whole ones.
  const Index cuts = threads > 1 ? std::ceil(std::sqrt(threads > 2 ? 6.0 * threads : 4)) : 1;
  const Blocks row_blocks = symmetric ? Blocks(out.rows, std::min(kSide, ceil_div(out.rows, cuts)),
                                               across, std::min(threads, 2))
                                      : Blocks(out.rows, kSide, down, tall ? threads : 1);
  const Blocks col_blocks =
      symmetric ? row_blocks : Blocks(out.cols, kSide, across, tall ? 1 : threads);

  parallel_for(row_blocks.count() * col_blocks.count(), threads, [&](Index task) {
    const Range rows = row_blocks[task / col_blocks.count()];
    const Range cols = col_blocks[task % col_blocks.count()];
    if (symmetric && cols.first > rows.first) return;
    const bool diagonal = symmetric && cols.first == rows.first;
    const Scratch<Real> block(rows.count, cols.count);
    body(rows, cols, diagonal ? Triangle::lower : Triangle::both, block);
    if (diagonal) mirror(block);
    read(block, out.block(rows, cols));
    if (!symmetric || diagonal) return;
    // A few rows of `out` at a time, since they may all fall in the same sets of the cache.
    for (const Range strip : Blocks(cols.count, 8, 8)) {
      read(block.matrix().transposed().row_block(strip),
           out.block({cols.first + strip.first, strip.count}, rows));
    }
  });
}

}  // namespace pylla::PYLLA_ISA
