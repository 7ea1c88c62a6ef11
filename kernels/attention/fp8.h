#pragma once

#include "dsl/kiln.h"
#include "dsl/online_softmax.h"

// What attention needs to use Hopper's fp8 products.
namespace kiln::kernels::detail {

/// Reorders each 16 columns so that an fp8 result of wgmma is already held as an operand must be.
Value in_operand_order(const Value& x);

/// Launches a copy of v with the keys innermost, in the order of the weights.
Tensor reordered(const Tensor& v, int64_t size);

/// `acc + weights values`. A product of fp8 is added in f32, for the reason below.
Value add_product(const Value& weights, const Value& values, const Value& acc);

/// The tensor cores keep about 14 bits of a sum and drop the rest, so a long one comes out too
/// small: by a fifth after 16384 equal terms. A warpgroup therefore sets its accumulator aside now
/// and then, in shared memory that also stages its results.
class ChunkedAccumulator {
 public:
  ChunkedAccumulator(int64_t rows, int64_t columns);

  /// Runs `count` steps of `keys` keys, which add to `acc`.
  void run(const Value& count, int64_t keys, Var& acc, const OnlineSoftmax& softmax,
           const std::function<void(const Value&)>& step);
  void store_result(const Tensor& to, const Value& result);

 private:
  Tensor aside_;
  Var storing_;
};

}  // namespace kiln::kernels::detail
