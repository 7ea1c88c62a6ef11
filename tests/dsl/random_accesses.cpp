// The random programs' loads, stores and atomics.

#include <fmt/format.h>

#include "tests/dsl/random_program.h"

namespace kiln::test {

/// A tile's worth of a tensor. Its axes are the tensor's last, which may be swapped first.
struct RandomProgram::Window {
  Tensor view(const Traced& t) const {
    Tensor whole = swapped ? t.tensors[tensor].transpose() : t.tensors[tensor];
    if (sliced >= 0) whole = whole.slice(sliced, t[begin], t[count]);
    Values places;
    for (const int id : origin) places.push_back(t[id]);
    if (indexed) return elements(whole, places);
    if (from_zero) places[0] = maximum(places[0], 0);
    return whole.window(shape, places);
  }

  /// Where element `i` is in the tensor, unless it is masked or outside.
  std::optional<Index> place(const Hosted& h, const Index& i) const {
    Index at;
    for (const int id : origin) at.push_back(static_cast<int64_t>(h[id].at(i)));
    if (from_zero) at[0] = std::max<int64_t>(at[0], 0);
    for (size_t k = 0; k < i.size() && !indexed; ++k) at[at.size() - i.size() + k] += i[k];
    if (sliced >= 0) {
      if (at[sliced] < 0 || at[sliced] >= h.scalar(count)) return std::nullopt;
      at[sliced] += h.scalar(begin);
    }
    if (swapped) std::swap(at.rbegin()[0], at.rbegin()[1]);
    const bool wanted = h.tensors[tensor].contains(at) && (mask < 0 || h[mask].at(i) != 0);
    return wanted ? std::optional(at) : std::nullopt;
  }

  Value mask_of(const Traced& t) const { return mask < 0 ? Value() : t[mask]; }

  std::string describe() const {
    std::string words = " tensor " + std::to_string(tensor) + (swapped ? " swapped" : "") +
                        (indexed ? " elements" : " from");
    for (const int id : origin) words += " " + std::to_string(id);
    if (sliced >= 0)
      words += fmt::format(" slice {} {} {}{}", sliced, begin, count, from_zero ? " from 0" : "");
    return words + " mask " + std::to_string(mask);
  }

  int tensor = 0, mask = -1;
  int sliced = -1, begin = 0, count = 0;  ///< An axis, and the values that bound it.
  bool swapped = false, indexed = false;
  bool from_zero = false;  ///< The first origin is raised to 0.
  Shape shape;
  std::vector<int> origin;
};

RandomProgram::Window RandomProgram::any_window(const Shape& shape, bool distinct) {
  const int rank = static_cast<int>(shape.size());
  Window window{.indexed = rank > 3 || (!distinct && rank > 0 && chance(15)), .shape = shape};
  window.tensor = static_cast<int>(between(window.indexed || rank < 2 ? 0 : 2 * rank - 3, 3));
  Shape extents = tensors[window.tensor].shape;
  window.swapped = extents.size() > 1 && chance(25);
  if (window.swapped) std::swap(extents.rbegin()[0], extents.rbegin()[1]);
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    const int64_t along = rank - std::ssize(extents) + axis, extent = extents[axis];
    if (window.indexed) {
      const Slot index = axis > 0     ? broadcasting_to(shape)
                         : chance(50) ? computed(shape)
                                      : value_of(shape);
      window.origin.push_back(limited(index, -1, extent).id);
    } else {
      const int64_t slack = std::max<int64_t>(extent - (along < 0 ? 1 : shape[along]), 0);
      const bool off = along >= 0 && chance(40);
      // Scalar loads have constant places, or choosing a place would never end.
      const int64_t low = off ? -2 : rank == 0 ? between(0, slack) : 0;
      const int64_t high = off ? slack + 2 : along < 0 && rank > 0 ? slack : low;
      window.origin.push_back(small_scalar(low, high).id);
    }
  }
  if (rank > 0 && chance(15)) window.mask = condition(shape).id;
  if (rank > 0 && chance(25)) slice_of(window, extents);
  return window;
}

