// A reduce-scatter straight from registers. With two blocks and an accumulator of 16 columns:
//
//   block 0: keeps columns 0-7,  sends 8-15  --st.async-->  block 1's inbox
//   block 1: keeps columns 8-15, sends 0-7   --st.async-->  block 0's inbox
//
// A thread sends to the thread with its own index, so an inbox is in the order of the registers.
// `st.async` completes on the receiver's mbarrier, which spares both sides a fence.

#include "dsl/cluster_sum.h"

#include "compiler/ir/marks.h"
#include "dsl/core/debug.h"
#include "dsl/core/host.h"
#include "dsl/core/math.h"
#include "dsl/fragments.h"
#include "dsl/schedule.h"
#include "dsl/threads.h"
#include "dsl/trace/cluster.h"
#include "dsl/trace/operands.h"

namespace kiln {

using namespace detail;

namespace {

/// The words of the widest `st.async`.
constexpr int run = 4;

/// How many blocks get columns.
int count_owners(int64_t columns, int blocks) {
  while (columns / 8 % blocks != 0) --blocks;
  return blocks;
}

/// As tensor cores hold it. Columns come last, so each owner's registers are consecutive.
ThreadValueLayout accumulator_layout(int64_t rows, int64_t columns, int warps) {
  return {{rows, columns},
          Layout({{4, 8, warps}, {2, 2, rows / 16 / warps, columns / 8}},
                 {{2 * rows, 1, 16}, {rows, 8, 16 * warps, 8 * rows}})};
}

Values exchange_ptx(const std::string& text, const std::vector<DType>& results,
                    const Values& operands) {
  Values values = inline_ptx(text, results, operands);
  mlir::Block& block = *tracing().builder.getInsertionBlock();
  for (mlir::Operation& op : llvm::reverse(block)) {
    if (!llvm::isa<ir::PtxOp>(op)) continue;
    op.setAttr(ir::exchange_attribute, tracing().builder.getUnitAttr());
    break;
  }
  return values;
}

/// `slot` is [runs, threads, run].
void send(llvm::ArrayRef<Value> words, const Tensor& slot, const Value& barrier, int owner) {
  const Values remote = exchange_ptx(
      fmt::format("mapa.shared::cluster.u32 $0, $2, {0};\nmapa.shared::cluster.u32 $1, $3, {0};",
                  owner),
      {u32, u32}, {address_of(slot[0][thread()]), barrier});
  const int64_t pitch = int64_t{32} * current_role().warps * run * 4;
  for (int64_t i = 0; i < std::ssize(words); i += run)
    exchange_ptx(fmt::format("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
                             "[$0 + {}], {{$2, $3, $4, $5}}, [$1];",
                             i / run * pitch),
                 {}, {remote[0], remote[1], words[i], words[i + 1], words[i + 2], words[i + 3]});
}

}  // namespace

int64_t cluster_sum_bytes(int64_t rows, int64_t columns, int blocks) {
  return (blocks - 1) * rows * columns / count_owners(columns, blocks) * 4;
}

void sum_over_cluster(const Operand& tile,
                      const std::function<void(const Value&, const Value&)>& use) {
  Trace& trace = Trace::in_launch(tile.where, "sum_over_cluster");
  const int blocks = cluster_size(), warps = current_role().warps;
  if (tile.rank() != 2 || size_of(tile.dtype()) != 4 || tile.dim(0) % (16 * warps) != 0 ||
      tile.dim(1) % 8 != 0 || current_role().copies > 1)
    reject(
        "sum_over_cluster needs a role with no copies, and 32-bit elements in a multiple of "
        "[{},8], not {}",
        16 * warps, to_string(tile));
  // A second sum could overwrite an inbox that is still being read.
  if (trace.scopes.is_in_loop())
    reject("sum_over_cluster cannot be in a loop; launch a cluster for each sum");
  if (blocks == 1) return use(tile, 0);
  const int owners = count_owners(tile.dim(1), blocks);
  const int64_t rows = tile.dim(0), width = tile.dim(1) / owners, threads = int64_t{32} * warps;
  const int64_t each = rows * width / threads;
  const Values held = fragment(tile, accumulator_layout(rows, tile.dim(1), warps));
  const Value rank = cluster_rank();

  // A slot for each other block, in the order of their ranks.
  const Tensor inbox =
      shared({blocks - 1, each / run, threads, run}, tile.dtype(), "others' parts");
  const Barriers full(1, 1, "others' parts", tile.where);
  trace.get(full[0].group())
      .getDefiningOp()
      ->setAttr(ir::exchange_attribute, trace.builder.getUnitAttr());
  const Value barrier = address_of_first(full);
  for (int owner = 0; owner < owners; ++owner)
    for (auto _ : when(rank != owner))
      send(llvm::ArrayRef(held).slice(owner * each, each), inbox[rank - (rank > owner)], barrier,
           owner);

  for (auto _ : when(owners == blocks ? Value(true) : rank < owners)) {
    for (auto _ : when(thread() == 0))
      exchange_ptx(fmt::format("mbarrier.arrive.expect_tx.shared.b64 _, [$0], {};",
                               cluster_sum_bytes(rows, tile.dim(1), blocks)),
                   {}, {barrier});
    const ThreadValueLayout by_thread{
        {each / run, threads, run},
        Layout({threads, {run, each / run}}, {each / run, {each / run * threads, 1}})};
    Values own(held.begin(), held.begin() + each);
    for (int owner = 1; owner < owners; ++owner)
      for (int64_t i = 0; i < each; ++i)
        own[i] = where(rank == owner, held[owner * each + i], own[i]);
    full[0].wait(0);

    std::vector<Values> slots;
    for (int slot = 0; slot + 1 < blocks; ++slot)
      slots.push_back(fragment(load(inbox[slot]), by_thread));
    Values sums;
    for (int64_t i = 0; i < each; ++i) {
      // This block's own term goes in before slot `rank`. The first two terms commute.
      Value sum = slots[0][i] + (owners > 2 ? where(rank > 1, slots[1][i], own[i]) : own[i]);
      for (int b = 2; b < blocks; ++b) {
        Value term = slots[b - 1][i];
        if (b < owners) term = where(rank == b, own[i], term);
        if (b + 1 < owners) term = where(rank > b, slots[b][i], term);
        sum = sum + term;
      }
      sums.push_back(sum);
    }
    use(from_fragment(sums, accumulator_layout(rows, width, warps)), rank * width);
  }
}

}  // namespace kiln
