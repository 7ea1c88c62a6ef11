// wgmma. The four warps meet, and the last to come does the whole product. Its reads of shared
// memory and its registers then stay in use until a wait covers it.
#include <algorithm>
#include <bit>
#include <numeric>

#include "runtime/sim/checks/report.h"
#include "runtime/sim/machine/memory.h"
#include "runtime/sim/ptx/decoder.h"
#include "runtime/sim/tensor_cores/product.h"
#include "runtime/sim/tensor_cores/shared_matrix.h"

namespace kiln::sim {
namespace {

constexpr int group_warps = 4;

enum Flag : uint8_t {
  a_transposed = 1,
  b_transposed = 2,
  negated = 4,
  sparse = 8,
  single_bits = 16
};

// Operands: D, then B's descriptor, scale-d, the metadata or 0, and A's descriptor or registers.
// `target` is N, and `mode` the sparsity selector.
enum Input : uint8_t { b_descriptor, scale_d, metadata, a_operand };

bool a_in_registers(const Instruction& in) { return in.inputs > a_operand + 1; }

[[noreturn]] void report_missing_fence(Warp& warp, const Instruction& in,
                                       const WgmmaState::Register* touched) {
  std::vector<std::string> lines;
  if (touched != nullptr)
    lines.push_back("register use " +
                    describe_site(*warp.launch, touched->touch_pc, warp.stamp(all_lanes)));
  lines.push_back("wgmma " + describe_step(warp, in, 0));
  lines.emplace_back("run wgmma.fence after the registers are ready, before the wgmma");
  fail(Finding::missing_fence,
       touched != nullptr ? "no wgmma.fence lies between a use of a wgmma's registers and the wgmma"
                          : "no wgmma.fence comes before the first wgmma",
       lines);
}

[[noreturn]] void report_busy(Warp& warp, const Instruction& in, int lane,
                              const WgmmaState::Register& state) {
  fail(Finding::race,
       state.is_accumulator ? "an accumulator is used while its wgmma is in flight"
                            : "a register is written while a wgmma reads it",
       {"wgmma " + describe_site(*warp.launch, state.wgmma_pc, warp.stamp(lane_bit(lane))),
        "use " + describe_step(warp, in, lane),
        "commit the wgmma and wait for its group (wgmma.wait_group) first"});
}

Step fence_registers(Warp& warp, const Instruction&, Lanes) {
  ++warp.wgmma.fences;
  warp.wgmma.fenced_since_commit = true;
  warp.wgmma.straight_to = 0;
  return Step::next;
}

/// Whether the source has an instruction between a wgmma and its fence. nvcc sinks arithmetic past
/// a fence that does not name its registers, and ptxas then fences again.
bool is_written_after_fence(const Program& program, uint32_t pc, uint32_t wgmma_pc) {
  const auto lines = [&](uint32_t at) {
    std::vector<uint32_t> outermost_first;
    for (const SourceLocation& frame : frames(program, at))
      outermost_first.insert(outermost_first.begin(), frame.line);
    return outermost_first;
  };
  uint32_t fence = pc;
  while (fence > 0 && program.code[fence].run != fence_registers) --fence;
  return lines(fence) < lines(pc) && lines(pc) < lines(wgmma_pc);
}

void reserve_registers(Warp& warp, const Instruction& in) {
  WgmmaState& state = warp.wgmma;
  if (state.fences == 0) report_missing_fence(warp, in, nullptr);
  const Program& program = warp.launch->program;
  state.straight_to = warp.pc_of(in) > state.straight_to ? warp.pc_of(in) : UINT32_MAX;
  const auto reserve = [&](int operand, bool is_accumulator) {
    WgmmaState::Register& use = state.registers[in.operands[operand].row];
    // Compilers sink the set-up of constants past a fence, and foreign ones more and further.
    const auto has_sunk = [&] {
      if (warp.launch->options.strict) return use.is_constant && state.fenced_since_commit;
      if (!state.fenced_since_commit && state.straight_to == UINT32_MAX) return false;
      return use.is_constant || (!is_accumulator && state.fenced_since_commit) ||
             !is_written_after_fence(program, use.touch_pc, warp.pc_of(in));
    };
    if (use.touched > state.fences && !has_sunk()) report_missing_fence(warp, in, &use);
    if (use.busy_until > state.done && use.is_accumulator &&
        (!is_accumulator || program.code[use.wgmma_pc].target != in.target))
      report_busy(warp, in, 0, use);
    use = {
        .busy_until = state.issued, .wgmma_pc = warp.pc_of(in), .is_accumulator = is_accumulator};
  };
  for (int r = 0; r < in.outputs; ++r) reserve(r, true);
  if (a_in_registers(in))
    for (int r = a_operand; r < in.inputs; ++r) reserve(in.outputs + r, false);
}

/// The product of matrices of bits, eight of which make each element of `a` and `b`.
void count_common_bits(const MatrixA& a, const MatrixB& b, int depth, int columns,
                       MatrixD& product) {
  for (int m = 0; m < product_rows; ++m)
    for (int n = 0; n < columns; ++n) {
      int count = 0;
      for (int k = 0; k < depth; ++k)
        count += std::popcount(static_cast<unsigned>(a.at[m][k]) &
                               static_cast<unsigned>(b[k * columns + n]));
      product[m][n] = static_cast<float>(count);
    }
}

void run_product(std::span<Warp* const> warps, Warpgroup& group) {
  Warp& leader = *warps[0];
  const Instruction& first = *group.at[0];
  const int columns = first.target, packed_depth = 256 / bits_of(first.source_type);
  const int depth = packed_depth * (first.flags & sparse ? 2 : 1);
  const auto input = [&](int w, Input which) {
    return warps[w]->row(*group.at[w], first.outputs + which);
  };
  for (int w = 0; w < group_warps; ++w) {
    const Instruction& in = *group.at[w];
    if (in.target != first.target || in.outputs != first.outputs || in.inputs != first.inputs ||
        in.flags != first.flags || in.source_type != first.source_type ||
        input(w, b_descriptor)[0] != input(0, b_descriptor)[0] ||
        (!a_in_registers(in) && input(w, a_operand)[0] != input(0, a_operand)[0]))
      refuse_step(*warps[w], in, 0,
                  "a warpgroup's warps must run one wgmma, with the same descriptors");
    ++warps[w]->wgmma.issued;
    if (leader.checks) reserve_registers(*warps[w], in);
  }

  const Record record{
      .stamp = {leader.cluster->index, leader.wgmma.issued, all_lanes, group.actor, leader.id},
      .pc = leader.pc_of(first),
      .via = Via::wgmma};
  MatrixB b;
  ProductPoison b_poison;
  Access b_access{.record = record, .warp = &leader, .collective = warps};
  SharedMatrix(*leader.block, input(0, b_descriptor)[0], first.second_type,
               first.flags & b_transposed)
      .read_b(first, b_access, 0, columns, columns, depth, b, b_poison);

  for (int w = 0; w < group_warps; ++w) {
    Warp& warp = *warps[w];
    const Instruction& in = *group.at[w];
    MatrixA a;
    ProductPoison poison = b_poison;
    if (a_in_registers(in)) {
      read_a_fragment(warp, in, in.outputs + a_operand, 4, a, poison);
    } else {
      Access access{.record = record, .warp = &warp, .collective = warps.subspan(w, 1)};
      SharedMatrix(*warp.block, input(w, a_operand)[0], in.source_type, in.flags & a_transposed)
          .read_a(in, access, product_rows * w, packed_depth, a, poison);
    }
    if (in.flags & sparse) expand_sparse(warp, in, input(w, metadata), in.mode, depth, a);
    if (in.flags & negated)
      for (auto& row : a.at)
        std::transform(row.begin(), row.begin() + depth, row.begin(), std::negate());
    MatrixD product;
    (in.flags & single_bits ? count_common_bits : multiply)(a, b, depth, columns, product);
    accumulate(warp, in, product, input(w, scale_d)[0] & 1 ? 0 : -1, poison);
    if (warp.checks) warp.release(all_lanes, group.issuers);
  }
}

Step multiply_async(Warp& warp, const Instruction& in, Lanes) {
  Block& block = *warp.block;
  Warpgroup& group = block.warpgroups[warp.index / group_warps];
  const uint32_t own = 1U << warp.index % group_warps;
  if (!(group.released & own)) {
    group.arrived |= own;
    group.at[warp.index % group_warps] = &in;
    if (group.arrived != low_bits(group_warps)) return warp.block_on(in, Wait::Kind::warpgroup);
    Warp* first = &block.warps[warp.index - warp.index % group_warps];
    const std::array<Warp*, group_warps> warps{first, first + 1, first + 2, first + 3};
    run_product(warps, group);
    group.released = std::exchange(group.arrived, 0);
  }
  group.released &= ~own;
  return Step::next;
}

Step commit_products(Warp& warp, const Instruction&, Lanes) {
  warp.wgmma.fenced_since_commit = false;
  if (warp.checks)
    warp.wgmma.groups.push_back(
        {warp.wgmma.issued, warp.block->warpgroups[warp.index / group_warps].issuers});
  return Step::next;
}

Step wait_for_products(Warp& warp, const Instruction& in, Lanes) {
  WgmmaState& state = warp.wgmma;
  for (; state.groups.size() > in.target; state.groups.pop_front()) {
    state.done = state.groups.front().last;
    Clock& clock = warp.clocks.of(all_lanes, warp.live);
    // By the ISA's letter, a wgmma orders none of its warps' own accesses.
    if (warp.launch->options.strict)
      clock.join_weakly(state.groups.front().issuers, Layer::reached);
    else
      clock.join(state.groups.front().issuers);
    clock.edit(Layer::ordered)
        .local.add(warp.block->warpgroups[warp.index / group_warps].actor, all_lanes, state.done);
  }
  return Step::next;
}

bool only_moves(const Instruction& in) {
  return in.op == Op::move || in.op == Op::pack || in.op == Op::unpack;
}

void decode_product(Decoder& d) {
  Instruction& in = d.in;
  if (d.take("sp")) in.flags |= sparse;
  const auto [m, n, k] = d.shape();
  in.saturate = d.take("satfinite");
  in.type = d.type({Type::f16, Type::f32, Type::s32});
  const std::initializer_list<Type> inputs = {Type::f16,  Type::bf16, Type::tf32, Type::e4m3,
                                              Type::e5m2, Type::s8,   Type::u8,   Type::b1};
  in.source_type = d.type(inputs);
  in.second_type = d.type(inputs);
  const int bits = bits_of(in.source_type);
  const bool integers = in.type == Type::s32, a_registers = d[1].kind == Term::Kind::vector;
  if (m != 64 || n % 8 != 0 || k * bits != (in.flags & sparse ? 512 : 256) ||
      bits != bits_of(in.second_type) || integers == is_float(in.source_type) ||
      (integers && n > 32 && n % 16 != 0))
    d.refuse("there is no such shape for these types");
  in.target = n;
  if (bits == 1) {
    d.require("and");
    d.require("popc");
    in.flags |= single_bits;
    in.source_type = in.second_type = Type::u8;
  }

  size_t next = in.flags & sparse ? 5 : 3;
  const size_t transposes = bits != 16 ? 0 : a_registers ? 1 : 2;
  d.expect_operands(next + 1 + (integers ? 0 : 2) + transposes);
  d.outputs(d[0], n / (in.type == Type::f16 ? 4 : 2));
  d.input(d[2], Type::b64);
  d.input(d[next++], Type::pred);
  if (in.flags & sparse) {
    d.input(d[3]);
    in.mode = d.immediate(d[4]) & 1;
  } else {
    d.constant(0);
  }
  d.inputs(d[1], a_registers ? 4 : 1);
  for (int scale = 0; scale < 2 && !integers; ++scale)
    if (d.immediate(d[next++]) != 1) in.flags ^= negated;
  if (transposes == 2 && d.immediate(d[next++]) != 0) in.flags |= a_transposed;
  if (transposes >= 1 && d.immediate(d[next]) != 0) in.flags |= b_transposed;
  in.op = Op::wgmma;
  in.has_effect = true;
  d.emit(multiply_async);
}

}  // namespace

// PTX copies registers freely, at loop edges and around inline assembly, and the assembler merges
// the copies again. So a move is not a use: it only hands the register's state on.
void touch_wgmma_registers(Warp& warp, const Instruction& in, Lanes lanes) {
  WgmmaState& state = warp.wgmma;
  const auto use_of = [&](int operand) -> WgmmaState::Register& {
    return state.registers[in.operands[operand].row];
  };
  const int operands = in.outputs + in.inputs;
  if (only_moves(in)) {
    WgmmaState::Register merged{
        .touched = state.fences + 1, .touch_pc = warp.pc_of(in), .is_constant = true};
    for (int i = in.outputs; i < operands; ++i) {
      const WgmmaState::Register& use = use_of(i);
      if (use.busy_until == 0 && use.touched == 0) continue;  // A constant.
      if (merged.is_constant || use.busy_until > merged.busy_until || use.touched > merged.touched)
        merged = use;
    }
    merged.is_copy = true;
    for (int i = 0; i < in.outputs; ++i) use_of(i) = merged;
    return;
  }
  for (int i = operands - 1; i >= 0; --i) {
    WgmmaState::Register& use = use_of(i);
    const bool writes = i < in.outputs;
    if (use.busy_until > state.done && (writes ? !use.is_copy : use.is_accumulator) &&
        in.operands[i].row != 0)
      report_busy(warp, in, first_lane(lanes), use);
    if (writes || use.is_accumulator)
      use = {.touched = state.fences + 1, .touch_pc = warp.pc_of(in)};
  }
}

void mark_wgmma_registers(Program& program) {
  // Rows that moves connect form sets; a set matters if a wgmma uses any of its rows.
  std::vector<uint32_t> parents(program.rows);
  std::iota(parents.begin(), parents.end(), 0);
  const auto root = [&](uint32_t row) {
    while (parents[row] != row) row = parents[row] = parents[parents[row]];
    return row;
  };
  std::vector<bool> is_constant(program.rows), matters(program.rows);
  is_constant[0] = true;
  for (const auto& [row, value] : program.constants) is_constant[row] = true;
  const auto rows_of = [](const Instruction& in) {
    return std::span(in.operands, in.outputs + in.inputs);
  };
  for (const Instruction& in : program.code)
    for (const Operand& operand : rows_of(in))
      if (only_moves(in) && !is_constant[operand.row])
        parents[root(operand.row)] = root(rows_of(in).front().row);
  for (const Instruction& in : program.code)
    for (int i = 0; i < in.outputs + in.inputs && in.op == Op::wgmma; ++i)
      if (!is_constant[in.operands[i].row] &&
          (i < in.outputs || (a_in_registers(in) && i >= in.outputs + a_operand)))
        matters[root(in.operands[i].row)] = true;
  for (Instruction& in : program.code)
    for (const Operand& operand : rows_of(in))
      if (in.op != Op::wgmma && matters[root(operand.row)]) in.touches_wgmma = true;
}

bool decode_wgmma(Decoder& d) {
  if (d.opcode != "wgmma") return false;
  d.require_specific({90});
  const int kind = d.require_one_of({"mma_async", "fence", "commit_group", "wait_group"});
  d.require("sync");
  d.require("aligned");
  d.in.meeting = Meeting::whole;
  d.program.uses_wgmma = true;
  if (kind == 0) {
    decode_product(d);
    return true;
  }
  d.expect_operands(kind == 3);
  if (kind == 3) d.in.target = std::min<Word>(d.immediate(d[0]), UINT32_MAX);
  d.emit(kind == 1 ? fence_registers : kind == 2 ? commit_products : wait_for_products);
  return true;
}

}  // namespace kiln::sim
