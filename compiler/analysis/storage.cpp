#include "compiler/analysis/storage.h"

#include <numeric>

namespace kiln::ir {

Storage::Storage(StorageAttr storage, int element_bytes)
    : digits_(storage.getDigits()), swizzle_(storage.getSwizzle()), element_bytes_(element_bytes) {}

Storage::Storage(AllocOp alloc)
    : Storage(alloc.getStorageAttr(), bytes_of(alloc.getType().getElement())) {}

Digits Storage::digits_on(int axis) const {
  return Digits(llvm::make_filter_range(digits_, [&](const Digit& d) { return d.axis == axis; }));
}

int Storage::inner_axis() const {
  for (const Digit& digit : digits_)
    if (digit.step == 1 && digit.extent > 1 && digits_on(digit.axis).front() == digit)
      return digit.axis;
  return -1;
}

int64_t Storage::inner_extent() const {
  return inner_axis() < 0 ? 1 : digits_on(inner_axis()).front().extent;
}

int64_t Storage::offset(int axis, int64_t coordinate) const {
  const Digits digits = digits_on(axis);
  int64_t elements = 0;
  for (const Digit& digit : digits) {
    elements += (&digit == &digits.back() ? coordinate : coordinate % digit.extent) * digit.step;
    coordinate /= digit.extent;
  }
  return elements * element_bytes_;
}

int64_t Storage::swizzled(int64_t offset) const {
  return swizzle_ ? offset ^ ((offset >> 3) & (swizzle_ - 16)) : offset;
}

int64_t Storage::period(int axis) const {
  const Digits digits = digits_on(axis);
  if (digits.empty()) return 1;
  int64_t span = 1;
  for (const Digit& digit : ArrayRef(digits).drop_back()) span *= digit.extent;
  const int64_t pattern = swizzle_ ? 8 * swizzle_ : 1;
  return span * pattern / std::gcd(pattern, digits.back().step * element_bytes_);
}

int64_t Storage::bytes() const {
  int64_t last = 0;
  for (const Digit& digit : digits_) last += (digit.extent - 1) * digit.step;
  return round_up((last + 1) * element_bytes_, std::max(swizzle_, 16));
}

namespace {

/// The most elements, up to 16 bytes, that are neighbours and aligned wherever a run may start.
int64_t aligned_run(const Access& access, const Storage& storage) {
  const int inner = storage.inner_axis();
  int64_t run = std::gcd<int64_t>(16 / access.bytes, known_multiple(access.origin[inner]));
  for (int axis = 0; axis < access.root_rank(); ++axis) {
    const Digits digits = storage.digits_on(axis);
    for (const Digit& digit : digits) {
      if (digit.extent == 1) continue;
      if (axis != inner || &digit != digits.begin())
        run = std::gcd(run, digit.step);
      else if (digits.size() > 1)
        run = std::gcd(run, digit.extent);
    }
  }
  return run;
}

}  // namespace

SharedPlan plan_shared_access(const Access& access, const Distribution& tile,
                              const Storage& storage, bool matrices) {
  const int axis = storage.inner_axis() < 0 ? -1 : access.axis_along(storage.inner_axis());
  if (axis < 0 || !access.is_regular_along(axis)) return {};
  const int64_t contiguous = aligned_run(access, storage);
  const SharedPlan vector{SharedPlan::Kind::vector, axis, tile.run(axis, contiguous)};

  WindowOp window = access.window;
  if (!matrices || vector.run * access.bytes > 4 || contiguous * access.bytes < 16 ||
      !access.indices.empty() || access.mask || window.getPeer() ||
      llvm::any_of(llvm::seq(tile.rank()), [&](int a) { return tile.is_padded(a); }))
    return vector;
  // A matrix row is the 16 bytes that four neighbouring lanes hold, or transposed, the two bytes
  // of every fourth lane. Each lane's place must be the sum of what those two parts contribute.
  auto lanes_step = [&](int64_t lanes, int64_t count, int along, int64_t step) {
    for (int64_t lane = 0; lane < 32; ++lane) {
      const int64_t digit = lane / lanes % count;
      Point expected = tile.first_of(lane - digit * lanes);
      expected[along] += digit * step;
      if (tile.first_of(lane) != expected) return false;
    }
    return true;
  };
  if (!llvm::all_of(tile.digits(),
                    [](const PlacedDigit& d) { return d.within_warp() || d.place % 32 == 0; }))
    return vector;
  if (vector.run * access.bytes == 4 && lanes_step(1, 4, axis, vector.run))
    return {SharedPlan::Kind::matrix, axis, vector.run};
  if (access.bytes == 2 && lanes_step(4, 8, axis, 1))
    for (int other = 0; other < tile.rank(); ++other)
      if (other != axis && access.axes[other] >= 0 && tile.run(other, 2) == 2 &&
          lanes_step(1, 4, other, 2))
        return {SharedPlan::Kind::transposed_matrix, other, 2};
  return vector;
}

int64_t bank_cost(const Access& access, const Distribution& tile, const Storage& storage,
                  const SharedPlan& plan) {
  const bool matrix = plan.kind != SharedPlan::Kind::vector;
  const int64_t width = matrix ? 16 : std::max<int64_t>(4, plan.run * access.bytes);
  // The hardware serves as many lanes at a time as ask for 128 bytes; a matrix is one such group.
  const int64_t group = 128 / width;
  int64_t turns = 0;
  for (int64_t first = 0; first < (matrix ? 8 : 32); first += group) {
    std::array<llvm::SmallSetVector<int64_t, 4>, 32> words;
    for (int64_t lane = first; lane < first + group; ++lane) {
      Point point = tile.first_of(plan.kind == SharedPlan::Kind::matrix ? 4 * lane
                                  : matrix                              ? 0
                                                                        : lane);
      if (plan.kind == SharedPlan::Kind::transposed_matrix) point[plan.axis] += lane;
      int64_t offset = 0;
      for (auto [root_axis, coordinate] : llvm::zip_equal(access.axes, point))
        if (root_axis >= 0) offset += storage.offset(root_axis, coordinate);
      const int64_t word = storage.swizzled(offset) / 4;
      words[word % 32].insert(word);
    }
    turns += static_cast<int64_t>(
        llvm::max_element(words, [](auto& a, auto& b) { return a.size() < b.size(); })->size());
  }
  // Issuing an instruction costs something too, which favours wide ones among equals.
  return (4 * turns + (matrix ? 0 : 1)) * (tile.register_count() / plan.run);
}

}  // namespace kiln::ir
