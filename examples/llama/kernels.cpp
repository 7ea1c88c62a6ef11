// What the model needs beyond the library. Each launch may start while the one before it ends.
#include <kiln/kiln.h>

using namespace kiln;

namespace {

Values add_each(const Values& a, const Values& b) {
  Values sums;
  for (size_t i = 0; i < a.size(); ++i) sums.push_back(a[i] + b[i]);
  return sums;
}

/// One token times a weight, after its RMS norm if there is one. Each block takes a few rows.
struct Projection {
  Tensor x, weight;
  std::optional<Tensor> norm;
  Value eps;
  /// A block's, where rows are short.
  int64_t usual_rows, usual_warps;
  bool is_long = choose(x.dim(0) > 2048);
  int64_t rows = tunable("rows", {2, 4, 8}, is_long ? 4 : usual_rows);
  int64_t columns = tunable("columns", {512, 1024, 2048, 4096}, is_long ? 4096 : 2048);
  int warps = static_cast<int>(tunable("warps", {2, 4, 8}, is_long ? 8 : usual_warps));

  void launch_blocks(const std::function<void()>& body) const {
    require(x.dim(0) == weight.dim(1), "x must be as long as a row of weight");
    work(2 * cast(weight.numel(), i64), cast(weight.numel(), i64) * size_of(weight.dtype()));
    const Value blocks = cdiv(weight.dim(0), rows);
    // With few warps on an SM, the assembler has the registers to issue all loads first.
    launch({.grid = blocks, .warps = warps, .occupancy = 24 / warps, .dependent = true}, body);
  }

