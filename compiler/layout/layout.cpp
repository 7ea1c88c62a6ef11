#include "compiler/layout/layout.h"

#include <algorithm>
#include <ostream>

#include "compiler/layout/checked.h"

namespace kiln {
namespace {

using detail::checked_add;
using detail::checked_mul;

void append_leaves(const IntTuple& tuple, std::vector<int64_t>& leaves) {
  if (!tuple.is_tuple()) return leaves.push_back(tuple.value());
  for (const IntTuple& mode : tuple.modes()) append_leaves(mode, leaves);
}

bool congruent(const IntTuple& a, const IntTuple& b) {
  if (a.is_tuple() != b.is_tuple()) return false;
  return !a.is_tuple() || std::ranges::equal(a.modes(), b.modes(), congruent);
}

IntTuple compact_strides(const IntTuple& shape, bool leftmost_first, int64_t& next) {
  if (!shape.is_tuple()) {
    const int64_t stride = next;
    next = checked_mul(next, shape.value());
    return shape.value() == 1 ? 0 : stride;
  }
  std::vector<IntTuple> strides(shape.rank());
  for (int i = 0; i < shape.rank(); ++i) {
    const int mode = leftmost_first ? i : shape.rank() - 1 - i;
    strides[mode] = compact_strides(shape[mode], leftmost_first, next);
  }
  return IntTuple::of(std::move(strides));
}

int64_t offset_of(const IntTuple& coordinate, const IntTuple& shape, const IntTuple& stride) {
  int64_t offset = 0;
  if (coordinate.is_tuple()) {
    if (!shape.is_tuple() || shape.rank() != coordinate.rank())
      throw Error("coordinate " + to_string(coordinate) + " does not match shape " +
                  to_string(shape));
    for (int i = 0; i < shape.rank(); ++i)
      offset = checked_add(offset, offset_of(coordinate[i], shape[i], stride[i]));
    return offset;
  }
  int64_t index = coordinate.value();
  if (index < 0) throw Error("coordinate " + std::to_string(index) + " is negative");
  if (!shape.is_tuple()) return checked_mul(index, stride.value());
  for (int i = 0; i < shape.rank(); ++i) {
    const int64_t extent = shape[i].size();
    const int64_t digit = i + 1 < shape.rank() ? index % extent : index;
    offset = checked_add(offset, offset_of(digit, shape[i], stride[i]));
    index /= extent;
  }
  return offset;
}

}  // namespace

IntTuple IntTuple::of(std::vector<IntTuple> modes) {
  IntTuple tuple;
  for (const IntTuple& mode : modes) {
    tuple.depth_ = std::max(tuple.depth_, mode.depth_ + 1);
    tuple.leaf_count_ += std::max(mode.leaf_count_, 1);
    if (tuple.leaf_count_ > max_leaves)
      throw Error("a tuple has more than " + std::to_string(max_leaves) + " integers");
  }
  if (tuple.depth_ > max_depth)
    throw Error("a tuple nests more than " + std::to_string(max_depth) + " deep");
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

int64_t IntTuple::value() const {
  if (is_tuple() || wildcard_) throw Error("expected an integer, not " + to_string(*this));
  return value_;
}

const IntTuple& IntTuple::operator[](int mode) const {
  if (mode < 0 || mode >= rank())
    throw Error(to_string(*this) + " has no mode " + std::to_string(mode));
  return modes()[mode];
}

int64_t IntTuple::size() const {
  if (!is_tuple()) return value();
  int64_t product = 1;
  for (const IntTuple& mode : modes_) product = checked_mul(product, mode.size());
  return product;
}

std::vector<int64_t> IntTuple::leaves() const {
  std::vector<int64_t> result;
  result.reserve(leaf_count_);
  append_leaves(*this, result);
  return result;
}

bool IntTuple::operator==(const IntTuple& other) const = default;

Layout::Layout(IntTuple shape, IntTuple stride)
    : shape_(std::move(shape)), stride_(std::move(stride)) {
  if (!congruent(shape_, stride_))
    throw Error("the shape and stride of " + to_string(*this) + " do not nest alike");
  for (const auto [extent, step] : leaves()) {
    if (extent < 1) throw Error(to_string(*this) + " has an extent below 1");
    if (step < 0) throw Error(to_string(*this) + " has a negative stride");
    size_ = checked_mul(size_, extent);
    cosize_ = checked_add(cosize_, checked_mul(extent - 1, step));
  }
}

Layout Layout::column_major(const IntTuple& shape) {
  int64_t next = 1;
  return {shape, compact_strides(shape, true, next)};
}

Layout Layout::row_major(const IntTuple& shape) {
  int64_t next = 1;
  return {shape, compact_strides(shape, false, next)};
}

Layout Layout::of(const std::vector<Layout>& modes) {
  std::vector<IntTuple> shapes, strides;
  for (const Layout& mode : modes) {
    shapes.push_back(mode.shape_);
    strides.push_back(mode.stride_);
  }
  return {IntTuple::of(std::move(shapes)), IntTuple::of(std::move(strides))};
}

Layout Layout::from_leaves(std::span<const Leaf> leaves) {
  if (leaves.empty()) return {};
  if (leaves.size() == 1) return {leaves[0].extent, leaves[0].stride};
  std::vector<IntTuple> extents, strides;
  for (const auto [extent, stride] : leaves) {
    extents.emplace_back(extent);
    strides.emplace_back(stride);
  }
  return {IntTuple::of(std::move(extents)), IntTuple::of(std::move(strides))};
}

Layout Layout::mode(int index) const { return {shape_[index], stride_[index]}; }

std::vector<Layout> Layout::modes() const {
  std::vector<Layout> result;
  for (int i = 0; i < rank(); ++i) result.push_back(mode(i));
  return result;
}

std::vector<Layout::Leaf> Layout::leaves() const {
  const std::vector<int64_t> extents = shape_.leaves(), strides = stride_.leaves();
  std::vector<Leaf> result(extents.size());
  for (size_t i = 0; i < result.size(); ++i) result[i] = {extents[i], strides[i]};
  return result;
}

int64_t Layout::operator()(const IntTuple& coordinate) const {
  return offset_of(coordinate, shape_, stride_);
}

Swizzle::Swizzle(int64_t bits, int64_t base, int64_t shift) {
  constexpr int64_t width = 62;
  const auto refuse = [&](const std::string& cause) {
    throw Error("swizzle(" + std::to_string(bits) + "," + std::to_string(base) + "," +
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

std::string to_string(const IntTuple& tuple) {
  if (tuple.is_wildcard()) return "_";
  if (!tuple.is_tuple()) return std::to_string(tuple.value());
  std::string text = "(";
  for (const IntTuple& mode : tuple.modes()) text += (text.size() > 1 ? "," : "") + to_string(mode);
  return text + ")";
}

std::string to_string(const Layout& layout) {
  return to_string(layout.shape()) + ":" + to_string(layout.stride());
}

std::string to_string(const Swizzle& swizzle) {
  return "Sw<" + std::to_string(swizzle.bits()) + "," + std::to_string(swizzle.base()) + "," +
         std::to_string(swizzle.shift()) + ">";
}

std::string to_string(const SwizzledLayout& layout) {
  return to_string(layout.swizzle) + " o 0 o " + to_string(layout.layout);
}

std::ostream& operator<<(std::ostream& stream, const IntTuple& tuple) {
  return stream << to_string(tuple);
}

std::ostream& operator<<(std::ostream& stream, const Layout& layout) {
  return stream << to_string(layout);
}

}  // namespace kiln
