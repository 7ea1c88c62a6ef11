// Small kernels, each of which uses one part of a launch plan.
#include <kiln/kiln.h>

using namespace kiln;

namespace {

constexpr int64_t tile = 128;

Tensor mine(const Tensor& vector) { return vector.tile({tile}, {block()}); }

void for_tiles(const Tensor& vector, const std::function<void()>& body) {
  launch({.grid = cdiv(vector.dim(0), tile), .warps = 1}, body);
}

Tensor affine(Tensor x, Scalar<f32> scale, std::optional<Tensor> bias, DType to) {
  if (bias) require(bias->dim(0) == x.dim(0), "bias must be as long as x");
  Tensor y = output({x.dim(0)}, to, {.in_place = true});
  for_tiles(x, [&] {
    const Value scaled = cast(load(mine(x)), f32) * scale;
    store(mine(y), cast(bias ? scaled + cast(load(mine(*bias)), f32) : scaled, to));
  });
  return y;
}

/// Fills its output with 1, 2 or 3, by its length.
Tensor size_class(Tensor x) {
  const int which = choose(x.dim(0) <= 8) ? 1 : choose(x.dim(0) <= 200) ? 2 : 3;
  Tensor y = output({x.dim(0)}, i32);
  for_tiles(x, [&] { store(mine(y), full({tile}, which, i32)); });
  return y;
}

Tensor total(Tensor x) {
  Tensor y = output({1}, f32);
  const Tensor lanes = workspace({tile}, f32, {.zeroed = true});
  for_tiles(x, [&] { atomic_add(lanes.tile({tile}, {0}), load(mine(x))); });
  launch({.warps = 1},
         [&] { store(y.tile({1}, {0}), sum(load(lanes.tile({tile}, {0})), 0, keep_dims)); });
  return y;
}

/// The first half of x, and all of it negated.
void half_and_negated(Tensor x) {
  const Tensor half = output({x.dim(0) / 2}, x.dtype()), negated = output({x.dim(0)}, x.dtype());
  for_tiles(x, [&] {
    const Value v = load(mine(x));
    store(mine(half), v);
    store(mine(negated), -v);
  });
}

void increment(Tensor x) {
  for_tiles(x, [&] { store(mine(x), load(mine(x)) + 1); });
}

Tensor overrun(Tensor x) {
  Tensor y = output({x.dim(0)}, x.dtype());
  for_tiles(x, [&] { store(mine(y), load(mine(x), {.check_bounds = false})); });
  return y;
}

/// Without `ragged`, it is right only where the tile divides the length.
Tensor tiled_copy(Tensor x, bool ragged) {
  const int64_t length = tunable("tile", {64, 256, 4096}, 100);
  require(x.dim(0) >= length || length <= 256, "the tile is too long");
  Tensor y = output({x.dim(0)}, x.dtype());
  launch({.grid = ragged ? cdiv(x.dim(0), length) : x.dim(0) / length},
         [&] { store(y.tile({length}, {block()}), load(x.tile({length}, {block()}))); });
  return y;
}

/// Stores its scalars, each of which lies between neighbours of other widths.
void scalars(Tensor y, Scalar<i8> a, Scalar<f64> b, Scalar<f16> c, Scalar<boolean> d, Scalar<i64> e,
             Scalar<bf16> f, Scalar<u8> g, Scalar<f32> h, Scalar<i16> i, Scalar<u32> j) {
  launch({.warps = 1}, [&] {
    int64_t place = 0;
    for (const Value& value : Values{a, b, c, d, e, f, g, h, i, j}) {
      store(y.tile({1}, {place++}), full({1}, cast(value, f64), f64));
    }
  });
}

const Kernel kernels[] = {
    define("affine", affine, {"x", {"scale", 2.0}, "bias", {"to", f32}}),
    define("copy", tiled_copy, {"x", {"ragged", true}}),  // The library has one too.
    define("size_class", size_class, {"x"}),
    define("total", total, {"x"}),
    define("half_and_negated", half_and_negated, {"x"}),
    define("increment", increment, {"x"}),
    define("overrun", overrun, {"x"}),
    define("scalars", scalars, {"y", "a", "b", "c", "d", "e", "f", "g", "h", "i", "j"}),
    define("tiled_copy", tiled_copy, {"x", {"ragged", true}}),
};

}  // namespace
