// The random programs' loads, stores and atomics.

#include "kiln/tests/language/random_program.h"

namespace kiln::test {

/// A tile's worth of a tensor. Its axes are the tensor's last, which may be swapped first.
struct RandomProgram::Window {
  Tensor view(const Traced& t) const {
    const Tensor whole = swapped ? t.tensors[tensor].transpose() : t.tensors[tensor];
    Values places;
    for (const int id : origin) places.push_back(t[id]);
    if (indexed) return elements(whole, places);
    return whole.window(shape, places);
  }

  /// Where element `i` is in the tensor, unless it is masked or outside.
  std::optional<Index> place(const Hosted& h, const Index& i) const {
    Index at;
    for (const int id : origin) at.push_back(static_cast<int64_t>(h[id].at(i)));
    for (size_t k = 0; k < i.size() && !indexed; ++k) at[at.size() - i.size() + k] += i[k];
    if (swapped) std::swap(at.rbegin()[0], at.rbegin()[1]);
    const bool wanted = h.tensors[tensor].contains(at) && (mask < 0 || h[mask].at(i) != 0);
    return wanted ? std::optional(at) : std::nullopt;
  }

  Value mask_of(const Traced& t) const { return mask < 0 ? Value() : t[mask]; }

  std::string describe() const {
    std::string words = " tensor " + std::to_string(tensor) + (swapped ? " swapped" : "") +
                        (indexed ? " elements" : " from");
    for (const int id : origin) words += " " + std::to_string(id);
    return words + " mask " + std::to_string(mask);
  }

  int tensor = 0, mask = -1;
  bool swapped = false, indexed = false;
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
  return window;
}

RandomProgram::Slot RandomProgram::loaded(const Shape& shape) {
  if (shape.size() > 3 && chance(70)) return computed(shape);
  const Window window = any_window(shape, false);
  const DType dtype = tensors[window.tensor].dtype;
  const int64_t padding = between(0, dtype == boolean ? 1 : 3);
  return define(
      "load" + window.describe(), {0, dtype, shape, is_float(dtype) ? memory_bound : 0},
      [=](const Traced& t) { return load(window.view(t), {padding, window.mask_of(t)}); },
      [=](const Hosted& h, const Index& i) -> Number {
        const std::optional<Index> at = window.place(h, i);
        return at ? h.tensors[window.tensor].at(*at) : padding;
      });
}

void RandomProgram::stored() {
  const Shape shape = any_value().shape;
  const bool wants_atomic = shape.size() > 3 || chance(35);
  const Window window = any_window(shape, !wants_atomic);
  const DType dtype = tensors[window.tensor].dtype;
  const bool atomic = wants_atomic && is_integer(dtype) && size_of(dtype) >= 4;
  if (window.indexed && !atomic) return;  // Two elements might go to one place.
  const int id = storable(shape, dtype).id;
  text += std::string(2 * depth_, ' ') + (atomic ? "add " : "store ") + std::to_string(id) + " to" +
          window.describe() + "\n";
  const auto trace = [=](Traced& t) {
    if (!atomic) return store(window.view(t), t[id], {.mask = window.mask_of(t)});
    atomic_add(window.view(t), t[id], {window.mask_of(t), Order::relaxed});
  };
  const auto run = [=](Hosted& h) {
    for_each_index(shape, [&](const Index& i) {
      const std::optional<Index> at = window.place(h, i);
      if (!at) return;
      Number& cell = h.tensors[window.tensor].at(*at);
      cell = wrap(dtype, __int128(h[id].at(i)) + __int128(atomic ? cell : 0));
    });
    return true;
  };
  steps_->push_back({trace, run});
}

}  // namespace kiln::test
