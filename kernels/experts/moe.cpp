// A mixture of SwiGLU experts: token t gets `weights[t,c]` of the result of expert `experts[t,c]`.
// Each choice is a row of grouped products, in the order of the experts.

#include <bit>

#include "dsl/launch_early.h"
#include "kernels/activations.h"
#include "kernels/common.h"
#include "kernels/experts/groups.h"
#include "kernels/families.h"

namespace kiln::kernels {
namespace {

/// The choices, sorted by expert. The sort is stable, so that sums over rows repeat.
struct Routing {
  Tensor ends;
  Tensor token;  ///< Of each sorted row.
  Tensor row;  ///< Of each choice, as [tokens, choices]; -1 for a choice of -1, which is no expert.
  Groups groups() const { return {ends, token.dim(0)}; }
};

Routing sort_choices(const Tensor& choices, const Value& experts) {
  constexpr int64_t tile = 128, at_once = 8;
  const Value count = choices.numel(), each = maximum(choices.dim(1), 1);
  const int64_t bins = std::bit_ceil<uint64_t>(std::max<int64_t>(32, choose_extent(experts, 1024)));
  // Each block takes a run of the choices. Even with none, one has to write the ends.
  const Value blocks = clamp(cdiv(count, 2 * tile), 1, sm_count()),
              run = cdiv(count, blocks * tile) * tile;
  const Tensor counts = workspace({blocks, bins}, i32);
  const Routing r{workspace({experts}, i32), workspace({count}, i32),
                  workspace(choices.shape(), i32)};
  const auto own_tiles = [&] {
    return range(block() * run, minimum((block() + 1) * run, count), tile);
  };
  const auto experts_from = [&](const Value& first) {
    return load(choices.flatten().window({tile}, {first}), {.padding = -1});
  };
  launch_early({.grid = blocks, .warps = 4, .stages = 1}, [&] {
    Var sizes = zeros({bins}, i32);
    for (Value first : own_tiles()) {
      const Value expert = experts_from(first), place = first + arange(tile);
      check(expert >= -1 && expert < experts, "experts[{}][{}] is {}, but there are {} experts",
            {place / each, place % each, expert, experts});
      sizes += histogram(cast(expert, i32), bins);
    }
    store(counts[block()], sizes);
  });
  launch_early({.grid = blocks, .warps = 8, .stages = 1}, [&] {
    Var all = zeros({at_once, bins}, i32), earlier = zeros({at_once, bins}, i32);
    for (Value i : range(cdiv(blocks, at_once))) {
      const Tensor some = counts.tile({at_once, bins}, {i, 0});
      const Value sizes = load(some);
      all += sizes, earlier += where(coords(some, 0) < block(), sizes, 0);
    }
    const Value sizes = sum(all, 0), ends = cumsum(sizes, 0);
    for (auto _ : when(block() == 0)) store(r.ends.tile({bins}, {0}), ends);
    Var next = ends - sizes + sum(earlier, 0);
    for (Value first : own_tiles()) {
      const Value expert = cast(experts_from(first), i32);
      const Value is_ahead = expand_dims(expert, 0) == expand_dims(expert, 1) &&
                             iota({1, tile}, 1) < iota({tile, 1}, 0);
      const Value row = where(expert >= 0, take_along_axis(next, expert, 0) + sum(is_ahead, 1), -1);
      store(r.row.flatten().window({tile}, {first}), row);
      scatter(r.token, {row}, cast((first + arange(tile)) / each, i32));
      next += histogram(expert, bins);
    }
  });
  return r;
}

/// Checked arguments.
struct Layer {
  Layer(const Tensor& input, const Tensor& gates, const Tensor& ups, const Tensor& downs,
        const Tensor& experts, const Tensor& shares)
      : x(input), gate(gates), up(ups), down(downs), weights(shares), rows(experts.numel()) {
    require(x.rank() == 2 && gate.rank() == 3 && experts.rank() == 2,
            "x must be [tokens,H], gate [E,H,I] and experts [tokens,choices]");
    require(is_half(x.dtype()) && gate.dtype() == x.dtype() && up.dtype() == x.dtype() &&
                down.dtype() == x.dtype(),
            "x, gate, up and down must all be f16, or all bf16");
    require(gate.dim(1) == x.dim(1), "gate must be [E,H,I]");
    require_shape(up, gate.shape(), "up must have gate's shape");
    require_shape(down, {gate.dim(0), gate.dim(2), gate.dim(1)}, "down must be [E,I,H]");
    require(gate.dim(0) >= 1 && gate.dim(0) <= 1024, "there must be 1 to 1024 experts");
    require(experts.dim(0) == x.dim(0), "experts must have a row for each token");
    require(experts.dtype() == i32 || experts.dtype() == i64, "experts must be i32 or i64");
    require_shape(weights, experts.shape(), "weights must have the shape of experts");
    require(is_half(weights.dtype()) || weights.dtype() == f32, "weights must be f16, bf16 or f32");
    require(rows <= std::numeric_limits<int32_t>::max(), "there can be at most 2^31 - 1 choices");
    routing = sort_choices(experts, gate.dim(0));
    x = aligned(x), gate = aligned(gate), up = aligned(up), down = aligned(down);
  }

