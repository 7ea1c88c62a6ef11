#include "kiln/compiler/ir/storage.h"
#include "kiln/compiler/lowering/lowering.h"

namespace kiln::ir {

namespace {

Value text_address(Lowering& at, const std::string& text) {
  auto module = at.launch->getParentOfType<ModuleOp>();
  OpBuilder builder = OpBuilder::atBlockBegin(module.getBody());
  auto global = LLVM::GlobalOp::create(
      builder, builder.getUnknownLoc(), LLVM::LLVMArrayType::get(at.getI8Type(), text.size() + 1),
      true, LLVM::Linkage::Internal,
      fmt::format("text_{}", module.getBody()->getOperations().size()),
      builder.getStringAttr(text + '\0'), 1, 1);
  return LLVM::AddrSpaceCastOp::create(at, at.where, at.getType<LLVM::LLVMPointerType>(),
                                       LLVM::AddressOfOp::create(at, at.where, global));
}

/// Calls `visit` with each register's offset and whether this thread speaks for it.
void for_each_element(Lowering& at, const Distribution& tile, bool per_thread,
                      function_ref<void(const Point&, ArrayRef<Value> first, Value owned)> visit) {
  const SmallVector<Value> first = at.first_of(tile);
  const Value owner = per_thread ? Value() : at.is_owner(tile);
  for (int64_t reg = 0; reg < tile.register_count(); ++reg) {
    const Point offset = tile.offset_of(reg);
    visit(offset, first, at.both(owner, at.in_tile(tile, first, offset)));
  }
}

std::string one_line(StringRef text) {
  std::string line = text.str();
  std::replace_if(line.begin(), line.end(), [](char c) { return !llvm::isPrint(c); }, '?');
  return line;
}

}  // namespace

void lower(Lowering& at, PrintOp op) {
  const auto tile_operand = llvm::find_if(op.getValues(), is_tile);
  const Distribution tile =
      at.distribution_of(tile_operand == op.getValues().end() ? at.i32(0) : *tile_operand);
  const std::string index =
      tile.rank() ? "[" + llvm::join(SmallVector<StringRef>(tile.rank(), "%lld"), ",") + "] " : "";
  const Value format = text_address(at, index + op.getFormat().str() + "\n");
  const Type pointer = format.getType();

  // Every argument has eight bytes, so they need no padding.
  Value arguments;
  {
    const OpBuilder::InsertionGuard guard(at);
    at.setInsertionPointToStart(at.launch.getBody());
    arguments = LLVM::AllocaOp::create(at, at.where, pointer, at.getI64Type(),
                                       at.i32(tile.rank() + std::ssize(op.getValues()) + 1), 8);
  }
  for_each_element(
      at, tile, op.getPerThread(), [&](const Point& offset, ArrayRef<Value> first, Value owned) {
        at.when(owned, [&] {
          Registers values;
          for (auto [start, steps] : llvm::zip(first, offset))
            values.push_back(at.wide(at.add(start, steps)));
          for (Value value : op.getValues()) values.push_back(at.register_at(value, offset));
          for (auto [slot, value] : llvm::enumerate(values))
            LLVM::StoreOp::create(at, at.where, value,
                                  LLVM::GEPOp::create(at, at.where, pointer, at.getI64Type(),
                                                      arguments, ValueRange(at.i32(slot))));
          at.call("vprintf", at.getI32Type(), {format, arguments});
        });
      });
}

void lower(Lowering& at, CheckOp op) {
  Value holds;
  for_each_element(at, at.distribution_of(op.getCondition()), true,
                   [&](const Point& offset, ArrayRef<Value>, Value real) {
                     holds =
                         at.both(holds, at.select(real, at.register_at(op.getCondition(), offset),
                                                  at.constant(at.getI1Type(), 1)));
                   });
  at.when(at.negate(holds), [&] {
    auto line = at.where->findInstanceOf<FileLineColLoc>();
    at.call(
        "__assertfail", at.getType<LLVM::LLVMVoidType>(),
        {text_address(at, op.getMessage().str()),
         text_address(at, line ? line.getFilename().str() : ""), at.i32(line ? line.getLine() : 0),
         text_address(at, entry_name(at.launch)), at.constant(at.getI64Type(), 1)});
    at.ptx("trap;");
  });
}

std::string describe_for_simulator(LaunchOp launch, StringRef entry) {
  std::string lines;
  launch.walk([&](RoleOp role) {
    lines += fmt::format("// kiln.role {} {} {} {}\n", entry.str(), role.getFirstWarp(),
                         role.getWarps() * role.getCopies(), one_line(role.getName()));
  });
  launch.walk([&](AllocOp alloc) {
    const Storage storage(alloc);
    auto digits = llvm::map_to_vector(alloc.getStorageAttr().getDigits(), [](const Digit& d) {
      return fmt::format("{}:{}:{}", d.axis, d.extent, d.step);
    });
    if (digits.empty()) digits.emplace_back("0:1:1");
    auto line = alloc.getLoc()->findInstanceOf<FileLineColLoc>();
    for (int copy = 0; copy < Team(alloc).copies; ++copy)
      lines += fmt::format(
          "// kiln.shared {} {} {} {} {} {} {} {}\n", entry.str(),
          *alloc.getOffset() + copy * round_up(storage.bytes(), storage.alignment()),
          storage.bytes(), bytes_of(alloc.getType().getElement()), storage.swizzle(),
          llvm::join(digits, ","), line ? line.getLine() : 0, one_line(alloc.getName()));
  });
  launch.walk([&](BarriersOp barriers) {
    lines +=
        fmt::format("// kiln.shared {} {} {} 8 0 0:{}:1 0 {}\n", entry.str(), *barriers.getOffset(),
                    8 * barriers.getCount(), barriers.getCount(), one_line(barriers.getName()));
  });
  return lines;
}

}  // namespace kiln::ir
