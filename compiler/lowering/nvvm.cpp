// The instructions that MLIR's NVVM dialect has operations for. Its header is slow to compile, so
// only this file includes it. Accesses and products are inline PTX instead: NVVM's would need typed
// pointers, and LLVM would be free to rearrange them.

#include "compiler/lowering/emitter.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"

namespace kiln::ir {

namespace {

template <class Op, class... Arguments>
Op nvvm(Emitter& at, Arguments... arguments) {
  at.getContext()->loadDialect<NVVM::NVVMDialect>();
  return Op::create(at, at.where, arguments...);
}

}  // namespace

void register_nvvm(MLIRContext& context) { registerNVVMDialectTranslation(context); }

Value Emitter::special_register(Id id) {
  const Type type = getI32Type();
  switch (id) {
    case Id::block_x: return nvvm<NVVM::BlockIdXOp>(*this, type);
    case Id::block_y: return nvvm<NVVM::BlockIdYOp>(*this, type);
    case Id::block_z: return nvvm<NVVM::BlockIdZOp>(*this, type);
    case Id::cluster_rank: return nvvm<NVVM::ClusterId>(*this, type);
    default: return nvvm<NVVM::ThreadIdXOp>(*this, type);
  }
}

Value Emitter::shuffle_word(StringRef mode, Value word, Value lane) {
  return nvvm<NVVM::ShflOp>(*this, word.getType(), i32(-1), word, lane, i32(mode == "up" ? 0 : 31),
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
  return nvvm<NVVM::ReduxOp>(*this, word.getType(), word, *kind, i32(-1));
}

Value Emitter::elect() { return nvvm<NVVM::ElectSyncOp>(*this, getI1Type(), Value()); }

void Emitter::sync_warp() { nvvm<NVVM::SyncWarpOp>(*this, i32(-1)); }

void Emitter::sync_block() { nvvm<NVVM::Barrier0Op>(*this); }

void Emitter::sync_threads(Value barrier, int threads) {
  nvvm<NVVM::BarrierOp>(*this, Type(), barrier, i32(threads), NVVM::BarrierReductionAttr(),
                        Value());
}

void Emitter::arrive_in_cluster(bool relaxed) {
  if (relaxed)
    nvvm<NVVM::ClusterArriveRelaxedOp>(*this, UnitAttr());
  else
    nvvm<NVVM::ClusterArriveOp>(*this, UnitAttr());
}

void Emitter::wait_for_cluster() { nvvm<NVVM::ClusterWaitOp>(*this, UnitAttr()); }

void Emitter::fence_barrier_setup() { nvvm<NVVM::FenceMbarrierInitOp>(*this); }

void Emitter::fence_async_proxy(bool global) {
  getContext()->loadDialect<NVVM::NVVMDialect>();
  nvvm<NVVM::FenceProxyOp>(
      *this, global ? NVVM::ProxyKind::async : NVVM::ProxyKind::async_shared,
      global ? nullptr : getAttr<NVVM::SharedSpaceAttr>(NVVM::SharedSpace::shared_cta));
}

void Emitter::control_grids(bool waits) {
  using enum NVVM::GridDepActionKind;
  nvvm<NVVM::GriddepcontrolOp>(*this, waits ? wait : launch_dependents);
}

void Emitter::change_registers(int from, int to) {
  using enum NVVM::SetMaxRegisterAction;
  nvvm<NVVM::SetMaxRegisterOp>(*this, static_cast<uint32_t>(to), to > from ? increase : decrease);
}

void Emitter::commit_group(Queue queue) {
  if (queue == Queue::cp_async)
    nvvm<NVVM::CpAsyncCommitGroupOp>(*this);
  else
    nvvm<NVVM::CpAsyncBulkCommitGroupOp>(*this);
}

void Emitter::wait_group(Queue queue, uint32_t pending) {
  if (queue == Queue::mma)
    nvvm<NVVM::WgmmaWaitGroupSyncOp>(*this, uint64_t{pending});
  else if (queue == Queue::cp_async)
    nvvm<NVVM::CpAsyncWaitGroupOp>(*this, pending);
  else
    nvvm<NVVM::CpAsyncBulkWaitGroupOp>(*this, pending,
                                       queue == Queue::bulk_read ? getUnitAttr() : nullptr);
}

}  // namespace kiln::ir
