#include "compiler/ir/tensor_memory.h"

#include "compiler/lowering/descriptor.h"

namespace kiln::ir {

namespace {

constexpr int64_t lane_step = 1 << 16;
/// An instruction takes 32 bytes along K.
constexpr int64_t step_bytes = 32;
// Other threads' operations are ordered only through these fences and a barrier between them.
constexpr const char* enter = "tcgen05.fence::after_thread_sync;\n";
constexpr const char* leave = "tcgen05.fence::before_thread_sync;";

int64_t launch_number(Lowering& at, StringRef name) {
  return at.launch->getAttrOfType<IntegerAttr>(name).getInt();
}
int group_size(Lowering& at) { return uses_pairs(at.launch) ? 2 : 1; }

Value allocation(Lowering& at) {
  return at
      .ptx(fmt::format("ld.shared.u32 $0, [shared_memory + {}];",
                       launch_number(at, tensor_address_attribute)),
           at.getI32Type())
      .front();
}

Value address_of(Lowering& at, Value base, Value matrix, Value column) {
  auto tmem = matrix.getDefiningOp<TmemAllocOp>();
  const Value copy = Team(tmem).copies > 1 ? at.role_copy() : at.i32(0);
  return at.add(at.add(at.add(base, column), *tmem.getOffset()), at.mul(copy, tmem.getStride()));
}

/// What to add to a matrix's address for a row that is a multiple of 16.
Value row_offset(Lowering& at, Value matrix, Value row) {
  auto tmem = matrix.getDefiningOp<TmemAllocOp>();
  const Value lane =
      instruction_rows(tmem.getRows()) == 128
          ? at.rem(row, 128)
          : at.add(at.mul(at.rem(row, 64), 2), at.mul(at.rem(at.div(row, 64), 2), 16));
  return at.add(at.mul(lane, lane_step), at.mul(at.div(row, 128), tmem.getColumns()));
}

/// The instructions that move a tile. Each takes a band of 16 rows and some repeats of a pattern in
/// which a thread has, of two rows, one cell or two each. Or each thread has a row, and a warp
/// takes a band of 32.
struct TmemTransfer {
  TmemTransfer(Lowering& at, Value tile, Value matrix, Value column) {
    const Distribution threads(tile.getType());
    const bool by_rows = threads.digits_on(1).empty();
    const SmallVector<int64_t> rows =
        by_rows ? SmallVector<int64_t>{0} : SmallVector<int64_t>{0, 8};
    const int64_t bytes = bytes_of(getElementTypeOrSelf(tile)),
                  run = by_rows ? 4 / bytes : threads.digits_on(1).front().step;
    const int64_t cells = run * bytes / 4;
    const ArrayRef<int64_t> columns = threads.offsets(1);
    const SmallVector<Value> first = at.first_of(
        threads, at.mul(at.rem(at.add(at.block_warp(), -at.team.first_warp), at.team.warps), 32));
    const Value start =
        at.add(address_of(at, allocation(at), matrix, column), at.div(at.mul(first[1], bytes), 4));
    for (const int64_t row : threads.offsets(0)) {
      if (row % 16 != 0) continue;
      const Value band = at.add(start, row_offset(at, matrix, at.add(first[0], row)));
      for (int64_t done = 0; done < std::ssize(columns);) {
        const int64_t repeats =
            std::min<int64_t>(by_rows ? 64 : 16, llvm::bit_floor((columns.size() - done) / run));
        parts.push_back({fmt::format("sync.aligned.{}x{}b.x{}.b32", by_rows ? 32 : 16,
                                     by_rows ? 32 : 128 * cells, repeats),
                         rows.size() * cells * repeats});
        addresses.push_back(at.add(band, columns[done] * bytes / 4));
        for (const int64_t end = done + repeats * run; done < end; done += run)
          for (const int64_t below : rows)
            for (int64_t i = 0; i < run; ++i)
              registers.push_back(*threads.register_at({row + below, columns[done + i]}));
      }
    }
  }

