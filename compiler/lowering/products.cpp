#include "compiler/ir/products.h"

#include "compiler/analysis/flow.h"
#include "compiler/lowering/descriptor.h"

namespace kiln::ir {

namespace {

constexpr llvm::StringLiteral lasting_operand_attribute = "kiln.lasting_operand";

Point moved(const Point& offset, int64_t row, int64_t column) {
  return {offset[0] + row, offset[1] + column};
}

/// One atom's share of an operand, in the instruction's registers.
Registers operand_registers(Lowering& at, Value tile, ArrayRef<Point> values, int64_t row,
                            int64_t column) {
  Registers elements;
  for (const Point& value : values)
    elements.push_back(at.register_at(tile, moved(value, row, column)));
  Registers words = at.pack(elements);
  for (Value& word : words)
    if (word.getType().isF32()) word = at.bitcast(word, at.getI32Type());
  return words;
}

/// The metadata of the sparse atom at (row, k). Lanes 0 and 1 of each four hold that of the first
/// 32 of 64 columns, and the others that of the rest; the selector says which.
Value metadata_register(Lowering& at, MmaOp op, int64_t row, int64_t k) {
  const Registers rows = at.pack({at.register_at(op.getPositions(), {row, k / 64 * 4}),
                                  at.register_at(op.getPositions(), {row + 8, k / 64 * 4})});
  return at.make<arith::XOrIOp>(rows.front(), at.i32(0x44444444));
}

std::string scaled_instruction(MmaOp op) {
  const int depth = op.getElement() == "e2m1" ? 64 : 32, group = static_cast<int>(op.getGroup());
  return fmt::format(
      "mma.sync.aligned.m16n8k{0}.row.col.kind::{1}.block_scale.scale_vec::{2}X.f32.{3}.{3}.f32.{"
      "4}",
      depth,
      depth == 32   ? "mxf8f6f4"
      : group == 16 ? "mxf4nvf4"
                    : "mxf4",
      depth / group, op.getElement().str(), op.getScaleType().str());
}

/// Of four lanes, the first gives the scales of its upper row and the second those of its lower.
Registers scale_registers(Lowering& at, MmaOp op, int64_t row, int64_t column, int64_t step) {
  const Value of_a = op.getScales()[0], of_b = op.getScales()[1];
  return {at.select(at.equal(at.bit_and(at.lane(), 1), 0), at.register_at(of_a, {row, step}),
                    at.register_at(of_a, {row + 8, step})),
          at.register_at(of_b, {step, column})};
}

/// Where step `k` starts in the first operand.
int64_t a_column(const Product& product, int64_t k) { return product.atom.sparse ? k / 2 : k; }

/// Calls `visit` with where each of this thread's atoms starts, in offsets of the result.
void for_each_atom(const Product& product, function_ref<void(int64_t, int64_t)> visit) {
  for (int64_t row = 0; row < product.m; row += int64_t{product.atom.m} * product.along_m)
    for (int64_t column = 0; column < product.columns_per_group(); column += product.atom.n)
      visit(row, column * (product.interleaved ? product.along_n : 1));
}

/// Where one atom's accumulators are among the thread's, of which f16 ones come in pairs. Those
/// that would be past the end of the tile are nowhere.
SmallVector<std::optional<int64_t>> accumulator_slots(const Product& product,
                                                      const Distribution& tile,
                                                      ArrayRef<Point> values, int64_t row,
                                                      int64_t column) {
  const int packed = product.atom.accumulator == f16 ? 2 : 1;
  SmallVector<std::optional<int64_t>> slots;
  for (size_t i = 0; i < values.size(); i += packed) {
    const std::optional<int64_t> reg = tile.register_at(moved(values[i], row, column));
    slots.push_back(reg ? std::optional(*reg / packed) : reg);
  }
  return slots;
}

/// Tensor cores take f16 accumulators two to a register.
Registers accumulator_registers(Lowering& at, Value tile) {
  return getElementTypeOrSelf(tile).isF16() ? at.pack(at.registers_of(tile))
                                            : at.registers_of(tile);
}

void set_accumulator(Lowering& at, Value tile, const Registers& words) {
  const Type element = getElementTypeOrSelf(tile);
  at.set(tile, element.isF16() ? at.unpack(words, element, 2 * std::ssize(words)) : words);
}

void lower_scalar(Lowering& at, MmaOp op, const Product& product, Registers& acc) {
  const Distribution tile(op.getType());
  const Type type = op.getType().getElementType();
  DenseMap<Value, Value> widened;
  auto widen = [&](Value operand) {
    Value& wide = widened[operand];
    if (wide) return wide;
    if (operand.getType() == type) return wide = operand;
    if (isa<FloatType>(operand.getType())) return wide = at.make<arith::ExtFOp>(type, operand);
    if (op.getDtype() == "u8") return wide = at.make<arith::ExtUIOp>(type, operand);
    return wide = at.resize(operand, type);
  };
  for (int64_t k = 0; k < product.k; ++k) {
    for (auto [reg, sum] : llvm::enumerate(acc)) {
      const Point offset = tile.offset_of(reg);
      const Value a = widen(at.register_at(op.getA(), {offset[0], k}));
      const Value b = widen(at.register_at(op.getB(), {k, offset[1]}));
      sum = isa<FloatType>(type) ? at.make<LLVM::FMAOp>(a, b, sum)
                                 : at.add(sum, at.make<arith::MulIOp>(a, b));
    }
  }
}

void lower_warp(Lowering& at, MmaOp op, const Product& product, Registers& acc) {
  const Distribution tile(op.getType());
  const SmallVector<Point> a_values = product.a_values(), b_values = product.b_values(),
                           c_values = product.c_values();
  const std::string instruction =
      op.getGroup() > 0 ? scaled_instruction(op) : product.atom.instruction;
  for (int64_t k = 0; k < product.k; k += product.atom.k) {
    for_each_atom(product, [&](int64_t row, int64_t column) {
      Registers operands = operand_registers(at, op.getA(), a_values, row, a_column(product, k));
      const auto slots = accumulator_slots(product, tile, c_values, row, column);
      const size_t a_count = operands.size(), count = slots.size();
      operands.append(operand_registers(at, op.getB(), b_values, k, column));
      const size_t b_count = operands.size() - a_count;
      for (const std::optional<int64_t>& slot : slots) operands.push_back(acc[slot.value_or(0)]);
      std::string metadata;
      if (product.atom.sparse) {
        metadata = fmt::format(", ${}, {}", count + operands.size(), k / 32 % 2);
        operands.push_back(metadata_register(at, op, row, k));
      }
      if (op.getGroup() > 0) {
        metadata = fmt::format(", ${}, {{0, 0}}, ${}, {{0, 0}}", count + operands.size(),
                               count + operands.size() + 1);
        operands.append(scale_registers(at, op, row, column, k / product.atom.k));
      }
      const Registers results =
          at.ptx(fmt::format("{} {}, {}, {}, {}{};", instruction, operand_list(0, count),
                             operand_list(count, a_count), operand_list(count + a_count, b_count),
                             operand_list(count + a_count + b_count, count), metadata),
                 SmallVector<Type>(count, acc.front().getType()), operands);
      for (auto [slot, result] : llvm::zip(slots, results))
        if (slot) acc[*slot] = result;
    });
  }
}

/// Whether some of a value's registers may be the same in two iterations of `loop`.
bool may_stay_the_same(Value value, LoopLikeOpInterface loop, DenseMap<Value, bool>& known) {
  if (loop.isDefinedOutsideOfLoop(value)) return true;
  if (const auto [entry, is_new] = known.try_emplace(value, true); !is_new) return entry->second;
  const auto stays = [&](Value x) { return may_stay_the_same(x, loop, known); };
  Operation* op = owner_of(value);
  bool result = false;
  if (isa<RegionBranchOpInterface>(op))
    result = is_tile(value) && llvm::any_of(predecessors_of(value), [&](OpOperand* use) {
               return use->getOwner() != loop && stays(use->get());
             });
  else if (!isa<MmaOp>(op))
    result = isa<ConcatOp>(op) ? llvm::any_of(op->getOperands(), stays)
                               : llvm::all_of(op->getOperands(), stays);
  return known[value] = result;
}

/// One statement holds the fence, the instructions and the commit, so that nothing which touches
/// their registers can come between them.
void lower_warpgroup(Lowering& at, MmaOp op, const Product& product, Registers& acc) {
  const Distribution tile(op.getType());
  const Value group =
      at.div(at.rem(at.add(at.block_warp(), -at.team.first_warp), at.team.warps), 4);
  const Descriptor b(
      at, op, op.getB(), 0,
      at.mul(at.div(group, product.along_m), product.along_n > 1 ? product.group_step() : 0));
  std::optional<Descriptor> a;
  if (!is_tile(op.getA()))
    a.emplace(at, op, op.getA(), 1, at.mul(at.rem(group, product.along_m), product.atom.m));

  const size_t base = acc.size();
  Registers operands{op.getKeep() ? op.getKeep() : at.constant(at.getI1Type(), 1), b.low};
  operands[0] = at.make<arith::ExtUIOp>(at.getI32Type(), operands[0]);
  if (a) operands.push_back(a->low);
  std::string options = is_integer(product.atom.input) ? "" : ", 1, 1";
  if (size_of(product.atom.input) == 2)
    options += fmt::format("{}, {:d}", a ? fmt::format(", {:d}", a->transposed) : "", b.transposed);

  std::string text = fmt::format(
      "{{\n.reg .b32 low;\n.reg .b64 a, b;\n.reg .pred keep, add;\nsetp.ne.b32 keep, ${}, 0;\n"
      "setp.eq.b32 add, 0, 0;\nwgmma.fence.sync.aligned;\n",
      base);
  const SmallVector<Point> a_values = product.a_values(), c_values = product.c_values();
  SmallVector<size_t> left_words;
  for (int64_t k = 0; k < product.k; k += product.atom.k) {
    for_each_atom(product, [&](int64_t row, int64_t column) {
      std::string left = "a";
      if (a) {
        text += a->text("a", base + 2, row, a_column(product, k));
      } else {
        const Registers words =
            operand_registers(at, op.getA(), a_values, row, a_column(product, k));
        left = operand_list(base + operands.size(), words.size());
        for (const Value word : words) {
          left_words.push_back(base + operands.size());
          operands.push_back(word);
        }
      }
      const auto slots = llvm::map_to_vector(
          accumulator_slots(product, tile, c_values, row, column),
          [](std::optional<int64_t> slot) { return fmt::format("${}", *slot); });
      text += b.text("b", base + 1, column, k);
      std::string right = "b";
      if (product.atom.sparse) {
        right += fmt::format(", ${}, {}", base + operands.size(), k / 32 % 2);
        operands.push_back(metadata_register(at, op, row, k));
      }
      text += fmt::format("{} {{{}}}, {}, {}, {}{};\n", product.atom.instruction,
                          llvm::join(slots, ", "), left, right, k == 0 ? "keep" : "add", options);
    });
  }
  text += "wgmma.commit_group.sync.aligned;\n";
  // ptxas 12.9 and 13.0 give the registers of a left operand to the next product of the same shape,
  // even if the next iteration still needs them. One more use, which never runs, prevents that.
  if (op->hasAttr(lasting_operand_attribute)) {
    text += "mov.u32 low, %nctaid.x;\nsetp.ne.u32 add, low, 0;\n@add bra.uni done;\n";
    for (const size_t index : left_words) text += fmt::format("nanosleep.u32 ${};\n", index);
    text += "done:\n";
  }
  text += "}";
  const bool ignored = op.getKeep() && constant_of(op.getKeep()) == 0;
  acc = at.ptx(text, ValueRange(acc).getTypes(), operands,
               {.tied = ignored ? ValueRange() : ValueRange(acc)});
}

}  // namespace

void mark_lasting_operands(LaunchOp launch) {
  SmallVector<MmaOp> products = collect<MmaOp>(launch);
  llvm::erase_if(products, [](MmaOp op) { return !is_tile(op.getA()) || !op.getAsync(); });
  for (MmaOp op : products.size() > 1 ? ArrayRef(products) : ArrayRef<MmaOp>()) {
    DenseMap<Value, bool> known;
    auto loop = op->getParentOfType<LoopLikeOpInterface>();
    if (loop && may_stay_the_same(op.getA(), loop, known))
      op->setAttr(lasting_operand_attribute, UnitAttr::get(op.getContext()));
  }
}

void lower(Lowering& at, MmaOp op) {
  const Product product(op);
  Registers acc = accumulator_registers(at, op.getAccumulator());
  if (product.is_scalar()) {
    lower_scalar(at, op, product, acc);
  } else if (product.atom.asynchronous) {
    finish_earlier_accumulator(at, op);
    lower_warpgroup(at, op, product, acc);
  } else {
    lower_warp(at, op, product, acc);
  }
  set_accumulator(at, op, acc);
}

void lower(Lowering& at, WaitOp op) {
  Registers registers = accumulator_registers(at, op.getPending());
  // Passing through a statement keeps LLVM from moving their uses above the wait.
  if (!registers.empty() && at.target.wgmma)
    registers = at.ptx("", ValueRange(registers).getTypes(), {}, {.tied = registers});
  set_accumulator(at, op, registers);
}

}  // namespace kiln::ir
