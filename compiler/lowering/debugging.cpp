#include "compiler/analysis/storage.h"
#include "compiler/lowering/lowering.h"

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
  return at.emit<LLVM::AddrSpaceCastOp>(at.getType<LLVM::LLVMPointerType>(),
                                        at.emit<LLVM::AddressOfOp>(global));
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

/// Memory of this thread's own, for a call to read.
Value local_array(Lowering& at, Type element, int64_t count) {
  const OpBuilder::InsertionGuard guard(at);
  at.setInsertionPointToStart(at.launch.getBody());
  return at.emit<LLVM::AllocaOp>(at.getType<LLVM::LLVMPointerType>(), element, at.i32(count), 8);
}

/// A string that a thread writes from its end, as the digits of a number come last first.
class BackwardText {
 public:
  BackwardText(Lowering& at, int64_t capacity)
      : at_(at), memory_(local_array(at, at.getI8Type(), capacity)), start_(at.i32(capacity)) {}

  void prepend(StringRef text) {
    for (const char c : llvm::reverse(text)) put(at_.constant(at_.getI8Type(), c));
  }

  void prepend_number(Value number) {
    const Value zero = at_.zero(number.getType());
    const Value negative = at_.make<arith::CmpIOp>(arith::CmpIPredicate::slt, number, zero);
    const Registers first{at_.select(negative, at_.make<arith::SubIOp>(zero, number), number),
                          start_};
    const auto put_digit = [&](OpBuilder& builder, Location, ValueRange state) {
      const OpBuilder::InsertionGuard guard(at_);
      at_.setInsertionPointToEnd(builder.getInsertionBlock());
      start_ = state[1];
      put(at_.resize(at_.add(at_.rem(state[0], 10), '0'), at_.getI8Type()));
      const Value rest = at_.div(state[0], 10);
      at_.emit<scf::ConditionOp>(at_.negate(at_.equal(rest, 0)), ValueRange{rest, start_});
    };
    const auto repeat = [](OpBuilder& builder, Location where, ValueRange state) {
      scf::YieldOp::create(builder, where, state);
    };
    const Value digits =
        at_.emit<scf::WhileOp>(ValueRange(first).getTypes(), first, put_digit, repeat).getResult(1);
    start_ = digits;
    prepend("-");
    start_ = at_.select(negative, start_, digits);
  }

  Value address() const {
    return at_.emit<LLVM::GEPOp>(memory_.getType(), at_.getI8Type(), memory_, ValueRange(start_));
  }

 private:
  void put(Value byte) {
    start_ = at_.add(start_, -1);
    at_.emit<LLVM::StoreOp>(byte, address());
  }

  Lowering& at_;
  Value memory_, start_;
};

/// The address of `message`, with `numbers` in place of each {}. The device's assertions take no
/// format, and what its printf writes would reach standard output, away from the error.
Value formatted(Lowering& at, StringRef message, ValueRange numbers) {
  if (numbers.empty()) return text_address(at, message.str());
  constexpr int64_t longest_number = 20;
  BackwardText text(at, std::ssize(message) + longest_number * std::ssize(numbers) + 1);
  text.prepend(StringRef("", 1));
  for (const Value number : llvm::reverse(numbers)) {
    const auto [before, after] = message.rsplit("{}");
    text.prepend(after);
    text.prepend_number(number);
    message = before;
  }
  text.prepend(message);
  return text.address();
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
  const Value arguments =
      local_array(at, at.getI64Type(), tile.rank() + std::ssize(op.getValues()) + 1);
  for_each_element(
      at, tile, op.getPerThread(), [&](const Point& offset, ArrayRef<Value> first, Value owned) {
        at.when(owned, [&] {
          Registers values;
          for (auto [start, steps] : llvm::zip(first, offset))
            values.push_back(at.wide(at.add(start, steps)));
          for (Value value : op.getValues()) values.push_back(at.register_at(value, offset));
          for (auto [slot, value] : llvm::enumerate(values))
            at.emit<LLVM::StoreOp>(value, at.emit<LLVM::GEPOp>(pointer, at.getI64Type(), arguments,
                                                               ValueRange(at.i32(slot))));
          at.call("vprintf", at.getI32Type(), {format, arguments});
        });
      });
}

void lower(Lowering& at, CheckOp op) {
  Value holds;
  SmallVector<std::pair<Point, Value>> elements;
  for_each_element(at, at.distribution_of(op.getCondition()), true,
                   [&](const Point& offset, ArrayRef<Value>, Value real) {
                     const Value own =
                         at.select(real, at.register_at(op.getCondition(), offset), at.flag(true));
                     elements.emplace_back(offset, own);
                     holds = at.both(holds, own);
                   });
  at.when(at.negate(holds), [&] {
    // Those of this thread's first element that fails.
    Registers numbers;
    for (Value value : op.getValues()) {
      Value number = at.zero(at.getI64Type());
      for (const auto& [offset, own] : llvm::reverse(elements))
        number = at.select(own, number, at.register_at(value, offset));
      numbers.push_back(number);
    }
    auto line = at.where->findInstanceOf<FileLineColLoc>();
    at.call(
        "__assertfail", at.getType<LLVM::LLVMVoidType>(),
        {formatted(at, op.getMessage(), numbers),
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
