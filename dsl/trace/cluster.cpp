// Blocks exchange tiles by `st.async`, which completes on the receiver's mbarrier. A cluster
// barrier would also wait for every store to global memory, and empty the L1 cache.

#include "dsl/trace/cluster.h"

#include "dsl/core/math.h"
#include "dsl/core/shape.h"
#include "dsl/threads.h"
#include "dsl/trace/view.h"

namespace kiln::detail {

namespace {

/// An i32 in shared memory that is 0 when the launch starts.
Tensor new_counter() {
  Trace& trace = tracing();
  const mlir::OpBuilder::InsertionGuard guard(trace.builder);
  // A body that is traced twice must come out the same, and is never run.
  if (!trace.options.trace_loops_twice)
    trace.builder.setInsertionPointToStart(trace.launch->op.getBody());
  Tensor counter = shared({}, i32, "count of exchanges");
  store(counter, 0);
  return counter;
}

/// `st.async` moves 4 or 8 bytes.
Value as_words(const Value& tile) {
  if (tile.dtype() == boolean) return cast(tile, u32);
  const int bytes = size_of(tile.dtype());
  return cast(bitcast(tile, unsigned_of_size(bytes)), bytes == 8 ? u64 : u32);
}

Value from_words(const Value& words, DType type) {
  return type == boolean ? words != 0 : bitcast(cast(words, unsigned_of_size(size_of(type))), type);
}

/// Sends each element of `own` to its place in `row` in every block. `index` is the thread's.
void send(const Tensor& own, const Tensor& row, int64_t count, const Value& barrier,
          const Value& index) {
  const int blocks = cluster_size();
  const auto send_one = [&](const Value& number) {
    const Value element = number / blocks;
    inline_ptx(fmt::format(".reg .b32 place, arrival;\nmapa.shared::cluster.u32 place, $0, $3;\n"
                           "mapa.shared::cluster.u32 arrival, $1, $3;\n"
                           "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b{} "
                           "[place], $2, [arrival];",
                           8 * size_of(own.dtype())),
               {},
               {address_of(row[element]), barrier, load(own[element]), cast(number % blocks, i32)});
  };
  if (count * blocks <= 32) {
    for (auto _ : when(index < count * blocks)) send_one(index);
  } else {
    for (Value number :
         range(index, count * blocks, inline_ptx("mov.u32 $0, %ntid.x;", {i32}, {})[0]))
      send_one(number);
  }
}

}  // namespace

Value address_of_first(const Barriers& barriers) {
  Trace& trace = tracing();
  const mlir::Value group = trace.get(barriers[0].group());
  return trace.wrap(
      trace.emit<mlir::UnrealizedConversionCastOp>(trace.type_of(i32), group).getResult(0), i32);
}

Values gather_over_cluster(const Values& tiles) {
  Trace& trace = tracing();
  // In a loop a block can be one iteration ahead of another, so iterations use two sets of
  // everything in turn.
  const int sets = trace.scopes.is_in_loop() ? 2 : 1, blocks = cluster_size();
  const Barriers full(sets, blocks, "exchange within the cluster");
  const Value first = address_of_first(full);
  const Tensor counter = sets > 1 ? new_counter() : Tensor();
  const Value iteration = sets > 1 ? load(counter) : cast(0, i32), set = iteration & 1;
  const Value barrier = first + 8 * set;

  std::vector<Tensor> sent, received;
  int64_t bytes = 0;
  for (const Value& tile : tiles) {
    const Value words = reshape(as_words(tile), {-1});
    sent.push_back(shared({sets, words.dim(0)}, words.dtype(), "this block's part")[set]);
    received.push_back(shared({sets, blocks, words.dim(0)}, words.dtype(), "all parts")[set]);
    store(sent.back(), words);
    bytes += words.dim(0) * size_of(words.dtype());
  }
  sync_threads();
  if (sets > 1) store(counter, iteration + 1);
  // The arrival also says that this block has read the last iteration's parts.
  const Value index = inline_ptx("mov.u32 $0, %tid.x;", {i32}, {})[0];
  for (auto _ : when(index < blocks))
    inline_ptx(fmt::format(".reg .b32 arrival;\nmapa.shared::cluster.u32 arrival, $0, $1;\n"
                           "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [arrival], {};",
                           bytes),
               {}, {barrier, index});
  for (auto [tile, own, table] : llvm::zip(tiles, sent, received))
    send(own, table[cluster_rank()], ir::product(tile.shape()), barrier, index);
  full[set].wait(iteration >> 1);

  Values all;
  for (auto [tile, table] : llvm::zip(tiles, received)) {
    Shape shape = tile.shape();
    shape.insert(shape.begin(), blocks);
    all.push_back(reshape(from_words(load(table), tile.dtype()), shape));
  }
  return all;
}

}  // namespace kiln::detail
