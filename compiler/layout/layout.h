#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "../../runtime/api.h"

// A layout maps coordinates to offsets, with CuTe's meaning. (2,(2,2)):(4,(2,1)) has the shape
// (2,(2,2)), and sends (i,(j,k)) to 4i + 2j + k:
//
//          0  1  2  3      The leftmost mode varies fastest, so an integer can stand for any tuple:
//     0    0  2  1  3      (1,(0,1)), (1,2) and 5 are the same coordinate, and all give 5.
//     1    4  6  5  7
//
// Arithmetic that leaves 64 bits throws `Error`. The operations are in algebra.h.
namespace kiln {

/// An integer, or a tuple of IntTuples. Braces make a tuple: `8` is not `{8}`.
class KILN_API IntTuple {
 public:
  static constexpr int max_depth = 16;
  static constexpr int max_leaves = 256;

  /// The empty tuple.
  IntTuple() = default;
  IntTuple(std::integral auto value)
      : value_(static_cast<int64_t>(value)), leaf_count_(1), depth_(0) {}
  IntTuple(std::initializer_list<IntTuple> modes) : IntTuple(of(std::vector<IntTuple>(modes))) {}
  static IntTuple of(std::vector<IntTuple> modes);
  static IntTuple of(std::span<const int64_t> integers);
  /// The coordinate `_`, which keeps a whole mode in a slice.
  static IntTuple wildcard();

  bool is_tuple() const { return depth_ > 0; }
  bool is_wildcard() const { return wildcard_; }
  /// Throws unless this is an integer.
  int64_t value() const;
  /// An integer has rank 1, and is its own mode 0.
  int rank() const { return is_tuple() ? static_cast<int>(modes_.size()) : 1; }
  std::span<const IntTuple> modes() const {
    return is_tuple() ? std::span(modes_) : std::span(this, 1);
  }
  const IntTuple& operator[](int mode) const;
  int depth() const { return depth_; }
  /// The product of the leaves.
  int64_t size() const;
  std::vector<int64_t> leaves() const;

  bool operator==(const IntTuple& other) const;

 private:
  std::vector<IntTuple> modes_;
  int64_t value_ = 0;
  int leaf_count_ = 0;
  int depth_ = 1;
  bool wildcard_ = false;
};

class KILN_API Layout {
 public:
  struct Leaf {
    int64_t extent = 1;
    int64_t stride = 0;

    bool operator==(const Leaf&) const = default;
  };

  /// 1:0.
  Layout() = default;
  /// The two must nest alike. Extents are positive, and no stride is negative.
  Layout(IntTuple shape, IntTuple stride);
  /// Compact, with the leftmost leaf fastest.
  static Layout column_major(const IntTuple& shape);
  /// Compact, with the rightmost leaf fastest.
  static Layout row_major(const IntTuple& shape);
  /// The tuple of these modes.
  static Layout of(const std::vector<Layout>& modes);
  /// A flat tuple of the leaves, except that one leaf stands bare and none gives 1:0.
  static Layout from_leaves(std::span<const Leaf> leaves);

  const IntTuple& shape() const { return shape_; }
  const IntTuple& stride() const { return stride_; }
  Layout mode(int index) const;
  std::vector<Layout> modes() const;
  /// Leftmost, and so fastest, first.
  std::vector<Leaf> leaves() const;
  int rank() const { return shape_.rank(); }
  int depth() const { return shape_.depth(); }
  /// The number of coordinates.
  int64_t size() const { return size_; }
  /// The largest offset, plus one.
  int64_t cosize() const { return cosize_; }

  /// The offset of a coordinate. An integer past its mode's size runs on along the last leaf.
  int64_t operator()(const IntTuple& coordinate) const;
  int64_t operator()(std::integral auto first, std::integral auto second,
                     std::integral auto... rest) const {
    return (*this)(IntTuple{first, second, rest...});
  }

  /// Compares the spelling: (2,4):(1,2) is not 8:1.
  bool operator==(const Layout&) const = default;

 private:
  IntTuple shape_ = 1;
  IntTuple stride_ = 0;
  int64_t size_ = 1;
  int64_t cosize_ = 1;
};

/// XORs the `bits` bits at `base + shift` into those at `base`; for a negative shift, those at
/// `base` into those at `base - shift`. It is its own inverse.
class KILN_API Swizzle {
 public:
  /// The identity.
  Swizzle() = default;
  Swizzle(int64_t bits, int64_t base, int64_t shift);

  int bits() const { return bits_; }
  int base() const { return base_; }
  int shift() const { return shift_; }
  /// The bits that are read.
  int64_t source_mask() const {
    return ((int64_t{1} << bits_) - 1) << (base_ + (shift_ > 0 ? shift_ : 0));
  }
  int64_t operator()(int64_t offset) const {
    const int64_t source = offset & source_mask();
    return offset ^ (shift_ > 0 ? source >> shift_ : source << -shift_);
  }

  bool operator==(const Swizzle&) const = default;

 private:
  int bits_ = 0, base_ = 0, shift_ = 0;
};

/// A layout whose offsets then pass through a swizzle.
struct SwizzledLayout {
  Swizzle swizzle;
  Layout layout;

  int64_t operator()(const IntTuple& coordinate) const { return swizzle(layout(coordinate)); }
  bool operator==(const SwizzledLayout&) const = default;
};

/// As CuTe prints them, less its marks on static integers.
KILN_API std::string to_string(const IntTuple& tuple);
KILN_API std::string to_string(const Layout& layout);
KILN_API std::string to_string(const Swizzle& swizzle);
KILN_API std::string to_string(const SwizzledLayout& layout);
KILN_API std::ostream& operator<<(std::ostream& stream, const IntTuple& tuple);
KILN_API std::ostream& operator<<(std::ostream& stream, const Layout& layout);

/// Reads what `to_string` writes, or any expression of `kiln layout` whose value is a layout.
KILN_API Layout parse_layout(std::string_view text);

}  // namespace kiln
