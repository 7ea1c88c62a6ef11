// Stream-K. Where the last wave of tiles would leave blocks idle, they all share out the iterations
// of those tiles' loops. Each leaves its sums in a workspace, and the last to do so adds them all,
// in a fixed order. No block waits for another, so they need not be on the device together.
//
//   scf.for %tile {                      scf.for %turn {
//     %c = scf.for %k = 0 to %n            %own = scf.for %k = <this turn's part of 0 to %n>
//     kiln.store %c }             =>       %c, %last = scf.if <the tile is cut> {
//                                            kiln.store %own, %part; kiln.atomic add %counter
//                                            <the sum of all parts, if it came last> }
//                                          scf.if %last { kiln.store %c } }

#include "compiler/schedule/stream_k.h"

#include "compiler/passes/passes.h"
#include "compiler/schedule/persist.h"
#include "compiler/schedule/split_sums.h"
#include "compiler/schedule/tile_order.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

namespace kiln::ir {

namespace {

using Shares = kiln::detail::StreamK<Index>;

/// One block loads all of a tile's parts, so each must be worth that, and they must be few.
constexpr int fewest_steps = 4, most_parts = 4;
constexpr int64_t most_shared_steps = int64_t{1} << 30;

/// The host's count of a loop's iterations.
Index count_steps(IrBuilder& host, scf::ForOp loop, const Index& workers) {
  const auto wide = [&](Value bound) {
    return Index(host, host.wide(bound.getType().isInteger(32) ? host.emit<WrapOp>(bound) : bound));
  };
  const Index steps = cdiv(maximum(wide(loop.getUpperBound()) - wide(loop.getLowerBound()), 0),
                           wide(loop.getStep()));
  host.emit<RequireOp>(steps <= most_shared_steps / workers,
                       "stream_k: the loop's iterations times the blocks are at most 2^30");
  return {host, host.resize(steps, host.getI32Type())};
}

/// The workspaces in which blocks leave and count their parts. A call that cuts no tile has none.
class Parts {
 public:
  Parts(IrBuilder& host, const Shares& shares, const Index& blocks, ValueRange sums, int groups)
      : groups_(groups) {
    const Index slots(host, host.wide(where(shares.cut_tiles() > 0, blocks * 2, 0)));
    int64_t bytes = 0;
    for (const Value sum : sums) bytes += size_of(sum);
    Index address(host, host.emit<WorkspaceOp>(host.getI64Type(), slots * bytes, false));
    for (const Value sum : sums) {
      const auto tile = cast<RankedTensorType>(sum.getType());
      Point shape{0};
      llvm::append_range(shape, tile.getShape());
      const auto constant = [&](int64_t value) { return host.i32(value); };
      SmallVector<Value> extents = llvm::map_to_vector(shape, constant);
      extents.front() = blocks * 2;
      tensors_.push_back(
          {tile, address, extents, llvm::map_to_vector(computeStrides(shape), constant)});
      address = address + slots * size_of(sum);
    }
    counters_ = host.emit<WorkspaceOp>(host.getI64Type(), slots / 2 * (4 * groups), true);
  }

  /// The window of the sum `index` in a slot.
  Value window(IrBuilder& at, size_t index, Value slot) const {
    const auto& [tile, address, extents, strides] = tensors_[index];
    const int rank = static_cast<int>(extents.size());
    const Value root = at.emit<GlobalOp>(at.getType<MemoryType>(tile.getElementType(), rank),
                                         address, extents, strides, parts_resource);
    Registers origin(rank, at.i32(0));
    origin.front() = slot;
    return new_window(at, root, origin, llvm::to_vector(llvm::seq(1, rank)), tile.getShape());
  }

  /// Publishes this block's part, and gives how many others have come before it.
  Index arrive(IrBuilder& at, const Index& tile) const {
    const Index group = groups_ > 1 ? Index(at, at.emit<IdOp>(Id::warp, true)) / 4 : 0;
    const Index address = Index(at, counters_) + (tile * groups_ + group) * 4;
    const Type word = at.getI32Type();
    const Value root = at.emit<GlobalOp>(at.getType<MemoryType>(word, 0), address, ValueRange(),
                                         ValueRange(), counter_resource);
    return {at, at.emit<AtomicOp>(word, new_window(at, root, {}, {}, {}), ValueRange(), Value(),
                                  at.i32(1), Value(), Update::add, Ordering::acq_rel, Reach::gpu)};
  }

 private:
  struct Stack {
    RankedTensorType tile;
    Value address;
    SmallVector<Value> extents, strides;
  };

