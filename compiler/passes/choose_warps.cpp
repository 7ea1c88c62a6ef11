// Gives a launch whose author left that open enough warps for its largest tile. A count with which
// products could not use warpgroups is rounded to one with which they can, unless the kernel could
// tell.
//
//   kiln.launch {warps = 0} { ... kiln.mma ... tensor<128x256xf32> }     =>     {warps = 8}
//   kiln.launch {warps = 6} { ... kiln.mma ... tensor<128x128xf32> }     =>     {warps = 8}

#include "compiler/analysis/liveness.h"
#include "compiler/analysis/uses.h"
#include "compiler/ir/marks.h"
#include "compiler/passes/passes.h"
#include "compiler/schedule/producer.h"
#include "compiler/targets/budget.h"

namespace kiln::ir {

namespace {

bool holds_independent_loop(Operation* op) {
  return llvm::any_of(collect<scf::ForOp>(op),
                      [](Operation* loop) { return loop->hasAttr(independent_attribute); });
}

int enough_warps(LaunchOp launch) {
  // An accumulator may take half of a thread's registers; other tiles come several at a time.
  int64_t threads = 128;
  launch.walk([&](Operation* op) {
    if (auto product_op = dyn_cast<MmaOp>(op)) {
      const int share = product_op.getDtype() == "f32" ? 2 : 1;  // Its operands take as many.
      threads = std::max(threads, share * words_in(product_op) / accumulator_registers);
    } else if (isa<LoopLikeOpInterface>(op) && holds<MmaOp>(*op)) {
      // All of a loop's accumulators together may take three quarters.
      int64_t words = 0;
      for (const Value result : op->getResults()) words += words_in(result);
      threads = std::max(threads, words / (accumulator_registers * 3 / 2));
      // So may all that a loop holds, unless consumers can take its iterations in turn. More than
      // eight warps would have no more registers.
      if (isa<scf::ForOp>(op) &&
          (collect<LoopLikeOpInterface>(op).size() == 1 || !holds_independent_loop(op)) &&
          most_live_words(cast<scf::ForOp>(op)) > 128 * accumulator_registers * 3 / 2)
        threads = std::max<int64_t>(threads, 256);
    } else if (isa<LoadOp, StoreOp, ReduceOp, ScanOp>(op)) {
      for (Value value : llvm::concat<Value>(op->getOperands(), op->getResults()))
        if (is_tile(value)) threads = std::max(threads, product(shape_of(value)) / 128);
    }
  });
  const auto warps = static_cast<int>(std::min<uint64_t>(32, llvm::PowerOf2Ceil(threads) / 32));
  // Where one product's result is the next one's operand, each warp is best off with whole rows.
  const SmallVector<MmaOp> products = collect<MmaOp>(launch);
  if (products.size() < 2) return warps;
  const int64_t rows = shape_of(MmaOp(products.front()))[0];
  const bool is_chain =
      llvm::all_of(products, [&](MmaOp op) { return shape_of(op)[0] == rows; }) &&
      llvm::any_of(products, [](MmaOp op) { return !comes_from_memory(op.getA()); });
  if (is_chain && target_of(launch).tensor_memory && rows == 256) return 8;
  return is_chain && target_of(launch).wgmma && rows % 64 == 0 && rows > 64 && rows <= 256
             ? static_cast<int>(rows / 16)
             : warps;
}

bool depends_on_thread_count(Operation* op) {
  if (auto id = dyn_cast<IdOp>(op)) return id.getId() <= Id::warp;
  if (auto product = dyn_cast<MmaOp>(op)) return product.getAtom().has_value();
  return isa<RoleOp, PtxOp, BarriersOp, TmemAllocOp, ArrangeOp, FragmentOp, AssembleOp>(op);
}

/// The next multiple of four, or else the most below it whose registers still hold the tiles.
int in_warpgroups(LaunchOp launch, int asked) {
  SmallVector<MmaOp> products = collect<MmaOp>(launch);
  llvm::erase_if(products, [](MmaOp op) { return !suits_warpgroups(op, 4); });
  if (products.empty() || llvm::any_of(collect<Operation*>(launch), depends_on_thread_count))
    return asked;
  int warps = static_cast<int>(round_up(asked, 4));
  while (!llvm::all_of(products, [&](MmaOp op) { return suits_warpgroups(op, warps); })) warps -= 4;
  const int registers = registers_at_start(warps, static_cast<int>(launch.getOccupancy()));
  return warps >= asked || most_live_words(launch) / 32 / warps + scalar_registers <= registers
             ? warps
             : asked;
}

/// A role that is the whole block, and only has plain loops of products, can be scheduled like one.
void dissolve_lone_role(LaunchOp launch) {
  const SmallVector<RoleOp> roles = collect<RoleOp>(launch);
  if (roles.size() != 1) return;
  RoleOp role = roles.front();
  const SmallVector<Feed> feeds = quietly_find_feeds(role);
  if (role.getWarps() != launch.getWarps() || llvm::none_of(feeds, std::mem_fn(&Feed::loop)) ||
      !can_have_producer(launch, launch, feeds))
    return;
  launch.getBody()->getOperations().splice(role->getIterator(), role.getBody()->getOperations());
  role.erase();
}

}  // namespace

void choose_warps(LaunchOp launch) {
  const int asked = static_cast<int>(launch.getWarps());
  const int warps = in_warpgroups(launch, asked > 0 ? asked : enough_warps(launch));
  launch.setWarps(warps);
  dissolve_lone_role(launch);
  if (asked == 0)
    explain(launch, fmt::format("{} warps", warps));
  else if (warps != asked)
    explain(launch,
            fmt::format("{} warps in place of {}, so that warpgroups can share the products", warps,
                        asked));
}

}  // namespace kiln::ir
