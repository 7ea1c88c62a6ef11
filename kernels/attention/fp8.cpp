#include "kernels/attention/fp8.h"

namespace kiln::kernels::detail {

Value in_operand_order(const Value& x) {
  return reshape(permute(reshape(x, {x.dim(0), -1, 2, 4, 2}), {0, 1, 3, 2, 4}), x.shape());
}

Tensor reordered(const Tensor& v, int64_t size) {
  const Tensor result = workspace({v.dim(0), v.dim(1), size, cdiv(v.dim(2), 16) * 16}, v.dtype());
  launch({.grid = {cdiv(v.dim(2), 128), v.dim(1), v.dim(0)}}, [&] {
    const Value tile = load(v.tile({128, size}, {block(2), block(1), block(0), 0}));
    store(result.tile({size, 128}, {block(2), block(1), 0, block(0)}),
          in_operand_order(transpose(tile)));
  });
  return result.transpose();
}

Value add_product(const Value& weights, const Value& values, const Value& acc) {
  return weights.dtype() == e4m3 ? acc + mma(weights, values) : mma(weights, values, acc);
}

ChunkedAccumulator::ChunkedAccumulator(int64_t rows, int64_t columns)
    : aside_(shared({rows, columns}, bf16, "partial result")), storing_(nothing_pending()) {}

void ChunkedAccumulator::run(const Value& count, int64_t keys, Var& acc,
                             const OnlineSoftmax& softmax,
                             const std::function<void(const Value&)>& step) {
  // Over so many keys, the loss is no greater than that of rounding the weights.
  const int64_t chunk = 2048 / keys;
  Var level = softmax.level();
  for (Value first : range(0, count, chunk)) {
    for (Value i : range(first, minimum(first + chunk, count))) step(i);
    for (auto _ : when(first > 0))
      acc += cast(load(aside_), f32) * exp2(level - softmax.level(), fast);
    for (auto _ : when(first + chunk < count)) {
      wait(storing_);
      store(aside_, cast(acc, bf16));
      acc = zeros(acc.shape(), f32);
      level = softmax.level();
    }
  }
}

void ChunkedAccumulator::store_result(const Tensor& to, const Value& result) {
  wait(storing_);
  store(aside_, result);
  storing_ = copy(aside_, to);
}

}  // namespace kiln::kernels::detail
