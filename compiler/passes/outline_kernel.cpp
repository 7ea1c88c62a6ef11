// Makes the launch's body a function, whose parameters are the host values that it uses:
//
//   kiln.launch { ... %n ... }     =>     llvm.func @kiln_name(%n) { ... }
//                                         kiln.dispatch "kiln_name" (%n)

#include "compiler/ir/facts.h"
#include "compiler/passes/passes.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Transforms/RegionUtils.h"

namespace kiln::ir {

namespace {

/// Sorts what the body uses from outside into parameters and operations that it must repeat.
void gather(Value value, llvm::SetVector<Value>& parameters,
            llvm::SetVector<Operation*>& repeated) {
  Operation* op = value.getDefiningOp();
  if (parameters.contains(value) || repeated.contains(op)) return;
  if (!op->hasTrait<OpTrait::ConstantLike>() && is_host_value(value)) {
    parameters.insert(value);
    return;
  }
  for (Value operand : op->getOperands()) gather(operand, parameters, repeated);
  repeated.insert(op);
}

}  // namespace

void outline_kernel(LaunchOp launch) {
  llvm::SetVector<Value> used, parameters;
  llvm::SetVector<Operation*> repeated;
  getUsedValuesDefinedAbove(launch.getRegion(), used);
  for (Value value : used) gather(value, parameters, repeated);

  OpBuilder builder(launch->getParentOp());
  const Location where = launch.getLoc();
  auto is_map = [](Value value) { return isa<TensorMapOp>(value.getDefiningOp()); };
  const auto types = llvm::map_to_vector(parameters, [&](Value value) {
    return is_map(value) ? builder.getType<LLVM::LLVMPointerType>() : value.getType();
  });
  const std::string name = entry_name(launch);
  auto function = LLVM::LLVMFuncOp::create(
      builder, where, name,
      LLVM::LLVMFunctionType::get(builder.getType<LLVM::LLVMVoidType>(), types),
      LLVM::Linkage::External, false, LLVM::CConv::PTX_Kernel);
  function->setAttr("nvvm.reqntid", builder.getDenseI32ArrayAttr(Team(launch).threads()));
  if (const Attribute registers = launch->getAttr(registers_attribute))
    function->setAttr(registers_attribute, registers);
  else if (launch.getOccupancy() > 0)
    function->setAttr(occupancy_attribute, launch.getOccupancyAttr());
  if (const Attribute notes = launch->getAttr(notes_attribute))
    function->setAttr(notes_attribute, notes);

  Block* body = function.addEntryBlock(builder);
  builder.setInsertionPointToStart(body);
  IRMapping values;
  for (auto [index, value] : llvm::enumerate(parameters)) {
    Value inside = body->getArgument(index);
    if (is_map(value)) {
      function.setArgAttr(index, "llvm.byval",
                          TypeAttr::get(LLVM::LLVMArrayType::get(builder.getI8Type(), 128)));
      function.setArgAttr(index, "llvm.align", builder.getI64IntegerAttr(64));
      inside = LLVM::PtrToIntOp::create(builder, where, value.getType(), inside);
    }
    values.map(value, inside);
  }
  for (Operation* op : repeated) builder.clone(*op, values);
  body->getOperations().splice(body->end(), launch.getBody()->getOperations());
  for (Value value : used)
    replaceAllUsesInRegionWith(value, values.lookup(value), function.getBody());
  builder.setInsertionPointToEnd(body);
  LLVM::ReturnOp::create(builder, where, ValueRange());

  builder.setInsertionPoint(launch);
  DispatchOp::create(builder, where, name, launch.getGrid(), parameters.getArrayRef(),
                     launch.getWarps() * 32, launch.getCluster(), launch.getSharedBytes(),
                     launch.getCooperative(), launch.getDependent(), launch.getBesidePrevious());
  launch.erase();
}

}  // namespace kiln::ir