  Value width() const { return x.dim(1); }
  Value inner() const { return gate.dim(2); }
  Tensor for_rows(const Value& columns) const {
    return aligned_workspace({rows, columns}, x.dtype());
  }
  void declare_work(int products) const {
    work(2 * products * cast(rows, i64) * width() * inner(),
         2 * products * cast(gate.numel(), i64));
  }

  Tensor x, gate, up, down, weights;
  Value rows;
  Routing routing;
};

/// Stores whichever are defined: each row's `hidden` units, and its two `products`[2, rows, I].
void gated_products(const Layer& l, const Tensor& hidden, const Tensor& products) {
  // A producer that gathers is slow, and takes registers from the widest tile of four warps.
  Workload workload = l.routing.groups().workload(2 * l.inner(), l.width());
  workload.a.time = 250;
  Tilings choices = group_tilings(workload);
  std::erase_if(choices,
                [](const TilingChoice& c) { return c.tiling.n == 192 || c.tiling.cluster > 1; });
  Tiling t = choose_tiling(choices, workload, "gated_blocking");
  t.n /= 2;
  const AccessOptions once{.cache = l.routing.groups().weight_cache()};
  l.routing.groups().for_tiles(t, l.inner(), [&](const GroupTile& tile) {
    const Tensor own = l.routing.token.slice(0, 0, where(tile.is_real, tile.end, 0));
    const Value tokens = load(own.window({t.m}, {tile.row}), {.padding = -1});
    Var g = zeros({t.m, t.n}, f32), u = zeros({t.m, t.n}, f32);
    for (Value k : range(tile.steps(l.width(), t.k))) {
      const Value rows = load(l.x.tile({1, t.k}, {0, k}).take(0, tokens));
      g = mma(rows, load(l.gate.tile({t.k, t.n}, {tile.group, k, tile.column}), once), g);
      u = mma(rows, load(l.up.tile({t.k, t.n}, {tile.group, k, tile.column}), once), u);
    }
    const auto put = [&](const Tensor& to, const Value& x) {
      store(tile.in(to, {t.m, t.n}), cast(x, to.dtype()));
    };
    if (products.defined()) put(products[0], g), put(products[1], u);
    if (hidden.defined()) put(hidden, silu_of(g, fast) * u);
  });
}

/// A block's part of the rows that are as wide as x's.
struct TokenPart {
  static constexpr int64_t width = 2048;
  Tensor of(const Tensor& x, const Value& row) const { return x.tile({width}, {row, number}); }
  Value token, number;
};

void for_token_parts(const Layer& l, const std::function<void(const TokenPart&)>& body) {
  const Value parts = cdiv(l.width(), TokenPart::width);
  // A token has too few choices for fetching ahead to pay.
  launch_early({.grid = l.x.dim(0) * parts, .warps = 4, .stages = 1},
               [&] { body({block() / parts, block() % parts}); });
}

/// Gives each token the sum of its rows, each times its weight if there are any.
void add_choices(const Layer& l, const Tensor& rows, const Tensor& weights, const Tensor& to) {
  for_token_parts(l, [&](const TokenPart& part) {
    const Value& token = part.token;
    Var total = zeros({TokenPart::width}, f32);
    for (Value choice : range(l.weights.dim(1))) {
      const Value row = load(l.routing.row[token][choice]), term = widen(load(part.of(rows, row)));
      total +=
          weights.defined() ? term * where(row < 0, 0, widen(load(weights[token][choice]))) : term;
    }
    store(part.of(to, token), cast(total, to.dtype()));
  });
}

void moe(Tensor x, Tensor gate, Tensor up, Tensor down, Tensor experts, Tensor weights, bool save) {
  const Layer l(x, gate, up, down, experts, weights);
  const Tensor y = output(x.shape(), x.dtype());
  const Tensor products = save ? output({2, l.rows, l.inner()}, x.dtype()) : Tensor();
  l.declare_work(3);
  const Tensor hidden = l.for_rows(l.inner()), results = l.for_rows(l.width());
  gated_products(l, hidden, products);
  multiply_groups(l.routing.groups(), hidden, l.down, results);
  add_choices(l, results, weights, y);
}

/// Turns the gradients of the `hidden` units, which lack their weights, into those of the products
/// and of the weights. It leaves the units themselves there, with their weights.
void through_activation(const Layer& l, const Tensor& products, const Tensor& hidden,
                        const Tensor& of_products, const Tensor& of_weights) {
  const Shape tile{4, 256};
  launch_early({.grid = cdiv(l.rows, tile[0]), .warps = 4, .stages = 1}, [&] {
    const auto own = [&](const Tensor& x) { return x.flatten().tile({tile[0]}, {block()}); };
    const Value rows = load(own(l.routing.row), {.padding = -1});
    const Value weight = expand_dims(widen(load(own(l.weights))), 1);
    Var total = zeros(tile, f32);
    for (Value i : range(cdiv(l.inner(), tile[1]))) {
      const auto part = [&](const Tensor& x) { return x.tile({1, tile[1]}, {0, i}).take(0, rows); };
      const Value given = widen(load(part(hidden)));
      const Vjp units = vjp([](const Values& v) { return Values{silu_of(v[0], fast) * v[1]}; },
                            {widen(load(part(products[0]))), widen(load(part(products[1])))});
      const Values found = units.pullback({given * weight});
      for (const int which : {0, 1})
        store(part(of_products[which]), cast(found[which], hidden.dtype()));
      store(part(hidden), cast(units.results[0] * weight, hidden.dtype()));
      total += given * units.results[0];
    }
    if (of_weights.defined()) store(own(of_weights), cast(sum(total, 1), of_weights.dtype()));
  });
}

void moe_backward(Tensor grad, std::optional<Tensor> saved, Tensor x, Tensor gate, Tensor up,
                  Tensor down, Tensor experts, Tensor weights) {
  const Layer l(x, gate, up, down, experts, weights);
  require(grad.dtype() == x.dtype(), "grad must have x's type");
  require_shape(grad, x.shape(), "grad must have x's shape");
  const Values both{2, l.rows, l.inner()};
  if (saved) require_shape(*saved, both, "out1 must be what moe has saved");
  const Tensor dx = output_gradient("x", x), d_gate = output_gradient("gate", gate),
               d_up = output_gradient("up", up), d_down = output_gradient("down", down),
               d_weights = output_gradient("weights", weights);
  l.declare_work(6);
  const Groups groups = l.routing.groups();
  const Tensor products = saved ? *saved : aligned_workspace(both, x.dtype());
  if (!saved) gated_products(l, {}, products);

  // Sorted copies let TMA feed all six products.
  const Tensor inputs = l.for_rows(l.width()), grads = l.for_rows(l.width());
  for_token_parts(l, [&](const TokenPart& part) {
    const Value& token = part.token;
    const Value input = load(part.of(x, token)), given = load(part.of(grad, token));
    for (Value choice : range(weights.dim(1))) {
      const Value row = load(l.routing.row[token][choice]);
      if (d_gate.defined() || d_up.defined()) store(part.of(inputs, row), input);
      store(part.of(grads, row), given);
    }
  });
  const Tensor hidden = l.for_rows(l.inner()), of_products = aligned_workspace(both, x.dtype());
  multiply_groups(groups, grads, l.down.transpose(), hidden);
  through_activation(l, products, hidden, of_products, d_weights);
  if (d_down.defined()) multiply_along_k(groups.ends(), hidden.transpose(), grads, d_down);
  if (d_gate.defined()) multiply_along_k(groups.ends(), inputs.transpose(), of_products[0], d_gate);
  if (d_up.defined()) multiply_along_k(groups.ends(), inputs.transpose(), of_products[1], d_up);
  if (!dx.defined()) return;

  const Workload sizes = groups.workload(l.width(), 2 * l.inner());
  const Tiling t = choose_tiling(group_tilings(sizes), sizes, "input_blocking");
  groups.fill(t, grads, [&](const GroupTile& tile) {
    Var acc = zeros({t.m, t.n}, f32);
    for (const auto& [which, weight] : {std::pair(0, l.gate), {1, l.up}})
      for (Value k : range(tile.steps(l.inner(), t.k)))
        acc = mma(of_products.window({t.m, t.k}, {which, tile.row, k * t.k}),
                  weight.transpose().tile({t.k, t.n}, {tile.group, k, tile.column}), acc);
    return Value(acc);
  });
  add_choices(l, grads, {}, dx);
}

}  // namespace

void add_moe_kernels(std::vector<Kernel>& library) {
  library.push_back(
      define("moe", moe, {"x", "gate", "up", "down", "experts", "weights", {"save", false}}));
  library.push_back(
      define_backward(library.back(), moe_backward,
                      {"grad", "out1", "x", "gate", "up", "down", "experts", "weights"},
                      {"x", "gate", "up", "down", "weights"}));
}

}  // namespace kiln::kernels