  /// The product with each of the rows that `numbers` name. It waits for the previous launch, and
  /// then calls `meanwhile`, whose loads travel with the first of its own.
  Values products(const Values& numbers, const std::function<void()>& meanwhile) const {
    start_next_launch();
    // Rows are loaded apart, so that a thread has the same columns of each, and converts x once.
    const auto fetch = [&](const Value& k) {
      Values parts;
      for (const Value& row : numbers)
        parts.push_back(load(weight[row].tile({columns}, {k}), {.cache = Cache::streaming}));
      if (norm) parts.push_back(load(norm->tile({columns}, {k})));
      return parts;
    };
    // The weights must be `settled`. Their first part then keeps the memory busy during the wait.
    const Values first = fetch(0);
    wait_for_previous_launch();
    meanwhile();
    // The last sum is that of x's squares.
    std::vector<Var> sums;
    for (size_t i = 0; i < first.size(); ++i) sums.emplace_back(zeros({columns / 8}, f32));
    const auto add = [&](const Values& parts, const Value& k) {
      const auto by_eights = [](const Value& v) { return sum(reshape(v, {-1, 8}), 1); };
      const Value v = cast(load(x.tile({columns}, {k})), f32);
      const Value scaled = norm ? v * cast(parts.back(), f32) : v;
      for (int64_t i = 0; i < rows; ++i) sums[i] += by_eights(cast(parts[i], f32) * scaled);
      if (norm) sums.back() += by_eights(v * v);
    };
    add(first, 0);
    if (choose(x.dim(0) > columns))
      for (Value k : range(1, cdiv(x.dim(0), columns))) add(fetch(k), k);
    Values totals =
        reduce({sums.begin(), sums.end()}, {}, Values(sums.size(), cast(0, f32)), add_each);
    if (!norm) return totals;
    const Value scale = rsqrt(totals.back() / cast(x.dim(0), f32) + eps);
    totals.pop_back();
    for (Value& total : totals) total = total * scale;
    return totals;
  }
};

/// Every `step`th of the scalars, from `first` on, as a tile.
Value picked(const Values& scalars, size_t first, size_t step) {
  Values some;
  for (size_t i = first; i < scalars.size(); i += step) some.push_back(scalars[i]);
  return tile_of({std::ssize(some)}, some, f32);
}

/// weight rms_norm(x, norm) + residual, for one token. With `gated`, the rows of `weight` alternate
/// between SwiGLU's gate and its other factor.
Tensor project(Tensor x, Tensor weight, std::optional<Tensor> norm, std::optional<Tensor> residual,
               Scalar<f32> eps, bool gated, DType to) {
  const Projection projection{x, weight, norm, eps, norm ? 2 : 8, norm ? 4 : 8};
  const int step = gated ? 2 : 1;
  const Shape own{projection.rows / step};
  Tensor y = output({weight.dim(0) / step}, to);
  projection.launch_blocks([&] {
    Values rows;
    for (int64_t i = 0; i < projection.rows; ++i) rows.push_back(block() * projection.rows + i);
    Value added;
    const Values products = projection.products(rows, [&] {
      if (residual) added = load(residual->tile(own, {block()}));
    });
    Value v = picked(products, 0, step);
    if (gated) v = v * sigmoid(v) * picked(products, 1, 2);
    if (residual) v = v + cast(added, f32);
    store(y.tile(own, {block()}), cast(v, to));
  });
  return y;
}

/// Stores a window on each half of some of a token's heads: of the query heads, then the keys, then
/// the values. The first two kinds are rotated.
void store_heads(const Values& halves, const Value& head, const Value& column, const Value& c,
                 const Value& s, const Tensor& queries, const Tensor& keys, const Tensor& values) {
  const Value a = cast(halves[0], f32), b = cast(halves[1], f32);
  const Values turned = {cast(a * c - b * s, keys.dtype()), cast(b * c + a * s, keys.dtype())};
  // Each head is inside the edges of just one of the three.
  for (const int64_t which : {0, 1}) {
    const auto part = [&](const Tensor& all, const Value& first) {
      return all.window(a.shape(), {head - first, which * (keys.dim(1) / 2) + column});
    };
    store(part(queries, 0), turned[which]);
    store(part(keys, queries.dim(0)), turned[which]);
    store(part(values, queries.dim(0) + keys.dim(0)), halves[which]);
  }
}

/// `project` and then `rotate_and_cache` in one launch, for the last token before `length`. It
/// gives the queries.
Tensor project_heads(Tensor x, Tensor weight, Tensor norm, Tensor cos, Tensor sin, Tensor length,
                     Tensor keys, Tensor values, Scalar<f32> eps) {
  const Projection projection{x, weight, norm, eps, 2, 2};
  const int64_t size = specialize(keys.dim(2)), pairs = projection.rows / 2;
  require(size % projection.rows == 0, "a block's rows must divide a head");
  Tensor queries = output({weight.dim(0) / size - 2 * keys.dim(0), size}, x.dtype());
  projection.launch_blocks([&] {
    // A block has both elements of each pair that it rotates.
    const Value head = block() / (size / 2 / pairs), column = block() % (size / 2 / pairs) * pairs;
    Values rows;
    for (int64_t i = 0; i < projection.rows; ++i)
      rows.push_back(head * size + i % 2 * (size / 2) + column + i / 2);
    Value position, c, s;
    const Values products = projection.products(rows, [&] {
      position = load(length[0]) - 1;
      c = load(cos.window({1, pairs}, {position, column}));
      s = load(sin.window({1, pairs}, {position, column}));
    });
    const auto half = [&](size_t which) {
      return cast(expand_dims(picked(products, which, 2), 0), x.dtype());
    };
    store_heads({half(0), half(1)}, head, column, c, s, queries, keys.select(1, position),
                values.select(1, position));
  });
  return queries;
}

/// `heads` is [tokens, heads, size]: the query heads, then the keys, then the values, of the last
/// tokens before `length`. It rotates queries in place, and puts keys and values in the caches.
void rotate_and_cache(Tensor heads, Tensor cos, Tensor sin, Tensor length, Tensor keys,
                      Tensor values) {
  const int64_t half = specialize(heads.dim(2)) / 2, together = 8;
  const Value query_heads = heads.dim(1) - 2 * keys.dim(0);
  const Grid grid{heads.dim(0), cdiv(heads.dim(1), together)};
  launch({.grid = grid, .warps = 2, .dependent = true}, [&] {
    start_next_launch();
    wait_for_previous_launch();
    const Value position = load(length[0]) - heads.dim(0) + block(0), first = block(1) * together;
    const Value c = load(cos.tile({1, half}, {position, 0}));
    const Value s = load(sin.tile({1, half}, {position, 0}));
    const Tensor token = heads[block(0)];
    const Values halves = {load(token.window({together, half}, {first, 0})),
                           load(token.window({together, half}, {first, half}))};
    store_heads(halves, first, 0, c, s, token.slice(0, 0, query_heads), keys.select(1, position),
                values.select(1, position));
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
  const int blocks = std::min(target().max_cluster, 8);
  const ReduceOptions of_all{.cluster = blocks > 1};
  Tensor x = output({embeddings.dim(1)}, embeddings.dtype());
  launch({.grid = blocks, .warps = 32, .cluster = blocks, .stages = 1, .dependent = true}, [&] {
    start_next_launch();
    wait_for_previous_launch();
    Var top = full({together}, -infinity, f32), round = zeros({together}, index_type());
    for (Value k : range(block(), cdiv(logits.dim(0), together), blocks)) {
      const Value v = load(logits.tile({together}, {k}), {.padding = -infinity});
      round = where(v > top, k, round);
      top = where(v > top, v, top);
    }
    const Value place = round * together + arange(together);
    const Value token = min(where(top == max(top, 0, of_all), place, logits.dim(0)), 0, of_all);
    for (auto _ : when(block() == 0)) {
      const Value count = load(length[0]);
      store(text[count], cast(token, text.dtype()));
      store(length[0], count + 1);
      for (Value k : range(cdiv(x.dim(0), 8192)))
        store(x.tile({8192}, {k}), load(embeddings[token].tile({8192}, {k})));
    }
  });
  return x;
}

const Kernel kernels[] = {
    define("project", project,
           {"x", "weight", "norm", "residual", {"eps", 0.0}, {"gated", false}, {"to", bf16}}),
    define("project_heads", project_heads,
           {"x", "weight", "norm", "cos", "sin", "length", "keys", "values", {"eps", 0.0}}),
    define("rotate_and_cache", rotate_and_cache,
           {"heads", "cos", "sin", "length", "keys", "values"}),
    define("normalize", normalize, {"x", "weight", {"eps", 0.0}}),
    define("choose_token", choose_token, {"logits", "embeddings", "text", "length"}),
};

}  // namespace