void RandomProgram::slice_of(Window& window, const Shape& extents) {
  window.sliced = chance(60) ? 0 : static_cast<int>(between(0, std::ssize(extents) - 1));
  const int64_t extent = extents[window.sliced];
  window.begin = (chance(60) ? small_scalar(0, 0) : small_scalar(-2, extent + 1)).id;
  window.count = (chance(30) ? limited(value_of({}), 0, chance(50) ? 0 : extent)
                             : small_scalar(-1, chance(30) ? 1 : extent + 2))
                     .id;
}

RandomProgram::Slot RandomProgram::loaded(const Shape& shape) {
  if (shape.size() > 3 && chance(70)) return computed(shape);
  const Window window = any_window(shape, false);
  const DType dtype = tensors[window.tensor].dtype;
  const int64_t padding = between(0, dtype == boolean ? 1 : 3);
  const Order order = chance(85) ? Order::weak : one_of<Order>({Order::relaxed, Order::acquire});
  return define((order == Order::weak ? "load" : "ordered load") + window.describe(),
                {0, dtype, shape, is_float(dtype) ? memory_bound : 0},
                [=](const Traced& t) {
                  return load(window.view(t),
                              {.padding = padding, .mask = window.mask_of(t), .order = order});
                },
                [=](const Hosted& h, const Index& i) -> Number {
                  const std::optional<Index> at = window.place(h, i);
                  return at ? h.tensors[window.tensor].at(*at) : padding;
                });
}

void RandomProgram::stored() {
  const Shape shape = any_value().shape;
  if (shape.size() > 3) return;  // It would need indices, and two might go to one place.
  const Window window = any_window(shape, true);
  const DType dtype = tensors[window.tensor].dtype;
  const int id = storable(shape, dtype).id;
  const Order order = chance(70) ? Order::weak : one_of<Order>({Order::relaxed, Order::release});
  text += fmt::format("{:{}}{}store {} to{}\n", "", 2 * depth_,
                      order == Order::weak ? "" : "ordered ", id, window.describe());
  const auto trace = [=](Traced& t) {
    store(window.view(t), t[id], {.mask = window.mask_of(t), .order = order});
  };
  const auto run = [=](Hosted& h) {
    for_each_index(shape, [&](const Index& i) {
      if (const std::optional<Index> at = window.place(h, i))
        h.tensors[window.tensor].at(*at) = h[id].at(i);
    });
    return true;
  };
  steps_->push_back({trace, run});
}

void RandomProgram::atomic_update() {
  using Wide = __int128;
  struct Atomic {
    const char* name;
    Value (*trace)(const Tensor&, const Operand&, const AtomicOptions&);
    Wide (*run)(Wide old, Wide given);
  };
  static const std::vector<Atomic> atomics = {
      {"add", atomic_add, [](Wide old, Wide given) { return old + given; }},
      {"max", atomic_max, [](Wide old, Wide given) { return std::max(old, given); }},
      {"xor", atomic_xor, [](Wide old, Wide given) { return old ^ given; }},
      {"exchange", atomic_exchange, [](Wide, Wide given) { return given; }}};

  const Shape shape = any_value().shape;
  const Window window = any_window(shape, chance(60));
  const DType dtype = tensors[window.tensor].dtype;
  if (size_of(dtype) < 4) return;
  // Sums of floats would outgrow their bound, and where indices repeat, any exchange may be last.
  const Atomic atomic = is_float(dtype) ? atomics[window.indexed || chance(50) ? 1 : 3]
                                        : atomics[between(0, window.indexed ? 2 : 3)];
  const int id = storable(shape, dtype).id;
  const Order order =
      chance(70) ? Order::relaxed : one_of<Order>({Order::acquire, Order::release, Order::acq_rel});
  define(
      fmt::format("atomic {} {} to{}", atomic.name, id, window.describe()),
      {0, dtype, shape, is_float(dtype) ? memory_bound : 0},
      [=](const Traced& t) {
        return atomic.trace(window.view(t), t[id], {window.mask_of(t), order});
      },
      [=](const Hosted& h, const Index& i) -> Number {
        const std::optional<Index> at = window.place(h, i);
        return at ? h.tensors[window.tensor].at(*at) : 0;
      });
  if (window.indexed || chance(50)) visible_.pop_back();
  const auto run = [=](Hosted& h) {
    for_each_index(shape, [&](const Index& i) {
      const std::optional<Index> at = window.place(h, i);
      if (!at) return;
      Number& cell = h.tensors[window.tensor].at(*at);
      cell = wrap(dtype, atomic.run(cell, h[id].at(i)));
    });
    return true;
  };
  steps_->push_back({[](Traced&) {}, run});
}

