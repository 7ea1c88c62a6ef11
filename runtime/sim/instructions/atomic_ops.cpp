// atom, red and fences.
#include <cstring>

#include "runtime/sim/checks/traffic.h"
#include "runtime/sim/instructions/numbers.h"
#include "runtime/sim/machine/memory.h"
#include "runtime/sim/ptx/decoder.h"

namespace kiln::sim {
namespace {

// Operands: the old values (none for red), the address, the values, and for cas the new values.
Step atomic(Warp& warp, const Instruction& in, Lanes lanes) {
  const auto reduction = static_cast<Reduction>(in.mode);
  const uint32_t size = bytes_of(in.type), bytes = size * in.count;
  const int address = in.outputs, values = address + 1;
  for (int operand = address; operand < in.outputs + in.inputs; ++operand)
    require_defined(warp, in, in.operands[operand].row, lanes, "is used by an atomic");
  if (warp.poison.active()) clear_poison(warp, in, lanes);
  count_request(warp, in, in.space, address, lanes, bytes);
  StrongAccess strong(warp, in);
  Access access = access_by(warp, in, lanes, true);
  access.modifies = true;
  bool changed = false;
  for (const int lane : each(lanes)) {
    const Place place =
        locate(warp, in, lane, {in.space, warp.address(in, address, lane), bytes, bytes, true});
    const auto lock = strong.lock(place);
    if (in.outputs > 0) strong.read(place, lane, place.data, bytes);
    access.record.stamp = warp.stamp(lane_bit(lane));
    if (!touch(access, place, bytes) && reduction != Reduction::exchange)
      report_poison(warp, in, lane,
                    {place.data, place.owner, warp.pc_of(in), warp.id, static_cast<uint16_t>(lane)},
                    "is updated");

    std::array<Word, 8> old{};
    bool swaps = true;
    for (int i = 0; i < in.count; ++i) {
      std::memcpy(&old[i], place.data + size_t{size} * i, size);
      swaps &= old[i] == (warp.row(in, values + i)[lane] & low_bits(8 * size));
    }
    for (int i = 0; i < in.count; ++i) {
      // Only the f32 adder of global memory flushes subnormals.
      const Word result = reduction != Reduction::cas
                              ? reduce(reduction, in.type, old[i], warp.row(in, values + i)[lane],
                                       in.type == Type::f32 && place.is_global)
                          : swaps ? warp.row(in, values + in.count + i)[lane]
                                  : old[i];
      changed |= (result & low_bits(8 * size)) != old[i];
      std::memcpy(place.data + size_t{size} * i, &result, size);
    }
    for (int i = 0; i < in.outputs; ++i) warp.row(in, i)[lane] = old[i];
    if (reduction != Reduction::cas || swaps) strong.write(place, lanes, true);
  }
  if (!changed) return strong.finish();
  // Lanes go one by one, so a loop of atomics would take far too long to reach the step limit.
  constexpr int steps_per_lane = 4;
  warp.steps += steps_per_lane * std::popcount(lanes);
  warp.acted = true;
  warp.poll_count = 0;
  return Step::next;
}

void decode_read_modify_write(Decoder& d) {
  const bool returns = d.opcode == "atom";
  d.take_ordering(Order::relaxed, Scope::device);
  if (d.in.order == Order::weak) d.refuse("cannot be .weak");
  const Space space = d.take_space();
  d.in.mode =
      d.require_one_of({"add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"});
  const auto reduction = static_cast<Reduction>(d.in.mode);
  d.take("noftz");
  d.take_vector();
  d.in.type =
      d.type({Type::b16, Type::b32, Type::b64, Type::b128, Type::u32, Type::u64, Type::s32,
              Type::s64, Type::f16, Type::f16x2, Type::bf16, Type::bf16x2, Type::f32, Type::f64});
  const bool wide = d.in.type == Type::b128;
  if (d.in.count > 1 || wide || element_of(d.in.type) == Type::bf16) d.require_sm(90);
  if (d.in.count * bytes_of(d.in.type) > 16 ||
      (is_float(d.in.type) && reduction > Reduction::max) ||
      (wide && reduction < Reduction::exchange) || (!returns && reduction >= Reduction::exchange))
    d.refuse("does not take that operation with that type");
  const size_t values = reduction == Reduction::cas ? 2 : 1;
  d.expect_operands(returns + 1 + values + d.take_cache_hints());

  if (wide) {
    const uint32_t row = d.row_of(d[0], Type::b128);
    d.output_row(row);
    d.output_row(row + 1);
  } else if (returns) {
    d.outputs(d[0], d.in.count);
  }
  d.in.space = d.address(d[returns], space);
  for (size_t i = returns + 1; i <= returns + values; ++i) {
    if (wide) {
      const uint32_t row = d.row_of(d[i], Type::b128);
      d.input_row(row);
      d.input_row(row + 1);
    } else {
      d.inputs(d[i], d.in.count, d.in.type);
    }
  }
  if (wide) {
    d.in.type = Type::b64;
    d.in.count = 2;
  }
  d.in.op = Op::transfer;
  d.emit(atomic);
}

Step fence(Warp& warp, const Instruction& in, Lanes lanes) {
  if (!warp.checks) return Step::next;
  const int widest = static_cast<int>(in.scope);
  if (acquires(in.order))
    for (int scope = 0; scope <= widest; ++scope)
      if (!warp.unfenced[scope].empty())
        warp.unfenced[scope].collect(lanes, warp.clocks.of(lanes, warp.live));
  if (releases(in.order)) warp.release(lanes, warp.fenced[widest].of(lanes, warp.live));
  return Step::next;
}

/// Puts all that `lanes` know into the layers of `out` that `layers` has a bit for.
void copy_into_layers(Warp& warp, Lanes lanes, LaneClocks& out, uint32_t layers) {
  if (!warp.checks) return;
  Clock& known = warp.cluster->scratch;
  known.clear();
  warp.release(lanes, known);
  Clock& clock = out.of(lanes, warp.live);
  for (const int layer : each(layers))
    for (const Layer from : {Layer::ordered, Layer::freed})
      clock.edit(static_cast<Layer>(layer)).join(known[from]);
  if (layers & bit(Layer::tensor_fence))
    clock.edit(Layer::tensor_fence).join(known[Layer::reached]);
}

Step fence_barrier_inits(Warp& warp, const Instruction&, Lanes lanes) {
  copy_into_layers(warp, lanes, warp.fenced[static_cast<int>(Scope::cluster)],
                   bit(Layer::barrier_inits));
  return Step::next;
}

void decode_proxy_fence(Decoder& d) {
  const int kind = d.require_one_of({"async", "async::generic", "tensormap::generic", "alias"});
  if (kind < 3) d.require_sm(90);
  d.take_one_of({"sync_restrict::shared::cta", "sync_restrict::shared::cluster"});
  d.take_ordering(Order::acquire_release, Scope::device);
  if (kind >= 2) {
    d.expect_operands(0, 2);
    d.in.flags = bit(Layer::map_proxy);
    return d.emit(kind == 2 && d.in.order == Order::acquire ? fence_layers : do_nothing);
  }
  d.expect_operands(0);
  const Space space = d.take_space();
  d.in.flags = (space != Space::global ? bit(Layer::shared_proxy) : 0) |
               (space <= Space::global ? bit(Layer::global_proxy) : 0);
  d.emit(fence_layers);
}

}  // namespace

Step fence_layers(Warp& warp, const Instruction& in, Lanes lanes) {
  copy_into_layers(warp, lanes, warp.clocks, in.flags);
  return Step::next;
}

void mark_atomic_idioms(Program& program) {
  constexpr size_t longest_swap_loop = 64;
  std::vector<bool> is_read(program.rows);
  for (const Instruction& in : program.code)
    for (const Operand& operand : std::span(in.operands + in.outputs, in.inputs))
      is_read[operand.row] = true;
  for (size_t pc = 0; pc < program.code.size(); ++pc) {
    Instruction& in = program.code[pc];
    if (in.run != atomic) continue;
    in.result_unused = !is_read[in.operands[0].row];
    if (static_cast<Reduction>(in.mode) != Reduction::cas) continue;
    const Operand address = in.operands[in.outputs];
    for (size_t back = 1; back <= std::min(pc, longest_swap_loop); ++back) {
      Instruction& load = program.code[pc - back];
      if (load.op != Op::transfer || load.outputs != 1 || load.inputs != 1 ||
          load.operands[1].row != address.row || load.operands[1].offset != address.offset)
        continue;
      load.seeds_swap = true;
      break;
    }
  }
}

bool decode_atomic(Decoder& d) {
  if (d.opcode == "atom" || (d.opcode == "red" && !d.has("async"))) {
    decode_read_modify_write(d);
    return true;
  }
  if (d.opcode != "fence" && d.opcode != "membar") return false;
  if (d.take("proxy")) {
    decode_proxy_fence(d);
    return true;
  }
  d.expect_operands(0);
  d.take_one_of({"sc", "gl"});
  d.take_one_of({"sync_restrict::shared::cta", "sync_restrict::shared::cluster"});
  d.take_ordering(Order::acquire_release, Scope::device);
  d.emit(d.take("mbarrier_init") ? fence_barrier_inits : fence);
  return true;
}

}  // namespace kiln::sim
