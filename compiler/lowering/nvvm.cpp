// The instructions that MLIR's NVVM dialect has operations for. Its header is slow to compile, so
// few files include it. Accesses and products are inline PTX instead: NVVM's would need typed
// pointers, and LLVM would be free to rearrange them.

#include "compiler/lowering/lowering.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"

namespace kiln::ir {

void register_nvvm(MLIRContext& context) { registerNVVMDialectTranslation(context); }

Value Emitter::special_register(Id id) {
  const Type type = getI32Type();
  switch (id) {
    case Id::block_x: return emit<NVVM::BlockIdXOp>(type);
    case Id::block_y: return emit<NVVM::BlockIdYOp>(type);
    case Id::block_z: return emit<NVVM::BlockIdZOp>(type);
    case Id::cluster_rank: return emit<NVVM::ClusterId>(type);
    default: return emit<NVVM::ThreadIdXOp>(type);
  }
}

Value Emitter::shuffle_word(StringRef mode, Value word, Value lane) {
  return emit<NVVM::ShflOp>(word.getType(), i32(-1), word, lane, i32(mode == "up" ? 0 : 31),
                            *NVVM::symbolizeShflKind(mode), UnitAttr());
}

Value Emitter::reduce_in_warp(Operation* combiner, Value word) {
  using enum NVVM::ReduxKind;
  const auto kind =
      llvm::StringSwitch<std::optional<NVVM::ReduxKind>>(combiner->getName().getStringRef())
          .Case("arith.addi", ADD)
          .Case("arith.maxsi", MAX)
          .Case("arith.minsi", MIN)
          .Case("arith.maxui", UMAX)
          .Case("arith.minui", UMIN)
          .Default(std::nullopt);
  if (!kind || !word.getType().isInteger(32)) return {};
  return emit<NVVM::ReduxOp>(word.getType(), word, *kind, i32(-1));
}

Value Emitter::elect() { return emit<NVVM::ElectSyncOp>(getI1Type(), Value()); }

void Emitter::sync_warp() { emit<NVVM::SyncWarpOp>(i32(-1)); }

void Emitter::sync_block() { emit<NVVM::Barrier0Op>(); }

void Emitter::sync_threads(Value barrier, int threads) {
  emit<NVVM::BarrierOp>(Type(), barrier, i32(threads), NVVM::BarrierReductionAttr(), Value());
}

void Emitter::commit_group(Queue queue) {
  if (queue == Queue::cp_async)
    emit<NVVM::CpAsyncCommitGroupOp>();
  else
    emit<NVVM::CpAsyncBulkCommitGroupOp>();
}

void lower_launch_control(Lowering& at, Operation* op) {
  const auto pointer_to = [&](Value address) {
    return at.make<LLVM::IntToPtrOp>(at.getType<LLVM::LLVMPointerType>(3), address);
  };
  const Value answer = pointer_to(op->getOperand(0));
  if (auto ask = dyn_cast<TryCancelOp>(op)) {
    return at.in_leader(false, [&] {
      const Value barrier = pointer_to(at.barrier_address(ask.getBarriers(), at.i32(0)));
      at.emit<NVVM::MBarrierArriveExpectTxOp>(Type(), barrier, at.i32(16), NVVM::MemScopeKind::CTA,
                                              false, Value());
      at.when(at.equal(at.cluster_rank(), 0),
              [&] { at.emit<NVVM::ClusterLaunchControlTryCancelOp>(true, answer, barrier); });
    });
  }
  using enum NVVM::ClusterLaunchControlQueryType;
  using Query = NVVM::ClusterLaunchControlQueryCancelOp;
  const Value bits = at.emit<LLVM::LoadOp>(at.getIntegerType(128), answer, 16);
  const Value cancelled = at.emit<Query>(at.getI1Type(), IS_CANCELED, bits);
  at.set(op->getResult(0), at.when(cancelled, at.i32(-1), [&] {
    return Registers{at.emit<Query>(at.getI32Type(), GET_FIRST_CTA_ID_X, bits)};
  }));
}

}  // namespace kiln::ir
