#pragma once

#include <optional>

#include "compiler/ir/dialect.h"
#include "compiler/layout/layout.h"

// A tile's thread-value layout is given by its thread mode alone. Write a thread's index in the
// mixed radix of the digits, least significant first; each digit moves the thread's first element
// by `step` along `axis`, or nowhere, which makes replicas. The thread's other elements fill the
// gaps and repeat the pattern until the tile is covered. For a 16x8 tile,
//
//   (4,8):(2@1,1@0)    thread 4g + t starts at (g, 2t), and also holds offsets (0,1) (8,0) (8,1)
//
// which is the accumulator of mma.sync. So two layouts never differ only in the order of their
// registers. Where the pattern overhangs the tile, the slots past its end are padding.
namespace kiln::ir {

/// Without digits of extent 1, with neighbours merged, and replicated on axes of extent 1.
ThreadsAttr make_layout(MLIRContext* context, ArrayRef<Digit> digits, ArrayRef<int64_t> shape);
ThreadsAttr restricted(ThreadsAttr layout, ArrayRef<int64_t> shape);
/// Axis `order[i]` becomes axis i.
ThreadsAttr permuted(ThreadsAttr layout, ArrayRef<int> order);
/// The layout with which a reshape moves no data, if there is one.
std::optional<ThreadsAttr> reshaped(ThreadsAttr layout, ArrayRef<int64_t> from,
                                    ArrayRef<int64_t> to);
/// Runs of `run` elements along `order[0]`, with lanes spread along the axes in `order`.
ThreadsAttr blocked(MLIRContext* context, ArrayRef<int64_t> shape, ArrayRef<int> order, int64_t run,
                    int threads);
/// The leaves of a layout that gives column-major indices into `shape`, split at the axes.
std::optional<Digits> digits_of(const Layout& layout, ArrayRef<int64_t> shape);
/// From a shared tensor's coordinates to its offsets in elements, before any swizzle.
Layout storage_layout(StorageAttr storage);
/// The coordinate that `index` gives.
Point point_at(ArrayRef<Digit> digits, int64_t index, int rank);

/// A digit of the thread index, with its place value there.
struct PlacedDigit : Digit {
  int64_t place = 1;

  /// Whether shuffles by powers of two reach all of this digit's threads.
  bool within_warp() const { return place * extent <= 32 && 32 % (place * extent) == 0; }
};

/// A layout applied to a shape: what each thread holds, and in which register.
class Distribution {
 public:
  Distribution(ArrayRef<Digit> digits, ArrayRef<int64_t> shape);
  explicit Distribution(Type tile);

  int rank() const { return static_cast<int>(shape_.size()); }
  ArrayRef<int64_t> shape() const { return shape_; }
  /// Split where they cross from lanes to warps.
  ArrayRef<PlacedDigit> digits() const { return digits_; }
  /// The digits on `axis`, by rising step.
  SmallVector<PlacedDigit> digits_on(int axis) const;
  /// A thread's offsets from its first element, rising. Registers are their row-major product.
  ArrayRef<int64_t> offsets(int axis) const { return offsets_[axis]; }
  int64_t register_count() const;
  Point offset_of(int64_t reg) const;
  std::optional<int64_t> register_at(ArrayRef<int64_t> offset) const;
  /// The distance between registers that are neighbours on `axis`.
  int64_t register_stride(int axis) const;

  Point first_of(int64_t thread) const;
  /// The greatest first coordinate of any thread, and a divisor of all of them (0 if all are 0).
  int64_t last_first(int axis) const;
  int64_t first_multiple(int axis) const;
  bool is_padded(int axis) const;
  bool has_replicas() const;
  /// The most consecutive elements, a power of two up to `limit`, that a thread's registers come in
  /// along `axis`, with each run all inside the tile or all padding.
  int64_t run(int axis, int64_t limit) const;

 private:
  Point shape_;
  SmallVector<PlacedDigit, 6> digits_;
  SmallVector<SmallVector<int64_t, 8>, 4> offsets_;
};

}  // namespace kiln::ir
