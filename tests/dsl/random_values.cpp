// The random programs' operands, and their operations on tiles.

#include <algorithm>
#include <numeric>

#include "tests/dsl/random_program.h"

namespace kiln::test {

namespace {

using Wide = __int128;

std::string on(const std::string& what, const Index& numbers) {
  std::string text = what;
  for (const int64_t number : numbers) text += " " + std::to_string(number);
  return text;
}

/// Up to here a float type holds every whole number.
Number exact_limit(DType dtype) { return dtype == bf16 ? 256 : dtype == f16 ? 2048 : 0x1p24; }

Number total_of(DType dtype, const Numbers& terms) {
  return wrap(dtype, std::accumulate(terms.begin(), terms.end(), Wide{0},
                                     [](Wide sum, Number x) { return sum + Wide(x); }));
}

struct Binary {
  const char* name;
  Value (*trace)(const Value&, const Value&);
  Wide (*run)(Wide, Wide);
};

// Floats take the first five.
const std::vector<Binary> binaries = {
    {"add", [](auto& a, auto& b) { return a + b; }, [](Wide a, Wide b) { return a + b; }},
    {"subtract", [](auto& a, auto& b) { return a - b; }, [](Wide a, Wide b) { return a - b; }},
    {"minimum", [](auto& a, auto& b) { return minimum(a, b); },
     [](Wide a, Wide b) { return std::min(a, b); }},
    {"maximum", [](auto& a, auto& b) { return maximum(a, b); },
     [](Wide a, Wide b) { return std::max(a, b); }},
    {"multiply", [](auto& a, auto& b) { return a * b; },
     [](Wide a, Wide b) {
       return Wide(static_cast<uint64_t>(a) * static_cast<uint64_t>(b)) << 64 >> 64;
     }},
    {"xor", [](auto& a, auto& b) { return a ^ b; }, [](Wide a, Wide b) { return a ^ b; }},
    {"divide", [](auto& a, auto& b) { return a / ((b & 7) + 1); },
     [](Wide a, Wide b) { return a / ((b & 7) + 1); }},
    {"shift", [](auto& a, auto& b) { return a >> (b & 7); },
     [](Wide a, Wide b) { return a >> (b & 7); }},
    {"remainder", [](auto& a, auto& b) { return a % b; },
     [](Wide a, Wide b) { return b == 0 ? 0 : a % b; }},
    {"quotient", [](auto& a, auto& b) { return a / b; },
     [](Wide a, Wide b) { return b == 0 ? 0 : a / b; }},
};

}  // namespace

RandomProgram::Slot RandomProgram::any_value(int least_rank) {
  // Recent values are likelier, which makes chains.
  for (int tries = 0; tries < 4 && !visible_.empty(); ++tries) {
    const int64_t last = std::ssize(visible_) - 1;
    const Slot& slot = visible_[std::max<int64_t>(0, last - between(0, chance(60) ? 1 : last))];
    if (slot.rank() < least_rank || (slot.rank() == 0 && chance(70))) continue;
    used_[slot.id] = true;
    return slot;
  }
  return value_of(any_shape(between(std::max(least_rank, 1), 3)));
}

RandomProgram::Slot RandomProgram::value_of(const Shape& shape) {
  std::vector<Slot> fitting;
  for (const Slot& slot : visible_)
    if (slot.shape == shape) fitting.push_back(slot);
  const Slot slot = !fitting.empty() && chance(75) ? (chance(50) ? fitting.back() : one_of(fitting))
                    : chance(80)                   ? loaded(shape)
                                                   : computed(shape);
  used_[slot.id] = true;
  return slot;
}

RandomProgram::Slot RandomProgram::broadcasting_to(const Shape& shape) {
  for (const Slot& slot : visible_) {
    const bool fits = slot.shape.size() <= shape.size() &&
                      std::equal(slot.shape.rbegin(), slot.shape.rend(), shape.rbegin(),
                                 [](int64_t own, int64_t full) { return own == 1 || own == full; });
    if (!fits || used_[slot.id] || chance(30)) continue;
    used_[slot.id] = true;
    return slot;
  }
  return value_of(thinned(shape));
}

RandomProgram::Slot RandomProgram::computed(const Shape& shape) {
  Index steps(shape.size());
  for (int64_t& step : steps) step = between(-3, 3);
  const int64_t first = between(-9, 9);
  const auto trace = [=](const Traced&) {
    Value sum = full(shape, first, i32);
    for (size_t axis = 0; axis < shape.size(); ++axis) sum = sum + iota(shape, axis) * steps[axis];
    return sum;
  };
  return define(on("ramp", steps), {0, i32, shape}, trace, [=](const Hosted&, const Index& i) {
    return std::inner_product(i.begin(), i.end(), steps.begin(), first);
  });
}

RandomProgram::Slot RandomProgram::converted(Slot x, DType dtype) {
  used_[x.id] = true;
  if (x.dtype == dtype) return x;
  const bool exact = is_float(x.dtype) == is_float(dtype) ? x.bound <= exact_limit(dtype)
                                                          : x.dtype == boolean || dtype == i32;
  if (!exact && is_float(dtype)) {
    x = limited(x, -15, 15);
    x.bound = 15;
  } else if (!exact && dtype != boolean) {
    x = converted(x, i32);
  }
  const Number bound = !is_float(dtype) ? 0 : x.dtype == boolean ? 1 : x.bound;
  const Slot result = define(
      on("cast", {x.id}), {0, dtype, x.shape, bound},
      [=](const Traced& t) { return cast(t[x.id], dtype); },
      [=](const Hosted& h, const Index& i) { return h[x.id].at(i); });
  used_[result.id] = true;
  return result;
}

RandomProgram::Slot RandomProgram::limited(const Slot& x, int64_t low, int64_t high) {
  const int id = converted(x, i32).id;
  const int64_t count = high - low + 1;
  const Slot result = define(
      on("limit", {id, low, high}), {0, i32, x.shape},
      [=](const Traced& t) { return (t[id] & 0xFFFF) % count + low; },
      [=](const Hosted& h, const Index& i) { return (Wide(h[id].at(i)) & 0xFFFF) % count + low; });
  used_[result.id] = true;
  return result;
}

RandomProgram::Slot RandomProgram::condition(const Shape& shape) {
  const int id = limited(shape.empty() ? value_of({}) : broadcasting_to(shape), 0, 2).id;
  const Slot result = define(
      on("positive", {id}), {0, boolean, visible_.back().shape},
      [=](const Traced& t) { return t[id] > 0; },
      [=](const Hosted& h, const Index& i) { return h[id].at(i) > 0; });
  used_[result.id] = true;
  return result;
}

RandomProgram::Slot RandomProgram::small_scalar(int64_t low, int64_t high) {
  if (low < high && chance(35))
    return limited(chance(25) ? host_scalar() : value_of({}), low, high);
  const int64_t number = between(low, high);
  const Slot result = define(
      on("constant", {number}), {}, [=](const Traced&) { return Value(number); },
      [=](const Hosted&, const Index&) { return number; });
  visible_.pop_back();
  return result;
}

RandomProgram::Slot RandomProgram::storable(const Shape& shape, DType dtype) {
  Slot x = value_of(shape);
  if (is_float(dtype) && x.bound > memory_bound) x = converted(x, i32);
  x = converted(x, dtype);
  if (is_float(dtype)) x.bound = memory_bound;
  return x;
}

void RandomProgram::arithmetic() {
  Slot a = any_value();
  if (a.dtype == boolean || chance(20))
    a = converted(a, one_of<DType>({i8, u16, i32, i64, f16, f32}));
  const Slot b = converted(broadcasting_to(a.shape), a.dtype);
  if (chance(30)) {
    const int test = condition(a.shape).id;
    define(
        on("where", {test, a.id, b.id}), {0, a.dtype, a.shape, std::max(a.bound, b.bound)},
        [=](const Traced& t) { return where(t[test], t[a.id], t[b.id]); },
        [=](const Hosted& h, const Index& i) { return h[h[test].at(i) != 0 ? a.id : b.id].at(i); });
    return;
  }
  const int64_t kind = between(0, is_float(a.dtype) ? 4 : std::ssize(binaries) - 1);
  const Number bound = kind == 4 ? a.bound * b.bound : a.bound + b.bound;
  if (bound > exact_limit(a.dtype) || chance(15)) {
    define(
        on("less", {a.id, b.id}), {0, boolean, a.shape},
        [=](const Traced& t) { return t[a.id] < t[b.id]; },
        [=](const Hosted& h, const Index& i) { return h[a.id].at(i) < h[b.id].at(i); });
    return;
  }
  const Binary op = binaries[kind];
  define(
      on(op.name, {a.id, b.id}), {0, a.dtype, a.shape, bound},
      [=](const Traced& t) { return op.trace(t[a.id], t[b.id]); },
      [=](const Hosted& h, const Index& i) {
        return wrap(a.dtype, op.run(h[a.id].at(i), h[b.id].at(i)));
      });
}

RandomProgram::Slot RandomProgram::host_scalar() {
  const auto argument = [&] {
    const int64_t index = between(0, std::ssize(scalars));
    const Number value =
        index < std::ssize(scalars) ? scalars[index].values[0] : tensors[1].shape[0];
    return define(
        on("argument", {index}), {0, index < std::ssize(scalars) ? scalars[index].dtype : i32},
        [=](const Traced& t) {
          return index < std::ssize(t.scalars) ? t.scalars[index] : t.tensors[1].dim(0);
        },
        [=](const Hosted&, const Index&) { return value; });
  };
  const auto constant = [&](DType dtype) {
    const auto number = static_cast<int64_t>(engine_()) >> between(24, 60);
    return define(
        on("constant", {number}), {0, dtype}, [=](const Traced&) { return cast(number, dtype); },
        [=](const Hosted&, const Index&) { return number; });
  };
  Slot a = argument();
  for (int64_t length = between(1, 5); length > 0; --length) {
    a = converted(a, chance(85) ? a.dtype : one_of<DType>({i16, i32, u32, i64}));
    const Slot b = converted(chance(50) ? argument() : constant(a.dtype), a.dtype);
    const Binary op = chance(30) ? binaries[4] : one_of(binaries);  // Products overflow most.
    a = define(
        on(op.name, {a.id, b.id}), {0, a.dtype},
        [=](const Traced& t) { return op.trace(t[a.id], t[b.id]); },
        [=](const Hosted& h, const Index& i) {
          return wrap(a.dtype, op.run(h[a.id].at(i), h[b.id].at(i)));
        });
  }
  return a;
}

void RandomProgram::reduction() {
  Slot x = any_value(1);
  const int axis = between(0, x.rank() - 1);
  const int64_t kind = between(0, 9), length = x.shape[axis];
  if (kind < 6 && (x.dtype == boolean || x.bound * length > exact_limit(x.dtype)))
    x = converted(x, i32);
  const int id = x.id;
  const Shape kept = with(x.shape, axis, 1);
  const auto line = [=](const Hosted& h, const Index& i) { return h[id].line(i, axis); };
  if (kind < 3) {
    define(
        on("sum", {id, axis}), {0, x.dtype, kept, x.bound * length},
        [=](const Traced& t) { return sum(t[id], axis, keep_dims); },
        [=](const Hosted& h, const Index& i) { return total_of(x.dtype, line(h, i)); });
  } else if (kind < 6) {
    const bool reverse = chance(40);
    define(
        on("cumsum", {id, axis, reverse}), {0, x.dtype, x.shape, x.bound * length},
        [=](const Traced& t) { return cumsum(t[id], axis, reverse); },
        [=](const Hosted& h, const Index& i) {
          Wide total = 0;
          for (Index j = i; h[id].contains(j); j[axis] += reverse ? 1 : -1)
            total += Wide(h[id].at(j));
          return wrap(x.dtype, total);
        });
  } else if (kind < 8) {
    define(
        on("max", {id, axis}), {0, x.dtype, kept, x.bound},
        [=](const Traced& t) { return max(t[id], axis, keep_dims); },
        [=](const Hosted& h, const Index& i) { return std::ranges::max(line(h, i)); });
  } else if (kind < 9 || x.shape.back() > 32 || count_of(x.shape) > 64 * warps) {
    define(
        on("argmin", {id, axis}), {0, i32, kept},
        [=](const Traced& t) { return argmin(t[id], axis, keep_dims); },
        [=](const Hosted& h, const Index& i) {
          const Numbers all = line(h, i);
          return std::ranges::min_element(all) - all.begin();
        });
  } else {
    define(
        on("sort", {id}), x, [=](const Traced& t) { return sort(t[id]).values; },
        [=](const Hosted& h, const Index& i) {
          Numbers all = h[id].line(i, x.rank() - 1);
          std::ranges::sort(all);
          return all[i.back()];
        });
  }
}

void RandomProgram::rearrangement() {
  const Slot x = any_value(1);
  const int id = x.id, axis = between(0, x.rank() - 1);
  const int64_t length = x.shape[axis], count = count_of(x.shape), kind = between(0, 9);
  const int64_t room = std::min<int64_t>(most_elements, 400 * warps) / count;
  const auto shaped = [&](const Shape& shape) { return Slot{0, x.dtype, shape, x.bound}; };
  if (kind < 3) {
    Shape shape(between(count > 1 ? 1 : 0, 4), 1);
    for (int64_t left = count, factor = 2; left > 1; ++factor)
      for (; left % factor == 0; left /= factor) shape[between(0, std::ssize(shape) - 1)] *= factor;
    define(
        on("reshape", {id}), shaped(shape), [=](const Traced& t) { return reshape(t[id], shape); },
        [=](const Hosted& h, const Index& i) {
          int64_t offset = 0;
          for (size_t k = 0; k < i.size(); ++k) offset = offset * shape[k] + i[k];
          return h[id].values[offset];
        });
  } else if (kind < 5 && x.rank() > 1) {
    std::vector<int> order(x.rank());
    std::iota(order.begin(), order.end(), 0);
    std::swap(order[axis], order[(axis + 1) % x.rank()]);
    std::swap(order[0], order[between(0, x.rank() - 1)]);
    Shape shape;
    for (const int from : order) shape.push_back(x.shape[from]);
    define(
        on("permute", {id}), shaped(shape), [=](const Traced& t) { return permute(t[id], order); },
        [=](const Hosted& h, const Index& i) {
          Index from(i.size());
          for (size_t k = 0; k < i.size(); ++k) from[order[k]] = i[k];
          return h[id].at(from);
        });
  } else if (kind < 6 && length == 1 && room > 1) {
    const Shape shape = with(x.shape, axis, between(2, std::min<int64_t>(room, 70)));
    define(
        on("broadcast", {id}), shaped(shape),
        [=](const Traced& t) { return broadcast_to(t[id], shape); },
        [=](const Hosted& h, const Index& i) { return h[id].at(i); });
  } else if (kind < 7 && room > 1) {
    const int64_t more = chance(50) ? length : between(1, length);
    const Slot y = converted(value_of(with(x.shape, axis, more)), x.dtype);
    define(
        on("concatenate", {id, y.id, axis}),
        {0, x.dtype, with(x.shape, axis, length + more), std::max(x.bound, y.bound)},
        [=](const Traced& t) { return concatenate({t[id], t[y.id]}, axis); },
        [=](const Hosted& h, const Index& i) {
          return i[axis] < length ? h[id].at(i) : h[y.id].at(with(i, axis, i[axis] - length));
        });
  } else if (kind < 9) {
    const int64_t part = chance(50) ? (length + 1) / 2 : between(1, length);
    const int64_t first = chance(50) ? length - part : 0;
    const int begin = small_scalar(first, chance(50) ? first : length - part).id;
    define(
        on("slice", {id, axis, begin}), shaped(with(x.shape, axis, part)),
        [=](const Traced& t) { return slice(t[id], axis, t[begin], part); },
        [=](const Hosted& h, const Index& i) {
          return h[id].at(with(i, axis, i[axis] + h.scalar(begin)));
        });
  } else {
    const Slot picks = limited(value_of(with(x.shape, axis, between(1, length))), -1, length);
    define(
        on("take", {id, picks.id, axis}), shaped(picks.shape),
        [=](const Traced& t) { return take_along_axis(t[id], t[picks.id], axis); },
        [=](const Hosted& h, const Index& i) {
          const Index from = with(i, axis, h[picks.id].at(i));
          return h[id].contains(from) ? h[id].at(from) : 0;
        });
  }
}

void RandomProgram::product() {
  const DType dtype = one_of<DType>({f16, bf16, i8, f32});
  const auto extent = [&] {
    return chance(60) ? 8 << between(0, 1 + (warps > 2)) : between(1, 20);
  };
  const int64_t m = extent(), k = extent(), n = extent();
  const int a = storable({m, k}, dtype).id, b = storable({k, n}, dtype).id;
  const Slot result{
      0, dtype == i8 ? i32 : f32, {m, n}, dtype == i8 ? 0 : k * memory_bound * memory_bound};
  define(
      on("mma", {a, b}), result, [=](const Traced& t) { return mma(t[a], t[b]); },
      [=](const Hosted& h, const Index& i) {
        Number total = 0;
        for (int64_t j = 0; j < k; ++j) total += h[a].at({i[0], j}) * h[b].at({j, i[1]});
        return total;
      });
}

}  // namespace kiln::test
