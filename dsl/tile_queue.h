#pragma once

#include "pipeline.h"

namespace kiln {

/// Shares a grid of tiles among the blocks of a persistent launch, a few rows at a time. If tiles
/// are `uneven`, each block draws its next one when it is ready for it, and the last columns go
/// first: give those the most work. With only a few tiles for each block, the order is fixed.
class KILN_API TileQueue {
 public:
  /// Just before the launch. Even tiles go in bands of `band` rows, so that L2 holds what a
  /// column's tiles share. If they share nothing, 1 is best.
  TileQueue(const Operand& rows, const Operand& columns, bool uneven, int band = 8);

  Value grid() const;
  /// In one role of one copy: runs `body` with each of this block's tiles, and then once more with
  /// `done` true and a tile that means nothing, so that it can tell the other roles.
  void for_each(const std::function<void(const TileIndex& tile, const Value& done)>& body,
                Location where = Location::current()) const;

 private:
  Value rows_, columns_;
  int band_;
  std::optional<Tensor> drawn_;
};

}  // namespace kiln
