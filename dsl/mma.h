#pragma once

#include <optional>
#include <string>

#include "core/tensor.h"

namespace kiln {

/// An operand of a product: a tile, or a tensor in shared memory.
struct MmaOperand {
  MmaOperand(const Value& value, Location at = Location::current()) : tile(value), where(at) {}
  MmaOperand(const Var& var, Location at = Location::current()) : tile(var), where(at) {}
  MmaOperand(const Tensor& memory, Location at = Location::current()) : tensor(memory), where(at) {}

  Value tile;
  std::optional<Tensor> tensor;
  Location where;
};

class TiledMma;

/// `accumulator + a b`, for a[M,K] and b[K,N] of one type, with one leading batch axis or none.
/// The accumulator is f32, or f64 or i32 for those inputs. f32 inputs keep all their bits; cast
/// them to tf32 to use tensor cores.
KILN_API Value mma(const MmaOperand& a, const MmaOperand& b, const Operand& accumulator);
KILN_API Value mma(const MmaOperand& a, const MmaOperand& b);
/// With the author's choice of instruction and arrangement of warps.
KILN_API Value mma(const MmaOperand& a, const MmaOperand& b, const Operand& accumulator,
                   const TiledMma& tiled);

/// `mma` for an f16 or bf16 a[M,K] that has two elements in each four along K, and K a multiple of
/// 64. `kept`[M,K/2] has those elements. `positions` is u16[M,K/16], with a nibble for each four,
/// lowest first: for places i < j it is `i | (j ^ 1) << 2`, so that padding is valid too.
KILN_API Value mma_sparse(const MmaOperand& kept, const Operand& positions, const MmaOperand& b,
                          const Operand& accumulator);

/// Marks the result of an `mma` that is directly in a `range`: the product, and all that needs it,
/// runs so many iterations late, from 0 to 7. It changes no result.
KILN_API Value lag(int iterations, const Operand& product);

/// Marks any result: warps of its own, as many as the launch names, compute it as role 1, 2 or 3.
/// What follows from it goes with it, but for products, which are role 0's unless they are marked.
/// Values pass between roles through shared memory. It changes no result.
KILN_API Value in_role(int role, const Operand& result);

/// Like `mma`, but the result is pending: it can be the next product's accumulator or live in a
/// `Var`, and is read through `wait`. Without asynchronous tensor cores it is an ordinary `mma`.
KILN_API Value mma_async(const MmaOperand& a, const MmaOperand& b, const Operand& accumulator);
KILN_API Value mma_async(const MmaOperand& a, const MmaOperand& b, const Operand& accumulator,
                         const TiledMma& tiled);

/// Waits for a pending product or copy, and for all older ones of its kind.
KILN_API Value wait(const Operand& pending);
/// Likewise for the accumulator of an asynchronous `gemm`.
KILN_API void wait(const Tensor& accumulator, Location where = Location::current());
/// Runs `body`, which may only work on scalars, at the first point where `pending` is known to be
/// done: after the next `wait` for it, or in a loop that carries it, one iteration later.
KILN_API void after(const Operand& pending, const std::function<void()>& body);

}  // namespace kiln
