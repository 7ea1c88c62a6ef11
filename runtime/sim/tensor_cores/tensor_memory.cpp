// tcgen05, but for its MMA. As with copies, the bytes move at once and only the signal is late.
#include "runtime/sim/tensor_cores/tensor_memory.h"

#include <cstring>

#include "runtime/sim/checks/report.h"
#include "runtime/sim/instructions/mbarrier.h"
#include "runtime/sim/tensor_cores/shared_matrix.h"

namespace kiln::sim {
namespace {

constexpr uint32_t unit_columns = 32;

Stamp stamp_of(Warp& warp, TensorQueue& queue, Lanes lanes) {
  if (queue.actor == 0) {
    queue.actor = warp.cluster->new_actor();
    warp.cluster->new_actor();
  }
  return {warp.cluster->index, queue.time, lanes, queue.actor, warp.id};
}

/// A bit for each unit of an allocation that starts at column 0.
uint32_t units_of(Warp& warp, const Instruction& in, uint32_t columns) {
  if (columns < unit_columns || columns > tensor_columns || !std::has_single_bit(columns))
    refuse_step(warp, in, 0,
                cat("tensor memory comes in powers of two from 32 to 512 columns, not ", columns));
  return low_bits(columns / unit_columns);
}

// Operands: where to store the address, and the number of columns.
Step allocate(Warp& warp, const Instruction& in, Lanes) {
  auto& memory = warp.block->tensor_memory;
  const uint32_t columns = warp.row(in, 1)[0], units = units_of(warp, in, columns);
  if (columns > memory.largest)
    refuse_step(warp, in, 0,
                memory.largest == 0
                    ? "the block has given up its permit to allocate tensor memory"
                    : "an allocation of tensor memory may not be larger than an earlier one");
  for (uint32_t column = 0; column < tensor_columns; column += columns) {
    if (memory.held & units << column / unit_columns) continue;
    memory = {memory.held | units << column / unit_columns,
              columns,
              {warp.stamp(all_lanes), warp.pc_of(in)}};
    warp.synchronize(all_lanes);
    Access access = access_by(warp, in, lane_bit(0), true);
    store(access,
          locate_shared(warp, in, 0,
                        {in.space, warp.address(in, 0, 0), cell_bytes, cell_bytes, true}),
          reinterpret_cast<const uint8_t*>(&column), cell_bytes);
    warp.synchronize(all_lanes);
    return Step::next;
  }
  return warp.block_on(in, Wait::Kind::tensor_memory, columns);
}

// Operands: the address and the number of columns.
Step deallocate(Warp& warp, const Instruction& in, Lanes) {
  const uint32_t column = warp.row(in, 0)[0], columns = warp.row(in, 1)[0];
  const uint32_t units = units_of(warp, in, columns);
  Warp* const whole = &warp;
  Access access = access_by(warp, in, all_lanes, true);
  access.record.via = Via::tensor_release;
  access.collective = {&whole, 1};
  for (uint32_t lane = 0; lane < tensor_lanes; ++lane) {
    const Place place =
        locate_cells(warp, in, *warp.block, column + (lane << tensor_lane_shift), columns);
    touch(access, place, columns * cell_bytes);
    if (place.shadow != nullptr)
      std::fill_n(&place.owner->defined[place.owner->offset_of(place.data) / Shadow::cell_bytes],
                  columns * cell_bytes / Shadow::cell_bytes, 0);
  }
  warp.block->tensor_memory.held &= ~(units << column / unit_columns);
  return Step::next;
}

Step give_up_permit(Warp& warp, const Instruction&, Lanes) {
  warp.block->tensor_memory.largest = 0;
  return Step::next;
}

/// The lanes and bits that one repeat of a load or store takes.
enum Shape : uint8_t { s32x32, s16x32_twice, s16x64, s16x128, s16x256 };

/// The lane of tensor memory and the column that a thread's register `i` goes with.
std::pair<int, int> cell_of(int shape, int thread, int i) {
  const int g = thread / 4, t = thread % 4;
  switch (shape) {
    case s32x32: return {thread, i};
    case s16x32_twice: return {thread % 16, i};
    case s16x64: return {g + 8 * (t % 2), 2 * i + t / 2};
    case s16x128: return {g + 8 * (i % 2), 4 * (i / 2) + t};
    default: return {g + 8 * (i / 2 % 2), 8 * (i / 4) + 2 * t + i % 2};
  }
}

// Operands: the address and the registers, which a load has first. `mode` is the shape, `target`
// how far on the second half of s16x32_twice lies, and `flags` 1 if a register spans two cells.
template <bool loads>
Step transfer_cells(Warp& warp, const Instruction& in, Lanes) {
  const int first = loads ? 0 : 1, registers = in.outputs + in.inputs - 1;
  const uint32_t address = warp.address(in, in.outputs, 0), lane = address >> tensor_lane_shift;
  const uint32_t lanes = in.mode == s32x32 ? 32 : 16, own = warp.index % 4 * 32;
  if (lane < own || lane + lanes > own + 32)
    fail(Finding::out_of_bounds,
         cat("a warp reaches lane ", lane, " of tensor memory, but has only lanes ", own, " to ",
             own + 31),
         {describe_step(warp, in, 0), "add 32 * (warp % 4) to the address's upper half"});
  const int parts = 1 + in.flags, size = cell_bytes / parts;
  const uint32_t columns = registers * parts * (in.mode >= s16x64 ? 2 : 1);
  Warp* const whole = &warp;
  Access access = access_by(warp, in, all_lanes, !loads);
  access.record.stamp = stamp_of(warp, loads ? warp.tensor.loads : warp.tensor.stores, all_lanes);
  access.record.via = Via::tensor_transfer;
  access.collective = {&whole, 1};
  std::array<Place, warp_size> places;
  bool defined = true;
  for (uint32_t i = 0; i < (in.mode <= s16x32_twice ? 32 : 16); ++i) {
    places[i] =
        locate_cells(warp, in, *warp.block,
                     address + (i % lanes << tensor_lane_shift) + i / lanes * in.target, columns);
    defined &= touch(access, places[i], columns * cell_bytes);
  }
  if (loads && !defined) warp.poison.activate(warp.launch->program.rows + 1);
  for (int i = 0; i < registers; ++i) {
    const uint32_t row = in.operands[first + i].row;
    for (int thread = 0; thread < warp_size; ++thread) {
      const auto [index, column] = cell_of(in.mode, thread, i);
      Place place = places[in.mode == s16x32_twice ? thread : index];
      place.data += column * parts * cell_bytes;
      auto* value = reinterpret_cast<uint8_t*>(&warp.row(row)[thread]);
      for (int part = 0; part < parts; ++part) {
        uint8_t *cell = place.data + part * cell_bytes, *piece = value + part * size;
        std::memcpy(loads ? piece : cell, loads ? cell : piece, size);
      }
      if (!warp.poison.active()) continue;
      Poison::Row& poison = warp.poison[row];
      if (!loads && (poison.lanes & lane_bit(thread))) store_poison(place, 0, poison.origin);
      if (!loads) continue;
      poison.set(thread, place.shadow->is_defined(place.data) ? 0 : 0xFF);
      if (poison.lanes & lane_bit(thread)) poison.origin = origin_of(access, place, cell_bytes);
    }
  }
  return Step::next;
}

// `mode` is 1 for stores.
Step wait_for_transfers(Warp& warp, const Instruction& in, Lanes) {
  TensorQueue& queue = in.mode != 0 ? warp.tensor.stores : warp.tensor.loads;
  if (queue.actor != 0 && warp.checks)
    warp.clocks.of(all_lanes, warp.live)
        .edit(Layer::ordered)
        .local.add(queue.actor, all_lanes, queue.time++);
  return Step::next;
}

Step fence_transfers(Warp& warp, const Instruction&, Lanes lanes) {
  for (const TensorQueue& queue : {warp.tensor.loads, warp.tensor.stores})
    if (queue.actor != 0 && warp.checks)
      warp.clocks.of(lanes, warp.live)
          .edit(Layer::ordered)
          .local.add(queue.actor + 1, all_lanes, queue.time - 1);
  return Step::next;
}

enum Spread : uint8_t { once, to_02_and_13, to_01_and_23, to_all_four };

// Operands: the address and the descriptor. `count` is the chunks in a row; `mode` is the spread.
Step copy_to_cells(Warp& warp, const Instruction& in, Lanes lanes) {
  constexpr uint32_t chunk_bytes = SharedMatrix::chunk_bytes;
  for (const int thread : each(lanes)) {
    Access read = tensor_core_access(warp, in, thread, false),
           write = tensor_core_access(warp, in, thread, true);
    for (Block& block : blocks_of_group(warp)) {
      const SharedMatrix matrix(block, checked_descriptor(warp, in, 1, thread), Type::u8, false);
      for (uint32_t lane = 0; lane < tensor_lanes; ++lane) {
        const uint32_t rows[] = {lane, lane % 64, lane / 64 * 32 + lane % 32, lane % 32};
        Place to =
            locate_cells(warp, in, block, warp.address(in, 0, thread) + (lane << tensor_lane_shift),
                         in.count * chunk_bytes / cell_bytes);
        for (uint32_t i = 0; i < in.count; ++i, to.data += chunk_bytes) {
          const Place from = matrix.chunk(in, warp, rows[in.mode], i * chunk_bytes);
          const bool defined = touch(read, from, chunk_bytes);
          store(write, to, from.data, chunk_bytes);
          for (uint32_t byte = 0; byte < chunk_bytes && !defined; ++byte)
            if (!from.shadow->is_defined(from.data + byte))
              store_poison(to, byte, origin_of(read, from, chunk_bytes));
        }
      }
    }
  }
  return Step::next;
}

// Operands: the barrier, and the blocks to signal if `mode` is 1.
Step commit(Warp& warp, const Instruction& in, Lanes lanes) {
  std::vector<std::pair<int, Mbarrier*>> signals;
  for (const int lane : each(lanes))
    for (const int rank : each(in.mode != 0 ? warp.row(in, 1)[lane] & 0xFFFF : 1)) {
      const Word address = warp.address(in, 0, lane);
      signals.emplace_back(lane, in.mode != 0
                                     ? find_mbarrier(warp, in, lane_bit(lane), Space::cluster,
                                                     in_block(address, rank))
                                     : find_mbarrier(warp, in, lane_bit(lane), in.space, address));
      if (signals.back().second == nullptr) return Step::blocked;
    }
  for (const auto& [lane, barrier] : signals)
    arrive_after(warp, in, stamp_of(warp, warp.tensor.core, lane_bit(lane)), *barrier);
  ++warp.tensor.core.time;
  return Step::next;
}

void take_group(Decoder& d) {
  const uint32_t group = d.require_one_of({"cta_group::1", "cta_group::2"}) + 1;
  if (d.program.tensor_group != 0 && d.program.tensor_group != group)
    d.refuse("a kernel must use one cta_group throughout");
  d.program.tensor_group = group;
}

void decode_transfer(Decoder& d, bool loads) {
  Instruction& in = d.in;
  in.mode = d.require_one_of({"32x32b", "16x32bx2", "16x64b", "16x128b", "16x256b"});
  const int repeats = 1 << d.require_one_of({"x1", "x2", "x4", "x8", "x16", "x32", "x64", "x128"});
  const int registers = repeats << std::max(in.mode - s16x64, 0);
  in.flags = d.take(loads ? "pack::16b" : "unpack::16b");
  d.type({Type::b32});
  const bool twice = in.mode == s16x32_twice;
  d.expect_operands(2 + twice);
  if (twice) in.target = d.immediate(d[loads ? 2 : 1]);
  if (loads) d.outputs(d[0], registers);
  d.address(d[loads], Space::generic);
  if (!loads) d.inputs(d[1 + twice], registers);
  in.op = Op::transfer;
  d.emit(loads ? transfer_cells<true> : transfer_cells<false>);
}

void decode_copy_to_cells(Decoder& d) {
  const int shape = d.require_one_of({"128x256b", "128x128b", "64x128b", "32x128b"});
  d.in.count = shape == 0 ? 2 : 1;
  if (shape == 2) d.in.mode = to_02_and_13 + d.require_one_of({"warpx2::02_13", "warpx2::01_23"});
  if (shape == 3) d.in.mode = to_all_four + d.require_one_of({"warpx4"});
  d.expect_operands(2);
  d.address(d[0], Space::generic);
  d.input(d[1], Type::b64);
  d.emit(copy_to_cells);
}

void decode_commit(Decoder& d) {
  d.require("mbarrier::arrive::one");
  d.type({Type::b64});
  d.in.mode = d.take("multicast::cluster");
  d.expect_operands(1 + d.in.mode);
  d.address(d[0], d.take_space());
  // Only the low 32 bits count: Triton 3.6 passes a shared address as a generic one.
  d.in.space = Space::cluster;
  if (d.in.mode != 0) d.input(d[1]);
  d.emit(commit);
}

}  // namespace

Place locate_cells(Warp& warp, const Instruction& in, Block& block, uint32_t address,
                   uint32_t columns) {
  const uint32_t lane = address >> tensor_lane_shift,
                 column = address & low_bits(tensor_lane_shift);
  const uint32_t end = column + columns;
  if (lane >= tensor_lanes || end > tensor_columns ||
      (low_bits(round_up(end, unit_columns) / unit_columns) & ~low_bits(column / unit_columns) &
       ~block.tensor_memory.held))
    fail(Finding::out_of_bounds,
         cat("lane ", lane, ", columns ", column, " to ", end - 1,
             " of tensor memory are not allocated"),
         {describe_step(warp, in, 0),
          "allocate enough columns, and free them only when every use has ended"});
  return {
      block.memory + warp.launch->tensor_start() + (lane * tensor_columns + column) * cell_bytes,
      block.shadow.get(), &block};
}

Access tensor_core_access(Warp& warp, const Instruction& in, int lane, bool write) {
  Access access = access_by(warp, in, lane_bit(lane), write);
  access.record.stamp = stamp_of(warp, warp.tensor.core, lane_bit(lane));
  access.record.via = Via::tensor_core;
  return access;
}

std::span<Block> blocks_of_group(Warp& warp) {
  const uint32_t size = warp.launch->program.tensor_group;
  return std::span(warp.cluster->blocks).subspan(warp.block->rank / size * size, size);
}

Word checked_descriptor(Warp& warp, const Instruction& in, int operand, int lane) {
  const Word descriptor = warp.row(in, operand)[lane];
  if ((descriptor >> 46 & 7) != 1)
    refuse_step(warp, in, lane, "bits 46 to 48 of a tcgen05 descriptor must hold 1");
  if ((descriptor >> 52 & 1) || (descriptor >> 61 & 1))
    refuse_step(warp, in, lane,
                "the simulator has no absolute leading offsets or 32-byte swizzle atoms");
  return descriptor;
}

bool decode_tensor_memory(Decoder& d) {
  if (d.opcode != "tcgen05") return false;
  d.require_specific({100, 103});
  enum {
    fence_before,
    fence_after,
    wait_ld,
    wait_st,
    ld,
    st,
    alloc,
    dealloc,
    permit,
    cp,
    mma,
    commits
  };
  const int kind = d.require_one_of({"fence::before_thread_sync", "fence::after_thread_sync",
                                     "wait::ld", "wait::st", "ld", "st", "alloc", "dealloc",
                                     "relinquish_alloc_permit", "cp", "mma", "commit"});
  if (kind >= alloc) take_group(d);
  if (kind >= wait_ld && kind <= permit) {
    d.require("sync");
    d.require("aligned");
    d.in.meeting = Meeting::whole;
  }
  d.in.has_effect = kind >= st;
  if (kind <= wait_st || kind == permit) d.expect_operands(0);
  switch (kind) {
    case fence_before: d.emit(fence_transfers); break;
    case fence_after:
      d.in.flags = bit(Layer::tensor_fence);
      d.emit(fence_layers);
      break;
    case wait_ld:
    case wait_st:
      d.in.mode = kind == wait_st;
      d.emit(wait_for_transfers);
      break;
    case ld:
    case st: decode_transfer(d, kind == ld); break;
    case alloc:
    case dealloc:
      d.type({Type::b32});
      d.expect_operands(2);
      if (kind == alloc)
        d.in.space = d.address(d[0], d.take_space());
      else
        d.input(d[0]);
      d.input(d[1]);
      d.emit(kind == alloc ? allocate : deallocate);
      break;
    case permit: d.emit(give_up_permit); break;
    case cp: decode_copy_to_cells(d); break;
    case mma: decode_tensor_product(d); break;
    default: decode_commit(d);
  }
  return true;
}

}  // namespace kiln::sim