  struct Part {
    std::string form;
    size_t words;
  };
  SmallVector<Part> parts;
  Registers addresses;
  SmallVector<int64_t> registers;  ///< Of the tile, in the instructions' order.
};

void load(Lowering& at, TmemLoadOp op) {
  const TmemTransfer transfer(at, op, op.getMatrix(), op.getColumn());
  const Type element = op.getType().getElementType();
  const size_t words = transfer.registers.size() * bytes_of(element) / 4;
  std::string text = enter;
  for (size_t first = 0, index = 0; const TmemTransfer::Part& part : transfer.parts)
    text += fmt::format("tcgen05.ld.{} {}, [${}];\n", part.form,
                        operand_list(std::exchange(first, first + part.words), part.words),
                        words + index++);
  text += fmt::format("tcgen05.wait::ld.sync.aligned;\n{}", leave);
  const Registers elements =
      at.unpack(at.ptx(text, SmallVector<Type>(words, at.getI32Type()), transfer.addresses),
                element, std::ssize(transfer.registers));
  Registers registers(elements.size());
  for (auto [index, value] : llvm::zip_equal(transfer.registers, elements))
    registers[index] = value;
  at.set(op, registers);
}

void store(Lowering& at, TmemStoreOp op) {
  const TmemTransfer transfer(at, op.getValue(), op.getMatrix(), op.getColumn());
  const Registers held = at.registers_of(op.getValue());
  Registers operands =
      at.pack(llvm::map_to_vector(transfer.registers, [&](int64_t i) { return held[i]; }));
  for (Value& word : operands) word = at.bitcast(word, at.getI32Type());
  std::string text = enter;
  for (size_t first = 0, index = 0; const TmemTransfer::Part& part : transfer.parts)
    text += fmt::format("tcgen05.st.{} [${}], {};\n", part.form, operands.size() + index++,
                        operand_list(std::exchange(first, first + part.words), part.words));
  operands.append(transfer.addresses);
  at.when(at.is_owner(Distribution(op.getValue().getType())), [&] {
    at.ptx(fmt::format("{}tcgen05.wait::st.sync.aligned;\n{}", text, leave), {}, operands);
  });
}

struct Kind {
  std::string name;
  uint32_t types = 0;  ///< The instruction descriptor's bits for them.
  int64_t scales = 0;  ///< Of each row, for one instruction.
};

Kind kind_of(TmemMmaOp op) {
  const bool packed = op.getAType() == "e2m1" && op.getBType() == "e2m1";
  const auto code = [&](StringRef type) {
    return llvm::StringSwitch<uint32_t>(type)
        .Cases({"bf16", "e5m2", "i8"}, 1)
        .Case("tf32", 2)
        .Case("e2m3", 3)
        .Case("e3m2", 4)
        .Case("e2m1", packed ? 1 : 5)
        .Default(0);
  };
  const uint32_t types = code(op.getAType()) << 7 | code(op.getBType()) << 10;
  if (!op.getScales().empty()) {
    const uint32_t all = types | uint32_t{op.getScaleType() == "ue8m0"} << 23;
    if (!packed) return {"mxf8f6f4.block_scale.scale_vec::1X", all, 1};
    return op.getGroup() == 16 ? Kind{"mxf4nvf4.block_scale.scale_vec::4X", all, 4}
                               : Kind{"mxf4.block_scale.scale_vec::2X", all, 2};
  }
  const StringRef type = op.getAType();
  if (type.ends_with("8")) return {"i8", types | 2U << 4};
  return {type.ends_with("16") ? "f16" : type == "tf32" ? "tf32" : "f8f6f4", types | 1U << 4};
}

void multiply(Lowering& at, TmemMmaOp op) {
  const Kind kind = kind_of(op);
  const int blocks = group_size(at);
  const int64_t m = op.getMatrix().getDefiningOp<TmemAllocOp>().getRows(),
                rows = instruction_rows(m);
  const int64_t k = shape_of(op.getB())[0], n = shape_of(op.getB())[1],
                columns = instruction_columns(op);
  const int64_t step = step_bytes / Access(op.getB()).bytes;
  const Descriptor b(at, op, op.getB(), 0, at.i32(0));
  std::optional<Descriptor> a;
  if (!isa<TmemType>(op.getA().getType())) a.emplace(at, op, op.getA(), 1, at.i32(0));
  const uint32_t shape = kind.types | uint32_t{a && a->transposed} << 15 |
                         uint32_t{b.transposed} << 16 | columns * blocks / 8 << 17 |
                         rows * blocks / 16 << 24;

  const Value base = allocation(at);
  for (int64_t row = 0; row < m; row += rows) {
    const auto in_row = [&](Value matrix, Value column) {
      return at.add(address_of(at, base, matrix, column), row_offset(at, matrix, at.i32(row)));
    };
    Registers operands{in_row(op.getMatrix(), op.getColumn()),
                       a ? a->low : in_row(op.getA(), op.getAColumn()), b.low,
                       at.make<arith::ExtUIOp>(at.getI32Type(), op.getKeep())};
    for (const Value scales : op.getScales())
      operands.push_back(address_of(at, base, scales, op.getAColumn()));
    std::string text = fmt::format(
        "{{\n.reg .b32 low;\n.reg .b64 a, b;\n.reg .pred keep;\nsetp.ne.b32 keep, $3, 0;\n{}",
        enter);
    for (int64_t column = 0; column < n; column += columns) {
      for (int64_t depth = 0; depth < k; depth += step) {
        // A cell holds four scales of a row, and a column of cells those of 32 rows.
        const int64_t scale = depth / step * kind.scales;
        const std::string scales =
            kind.scales == 0 ? ""
                             : fmt::format("[$4 + {}], [$5 + {}], ", (scale / 4 * m + row) / 32,
                                           (scale / 4 * n + column) * blocks / 32);
        text += b.text("b", 2, column, depth) + (a ? a->text("a", 1, row, depth) : "");
        text += fmt::format("tcgen05.mma.cta_group::{}.kind::{} [$0 + {}], {}, b, 0x{:x}, {}{};\n",
                            blocks, kind.name, column * blocks,
                            a ? "a" : fmt::format("[$1 + {}]", depth / step * step_bytes / 4),
                            shape | scale % 4 << 4 | scale % 4 << 29, scales,
                            depth == 0 ? "keep" : "1");
      }
    }
    at.ptx(text + "}", {}, operands);
  }
}

void commit(Lowering& at, TmemCommitOp op) {
  const std::string text = fmt::format(
      "tcgen05.commit.cta_group::{}.mbarrier::arrive::one.shared::cluster", group_size(at));
  const Value address = at.barrier_address(op.getBarriers(), op.getIndex());
  if (op.getBlocks())
    at.ptx(text + ".multicast::cluster.b64 [$0], $1;", {},
           {address, at.resize(op.getBlocks(), at.getI16Type())});
  else
    at.ptx(text + ".b64 [$0];", {}, address);
}

void meet(Lowering& at) {
  at.ptx(group_size(at) == 2 ? "barrier.cluster.arrive;\nbarrier.cluster.wait;"
                             : "barrier.sync 0;");
}

}  // namespace

void lower_tensor_memory(Lowering& at, Operation* op) {
  if (auto loaded = dyn_cast<TmemLoadOp>(op)) return load(at, loaded);
  if (auto stored = dyn_cast<TmemStoreOp>(op)) return store(at, stored);
  at.in_leader(false, [&] {
    if (auto product = dyn_cast<TmemMmaOp>(op))
      multiply(at, product);
    else
      commit(at, cast<TmemCommitOp>(op));
  });
}

void open_tensor_memory(Lowering& at) {
  if (!at.launch->hasAttr(tensor_columns_attribute)) return;
  if (group_size(at) == 2) meet(at);
  at.when(at.equal(at.block_warp(), 0), [&] {
    at.ptx(fmt::format(
        "tcgen05.alloc.cta_group::{0}.sync.aligned.shared::cta.b32 [shared_memory + {1}], {2};\n"
        "tcgen05.relinquish_alloc_permit.cta_group::{0}.sync.aligned;\n{3}",
        group_size(at), launch_number(at, tensor_address_attribute),
        launch_number(at, tensor_columns_attribute), leave));
  });
  meet(at);
}

void close_tensor_memory(Lowering& at) {
  if (!at.launch->hasAttr(tensor_columns_attribute)) return;
  meet(at);
  at.when(at.equal(at.block_warp(), 0), [&] {
    at.ptx(fmt::format("{}tcgen05.dealloc.cta_group::{}.sync.aligned.b32 $0, {};", enter,
                       group_size(at), launch_number(at, tensor_columns_attribute)),
           {}, allocation(at));
  });
}

}  // namespace kiln::ir