  static int64_t size_of(Value sum) {
    return round_up(product(shape_of(sum)) * bytes_of(getElementTypeOrSelf(sum)), 16);
  }

  SmallVector<Stack> tensors_;
  Value counters_;
  int groups_;  // Warpgroups that share a tile's rows finish them apart, so each has a counter.
};

}  // namespace

std::string obstacle_to_stream_k(LaunchOp launch, ArrayRef<Feed> feeds) {
  if (std::string why = obstacle_to_parts(launch, feeds); !why.empty()) return why;
  scf::ForOp loop = loop_of_sums(feeds);
  if (!llvm::all_of(loop->getOperands().take_front(loop.getNumControlOperands()), is_host_value))
    return "the host does not know the loop's length";
  return workspaces_left(launch) < 2 ? "there is no workspace left for the parts" : "";
}

void share_last_wave(scf::ForOp loop, bool splits_rows) {
  auto tiles = cast<scf::ForOp>(loop->getParentOp());
  auto launch = tiles->getParentOfType<LaunchOp>();
  const int cluster = static_cast<int>(launch.getCluster());
  IrBuilder host(launch), at(tiles);
  const Index blocks(host, tiles.getStep()), workers = blocks / cluster;
  const Index steps = count_steps(host, loop, workers);
  const Shares shares(Index(host, tiles.getUpperBound()) / cluster, workers, steps,
                      maximum(cdiv(steps, most_parts), fewest_steps));
  const Registers sums = used_results(loop);
  const Parts parts(host, shares, blocks, sums,
                    splits_rows ? static_cast<int>(launch.getWarps()) / 4 : 1);

  // The blocks of a cluster take the same steps of neighbouring tiles.
  const Index block(at, tiles.getLowerBound()), worker = block / cluster, rank = block % cluster;
  const auto own = [&](const Index& of_cluster) {
    return (of_cluster * cluster + rank).assumed_non_negative();
  };
  tiles.setUpperBound(shares.waves() + shares.parts_of(worker));
  tiles.setLowerBound(at.i32(0));
  tiles.setStep(at.i32(1));
  const SmallVector<OpOperand*> numbers(
      llvm::make_pointer_range(tiles.getInductionVar().getUses()));
  at.setInsertionPointToStart(tiles.getBody());
  const Shares::Piece piece = shares.piece(worker, {at, tiles.getInductionVar()});
  const Value number = own(piece.tile);
  for (OpOperand* use : numbers) use->set(number);

  at.setInsertionPoint(loop);
  const Index begin(at, loop.getLowerBound()), stride(at, loop.getStep());
  const auto counter_at = [&](const Index& step) {
    return at.resize(begin + step.assumed_non_negative() * stride, loop.getStep().getType());
  };
  start_from_zero_unless(at, loop, piece.first_step == 0);
  loop.setLowerBound(counter_at(piece.first_step));
  loop.setUpperBound(counter_at(piece.end_step));

  Block rest;
  rest.getOperations().splice(rest.end(), tiles.getBody()->getOperations(), ++loop->getIterator(),
                              --tiles.getBody()->end());
  const SmallVector<OpOperand*> uses(llvm::make_pointer_range(loop->getUses()));
  at.setInsertionPointAfter(loop);
  const Index cut = piece.tile - shares.whole_tiles();
  Registers if_whole(sums);
  if_whole.push_back(at.flag(true));
  const Registers results = at.when(cut >= 0, if_whole, [&] {
    const Value slot = own(shares.slot(piece.tile, worker));
    for (auto [index, sum] : llvm::enumerate(sums))
      store_window(at, parts.window(at, index, slot), sum).setNoTma(true);
    const auto [first, last] = shares.workers_of(cut);
    const Index is_last = parts.arrive(at, own(cut)) == last - first;
    Registers totals =
        add_parts(at, first, where(is_last, last + 1, first),
                  llvm::map_to_vector(sums, [&](Value sum) { return zeros_like(at, sum); }),
                  [&](size_t index, Value other) {
                    const Value theirs = own(shares.slot(piece.tile, {at, other}));
                    return load_window(at, parts.window(at, index, theirs));
                  });
    totals.push_back(is_last);
    return totals;
  });
  for (OpOperand* use : uses) use->set(results[llvm::find(sums, use->get()) - sums.begin()]);
  at.when(results.back(), [&] {
    at.getInsertionBlock()->getOperations().splice(at.getInsertionPoint(), rest.getOperations());
  });
  explain(loop, "the blocks share the iterations of the last wave's tiles, and add their sums");
}

}  // namespace kiln::ir
