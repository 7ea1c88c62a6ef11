#pragma once

#include <cstdint>

#include "runtime/tensor_view.h"

// Where a view's elements lie. Apart from `canonicalize`, these take canonical views.
namespace kiln::detail {

/// The bytes from a view's lowest element to the end of its highest. Empty if the view is.
struct Footprint {
  uintptr_t begin, end;

  bool empty() const { return begin == end; }
};

struct Geometry {
  Footprint footprint;
  TensorClass layout;
  bool valid;  ///< False for a negative extent, or a view of 2^58 bytes or elements or more.
};

/// Replaces the strides and address that mean nothing by those that `TensorClass` states.
Geometry canonicalize(TensorView& tensor);

/// Whether code compiled for `assumed` is right for `tensor`, whose class may be a stricter one.
bool satisfies(const TensorView& tensor, const Geometry& geometry, const TensorClass& assumed);

// Exact, so that interleaved slices of one buffer pass. Strides so tangled that a million steps do
// not settle the matter count as overlapping.
bool overlaps_itself(const TensorView& tensor);
bool overlap(const TensorView& a, Footprint in_a, const TensorView& b, Footprint in_b);

bool same_view(const TensorView& a, const TensorView& b);

}  // namespace kiln::detail
