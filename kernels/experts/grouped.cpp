#include <bit>

#include "kernels/common.h"
#include "kernels/families.h"
#include "kernels/gemm/blocking.h"
#include "kernels/gemm/paired.h"

namespace kiln::kernels {
namespace {

struct GroupTile {
  Value group;
  Value row, end;  ///< The tile's first row, and the end of its group's.
  Value column;

  /// This tile of a result, which ends where its group does. TMA needs to see that `row` is
  /// not negative.
  Tensor in(const Tensor& matrix, const Shape& shape) const {
    return matrix.slice(0, 0, end).window(shape, {maximum(row, 0), column * shape[1]});
  }
};

/// Runs `body` on this block's share of all groups' tiles. The rows after the last end count as one
/// more group.
void for_group_tiles(const Blocking& t, const Tensor& ends, const Value& all_rows,
                     const Value& columns, const std::function<void(const GroupTile&)>& body) {
  Var begin = 0, next = block();
  for (Value group : range(ends.dim(0) + 1)) {
    const Value given = where(group < ends.dim(0), load(ends[group]), all_rows);
    const Value end = cast(given, index_type());
    const Value rows = cdiv(end - begin, t.m);
    for (Value number : range(next, rows * columns, block_count())) {
      independent_trips();
      const auto [i, j] = banded_tile(number, rows, columns, 16);
      body({group, begin + i * t.m, end, j});
      next += block_count();
    }
    next -= rows * columns;
    begin = end;
  }
}

std::vector<Blocking> group_blockings() {
  if (!target().wgmma) return {{128, 128, 32, 8}, {64, 128, 32, 4}};
  return {
      {128, 256, 64, 8}, {64, 256, 64, 4}, {128, 128, 64, 4}, {64, 128, 64, 4}, {128, 192, 64, 4}};
}

void multiply_groups(const Tensor& a, const Tensor& b, const Tensor& ends, const Tensor& c) {
  if (suits_paired_products(a.dtype(), c.dim(0) / maximum(b.dim(0), 1)))
    return paired_grouped_gemm(a, b, ends, c);
  const Blocking t = choose_blocking(
      group_blockings(), {.m = c.dim(0), .n = c.dim(1), .k = a.dim(1), .groups = b.dim(0)});
  const Value columns = cdiv(c.dim(1), t.n);
  launch_blocks(t, cdiv(c.dim(0), t.m) + b.dim(0), columns, [&] {
    for_group_tiles(t, ends, c.dim(0), columns, [&](const GroupTile& tile) {
      Var acc = zeros({t.m, t.n}, f32);
      for (Value k : range(where(tile.group < b.dim(0), cdiv(a.dim(1), t.k), 0)))
        acc = mma(a.window({t.m, t.k}, {tile.row, k * t.k}),
                  b.tile({t.k, t.n}, {tile.group, k, tile.column}), acc);
      store(tile.in(c, {t.m, t.n}), cast(acc, c.dtype()));
    });
  });
}

void require_indices(const Tensor& x, std::string_view message) {
  require(x.dtype() == i32 || x.dtype() == i64, message);
}

/// Rows `ends[g - 1]` to `ends[g]` of a[M,K] times b[g], for b[G,K,N]. Rows after those are zero.
Tensor grouped_matmul(Tensor a, Tensor b, Tensor ends) {
  require(a.rank() == 2 && b.rank() == 3, "a must be [M,K] and b [groups,K,N]");
  require(is_half(a.dtype()) && a.dtype() == b.dtype(), "a and b must both be f16 or bf16");
  require(a.dim(1) == b.dim(1), "the inner extents differ");
  require_shape(ends, {b.dim(0)}, "ends must have one element for each group");
  require_indices(ends, "ends must be i32 or i64");
  const Tensor c = output({a.dim(0), b.dim(2)}, a.dtype());
  work(2 * cast(c.numel(), i64) * a.dim(1), 2 * (cast(a.numel(), i64) + b.numel() + c.numel()));
  launch({.warps = 8}, [&] { check_offsets(ends, "ends", a.dim(0)); });
  a = aligned(a), b = aligned(b);
  multiply_groups(a, b, ends, c);
  return c;
}

/// The choices, sorted by expert. Their order within an expert varies, which no result depends on.
struct Routing {
  Tensor ends;
  Tensor token;  ///< Of each sorted row.
  Tensor row;    ///< Of each choice, or -1 for a choice of -1, which is no expert.
};

Routing route(const Tensor& choices, const Value& experts) {
  constexpr int64_t tile = 256;
  const Value count = choices.numel();
  const Tensor counts = workspace({experts}, i32, {.zeroed = true});
  const Routing r{workspace({experts}, i32), workspace({count}, i32), workspace({count}, i32)};
  const auto mine = [](const Tensor& list) { return list.flatten().tile({tile}, {block()}); };
  launch({.grid = cdiv(count, tile), .warps = 8}, [&] {
    const Value expert = load(mine(choices), {.padding = -1});
    const Value place = block() * tile + arange(tile), each = choices.dim(1);
    check(expert >= -1 && expert < experts, "experts[{}][{}] is {}, but there are {} experts",
          {place / each, place % each, expert, experts});
    store(mine(r.row), atomic_add(elements(counts, {expert}), 1, {.order = Order::relaxed}));
  });
  const int64_t most = std::bit_ceil<uint64_t>(std::max<int64_t>(32, choose_extent(experts, 1024)));
  // Even with no choices, one block has to write the ends.
  launch({.grid = maximum(cdiv(count, tile), 1), .warps = 8}, [&] {
    const Value sizes = load(counts.tile({most}, {0})), ends = cumsum(sizes, 0);
    const Value expert = load(mine(choices), {.padding = -1});
    const Value row =
        where(expert >= 0, take_along_axis(ends - sizes, expert, 0) + load(mine(r.row)), -1);
    store(mine(r.row), row);
    scatter(r.token, {row},
            cast((block() * tile + arange(tile)) / maximum(choices.dim(1), 1), i32));
    for (auto _ : when(block() == 0)) store(r.ends.tile({most}, {0}), ends);
  });
  return r;
}

/// silu(x gate) * (x up), for each sorted row's token and expert.
void gated_products(const Tensor& x, const Tensor& gate, const Tensor& up, const Routing& r,
                    const Tensor& hidden) {
  // A producer that gathers is slow, and takes registers from the widest tile of four warps.
  std::vector<Blocking> choices = group_blockings();
  std::erase_if(choices, [](const Blocking& t) { return t.n == 192; });
  Blocking t = choose_blocking(choices,
                               {.m = hidden.dim(0),
                                .n = 2 * hidden.dim(1),
                                .k = x.dim(1),
                                .row_cost = 40,
                                .groups = gate.dim(0)},
                               "gated_blocking");
  t.n /= 2;
  const Value columns = cdiv(hidden.dim(1), t.n);
  launch_blocks(t, cdiv(hidden.dim(0), t.m) + gate.dim(0), columns, [&] {
    for_group_tiles(t, r.ends, load(r.ends[gate.dim(0) - 1]), columns, [&](const GroupTile& tile) {
      const Value tokens =
          load(r.token.slice(0, 0, tile.end).window({t.m}, {tile.row}), {.padding = -1});
      Var g = zeros({t.m, t.n}, f32), u = zeros({t.m, t.n}, f32);
      for (Value k : range(cdiv(x.dim(1), t.k))) {
        const Value rows = load(x.tile({1, t.k}, {0, k}).take(0, tokens));
        g = mma(rows, gate.tile({t.k, t.n}, {tile.group, k, tile.column}), g);
        u = mma(rows, up.tile({t.k, t.n}, {tile.group, k, tile.column}), u);
      }
      store(tile.in(hidden, {t.m, t.n}), cast(g * sigmoid(g, fast) * u, hidden.dtype()));
    });
  });
}

/// A mixture of SwiGLU experts: token t gets `weights[t,c]` of the result of expert `experts[t,c]`.
Tensor moe(Tensor x, Tensor gate, Tensor up, Tensor down, Tensor experts, Tensor weights) {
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
  require_indices(experts, "experts must be i32 or i64");
  require_shape(weights, experts.shape(), "weights must have the shape of experts");
  require(is_half(weights.dtype()) || weights.dtype() == f32, "weights must be f16, bf16 or f32");
  const Value count = experts.numel();
  require(count <= std::numeric_limits<int32_t>::max(), "there can be at most 2^31 - 1 choices");
  const Tensor y = output(x.shape(), x.dtype());
  work(6 * cast(count, i64) * gate.dim(1) * gate.dim(2), 6 * cast(gate.numel(), i64));

  const Routing r = route(experts, gate.dim(0));
  const Tensor hidden = aligned_workspace({count, gate.dim(2)}, x.dtype());
  const Tensor results = aligned_workspace({count, x.dim(1)}, x.dtype());
  x = aligned(x), gate = aligned(gate), up = aligned(up);
  gated_products(x, gate, up, r, hidden);
  multiply_groups(hidden, aligned(down), r.ends, results);

  constexpr int64_t width = 2048;
  const Value parts = cdiv(y.dim(1), width);
  // A token has too few choices for fetching ahead to pay.
  launch({.grid = y.dim(0) * parts, .warps = 4, .stages = 1}, [&] {
    const Value token = block() / parts, part = block() % parts;
    Var total = zeros({width}, f32);
    for (Value choice : range(experts.dim(1))) {
      const Value row = load(r.row[token * experts.dim(1) + choice]);
      total += widen(load(results.tile({width}, {row, part}))) *
               where(row < 0, 0, widen(load(weights[token][choice])));
    }
    store(y.tile({width}, {token, part}), cast(total, y.dtype()));
  });
  return y;
}

}  // namespace

void add_grouped_kernels(std::vector<Kernel>& library) {
  library.push_back(define("grouped_matmul", grouped_matmul, {"a", "b", "ends"}));
  library.push_back(define("moe", moe, {"x", "gate", "up", "down", "experts", "weights"}));
}

}  // namespace kiln::kernels
