#include <cmath>
#include <numbers>

#include "dsl/online_softmax.h"
#include "kernels/attention/fp8.h"
#include "kernels/attention/problem.h"
#include "kernels/families.h"

namespace kiln::kernels {
namespace {

/// Queries and keys. Small heads give the tensor cores little to do for each exponential, so it
/// takes more warpgroups to keep them busy.
std::pair<int64_t, int64_t> choose_tile(const Tensor& q, int64_t size, bool causal) {
  if (target().tensor_memory && size_of(q.dtype()) == 2) return {size <= 128 ? 256 : 128, 64};
  if (!target().wgmma || size_of(q.dtype()) != 2)
    return {64, size <= (q.dtype() == f32 ? 64 : 128) ? 64 : 32};
  const bool is_long = size <= 64 && choose(q.dim(2) > (causal ? 8192 : 2048));
  // Short causal rows would waste much of a high tile. Two blocks share an SM there instead.
  const int64_t m = choose(q.dim(2) <= 64) ? 64 : is_long ? 192 : size > 64 || causal ? 128 : 256;
  const bool has_few_keys = size > 128 || (size <= 64 && !is_long && m > 64);
  return {tunable("m", {128, 192, 256}, m), tunable("n", {64, 96, 128}, has_few_keys ? 64 : 128)};
}

Tensor attend(Tensor q, Tensor k, Tensor v, bool causal) {
  const int64_t size = specialize(q.dim(3)), value_size = specialize(v.dim(3));
  const int64_t d = cdiv(size, 32) * 32, e = cdiv(value_size, 32) * 32;
  const auto [m, n] = choose_tile(q, std::max(d, e), causal);
  Tensor out = output({q.dim(0), q.dim(1), q.dim(2), v.dim(3)}, q.dtype());
  const Grid grid{cdiv(q.dim(2), m), q.dim(1), q.dim(0)};
  launch({.grid = grid, .warps = target().tensor_memory && m > 64 ? 8 : static_cast<int>(m / 16)},
         [&] {
           const Value i = block_count() - 1 - block(), h = block(1), b = block(2);
           const Value key_head = h / (q.dim(1) / k.dim(1));
           const Tensor keys = k[b][key_head], values = v[b][key_head];
           const Value queries = load(q.tile({m, d}, {b, h, i, 0})), row = i * m + iota({m, 1}, 0);
           const Value end = causal ? minimum(k.dim(2), (i + 1) * m) : k.dim(2);
           OnlineSoftmax softmax(m, {std::numbers::log2e / std::sqrt(size), v.dtype(), 4});
           Var acc = zeros({m, e}, f32);
           for (Value j : range(cdiv(end, n) - 1, -1, -1)) {
             const Value products = mma(queries, transpose(load(keys.tile({n, d}, {j, 0}))));
             const Value is_seen = j * n + iota({1, n}, 1) < (causal ? minimum(end, row + 1) : end);
             const Value s = where(is_seen, products, -infinity);
             acc *= softmax.make_room_quickly(s);
             const Value weights = cast(softmax.weigh(s), v.dtype());
             acc = detail::add_product(weights, load(values.tile({n, e}, {j, 0})), acc);
           }
           store(out.tile({m, e}, {b, h, i, 0}), cast(acc * softmax.normaliser(), q.dtype()));
         });
  return out;
}

/// With the library's checks of the arguments.
Tensor attention_plain(Tensor q, Tensor k, Tensor v, bool causal) {
  detail::Problem(q, k, v, {.causal = causal}).declare_work(2, 1);
  require(maximum(q.dim(3), v.dim(3)) <= 256, "a head size must be from 1 to 256");
  return attend(q, k, v, causal);
}

}  // namespace

void add_attention_plain_kernels(std::vector<Kernel>& library) {
  library.push_back(define("attention_plain", attention_plain, {"q", "k", "v", {"causal", false}}));
}

}  // namespace kiln::kernels
