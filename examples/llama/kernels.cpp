// What the model needs beyond the library. Each launch may start while the one before it ends.
#include <kiln/kiln.h>

using namespace kiln;

namespace {

/// weight rms_norm(x, norm) + residual, for one token. With `gated`, the rows of `weight` alternate
/// between SwiGLU's gate and its other factor.
Tensor project(Tensor x, Tensor weight, std::optional<Tensor> norm, std::optional<Tensor> residual,
               Scalar<f32> eps, bool gated, DType to) {
  require(x.dim(0) == weight.dim(1), "x must be as long as a row of weight");
  const int64_t rows = tunable("rows", {2, 4, 8}, 4), results = gated ? rows / 2 : rows;
  const int64_t columns = tunable("columns", {512, 1024, 2048}, 1024);
  const bool prefetches = tunable("prefetches", {1, 0}) != 0;
  Tensor y = output({weight.dim(0) / (gated ? 2 : 1)}, to);
  work(2 * cast(weight.numel(), i64), cast(weight.numel(), i64) * size_of(weight.dtype()));
  const auto warps = static_cast<int>(columns / 256);
  launch({.grid = cdiv(weight.dim(0), rows), .warps = warps, .dependent = true}, [&] {
    start_next_launch();
    if (prefetches) {
      // Weights never change, so each thread can ask for a line of them before the wait.
      const Value row = minimum(block() * rows + thread() % rows, weight.dim(0) - 1);
      const Value column = minimum(thread() / rows * 64, weight.dim(1) - 1);
      inline_ptx("prefetch.global.L2 [$0];", {}, {address_of(weight[row][column])});
    }
    wait_for_previous_launch();
    Var sums = zeros({rows, columns}, f32), squares = zeros({1, columns}, f32);
    for (Value k : range(cdiv(x.dim(0), columns))) {
      const auto part = [&](const Tensor& vector) {
        return cast(load(vector.expand_dims(0).tile({1, columns}, {0, k})), f32);
      };
      const Tensor mine = weight.tile({rows, columns}, {block(), k});
      const Value v = part(x);
      sums += cast(load(mine, {.cache = Cache::streaming}), f32) * (norm ? v * part(*norm) : v);
      if (norm) squares += v * v;
    }
    Value v = sum(sums, 1);
    if (norm) v = v * rsqrt(sum(squares) / cast(x.dim(0), f32) + eps);
    if (gated) {
      const Values pair = split(reshape(v, {results, 2}), 1, 2);
      v = squeeze(pair[0] * sigmoid(pair[0]) * pair[1], 1);
    }
    if (residual) v = v + cast(load(residual->tile({results}, {block()})), f32);
    store(y.tile({results}, {block()}), cast(v, to));
  });
  return y;
}

/// `heads` is [tokens, heads, size]: the query heads, then the keys, then the values, of the last
/// tokens before `length`. It rotates queries in place, and puts keys and values in the caches.
void rotate_and_cache(Tensor heads, Tensor cos, Tensor sin, Tensor length, Tensor keys,
                      Tensor values) {
  const int64_t half = specialize(heads.dim(2)) / 2, together = 8;
  const Value shared_heads = keys.dim(0), query_heads = heads.dim(1) - 2 * shared_heads;
  const Grid grid{heads.dim(0), cdiv(heads.dim(1), together)};
  launch({.grid = grid, .warps = 2, .dependent = true}, [&] {
    start_next_launch();
    wait_for_previous_launch();
    const Value position = load(length[0]) - heads.dim(0) + block(0), first = block(1) * together;
    const Value c = load(cos.tile({1, half}, {position, 0}));
    const Value s = load(sin.tile({1, half}, {position, 0}));
    const auto part = [&](const Tensor& all, const Value& head, int64_t which) {
      return all.window({together, half}, {head, which * half});
    };
    const Tensor token = heads[block(0)];
    const Values plain = {load(part(token, first, 0)), load(part(token, first, 1))};
    const Value a = cast(plain[0], f32), b = cast(plain[1], f32);
    const Values turned = {cast(a * c - b * s, heads.dtype()), cast(b * c + a * s, heads.dtype())};
    // Each head is inside the edges of just one of the three.
    for (const int64_t which : {0, 1}) {
      store(part(token.slice(0, 0, query_heads), first, which), turned[which]);
      store(part(keys.select(1, position), first - query_heads, which), turned[which]);
      store(part(values.select(1, position), first - query_heads - shared_heads, which),
            plain[which]);
    }
  });
}

/// Adds the token to the text, so that the next step needs nothing from the host.
void append(Tensor token, Tensor text, Tensor length) {
  launch({.warps = 1, .dependent = true}, [&] {
    wait_for_previous_launch();
    const Value count = load(length[0]);
    store(text[count], load(token[0]));
    store(length[0], count + 1);
  });
}

const Kernel kernels[] = {
    define("project", project,
           {"x", "weight", "norm", "residual", {"eps", 0.0}, {"gated", false}, {"to", bf16}}),
    define("rotate_and_cache", rotate_and_cache,
           {"heads", "cos", "sin", "length", "keys", "values"}),
    define("append", append, {"token", "text", "length"}),
};

}  // namespace
