// A thread's loads end in order, so one that follows its `cp.async` copies waits for them all. A
// loop that gathers would then have one stage in flight, however deep its ring. So it loads each
// iteration's indices before the copies of the iteration before.
//
//   scf.for %j {                         scf.for %j iter_args(%rows = kiln.load <table[0]>) {
//     %rows = kiln.load <table[%j]>  =>    %next = kiln.load <table[%j + 1]>
//     kiln.copy <x[%rows]>, ... }          kiln.copy <x[%rows]>, ...; scf.yield %next }

#include "compiler/analysis/flow.h"
#include "compiler/analysis/uses.h"
#include "compiler/passes/passes.h"
#include "compiler/schedule/carried.h"

namespace kiln::ir {

namespace {

/// The loads of the loop's body that gathers need, and that need no other load.
llvm::SetVector<Value> index_loads(scf::ForOp loop) {
  llvm::SetVector<Value> loads;
  for (CopyOp copy : loop.getBody()->getOps<CopyOp>()) {
    Operations sources;
    if (copy.getEngine() != Engine::cp_async) continue;
    add_sources(copy.getIndices(), loop, loop.getInductionVar(), sources);
    for (Operation* op : sources) {
      Operations own;
      if (loads_constant(op) && op->getBlock() == loop.getBody() &&
          add_sources(op->getOperands(), loop, loop.getInductionVar(), own) &&
          llvm::all_of(own, isMemoryEffectFree))
        loads.insert(op->getResult(0));
    }
  }
  return loads;
}

void load_ahead(scf::ForOp loop, ArrayRef<Value> loads) {
  const Value counter = loop.getInductionVar();
  Operations sources;
  add_sources(loads, loop, counter, sources);
  const auto load_for = [&](IrBuilder& at, Value index) {
    IRMapping values;
    values.map(counter, index);
    for (Operation* op : sources) at.clone(*op, values);
    return llvm::map_to_vector(loads, [&](Value load) { return values.lookup(load); });
  };
  skip_if_empty(loop);
  IrBuilder at(loop);
  const SmallVector<Value> first = load_for(at, loop.getLowerBound());

  at.setInsertionPointToStart(loop.getBody());
  Carried ahead;
  const SmallVector<Value> current = ahead.read(at, ValueRange(loads).getTypes());
  // The last iteration loads its own again, so nothing is read that the author did not read.
  const Value is_last =
      at.compare(arith::CmpIPredicate::ule, at.sub(loop.getUpperBound(), counter), loop.getStep());
  ahead.write(at, load_for(at, at.select(is_last, counter, at.add(counter, loop.getStep()))));
  for (auto [load, value] : llvm::zip(loads, current)) {
    explain(load.getDefiningOp(), "indices loaded an iteration ahead");
    Value(load).replaceAllUsesWith(value);
    load.getDefiningOp()->erase();
  }
  ahead.resolve(*loop->getBlock(), first);
}

}  // namespace

void look_ahead(LaunchOp launch) {
  // Inner loops go first, since a loop is replaced.
  const SmallVector<scf::ForOp> loops = collect<scf::ForOp>(launch);
  for (scf::ForOp loop : llvm::reverse(loops))
    if (const auto loads = index_loads(loop); !loads.empty() && !holds<MmaOp>(*loop))
      load_ahead(loop, loads.getArrayRef());
}

}  // namespace kiln::ir
