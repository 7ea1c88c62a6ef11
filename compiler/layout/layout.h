#pragma once

#include <functional>
#include <initializer_list>
#include <span>
#include <string_view>
#include <vector>

#include "integer.h"

// A layout maps coordinates to offsets, with CuTe's meaning. (2,(2,2)):(4,(2,1)) has the shape
// (2,(2,2)), and sends (i,(j,k)) to 4i + 2j + k:
//
//          0  1  2  3      The leftmost mode varies fastest, so an integer can stand for any tuple:
//     0    0  2  1  3      (1,(0,1)), (1,2) and 5 are the same coordinate, and all give 5.
//     1    4  6  5  7
//
// The operations are in algebra.h, and CuTe's names for building and inspecting in modes.h.
namespace kiln {

/// CuTe's short names, such as `size` and `gemm`, are found only through arguments that derive
/// from `Found`, so that they never clash with a program's own.
namespace by_argument {
struct Found {};
}  // namespace by_argument

namespace detail {
/// The type of `_`. `when` and `loop` give one to their variable, which usually has that name too.
struct [[maybe_unused]] Nothing {};
}  // namespace detail

inline namespace layouts {
/// Keeps a whole mode: `slice(layout, {_, 3})`.
inline constexpr detail::Nothing _;
}  // namespace layouts

/// An integer, or a tuple of IntTuples. Braces make a tuple: `8` is not `{8}`.
class KILN_API IntTuple : public by_argument::Found {
 public:
  static constexpr int max_depth = 16;
  static constexpr int max_leaves = 256;

  /// The empty tuple.
  IntTuple() = default;
  IntTuple(const detail::IntLike auto& value) : value_(value), leaf_count_(1), depth_(0) {}
  IntTuple(std::initializer_list<IntTuple> modes);
  IntTuple(std::same_as<detail::Nothing> auto) : IntTuple(wildcard()) {}
  /// A flat tuple, such as a tensor's `shape()`.
  template <detail::IntLike T>
  IntTuple(const std::vector<T>& integers)
      : IntTuple(of(std::vector<IntTuple>(integers.begin(), integers.end()))) {}
  static IntTuple of(std::vector<IntTuple> modes);
  static IntTuple of(std::span<const int64_t> integers);
  /// The coordinate `_`, which keeps a whole mode in a slice.
  static IntTuple wildcard();

  bool is_tuple() const { return depth_ > 0; }
  bool is_wildcard() const { return wildcard_; }
  /// Throws unless this is an integer.
  const Int& value() const;
  /// An integer has rank 1, and is its own mode 0.
  int rank() const { return is_tuple() ? static_cast<int>(modes_.size()) : 1; }
  std::span<const IntTuple> modes() const {
    return is_tuple() ? std::span(modes_) : std::span(this, 1);
  }
  const IntTuple& operator[](int mode) const;
  int depth() const { return depth_; }
  /// The product of the leaves. `size` throws unless it is a constant.
  Int product() const;
  int64_t size() const { return product(); }
  std::vector<Int> leaves() const;

  /// Whether the two are known to be equal.
  bool operator==(const IntTuple& other) const;

 private:
  std::vector<IntTuple> modes_;
  Int value_;
  int leaf_count_ = 0;
  int depth_ = 1;
  bool wildcard_ = false;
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
  /// Adding a multiple of this commutes with the swizzle.
  int64_t period() const { return bits_ ? int64_t{1} << (bits_ + base_ + std::abs(shift_)) : 1; }
  /// An offset stays within its aligned block of this size.
  int64_t block() const {
    return bits_ ? int64_t{1} << (bits_ + base_ + (shift_ < 0 ? -shift_ : 0)) : 1;
  }
  Int operator()(const Int& offset) const;

  bool operator==(const Swizzle&) const = default;

 private:
  int bits_ = 0, base_ = 0, shift_ = 0;
};

class KILN_API Layout : public by_argument::Found {
 public:
  struct Leaf {
    Int extent = 1;
    Int stride = 0;

    bool operator==(const Leaf& other) const {
      return is_known_equal(extent, other.extent) && is_known_equal(stride, other.stride);
    }
  };

  /// 1:0.
  Layout() = default;
  /// The two must nest alike. Constant extents are positive, and no constant stride is negative.
  Layout(IntTuple shape, IntTuple stride,
         std::source_location where = std::source_location::current());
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
  /// With each leaf replaced, from the left.
  Layout map(const std::function<Layout(const Leaf&)>& replace) const;
  int rank() const { return shape_.rank(); }
  int depth() const { return shape_.depth(); }
  /// The largest offset before any swizzle, plus one.
  Int span() const;
  /// The number of coordinates, and the span, where they are constants. The functions `size` and
  /// `cosize` also give run-time ones.
  int64_t size() const { return shape_.size(); }
  int64_t cosize() const { return span(); }

  /// The layout that sends c to `swizzle(offset + plain(c))`. CuTe writes `swizzle o offset o
  /// plain`.
  Layout swizzled(const Swizzle& swizzle, const Int& offset = 0) const;
  bool is_swizzled() const { return swizzle_.has_value(); }
  Swizzle swizzle() const { return swizzle_.value_or(Swizzle()); }
  const Int& offset() const { return offset_; }
  Layout plain() const;

  /// The offset of a coordinate, in which `_` counts as 0. An integer past its mode's size runs on
  /// along the last leaf.
  Int operator()(const IntTuple& coordinate) const;
  /// With a `_`, this gives the layout of that slice instead.
  template <class... Modes>
    requires(sizeof...(Modes) > 1)
  auto operator()(const Modes&... modes) const {
    if constexpr ((std::same_as<Modes, detail::Nothing> || ...))
      return sliced({modes...});
    else
      return (*this)(IntTuple{modes...});
  }
  /// Likewise for strides along axes: a position on each axis up to the last that they name.
  std::vector<Int> position(const IntTuple& coordinate) const;
  /// How many axes that is; 0 for a layout of offsets.
  int axis_count() const;

  /// Compares the spelling: (2,4):(1,2) is not 8:1.
  bool operator==(const Layout& other) const;

 private:
  Layout sliced(const IntTuple& coordinate) const;

  IntTuple shape_ = 1;
  IntTuple stride_ = 0;
  std::optional<Swizzle> swizzle_;
  Int offset_;
};

/// As CuTe prints them, less its marks on static integers.
KILN_API std::string to_string(const IntTuple& tuple);
KILN_API std::string to_string(const Layout& layout);
KILN_API std::string to_string(const Swizzle& swizzle);
KILN_API std::ostream& operator<<(std::ostream& stream, const IntTuple& tuple);
KILN_API std::ostream& operator<<(std::ostream& stream, const Layout& layout);

/// Reads what `to_string` writes, or any expression of `kiln layout` whose value is a layout.
KILN_API Layout parse_layout(std::string_view text);

}  // namespace kiln
