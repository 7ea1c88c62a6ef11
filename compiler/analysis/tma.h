#pragma once

#include "compiler/analysis/access.h"

namespace kiln::ir {

/// Whether TMA can move a window of a global tensor. A map knows only the whole tensor's edges, and
/// takes only rows that start on 16-byte boundaries. Where a load's place does not prove that it
/// keeps to those, the kernel can test it, and go another way if the test fails.
struct TmaFit {
  TmaFit(const Access& global, bool stores);

  bool possible() const { return why_not.empty(); }
  bool certain() const {
    return possible() && !tests_alignment && begins_to_test.empty() && ends_to_test.empty();
  }

  std::string why_not;
  bool tests_alignment = false;
  /// Axes of the tensor, on which the tile must not cross that edge.
  SmallVector<int> begins_to_test, ends_to_test;
};

/// Whether so many blocks are sure to get equal boxes of a global window, which each multicasts.
bool cuts_evenly(const Access& global, int blocks);

/// Whether a global window comes in aligned runs of 16 bytes, of which an edge cuts off only ends.
bool suits_cp_async(const Access& global);

/// The tensor's axes in the order of its map, from the innermost.
SmallVector<int> tma_order(const Access& global);

}  // namespace kiln::ir
