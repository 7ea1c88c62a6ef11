#pragma once

#include <string_view>

#include "core/memory.h"

// The thread level. These scalars differ from thread to thread, and the author synchronises.
namespace kiln {

/// Indices within the role (each of its copies counts from 0), and within the warp.
KILN_API Value thread(Location where = Location::current());
KILN_API Value warp(Location where = Location::current());
KILN_API Value lane(Location where = Location::current());
/// True in one lane of each warp.
KILN_API Value elect(Location where = Location::current());
/// The same number, marked as each thread's own, so that an access with it happens in each thread.
KILN_API Value per_thread(const Operand& scalar);

// All 32 lanes take part. A lane with no source keeps its own value.
KILN_API Value shuffle(const Operand& x, const Operand& from_lane);
KILN_API Value shuffle_xor(const Operand& x, const Operand& mask);
KILN_API Value shuffle_up(const Operand& x, const Operand& distance);
KILN_API Value shuffle_down(const Operand& x, const Operand& distance);
KILN_API Value vote_any(const Operand& condition);
KILN_API Value vote_all(const Operand& condition);
/// A u32 with a bit for each lane.
KILN_API Value ballot(const Operand& condition);

KILN_API void sync_warp(Location where = Location::current());
/// Named barriers 1 to 7, among `threads` threads; the others are the compiler's.
KILN_API void barrier_sync(int id, int threads, Location where = Location::current());
KILN_API void barrier_arrive(int id, int threads, Location where = Location::current());
/// An acquire-release fence.
KILN_API void fence(Scope scope, Location where = Location::current());
/// Orders this thread's accesses to shared memory before later ones by TMA or `mma_async`.
KILN_API void fence_async_proxy(Location where = Location::current());

/// The address of a tensor's first element: a u32 in shared memory, a u64 in global memory. A
/// shared tensor without a layout is row-major once its address is taken.
KILN_API Value address_of(const Tensor& tensor, Location where = Location::current());

/// This thread copies `bytes` (4, 8 or 16) that start at the given elements. Those past the global
/// tensor's edge are zeros.
KILN_API void cp_async(const Tensor& global, const Tensor& shared, int bytes,
                       Location where = Location::current());
KILN_API void cp_async_commit(Location where = Location::current());
/// Waits until at most `pending` of this thread's groups are unfinished.
KILN_API void cp_async_wait(int pending, Location where = Location::current());

/// `count` (1, 2 or 4) 8x8 matrices of 16-bit elements, as u32 registers. Lane 8q + r passes the
/// first element of row r of matrix q.
KILN_API Values ldmatrix(const Tensor& row, int count, bool transposed = false,
                         Location where = Location::current());
KILN_API void stmatrix(const Tensor& row, const Values& registers, bool transposed = false,
                       Location where = Location::current());

struct PtxOptions {
  /// The results depend on the operands alone, which may then be tiles.
  bool pure = false;
};
/// Inline PTX. `$0`, `$1`, ... name the results and then the operands; 8-bit values travel in
/// 16-bit registers, and bools in predicates.
KILN_API Values inline_ptx(std::string_view text, const std::vector<DType>& results,
                           const Values& operands, PtxOptions options = {},
                           Location where = Location::current());

}  // namespace kiln
