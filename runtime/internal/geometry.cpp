#include "runtime/internal/geometry.h"

#include <algorithm>
#include <array>
#include <cstdlib>

namespace kiln::detail {
namespace {

constexpr int64_t size_limit = int64_t{1} << 58;
constexpr int64_t small_limit = (int64_t{1} << 31) - (int64_t{1} << 24);

bool other_strides_aligned(const TensorView& tensor, int unit_axis) {
  const int64_t size = size_of(tensor.dtype);
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const int64_t stride = tensor.strides[axis];
    if (axis != unit_axis && (stride < 0 || (stride % 16) * size % 16 != 0)) return false;
  }
  return true;
}

bool extent_aligned(const TensorView& tensor, int axis) {
  return axis >= 0 && (tensor.shape[axis] % 16) * size_of(tensor.dtype) % 16 == 0;
}

/// Decides whether a sum of terms step * x, each with 0 <= x <= most, can equal a given number.
class BoundedSum {
 public:
  void add(int64_t step, int64_t most) {
    if (step == 0 || most == 0) return;
    int at = 0;
    while (at < count_ && terms_[at].step > step) ++at;
    if (at == count_ || terms_[at].step != step) {
      std::copy_backward(terms_.data() + at, terms_.data() + count_, terms_.data() + count_ + 1);
      terms_[at] = {step, 0};
      ++count_;
    }
    terms_[at].most += most;
    total_ += step * most;
  }

  bool may_equal(int64_t target) { return search(0, target, total_); }

 private:
  struct Term {
    int64_t step, most;
  };

  // Largest steps first: what the smaller ones can add then leaves few values to try.
  bool search(int index, int64_t target, int64_t reach) {
    if (target < 0 || target > reach) return false;
    if (index == count_) return true;
    const auto [step, most] = terms_[index];
    const int64_t rest = reach - step * most;
    for (int64_t x = std::min(most, target / step); x >= 0 && target - x * step <= rest; --x) {
      if (--budget_ < 0 || search(index + 1, target - x * step, rest)) return true;
    }
    return false;
  }

  std::array<Term, 2 * max_rank + 1> terms_{};
  int count_ = 0;
  int64_t total_ = 0;
  int budget_ = 1 << 20;
};

bool strides_nest_in_order(const TensorView& tensor) {
  int64_t reach = 0;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] == 1) continue;
    if (tensor.strides[axis] <= reach) return false;
    reach += tensor.strides[axis] * (tensor.shape[axis] - 1);
  }
  return true;
}

}  // namespace

Geometry canonicalize(TensorView& tensor) {
  Geometry geometry{};
  bool empty = false, overflow = false;
  int64_t count = 1, longest = 0, below = 0, above = 0;
  int last_unit_stride = -1, last_unit_extent = -1;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const int64_t extent = tensor.shape[axis];
    if (extent < 0) return geometry;
    empty |= extent == 0;
    longest = std::max(longest, extent);
    if (extent == 1) {
      tensor.strides[axis] = 0;
      last_unit_extent = axis;
    }
    if (tensor.strides[axis] == 1) last_unit_stride = axis;
    int64_t reach = 0;
    overflow |= __builtin_mul_overflow(count, extent, &count);
    overflow |= __builtin_mul_overflow(tensor.strides[axis], extent - 1, &reach);
    int64_t& side = reach < 0 ? below : above;
    overflow |= __builtin_add_overflow(side, reach, &side);
  }

  TensorClass& layout = geometry.layout;
  if (empty) {
    tensor.data = nullptr;
    tensor.strides = {};
    layout.unit_axis = tensor.rank - 1;
    tensor.strides[layout.unit_axis] = tensor.shape[layout.unit_axis] == 1 ? 0 : 1;
    layout.small = longest < small_limit;
  } else {
    const int64_t size = size_of(tensor.dtype);
    constexpr int64_t offset_limit = size_limit / 8;
    if (overflow || count >= size_limit || above >= offset_limit || below <= -offset_limit) {
      return geometry;
    }
    const auto address = reinterpret_cast<uintptr_t>(tensor.data);
    geometry.footprint = {address + below * size, address + (above + 1) * size};
    layout.unit_axis = last_unit_stride >= 0 ? last_unit_stride : last_unit_extent;
    layout.small = std::max({count, above, -below}) < small_limit;
  }
  layout.aligned_base = reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0;
  layout.aligned_strides = other_strides_aligned(tensor, layout.unit_axis);
  layout.aligned_extent = extent_aligned(tensor, layout.unit_axis);
  geometry.valid = true;
  return geometry;
}

bool satisfies(const TensorView& tensor, const Geometry& geometry, const TensorClass& assumed) {
  if (assumed.aligned_base && !geometry.layout.aligned_base) return false;
  if (assumed.small && !geometry.layout.small) return false;
  const int axis = assumed.unit_axis;
  if (assumed.aligned_extent && !extent_aligned(tensor, axis)) return false;
  if (geometry.footprint.empty()) return true;
  if (axis >= 0 && tensor.strides[axis] != 1 && tensor.shape[axis] != 1) return false;
  return !assumed.aligned_strides || other_strides_aligned(tensor, axis);
}

bool overlaps_itself(const TensorView& tensor) {
  if (strides_nest_in_order(tensor)) return false;
  // Two coordinates meet if their difference d, which is not zero, has sum(stride * d) == 0. Let
  // `first` be its first axis that is not zero; by symmetry d is positive there.
  for (int first = 0; first < tensor.rank; ++first) {
    if (tensor.shape[first] == 1) continue;
    const int64_t step = std::abs(tensor.strides[first]);
    BoundedSum sum;
    sum.add(step, tensor.shape[first] - 2);
    int64_t target = -step;
    for (int axis = first + 1; axis < tensor.rank; ++axis) {
      sum.add(std::abs(tensor.strides[axis]), 2 * (tensor.shape[axis] - 1));
      target += std::abs(tensor.strides[axis]) * (tensor.shape[axis] - 1);
    }
    if (sum.may_equal(target)) return true;
  }
  return false;
}

bool overlap(const TensorView& a, Footprint in_a, const TensorView& b, Footprint in_b) {
  if (in_a.end <= in_b.begin || in_b.end <= in_a.begin || in_a.empty() || in_b.empty()) {
    return false;
  }
  // A shared byte's distances from a's first byte and to b's last add up to a known total.
  BoundedSum sum;
  for (const TensorView* tensor : {&a, &b}) {
    const int64_t size = size_of(tensor->dtype);
    sum.add(1, size - 1);
    for (int axis = 0; axis < tensor->rank; ++axis) {
      sum.add(std::abs(tensor->strides[axis]) * size, tensor->shape[axis] - 1);
    }
  }
  return sum.may_equal(static_cast<int64_t>(in_b.end - 1 - in_a.begin));
}

bool same_view(const TensorView& a, const TensorView& b) {
  return a.data == b.data && size_of(a.dtype) == size_of(b.dtype) && a.rank == b.rank &&
         std::equal(a.shape.begin(), a.shape.begin() + a.rank, b.shape.begin()) &&
         std::equal(a.strides.begin(), a.strides.begin() + a.rank, b.strides.begin());
}

}  // namespace kiln::detail
