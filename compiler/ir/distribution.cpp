#include "compiler/ir/distribution.h"

#include <map>
#include <numeric>

namespace kiln::ir {

ThreadsAttr make_layout(MLIRContext* context, ArrayRef<Digit> digits, ArrayRef<int64_t> shape) {
  Digits merged;
  for (Digit digit : digits) {
    if (digit.extent == 1) continue;
    if (digit.axis == Digit::nowhere || shape[digit.axis] == 1) digit = {digit.extent};
    if (!merged.empty() && merged.back().axis == digit.axis &&
        merged.back().step * merged.back().extent == digit.step) {
      merged.back().extent *= digit.extent;
    } else {
      merged.push_back(digit);
    }
  }
  return ThreadsAttr::get(context, merged);
}

ThreadsAttr restricted(ThreadsAttr layout, ArrayRef<int64_t> shape) {
  return make_layout(layout.getContext(), layout.getDigits(), shape);
}

ThreadsAttr permuted(ThreadsAttr layout, ArrayRef<int> order) {
  Digits digits(layout.getDigits());
  for (Digit& digit : digits)
    if (digit.axis != Digit::nowhere) digit.axis = llvm::find(order, digit.axis) - order.begin();
  return ThreadsAttr::get(layout.getContext(), digits);
}

namespace {

/// Splits `extent:stride` where it crosses from one axis to the next. `axes` lists them from the
/// fastest; the last is unbounded.
bool split_over_axes(int64_t extent, int64_t stride, ArrayRef<int> axes, ArrayRef<int64_t> shape,
                     Digits& digits) {
  for (int axis : axes) {
    if (extent == 1) break;
    const int64_t size = shape[axis];
    if (axis == axes.back()) {
      digits.push_back({extent, axis, stride});
      return true;
    }
    if (stride % size == 0) {
      stride /= size;
      continue;
    }
    if (size % stride != 0) return false;
    const int64_t here = std::min(extent, size / stride);
    if (extent % here != 0 || size / stride % here != 0) return false;
    digits.push_back({here, axis, stride});
    extent /= here;
    stride = 1;
  }
  return true;
}

SmallVector<int> long_axes_from_last(ArrayRef<int64_t> shape) {
  SmallVector<int> axes;
  for (int axis = static_cast<int>(shape.size()) - 1; axis >= 0; --axis)
    if (shape[axis] > 1) axes.push_back(axis);
  return axes;
}

}  // namespace

std::optional<ThreadsAttr> reshaped(ThreadsAttr layout, ArrayRef<int64_t> from,
                                    ArrayRef<int64_t> to) {
  // Axes pair off into groups of equal size. Only a group's slowest axis may be padded.
  const SmallVector<int> sources = long_axes_from_last(from), results = long_axes_from_last(to);
  const Distribution before(layout.getDigits(), from);
  SmallVector<ArrayRef<int>> group_of(from.size());
  Point stride_in_group(from.size());
  for (size_t i = 0, j = 0; i < sources.size();) {
    const size_t first_source = i, first_result = j;
    int64_t left = 1, right = 1;
    do {
      if (left <= right) {
        stride_in_group[sources[i]] = left;
        left *= from[sources[i++]];
      } else {
        right *= to[results[j++]];
      }
    } while (left != right);
    for (size_t k = first_source; k < i; ++k) {
      if (k + 1 < i && before.is_padded(sources[k])) return std::nullopt;
      group_of[sources[k]] = ArrayRef(results).slice(first_result, j - first_result);
    }
  }
  Digits digits;
  for (const Digit& digit : layout.getDigits()) {
    if (digit.axis == Digit::nowhere) {
      digits.push_back(digit);
    } else if (!split_over_axes(digit.extent, digit.step * stride_in_group[digit.axis],
                                group_of[digit.axis], to, digits)) {
      return std::nullopt;
    }
  }
  return make_layout(layout.getContext(), digits, to);
}

ThreadsAttr blocked(MLIRContext* context, ArrayRef<int64_t> shape, ArrayRef<int> order, int64_t run,
                    int threads) {
  Digits digits;
  Point covered(shape.size(), 1);
  if (!order.empty()) covered[order.front()] = run;
  auto remaining = [&](int axis) { return ceil_div(shape[axis], covered[axis]); };
  // Each factor goes to the first axis that it pads by at most `waste`, or else to the least
  // padded.
  auto place = [&](int64_t factor, ArrayRef<int> preference, double waste) {
    int best = Digit::nowhere;
    double least = 1e9;
    for (int axis : preference) {
      const int64_t left = remaining(axis);
      const double padding = static_cast<double>(round_up(left, factor) - left) / left;
      if (left == 1 || padding >= least) continue;
      best = axis;
      least = padding;
      if (padding <= waste) break;
    }
    digits.push_back({factor, best, best == Digit::nowhere ? 0 : covered[best]});
    if (best != Digit::nowhere) covered[best] *= factor;
  };
  for (int lanes = 1; lanes < 32; lanes *= 2) place(2, order, lanes < 8 ? 0.34 : 0.15);
  // Warps take whole rows where they can, so that row reductions need no shared memory.
  const SmallVector<int> outer_first(llvm::reverse(order));
  for (int warps = threads / 32, factor = warps; warps > 1; warps /= factor) {
    auto is_prime = [](int n) { return n < 4 || (n % 2 != 0 && n % 3 != 0 && (n == 5 || n % 5)); };
    while (warps % factor != 0 || !is_prime(factor)) --factor;
    place(factor, outer_first, 0);
  }
  return make_layout(context, digits, shape);
}

std::optional<Digits> digits_of(const Layout& layout, ArrayRef<int64_t> shape) {
  const auto axes = llvm::to_vector(llvm::seq<int>(static_cast<int>(shape.size())));
  Digits digits;
  for (const auto& [extent, stride] : layout.leaves()) {
    if (stride == 0) {
      digits.push_back({extent});
    } else if (!split_over_axes(extent, stride, axes, shape, digits)) {
      return std::nullopt;
    }
  }
  return digits;
}

Layout storage_layout(StorageAttr storage) {
  std::map<int, std::vector<Layout::Leaf>> by_axis;
  for (const Digit& digit : storage.getDigits())
    by_axis[digit.axis].push_back({digit.extent, digit.step});
  std::vector<Layout> modes;
  for (const auto& [axis, leaves] : by_axis) modes.push_back(Layout::from_leaves(leaves));
  return Layout::of(modes);
}

Point point_at(ArrayRef<Digit> digits, int64_t index, int rank) {
  Point point(rank, 0);
  for (const Digit& digit : digits) {
    if (digit.axis != Digit::nowhere) point[digit.axis] += index % digit.extent * digit.step;
    index /= digit.extent;
  }
  return point;
}

Distribution::Distribution(Type tile)
    : Distribution(cast<ThreadsAttr>(cast<RankedTensorType>(tile).getEncoding()).getDigits(),
                   cast<RankedTensorType>(tile).getShape()) {}

Distribution::Distribution(ArrayRef<Digit> digits, ArrayRef<int64_t> shape) : shape_(shape) {
  int64_t place = 1;
  for (Digit digit : digits) {
    const int64_t lanes = 32 % place == 0 ? std::gcd(32 / place, digit.extent) : 1;
    if (lanes > 1 && lanes < digit.extent) {
      digits_.push_back({{lanes, digit.axis, digit.step}, place});
      digit = {digit.extent / lanes, digit.axis, digit.step * lanes};
      place *= lanes;
    }
    digits_.push_back({digit, place});
    place *= digit.extent;
  }
  for (int axis = 0; axis < rank(); ++axis) {
    SmallVector<int64_t, 8> offsets{0};
    auto repeat = [&](int64_t step, int64_t end) {
      const size_t count = offsets.size();
      for (int64_t start = step; start < end; start += step)
        for (size_t i = 0; i < count && start + offsets[i] < shape[axis]; ++i)
          offsets.push_back(start + offsets[i]);
    };
    int64_t span = 1;
    for (const Digit& digit : digits_on(axis)) {
      repeat(span, digit.step);
      span = digit.step * digit.extent;
    }
    repeat(span, shape[axis]);
    offsets_.push_back(std::move(offsets));
  }
}

SmallVector<PlacedDigit> Distribution::digits_on(int axis) const {
  auto found = llvm::filter_to_vector(digits_, [&](const Digit& d) { return d.axis == axis; });
  llvm::stable_sort(found, [](const Digit& a, const Digit& b) { return a.step < b.step; });
  return {found.begin(), found.end()};
}

int64_t Distribution::register_count() const { return register_stride(-1); }

int64_t Distribution::register_stride(int axis) const {
  int64_t stride = 1;
  for (int inner = axis + 1; inner < rank(); ++inner) stride *= std::ssize(offsets_[inner]);
  return stride;
}

Point Distribution::offset_of(int64_t reg) const {
  Point offset(rank());
  for (int axis = rank() - 1; axis >= 0; --axis) {
    offset[axis] = offsets_[axis][reg % std::ssize(offsets_[axis])];
    reg /= std::ssize(offsets_[axis]);
  }
  return offset;
}

std::optional<int64_t> Distribution::register_at(ArrayRef<int64_t> offset) const {
  int64_t reg = 0;
  for (auto [along, wanted] : llvm::zip_equal(offsets_, offset)) {
    const auto* found = llvm::lower_bound(along, wanted);
    if (found == along.end() || *found != wanted) return std::nullopt;
    reg = reg * std::ssize(along) + (found - along.begin());
  }
  return reg;
}

Point Distribution::first_of(int64_t thread) const {
  return point_at(Digits(digits_.begin(), digits_.end()), thread, rank());
}

int64_t Distribution::last_first(int axis) const {
  int64_t last = 0;
  for (const Digit& digit : digits_)
    if (digit.axis == axis) last += (digit.extent - 1) * digit.step;
  return last;
}

int64_t Distribution::first_multiple(int axis) const {
  int64_t multiple = 0;
  for (const Digit& digit : digits_)
    if (digit.axis == axis) multiple = std::gcd(multiple, digit.step);
  return multiple;
}

bool Distribution::is_padded(int axis) const {
  return last_first(axis) + offsets_[axis].back() >= shape_[axis];
}

bool Distribution::has_replicas() const { return !digits_on(Digit::nowhere).empty(); }

int64_t Distribution::run(int axis, int64_t limit) const {
  const int64_t common = std::gcd(first_multiple(axis), shape_[axis]);
  return std::min(limit, common & -common);
}

}  // namespace kiln::ir