void RandomProgram::tiled_product() {
  const int64_t m = warps % 4 == 0 ? 64 : 16, n = 16 << between(0, 1), k = 16 << between(0, 1);
  const DType dtype = chance(50) ? f16 : bf16;
  const auto matrix = [&](DType type, const Shape& extents, const Shape& shape, int column) {
    Window window{
        .tensor = add_tensor(type, extents, true), .from_zero = chance(50), .shape = shape};
    window.origin = {(chance(50) ? small_scalar(0, 0) : small_scalar(-m - 1, 20)).id, column};
    if (chance(60)) slice_of(window, extents);
    return window;
  };
  const auto rows = [&] { return chance(10) ? 0 : between(1, m + 8); };
  const int zero = small_scalar(0, 0).id, shift = small_scalar(chance(80) ? 0 : -8, 0).id;
  const int64_t depth = 8 * between(chance(10) ? 0 : 1, k / 2);
  const Window a = matrix(dtype, {rows(), depth}, {m, depth}, zero);
  const Window b = matrix(dtype, {n, depth}, {n, depth}, zero);
  const Window c =
      matrix(f32, {rows(), 4 * between(1, n / 4 + 1)}, {m, n}, chance(50) ? zero : shift);
  // Bit 0 lets the loop run at all, and bit 1 + j its product number j.
  const int bits = (chance(25) ? small_scalar(31, 31)
                               : limited(chance(50) ? host_scalar() : value_of({}), 0, 31))
                       .id;
  text += fmt::format("{:{}}product by {} if {} of{} and{} to{}\n", "", 2 * depth_, k, bits,
                      a.describe(), b.describe(), c.describe());

  const auto trace = [=](Traced& t) {
    Var sums = zeros({m, n}, f32);
    const auto step = [&](Window window, const Value& j) {
      window.shape[1] = k;
      return window.view(t).tile(window.shape, {0, j});
    };
    for (auto _ : when(t[bits] % 2 == 1))
      for (const Value& j : range(cdiv(depth, k)))
        for (auto _ : when((t[bits] >> (j + 1) & 1) == 1))
          sums = mma(load(step(a, j)), transpose(load(step(b, j))), sums);
    store(c.view(t), sums);
  };
  const auto run = [=](Hosted& h) {
    const auto element = [&](const Window& window, const Index& i) -> Number {
      const std::optional<Index> at = window.place(h, i);
      return at ? h.tensors[window.tensor].at(*at) : 0;
    };
    const auto tile_of = [&](const Window& window) {
      return HostTile::make(f32, window.shape, [&](const Index& i) { return element(window, i); });
    };
    const HostTile left = tile_of(a), right = tile_of(b);
    const int64_t chosen = h.scalar(bits) % 2 * h.scalar(bits) / 2;
    for_each_index({m, n}, [&](const Index& i) {
      const std::optional<Index> at = c.place(h, i);
      if (!at) return;
      Number& sum = h.tensors[c.tensor].at(*at) = 0;
      for (int64_t l = 0; l < depth; ++l)
        if (chosen >> l / k & 1)
          sum += left.values[i[0] * depth + l] * right.values[i[1] * depth + l];
    });
    return true;
  };
  steps_->push_back({trace, run});
}

}  // namespace kiln::test
