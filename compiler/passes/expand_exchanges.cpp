// Gives shared memory to the operations that move data between threads:
//
//   %b = kiln.convert %a     =>     kiln.store %a, %exchange
//                                   %b = kiln.load %exchange

#include "compiler/analysis/uses.h"
#include "compiler/passes/passes.h"
#include "llvm/ADT/TypeSwitch.h"

namespace kiln::ir {

namespace {

/// Moves tiles between threads through one shared tensor.
class Exchange {
 public:
  Exchange(Operation* op, ArrayRef<int64_t> shape) : at_(op), op_(op) {
    element_ = getElementTypeOrSelf(op->getResult(0));
    if (element_.isInteger(1)) element_ = at_.getI8Type();
    whole_ = new_shared(at_, "exchange", shape, element_);
  }

  Value whole() const { return whole_; }

  Value part(int axis, int64_t begin, Value like) {
    Point offset(shape_of(like).size(), 0);
    offset[axis] = begin;
    return sub_window(at_, whole_, offset, shape_of(like));
  }

  void store(Value window, Value tile) { store_window(at_, window, widened(tile)); }

  void load_result(Value window) { finish(load_window(at_, window, layout_of(op_->getResult(0)))); }

  /// Stores the operand and loads the result, each by its elements' row-major indices.
  void pass_flat() {
    const Value source = op_->getOperand(0), result = op_->getResult(0);
    at_.emit<StoreOp>(flat_window(source), flat_indices(source), Value(), widened(source), false,
                      Caching::standard, ArrayRef{0});
    finish(at_.emit<LoadOp>(typed_like(result, element_), flat_window(result), flat_indices(result),
                            Value(), Value(), false, Caching::standard, ArrayRef{0}));
  }

 private:
  static RankedTensorType typed_like(Value tile, Type element) {
    return cast<RankedTensorType>(tile.getType()).clone(element);
  }

  Value widened(Value tile) {
    const Type type = typed_like(tile, element_);
    return type == tile.getType() ? tile : at_.emit<arith::ExtUIOp>(type, tile);
  }

  void finish(Value loaded) {
    const Type type = op_->getResult(0).getType();
    if (type != loaded.getType()) loaded = at_.emit<arith::TruncIOp>(type, loaded);
    op_->getResult(0).replaceAllUsesWith(loaded);
    op_->erase();
  }

  Value flat_window(Value like) {
    auto flat = whole_.getDefiningOp<WindowOp>();
    return new_window(at_, flat.getRoot(), flat.getOrigin(),
                      SmallVector<int>(shape_of(like).size(), -1), shape_of(like));
  }

  Value flat_indices(Value like) {
    const Type type = typed_like(like, at_.getI32Type());
    Value index = at_.emit<IotaOp>(type, 0);
    for (auto [axis, extent] : llvm::drop_begin(llvm::enumerate(shape_of(like)))) {
      const Value scaled = at_.make<arith::MulIOp>(index, at_.emit<SplatOp>(type, at_.i32(extent)));
      index = at_.make<arith::AddIOp>(scaled, at_.emit<IotaOp>(type, axis));
    }
    return index;
  }

  IrBuilder at_;
  Operation* op_;
  Type element_;
  Value whole_;
};

/// Warpgroups can read a left operand from shared memory, which spares it its registers.
bool may_stay_in_memory(ConvertOp op) {
  return bytes_of(getElementTypeOrSelf(op.getType())) == 2 &&
         llvm::all_of(op->getUses(), [&](OpOperand& use) {
           auto product = dyn_cast<MmaOp>(use.getOwner());
           return product && use.getOperandNumber() == 0 && product->getBlock() == op->getBlock() &&
                  may_read_local_buffer(product);
         });
}

void expand(ConvertOp op) {
  if (!crosses_threads(op)) {
    op.replaceAllUsesWith(op.getSource());
    return op.erase();
  }
  explain(op, "a change of layout through shared memory");
  Exchange exchange(op, shape_of(op));
  exchange.store(exchange.whole(), op.getSource());
  if (!may_stay_in_memory(op)) return exchange.load_result(exchange.whole());
  op.replaceAllUsesWith(exchange.whole());
  op.erase();
}

void expand(ReshapeOp op) {
  if (!crosses_threads(op)) return;
  explain(op, "a reshape through shared memory");
  Exchange(op, product(shape_of(op))).pass_flat();
}

void expand(ExtractOp op) {
  const Value source = op.getSource();
  if (!crosses_threads(op)) return;
  Exchange exchange(op, shape_of(source));
  exchange.store(exchange.whole(), source);
  exchange.load_result(exchange.part(op.getAxis(), op.getBegin(), op));
}

void expand(ConcatOp op) {
  if (!crosses_threads(op)) return;
  const int axis = op.getAxis();
  Exchange exchange(op, shape_of(op));
  int64_t begin = 0;
  for (Value source : op.getSources()) {
    exchange.store(exchange.part(axis, begin, source), source);
    begin += shape_of(source)[axis];
  }
  exchange.load_result(exchange.whole());
}

template <class Op>
void give_scratch(Op op, int64_t bytes) {
  if (bytes == 0 || op.getScratch()) return;
  IrBuilder at(op);
  op.getScratchMutable().assign(new_alloc(at, "partial results", bytes, at.getI8Type()));
}

template <class Op>
void expand_combining(Op op) {
  const Distribution tile(op.getSources().front().getType());
  int64_t bytes = 0;
  for (const SharedStep& step : shared_steps(tile, op.getAxis(), isa<ScanOp>(*op)))
    for (Value source : op.getSources())
      bytes += round_up(step.slots() * bytes_of(getElementTypeOrSelf(source)), 16);
  give_scratch(op, bytes);
}

/// One owner makes each access, and passes the result to its replicas.
void expand(AtomicOp op) {
  const Value result = op.getResult();
  const RoleOp role = Team(op).role;
  if (result.use_empty() || op.getPerThread() || (role && is_single_threaded(role)) ||
      (is_tile(result) && !Distribution(result.getType()).has_replicas()))
    return;
  give_scratch(op, product(shape_of(result)) * bytes_of(getElementTypeOrSelf(result)));
}

}  // namespace

void expand_exchanges(LaunchOp launch) {
  for (Operation* op : collect<Operation*>(launch)) {
    llvm::TypeSwitch<Operation*>(op)
        .Case<ConvertOp, ReshapeOp, ExtractOp, ConcatOp, AtomicOp>(
            [](auto typed) { expand(typed); })
        .Case<ReduceOp, ScanOp>([](auto typed) { expand_combining(typed); });
  }
}

}  // namespace kiln::ir
