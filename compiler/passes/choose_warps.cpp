// Gives a launch whose author left that open enough warps for its largest tile.
//
//   kiln.launch {warps = 0} { ... kiln.mma ... tensor<128x256xf32> }     =>     {warps = 8}

#include "compiler/ir/facts.h"
#include "compiler/passes/passes.h"
#include "compiler/targets/budget.h"

namespace kiln::ir {

void choose_warps(LaunchOp launch) {
  if (launch.getWarps() > 0) return;
  // An accumulator may take half of a thread's registers; other tiles come several at a time.
  int64_t threads = 128;
  launch.walk([&](Operation* op) {
    if (auto product_op = dyn_cast<MmaOp>(op)) {
      const int share = product_op.getDtype() == "f32" ? 2 : 1;  // Its operands take as many.
      threads = std::max(threads, share * words_in(product_op) / accumulator_registers);
    } else if (isa<LoadOp, StoreOp, ReduceOp, ScanOp>(op)) {
      for (Value value : llvm::concat<Value>(op->getOperands(), op->getResults()))
        if (is_tile(value)) threads = std::max(threads, product(shape_of(value)) / 128);
    }
  });
  launch.setWarps(std::min<uint64_t>(32, llvm::PowerOf2Ceil(threads) / 32));
  explain(launch, fmt::format("{} warps", launch.getWarps()));
}

}  // namespace kiln::ir
