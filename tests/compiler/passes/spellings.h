#pragma once

#include <cmath>
#include <map>
#include <numbers>

// By relative paths, since a benchmark loads this file as users load theirs.
#include "../../../dsl/kiln.h"
#include "../../../dsl/tile_queue.h"

// A matmul, an attention and a loop over a row, each in many spellings that mean the same.
namespace kiln::test {

enum class Offset : uint8_t { multiplied, shifted, carried, divided, loaded };
enum class Loop : uint8_t { counted, leaves_first, leaves_last, left_range };
enum class Indices : uint8_t { none, computed, carried };
enum class Tiles : uint8_t { mine, in_role, queued, drawn };

/// Calls `body` with each step from 0 to before `steps`, of which there is at least one.
inline void repeat(Loop form, const Value& steps, const std::function<void(const Value&)>& body) {
  if (form == Loop::counted || form == Loop::left_range) {
    for (const Value& k : range(form == Loop::counted ? steps : steps + 9)) {
      if (form == Loop::left_range) leave_if(k == steps);
      body(k);
    }
    return;
  }
  Var k = 0;
  for (auto _ : loop()) {
    if (form == Loop::leaves_first) leave_if(k >= steps);
    body(k);
    k += 1;
    if (form == Loop::leaves_last) leave_if(k >= steps);
  }
}

struct MatmulSpelling {
  Offset offset = Offset::multiplied;
  Loop loop = Loop::counted;
  bool masked = false, writes_input = false, has_ptx = false, conditional = false, sliced = false;
  Indices indices = Indices::none;
  Tiles tiles = Tiles::mine;
  int warps = 4;
  int64_t m = 64, n = 128;
};

/// The product of all but the last row of `a`. `offsets` holds 0, 64, 128 and so on.
inline Tensor spelled_matmul(Tensor a, Tensor b, Tensor offsets, MatmulSpelling s) {
  require(a.dim(1) == b.dim(0), "the inner extents differ");
  const Value height = a.dim(0) - 1, steps = cdiv(a.dim(1), 64);
  Tensor c = output({height, b.dim(1)}, f16);
  const Value rows = cdiv(height, s.m), columns = cdiv(c.dim(1), s.n);
  const Tensor left = a.slice(0, 0, height);
  const bool has_indices = s.indices != Indices::none;
  const auto multiply = [&](const Value& i, const Value& j) {
    // The first offset is 0, which only the device knows.
    const auto part_of = [&](const Tensor& x) {
      return s.sliced ? x.slice(0, load(offsets[0]), height) : x;
    };
    Var acc = zeros({s.m, s.n}, f32), carried = 0, carried_depths = arange(64);
    const Value down = i * s.m + iota({s.m, 1}, 0), across = j * s.n + arange(s.n);
    repeat(s.loop, steps, [&](const Value& k) {
      const Value at = s.offset == Offset::multiplied ? k * 64
                       : s.offset == Offset::shifted  ? k << 6
                       : s.offset == Offset::carried  ? Value(carried)
                       : s.offset == Offset::divided  ? k * 128 / 2
                                                      : load(offsets[k]);
      carried += 64;
      const Value depths = s.indices == Indices::carried ? Value(carried_depths) : at + arange(64);
      if (s.indices == Indices::carried) carried_depths += 64;
      const Tensor x = has_indices ? elements(part_of(left), {down, depths})
                                   : part_of(left).window({s.m, 64}, {i * s.m, at}),
                   y = has_indices ? elements(b, {expand_dims(depths, 1), across})
                                   : b.window({64, s.n}, {at, j * s.n});
      const Value inside = expand_dims(depths, 1) < a.dim(1) && across < b.dim(1);
      if (s.has_ptx) inline_ptx("pmevent 1;", {}, {});
      for (auto _ : when(s.conditional ? at < a.dim(1) : Value(true)))
        acc = s.masked ? mma(load(x, {.mask = valid(x)}), load(y, {.mask = inside}), acc)
                       : mma(x, y, acc);
    });
    const Tensor place = part_of(c).tile({s.m, s.n}, {i, j});
    store(has_indices ? elements(part_of(c), {down, across}) : place, cast(acc, f16),
          {.mask = s.masked ? coords(place, 1) < c.dim(1) : Value()});
    if (s.writes_input) store(a[height][0], 1);
  };
  if (s.tiles >= Tiles::queued) {
    const TileQueue queue(rows, columns, s.tiles == Tiles::drawn);
    launch({.grid = queue.grid(), .warps = s.warps}, [&] {
      queue.for_each([&](const TileIndex& tile, const Value& done) {
        for (auto _ : when(!done)) multiply(tile.row, tile.column);
      });
    });
    return c;
  }
  const auto body = [&] {
    for (auto [i, j] : my_tiles(rows, columns)) multiply(i, j);
  };
  const bool in_role = s.tiles == Tiles::in_role;
  launch(
      {.grid = resident_blocks(), .warps = in_role ? 0 : s.warps, .cluster = target().tma ? 2 : 1},
      [&] { in_role ? role({.warps = s.warps}, body) : body(); });
  return c;
}

inline std::map<std::string, MatmulSpelling> matmul_spellings() {
  return {{"shifted", {.offset = Offset::shifted}},
          {"carried", {.offset = Offset::carried}},
          {"divided", {.offset = Offset::divided}},
          {"loaded", {.offset = Offset::loaded}},
          {"leaves_first", {.loop = Loop::leaves_first}},
          {"leaves_last", {.loop = Loop::leaves_last}},
          {"left_range", {.loop = Loop::left_range}},
          {"masked", {.masked = true}},
          {"writes_input", {.writes_input = true}},
          {"has_ptx", {.has_ptx = true}},
          {"conditional", {.conditional = true}},
          {"sliced", {.sliced = true}},
          {"gathered", {.indices = Indices::computed}},
          {"carried_indices", {.indices = Indices::carried}}};
}

inline Tensor spelled_row_maximum(Tensor x, Loop form, Offset offset, int stages) {
  constexpr int64_t width = 1024;
  Tensor y = output({x.dim(0)}, f32);
  launch({.grid = x.dim(0), .warps = 4, .stages = stages}, [&] {
    Var top = full({width}, -infinity, f32), carried = 0;
    repeat(form, cdiv(x.dim(1), width), [&](const Value& k) {
      const Value at = offset == Offset::multiplied ? k * width
                       : offset == Offset::shifted  ? k << 10
                                                    : Value(carried);
      carried += width;
      top = maximum(top, load(x.window({width}, {block(), at}), {.padding = -infinity}));
    });
    store(y[block()], max(top));
  });
  return y;
}

struct AttentionSpelling {
  Loop loop = Loop::counted;
  bool two_loops = false, masked = false, conditional = false, in_role = false;
  int64_t m = 64, n = 64;
};

/// Causal, on tensors of [heads, length, size].
inline Tensor spelled_attention(Tensor q, Tensor k, Tensor v, AttentionSpelling s) {
  const int64_t size = specialize(q.dim(2)), m = s.m, n = s.n;
  require(k.dim(1) == q.dim(1) && v.dim(1) == q.dim(1), "the lengths differ");
  const double scale = std::numbers::log2e / std::sqrt(size);
  Tensor out = output(q.shape(), f16);
  const auto warps = static_cast<int>(m / 16);
  const auto body = [&] {
    const Value i = block_count() - 1 - block(), head = block(1);
    const Value queries = load(q.tile({m, size}, {head, i, 0})), row = i * m + iota({m, n}, 0);
    Var top = full({m, 1}, -infinity, f32), total = zeros({m, 1}, f32), acc = zeros({m, size}, f32);
    const auto step = [&](const Value& j, bool may_be_diagonal) {
      const auto fetch = [&](const Tensor& x) {
        return load(x.tile({n, size}, {head, j, 0}),
                    {.mask = s.masked ? j * n + iota({n, size}, 0) < q.dim(1) : Value()});
      };
      const Value products = mma(queries, transpose(fetch(k)));
      const Value logits =
          may_be_diagonal ? where(j * n + iota({m, n}, 1) <= row, products, -infinity) : products;
      const Value higher = maximum(top, max(logits, 1, keep_dims) * scale);
      const Value weights = exp2(logits * scale - higher, fast), factor = exp2(top - higher, fast);
      top = higher;
      total = total * factor + sum(weights, 1, keep_dims);
      acc = mma(cast(weights, f16), fetch(v), acc * factor);
    };
    const Value below = i * m / n, steps = cdiv(minimum(q.dim(1), (i + 1) * m), n);
    if (s.two_loops) {
      for (const Value& j : range(below)) step(j, false);
      for (const Value& j : range(below, steps)) step(j, true);
    } else if (s.conditional) {
      for (const Value& j : range(cdiv(q.dim(1), n)))
        for (auto _ : when(j < steps)) step(j, true);
    } else {
      repeat(s.loop, steps, [&](const Value& j) { step(j, true); });
    }
    store(out.tile({m, size}, {head, i, 0}), cast(acc * divide(1, total, fast), f16));
  };
  launch({.grid = {cdiv(q.dim(1), m), q.dim(0)}, .warps = s.in_role ? 0 : warps},
         [&] { s.in_role ? role({.warps = warps}, body) : body(); });
  return out;
}

/// The first is the plain one.
inline std::vector<std::pair<std::string, AttentionSpelling>> attention_spellings() {
  return {{"plain", {}},
          {"two_loops", {.two_loops = true}},
          {"masked", {.masked = true}},
          {"conditional", {.conditional = true}},
          {"in_role", {.in_role = true}},
          {"leaves_first", {.loop = Loop::leaves_first}},
          {"leaves_last", {.loop = Loop::leaves_last}}};
}

}  // namespace kiln::test
