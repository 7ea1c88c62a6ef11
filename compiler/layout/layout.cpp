#include "compiler/layout/layout.h"

#include <algorithm>
#include <ostream>
#include <utility>

namespace kiln {
namespace {

using Leaf = Layout::Leaf;

bool congruent(const IntTuple& a, const IntTuple& b) {
  if (a.is_tuple() != b.is_tuple()) return false;
  return !a.is_tuple() || std::ranges::equal(a.modes(), b.modes(), congruent);
}

template <class Visit>
void for_each_leaf(const IntTuple& shape, const IntTuple& stride, const Visit& visit) {
  if (!shape.is_tuple()) return visit(shape.value(), stride.value());
  for (int i = 0; i < shape.rank(); ++i) for_each_leaf(shape[i], stride[i], visit);
}

IntTuple compact_strides(const IntTuple& shape, bool leftmost_first, Int& next) {
  if (!shape.is_tuple()) {
    const Int stride = std::exchange(next, next * shape.value());
    return shape.value().is(1) ? Int(0) : stride;
  }
  std::vector<IntTuple> strides(shape.rank());
  for (int i = 0; i < shape.rank(); ++i) {
    const int mode = leftmost_first ? i : shape.rank() - 1 - i;
    strides[mode] = compact_strides(shape[mode], leftmost_first, next);
  }
  return IntTuple::of(std::move(strides));
}

/// Passes `add` each digit of the coordinate, times its stride.
template <class Add>
void add_terms(const IntTuple& coordinate, const IntTuple& shape, const IntTuple& stride,
               const Add& add) {
  if (coordinate.is_wildcard()) return;
  if (coordinate.is_tuple()) {
    if (!shape.is_tuple() || shape.rank() != coordinate.rank())
      throw LayoutError("coordinate " + to_string(coordinate) + " does not match shape " +
                        to_string(shape));
    for (int i = 0; i < shape.rank(); ++i) add_terms(coordinate[i], shape[i], stride[i], add);
    return;
  }
  Int index = coordinate.value();
  if (index.is_constant() && index < 0)
    throw LayoutError("coordinate " + to_string(index) + " is negative");
  if (!shape.is_tuple()) return add(index * stride.value());
  for (int i = 0; i + 1 < shape.rank(); ++i) {
    const Int extent = detail::radix(shape[i].product());
    add_terms(index % extent, shape[i], stride[i], add);
    index = index / extent;
  }
  if (shape.rank() > 0) add_terms(index, shape.modes().back(), stride.modes().back(), add);
}

}  // namespace

IntTuple::IntTuple(std::initializer_list<IntTuple> modes)
    : IntTuple(of(std::vector<IntTuple>(modes))) {}

IntTuple IntTuple::of(std::vector<IntTuple> modes) {
  IntTuple tuple;
  for (const IntTuple& mode : modes) {
    tuple.depth_ = std::max(tuple.depth_, mode.depth_ + 1);
    tuple.leaf_count_ += std::max(mode.leaf_count_, 1);
    if (tuple.leaf_count_ > max_leaves)
      throw LayoutError("a tuple has more than " + std::to_string(max_leaves) + " integers");
  }
  if (tuple.depth_ > max_depth)
    throw LayoutError("a tuple nests more than " + std::to_string(max_depth) + " deep");
  tuple.modes_ = std::move(modes);
  return tuple;
}

IntTuple IntTuple::of(std::span<const int64_t> integers) {
  return of(std::vector<IntTuple>(integers.begin(), integers.end()));
}

IntTuple IntTuple::wildcard() {
  IntTuple tuple = 0;
  tuple.wildcard_ = true;
  return tuple;
}

const Int& IntTuple::value() const {
  if (is_tuple() || wildcard_) throw LayoutError("expected an integer, not " + to_string(*this));
  return value_;
}

const IntTuple& IntTuple::operator[](int mode) const {
  if (mode < 0 || mode >= rank())
    throw LayoutError(to_string(*this) + " has no mode " + std::to_string(mode));
  return modes()[mode];
}

Int IntTuple::product() const {
  if (!is_tuple()) return value();
  Int result = 1;
  for (const IntTuple& mode : modes_) result = result * mode.product();
  return result;
}

std::vector<Int> IntTuple::leaves() const {
  std::vector<Int> result;
  for_each_leaf(*this, *this, [&](const Int& leaf, const Int&) { result.push_back(leaf); });
  return result;
}

bool IntTuple::operator==(const IntTuple& other) const {
  return depth_ == other.depth_ && wildcard_ == other.wildcard_ &&
         is_known_equal(value_, other.value_) && modes_ == other.modes_;
}

Swizzle::Swizzle(int64_t bits, int64_t base, int64_t shift) {
  constexpr int64_t width = 62;
  const auto refuse = [&](const std::string& cause) {
    throw LayoutError("swizzle(" + std::to_string(bits) + "," + std::to_string(base) + "," +
                      std::to_string(shift) + "): " + cause);
  };
  if (bits < 0 || base < 0) refuse("the bit count and the base cannot be negative");
  if (bits > width || base > width || shift > width || shift < -width ||
      bits + base + std::abs(shift) > width)
    refuse("it reaches past bit 62");
  if (std::abs(shift) < bits) refuse("the two fields overlap; shift by at least the bit count");
  bits_ = static_cast<int>(bits);
  base_ = static_cast<int>(base);
  shift_ = static_cast<int>(shift);
}

Int Swizzle::operator()(const Int& offset) const {
  if (bits_ == 0) return offset;
  const int64_t mask = ((int64_t{1} << bits_) - 1) << (base_ + std::max(shift_, 0)),
                distance = int64_t{1} << std::abs(shift_);
  const Int source = offset & mask;
  return offset ^ (shift_ > 0 ? source / distance : source * distance);
}

Layout::Layout(IntTuple shape, IntTuple stride, std::source_location where)
    : shape_(std::move(shape)), stride_(std::move(stride)) {
  if (!congruent(shape_, stride_))
    throw LayoutError("the shape and stride of " + to_string(*this) + " do not nest alike", where);
  // Only to refuse an overflow now, and not at each use.
  Int size = 1, span = 1;
  for_each_leaf(shape_, stride_, [&](const Int& extent, const Int& step) {
    if (extent.axis() != Int::no_axis)
      throw LayoutError(to_string(*this) + " has an extent with an axis", where);
    if (extent.is_constant() && extent < 1)
      throw LayoutError(to_string(*this) + " has an extent below 1", where);
    if (step.is_constant() && step < 0)
      throw LayoutError(to_string(*this) + " has a negative stride", where);
    if (extent.is_constant()) size = size * extent;
    if (extent.is_constant() && step.is_constant()) span = span + (extent - 1) * step.value();
  });
}

Layout Layout::column_major(const IntTuple& shape) {
  Int next = 1;
  return {shape, compact_strides(shape, true, next)};
}

Layout Layout::row_major(const IntTuple& shape) {
  Int next = 1;
  return {shape, compact_strides(shape, false, next)};
}

Layout Layout::of(const std::vector<Layout>& modes) {
  std::vector<IntTuple> shapes, strides;
  for (const Layout& mode : modes) {
    if (mode.is_swizzled())
      throw LayoutError(to_string(mode) + " is swizzled, so it cannot be a mode of a layout");
    shapes.push_back(mode.shape_);
    strides.push_back(mode.stride_);
  }
  return {IntTuple::of(std::move(shapes)), IntTuple::of(std::move(strides))};
}

Layout Layout::from_leaves(std::span<const Leaf> leaves) {
  if (leaves.empty()) return {};
  if (leaves.size() == 1) return {leaves[0].extent, leaves[0].stride};
  std::vector<IntTuple> extents, strides;
  for (const auto& [extent, stride] : leaves) {
    extents.emplace_back(extent);
    strides.emplace_back(stride);
  }
  return {IntTuple::of(std::move(extents)), IntTuple::of(std::move(strides))};
}

Layout Layout::mode(int index) const {
  Layout part;
  part.shape_ = shape_[index];
  part.stride_ = stride_[index];
  return swizzle_ ? part.swizzled(*swizzle_, offset_) : part;
}

std::vector<Layout> Layout::modes() const {
  std::vector<Layout> result;
  for (int i = 0; i < rank(); ++i) result.push_back(mode(i));
  return result;
}

std::vector<Leaf> Layout::leaves() const {
  std::vector<Leaf> result;
  for_each_leaf(shape_, stride_,
                [&](const Int& extent, const Int& step) { result.push_back({extent, step}); });
  return result;
}

Layout Layout::map(const std::function<Layout(const Leaf&)>& replace) const {
  if (swizzle_) return plain().map(replace).swizzled(*swizzle_, offset_);
  if (depth() == 0) return replace({shape_.value(), stride_.value()});
  std::vector<Layout> parts = modes();
  for (Layout& part : parts) part = part.map(replace);
  return of(parts);
}

Int Layout::span() const {
  Int end = offset_ + 1;
  for (const auto& [extent, step] : leaves()) end = end + (extent - 1) * step;
  return end;
}

Layout Layout::swizzled(const Swizzle& swizzle, const Int& offset) const {
  if (swizzle_) throw LayoutError(to_string(*this) + " is swizzled already");
  if (offset.axis() != Int::no_axis || (offset.is_constant() && offset < 0))
    throw LayoutError("a swizzle cannot start at offset " + to_string(offset));
  Layout result = *this;
  result.swizzle_ = swizzle;
  result.offset_ = offset;
  return result;
}

Layout Layout::plain() const {
  Layout result = *this;
  result.swizzle_.reset();
  result.offset_ = 0;
  return result;
}

Int Layout::operator()(const IntTuple& coordinate) const {
  Int sum = offset_;
  add_terms(coordinate, shape_, stride_, [&](const Int& term) { sum = sum + term; });
  return swizzle()(sum);
}

std::vector<Int> Layout::position(const IntTuple& coordinate) const {
  std::vector<Int> sums(axis_count());
  add_terms(coordinate, shape_, stride_, [&](const Int& term) {
    if (term.is(0)) return;
    if (term.axis() == Int::no_axis)
      throw LayoutError("some strides of " + to_string(*this) + " have no axis");
    sums[term.axis()] = sums[term.axis()] + term.along(Int::no_axis);
  });
  for (Int& sum : sums) sum = swizzle()(offset_ + sum);
  return sums;
}

int Layout::axis_count() const {
  int count = 0;
  for_each_leaf(shape_, stride_,
                [&](const Int&, const Int& step) { count = std::max(count, step.axis() + 1); });
  return count;
}

bool Layout::operator==(const Layout& other) const {
  return shape_ == other.shape_ && stride_ == other.stride_ && swizzle_ == other.swizzle_ &&
         is_known_equal(offset_, other.offset_);
}

std::string to_string(const IntTuple& tuple) {
  if (tuple.is_wildcard()) return "_";
  if (!tuple.is_tuple()) return to_string(tuple.value());
  std::string text = "(";
  for (const IntTuple& mode : tuple.modes()) text += (text.size() > 1 ? "," : "") + to_string(mode);
  return text + ")";
}

std::string to_string(const Layout& layout) {
  std::string text = to_string(layout.shape()) + ":" + to_string(layout.stride());
  if (!layout.is_swizzled()) return text;
  return to_string(layout.swizzle()) + " o " + to_string(layout.offset()) + " o " + text;
}

std::string to_string(const Swizzle& swizzle) {
  return "Sw<" + std::to_string(swizzle.bits()) + "," + std::to_string(swizzle.base()) + "," +
         std::to_string(swizzle.shift()) + ">";
}

std::ostream& operator<<(std::ostream& stream, const IntTuple& tuple) {
  return stream << to_string(tuple);
}

std::ostream& operator<<(std::ostream& stream, const Layout& layout) {
  return stream << to_string(layout);
}

}  // namespace kiln
