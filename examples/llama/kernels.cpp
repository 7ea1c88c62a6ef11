// What the model needs beyond the library. Each launch may start while the one before it ends.
#include <kiln/kiln.h>

using namespace kiln;

namespace {

Values add_each(const Values& a, const Values& b) {
  Values sums;
  for (size_t i = 0; i < a.size(); ++i) sums.push_back(a[i] + b[i]);
  return sums;
}

/// weight rms_norm(x, norm) + residual, for one token. With `gated`, the rows of `weight` alternate
/// between SwiGLU's gate and its other factor.
Tensor project(Tensor x, Tensor weight, std::optional<Tensor> norm, std::optional<Tensor> residual,
               Scalar<f32> eps, bool gated, DType to) {
  require(x.dim(0) == weight.dim(1), "x must be as long as a row of weight");
  const int64_t rows = tunable("rows", {2, 4, 8}, 4), results = gated ? rows / 2 : rows;
  const int64_t columns = tunable("columns", {512, 1024, 2048, 4096}, 2048);
  const auto warps = static_cast<int>(tunable("warps", {2, 4, 8}, 8));
  Tensor y = output({weight.dim(0) / (gated ? 2 : 1)}, to);
  work(2 * cast(weight.numel(), i64), cast(weight.numel(), i64) * size_of(weight.dtype()));
  const Value blocks = cdiv(weight.dim(0), rows);
  // At half occupancy the assembler has the registers to issue all loads before it uses any.
  launch({.grid = blocks, .warps = warps, .occupancy = 32 / warps, .dependent = true}, [&] {
    start_next_launch();
    wait_for_previous_launch();
    // Rows are loaded apart, so that a thread has the same columns of each, and converts x once.
    // The last sum is that of x's squares.
    std::vector<Var> sums;
    for (int64_t i = 0; i < rows + (norm ? 1 : 0); ++i)
      sums.emplace_back(zeros({columns / 8}, f32));
    for (Value k : range(cdiv(x.dim(0), columns))) {
      const auto part = [&](const Tensor& vector, Cache cache = Cache::standard) {
        return cast(load(vector.tile({columns}, {k}), {.cache = cache}), f32);
      };
      const auto by_eights = [](const Value& v) { return sum(reshape(v, {-1, 8}), 1); };
      Values weights;
      for (int64_t row = 0; row < rows; ++row)
        weights.push_back(part(weight[block() * rows + row], Cache::streaming));
      const Value v = part(x), scaled = norm ? v * part(*norm) : v;
      for (int64_t row = 0; row < rows; ++row) sums[row] += by_eights(weights[row] * scaled);
      if (norm) sums.back() += by_eights(v * v);
    }
    const Values totals =
        reduce({sums.begin(), sums.end()}, {}, Values(sums.size(), cast(0, f32)), add_each);
    const auto products = [&](int64_t first, int64_t step) {
      Values picked;
      for (int64_t row = first; row < rows; row += step) picked.push_back(totals[row]);
      const Value v = tile_of({results}, picked, f32);
      return norm ? v * rsqrt(totals.back() / cast(x.dim(0), f32) + eps) : v;
    };
    Value v = products(0, gated ? 2 : 1);
    if (gated) v = v * sigmoid(v) * products(1, 2);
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

// The library's `rms_norm` and `argmax` have hundreds of variants, for rows of any length and
// count. These two serve every model with one each.

Tensor normalize(Tensor x, Tensor weight, Scalar<f32> eps) {
  require(x.dim(1) == weight.dim(0), "weight must be as long as a row of x");
  constexpr int64_t columns = 4096;
  Tensor y = output(x.shape(), x.dtype());
  launch({.grid = x.dim(0), .warps = 4, .dependent = true}, [&] {
    start_next_launch();
    wait_for_previous_launch();
    const auto part = [&](const Tensor& row, const Value& k) {
      return cast(load(row.tile({columns}, {k})), f32);
    };
    Var squares = zeros({}, f32);
    for (Value k : range(cdiv(x.dim(1), columns))) {
      const Value v = part(x[block()], k);
      squares += sum(v * v);
    }
    const Value scale = rsqrt(squares / cast(x.dim(1), f32) + eps);
    for (Value k : range(cdiv(x.dim(1), columns))) {
      const Value v = part(x[block()], k) * scale * part(weight, k);
      store(y[block()].tile({columns}, {k}), cast(v, y.dtype()));
    }
  });
  return y;
}

/// Adds the likeliest token to the text and gives its embedding, so that the next step needs
/// nothing from the host.
Tensor choose_token(Tensor logits, Tensor embeddings, Tensor text, Tensor length) {
  constexpr int64_t together = 16384;
  Tensor x = output({embeddings.dim(1)}, embeddings.dtype());
  launch({.warps = 32, .dependent = true}, [&] {
    start_next_launch();
    wait_for_previous_launch();
    Var top = full({together}, -infinity, f32), round = zeros({together}, index_type());
    for (Value k : range(cdiv(logits.dim(0), together))) {
      const Value v = load(logits.tile({together}, {k}), {.padding = -infinity});
      round = where(v > top, k, round);
      top = where(v > top, v, top);
    }
    const Value token =
        min(where(top == max(top), round * together + arange(together), logits.dim(0)));
    const Value count = load(length[0]);
    store(text[count], cast(token, text.dtype()));
    store(length[0], count + 1);
    for (Value k : range(cdiv(x.dim(0), 8192)))
      store(x.tile({8192}, {k}), load(embeddings[token].tile({8192}, {k})));
  });
  return x;
}

const Kernel kernels[] = {
    define("project", project,
           {"x", "weight", "norm", "residual", {"eps", 0.0}, {"gated", false}, {"to", bf16}}),
    define("rotate_and_cache", rotate_and_cache,
           {"heads", "cos", "sin", "length", "keys", "values"}),
    define("normalize", normalize, {"x", "weight", {"eps", 0.0}}),
    define("choose_token", choose_token, {"logits", "embeddings", "text", "length"}),
};

}  // namespace
