// Asynchronous copies. The bytes move at once; what is late is the signal that they have. A kernel
// that could tell the difference has a race, which the accesses' stamps show.
#include <algorithm>
#include <cstring>

#include "runtime/sim/checks/report.h"
#include "runtime/sim/checks/traffic.h"
#include "runtime/sim/instructions/mbarrier.h"
#include "runtime/sim/instructions/numbers.h"
#include "runtime/sim/instructions/tensor_map.h"
#include "runtime/sim/ptx/decoder.h"

namespace kiln::sim {
namespace {

constexpr uint32_t chunk_bytes = 16;
enum CopyFlag : uint8_t {
  reduces = 1,
  multicasts = 2,
  has_ignore_flag = 4,
  picks_rows = 8,
  in_pairs = 16,
  im2col = 32
};

Access async_access(Warp& warp, const Instruction& in, Via via, const Stamp& stamp, bool write) {
  const bool atomic = write && (in.flags & reduces);
  return {.record = Record{.stamp = stamp,
                           .pc = warp.pc_of(in),
                           .via = via,
                           .write = write,
                           .strong = atomic,
                           .scope = Scope::device},
          .warp = &warp,
          .modifies = atomic};
}

/// Both sides of one copy.
struct Copy {
  Warp& warp;
  const Instruction& in;
  Access read, write;
  Type type = in.type;  ///< Of a reduction.
  bool reads = true;    ///< False for all but one destination of a multicast.

  void move(const Place& to, const Place& from, uint64_t bytes) {
    const bool defined = !reads || touch(read, from, bytes);
    if (in.flags & reduces)
      combine(to, from.data, bytes);
    else
      store(write, to, from.data, bytes);
    if (defined) return;
    const Origin origin = origin_of(read, from, bytes);
    if (to.is_global)
      return report_poison(warp, in, first_lane(read.record.stamp.lanes), origin,
                           "is copied to global memory");
    for (uint64_t byte = 0; byte < bytes; ++byte)
      if (!from.shadow->is_defined(from.data + byte)) store_poison(to, byte, origin);
  }

  void combine(const Place& to, const uint8_t* values, uint64_t bytes) {
    const int lane = first_lane(write.record.stamp.lanes);
    if (!touch(write, to, bytes))
      report_poison(warp, in, lane,
                    {to.data, to.owner, warp.pc_of(in), warp.id, static_cast<uint16_t>(lane)},
                    "is updated");
    const uint32_t size = std::max(bytes_of(type), 1);
    for (uint64_t at = 0; at < bytes; at += size) {
      std::unique_lock lock(warp.launch->stripe(to.data + at).mutex, std::defer_lock);
      if (to.is_global) lock.lock();
      Word old = 0, value = 0;
      std::memcpy(&old, to.data + at, size);
      std::memcpy(&value, values + at, size);
      value = reduce(static_cast<Reduction>(in.mode), type, old, value, false);
      std::memcpy(to.data + at, &value, size);
    }
  }
};

// Operands: the destination, the source, and how many bytes to read or whether to read none.
Step copy_async(Warp& warp, const Instruction& in, Lanes lanes) {
  static constexpr std::array<uint8_t, chunk_bytes> zeros{};
  const uint32_t size = in.target;
  const Stamp stamp = warp.stamp(lanes, cp_async_queue);
  Copy copy{warp, in, async_access(warp, in, Via::cp_async, stamp, false),
            async_access(warp, in, Via::cp_async, stamp, true)};
  Lanes readers = 0;
  for (const int lane : each(lanes)) {
    const uint32_t operand = warp.row(in, 2)[lane];
    const uint32_t taken = in.flags & has_ignore_flag ? (operand & 1 ? 0 : size) : operand;
    if (taken > size) refuse_step(warp, in, lane, "cp.async's source size is above its copy size");
    copy.read.record.stamp.lanes = copy.write.record.stamp.lanes = lane_bit(lane);
    Place to = locate(warp, in, lane, {Space::shared, warp.address(in, 0, lane), size, size, true});
    if (taken > 0)
      copy.move(to, locate(warp, in, lane, {Space::global, warp.address(in, 1, lane), taken, size}),
                taken);
    if (taken > 0) readers |= lane_bit(lane);
    to.data += taken;
    if (taken < size) store(copy.write, to, zeros.data(), size - taken);
  }
  count_request(warp, in, Space::shared, 0, lanes, size);
  count_request(warp, in, Space::global, 1, readers, size);
  return Step::next;
}

// `flags` has a bit for each queue.
Step commit_group(Warp& warp, const Instruction& in, Lanes lanes) {
  if (warp.checks)
    for (const int queue : each(in.flags)) warp.queues[queue].commit(lanes);
  return Step::next;
}

Step wait_for_groups(Warp& warp, const Instruction& in, Lanes lanes) {
  for (const int queue : each(in.flags)) warp.queues[queue].wait(lanes, in.target);
  return Step::next;
}

/// One lane's bulk copy: a plain range, or a box of a tensor.
class BulkCopy {
 public:
  // Operands: the destination, the source, the barrier, the multicast mask, and then the size or
  // the coordinates. `count` is the number of coordinates.
  BulkCopy(Warp& warp, const Instruction& in, int lane) : warp_(warp), in_(in), lane_(lane) {
    if (in.count > 0) {
      read_map();
      return;
    }
    bytes_ = static_cast<uint32_t>(warp.row(in, 4)[lane]);
    if (bytes_ % chunk_bytes != 0)
      fail(Finding::misaligned, cat("a bulk copy's size, ", bytes_, ", is not a multiple of 16"),
           {describe_step(warp, in, lane)});
  }

  uint64_t bytes() const { return bytes_; }

  void run(Copy& copy, Word destination) {
    const Word source = warp_.address(in_, 1, lane_);
    const auto from = static_cast<Space>(in_.target);
    const bool global = stores() || (from == Space::global && copy.reads);
    count_bulk_copy(warp_, in_, global ? bytes_ : 0, bytes_);
    if (in_.count > 0) return move_box(copy, stores() ? source : destination);
    if (bytes_ == 0) return;
    copy.move(locate(warp_, in_, lane_, {in_.space, destination, bytes_, chunk_bytes, true}),
              locate(warp_, in_, lane_, {from, source, bytes_, chunk_bytes}), bytes_);
  }

 private:
  bool stores() const { return in_.space == Space::global; }
  uint32_t rows_along(int axis) const {
    if (in_.flags & im2col) return map_.box[axis];
    if (in_.flags & picks_rows) return 4;
    return (map_.box[axis] + map_.element_strides[axis] - 1) / map_.element_strides[axis];
  }

  /// Moves on to the next pixel of an im2col box.
  void advance(std::array<int64_t, TensorMap::max_rank>& pixel) const {
    for (int axis = 1; axis < map_.last_axis; ++axis) {
      pixel[axis] += map_.element_strides[axis];
      if (pixel[axis] < static_cast<int64_t>(map_.extents[axis]) + map_.upper_corner[axis - 1])
        return;
      pixel[axis] = map_.lower_corner[axis - 1];
    }
    ++pixel[map_.last_axis];
  }

  /// Where in the window an im2col copy reads. The offsets share 16 bits.
  int64_t offset_along(int axis) const {
    if (axis == map_.last_axis) return 0;
    return warp_.row(in_, 3 + in_.count + axis)[lane_] & ((1 << 16 / (in_.count - 2)) - 1);
  }

  void read_map() {
    const Word address = warp_.address(in_, stores() ? 0 : 1, lane_);
    const Place place = locate(warp_, in_, lane_, {Space::generic, address, sizeof map_, 64});
    if (place.owner != nullptr || (address ^ window_of(Space::local)) >> window_shift == 0)
      refuse_step(warp_, in_, lane_,
                  "a tensor map must be in global, constant or parameter memory");
    Access access = access_by(warp_, in_, lane_bit(lane_), false);
    access.record.via = Via::tensor_map;
    touch(access, place, sizeof map_);
    std::memcpy(&map_, place.data, sizeof map_);
    if (const char* rule = map_.broken_rule())
      refuse_step(warp_, in_, lane_, cat("the tensor map is not valid: ", rule));
    if (stores() && map_.is_padded())
      refuse_step(warp_, in_, lane_, "the simulator only loads padded elements");
    if (map_.rank() != in_.count)
      refuse_step(warp_, in_, lane_,
                  cat("the tensor map has rank ", map_.rank(), ", not ", int{in_.count}));
    if ((map_.is_im2col != 0) != ((in_.flags & im2col) != 0))
      refuse_step(warp_, in_, lane_, "the tensor map and the copy must both be im2col, or neither");
    bytes_ = map_.box[0] * map_.element_bits() / 8;
    for (int axis = 0; axis < map_.rank(); ++axis) {
      start_[axis] = sign_extend(warp_.row(in_, 4 + axis)[lane_], 32);
      if (axis > 0) bytes_ *= rows_along(axis);
      if (stores() && start_[axis] < 0)
        fail(Finding::out_of_bounds, cat("a tensor store starts at coordinate ", start_[axis]),
             {describe_step(warp_, in_, lane_), "only loads may start before the tensor"});
    }
    if (start_[0] * map_.element_bits() % (8 * chunk_bytes) != 0)
      fail(Finding::misaligned, cat("a tensor copy starts at innermost coordinate ", start_[0]),
           {describe_step(warp_, in_, lane_), "its offset must be a multiple of 16 bytes"});
  }

  void move_box(Copy& copy, Word shared_address) {
    const auto in_bytes = [&](int64_t elements) { return elements * map_.element_bits() / 8; };
    // The bytes of the tensor that go to each chunk of shared memory.
    const int64_t row_bytes = in_bytes(map_.box[0]),
                  step = map_.is_padded() ? in_bytes(16) : chunk_bytes;
    // A swizzled row takes the swizzle's whole width, however short it is.
    const uint32_t swizzle = map_.swizzle(),
                   pitch = swizzle != 0 ? swizzle : row_bytes / step * chunk_bytes;
    const uint64_t rows = bytes_ / row_bytes;
    const Place box = locate_shared(
        warp_, in_, lane_,
        {stores() ? Space::shared : in_.space, shared_address, rows * pitch, 128, !stores()});
    copy.type = map_.type();
    std::array<uint8_t, chunk_bytes> fill{};
    if (map_.fills_with_nan != 0) fill.fill(0xFF);
    // Each row has these bytes inside the tensor, if it has any. A store writes whole chunks.
    const int64_t begin = std::clamp<int64_t>(in_bytes(-start_[0]), 0, row_bytes);
    const int64_t within = std::clamp<int64_t>(
        in_bytes(static_cast<int64_t>(map_.extents[0]) - start_[0]), begin, row_bytes);
    const int64_t end = stores() ? (within + step - 1) / step * step : within;

    std::array<int64_t, TensorMap::max_rank> pixel = start_;
    for (uint64_t row = 0; row < rows; ++row) {
      if (in_.flags & im2col && row > 0) advance(pixel);
      Word address = map_.address + in_bytes(start_[0]) + begin;
      bool inside = end > begin;
      for (uint64_t axis = 1, rest = row; axis < in_.count; rest /= rows_along(axis++)) {
        const uint64_t index =
            in_.flags & im2col ? pixel[axis] + offset_along(static_cast<int>(axis))
            : in_.flags & picks_rows
                ? sign_extend(warp_.row(in_, 5 + row)[lane_], 32)
                : start_[axis] + rest % rows_along(axis) * map_.element_strides[axis];
        inside &= index < map_.extents[axis];
        address += index * map_.byte_strides[axis - 1];
      }
      const Place line =
          inside ? locate(warp_, in_, lane_,
                          {Space::global, address, static_cast<uint64_t>(end - begin), 1, stores()})
                 : Place{};
      for (int64_t at = 0; at < row_bytes; at += step) {
        Place chunk = box;
        chunk.data = box.owner->memory + swizzled(box.owner->offset_of(box.data) + row * pitch +
                                                      at / step * chunk_bytes,
                                                  swizzle);
        const int64_t taken = inside && at >= begin ? std::clamp<int64_t>(end - at, 0, step) : 0;
        if (taken > 0) {
          Place part = line;
          part.data += at - begin;
          copy.move(stores() ? part : chunk, stores() ? chunk : part, taken);
        }
        chunk.data += taken;
        if (taken < step && !stores()) store(copy.write, chunk, fill.data(), step - taken);
      }
    }
  }

  Warp& warp_;
  const Instruction& in_;
  int lane_;
  uint64_t bytes_ = 0;
  TensorMap map_;
  std::array<int64_t, TensorMap::max_rank> start_{};
};

Step copy_to_global(Warp& warp, const Instruction& in, Lanes lanes) {
  for (const int lane : each(lanes)) {
    Copy copy{
        warp, in,
        async_access(warp, in, Via::bulk, warp.stamp(lane_bit(lane), bulk_read_queue), false),
        async_access(warp, in, Via::bulk, warp.stamp(lane_bit(lane), bulk_write_queue), true)};
    BulkCopy(warp, in, lane).run(copy, warp.address(in, 0, lane));
  }
  return Step::next;
}

void require_same_block(Warp& warp, const Instruction& in, int lane, Word data,
                        const Mbarrier& barrier) {
  if (((data >> rank_shift & 0xFF) ^ barrier.block->rank) > (in.flags & in_pairs ? 1 : 0))
    refuse_step(warp, in, lane, "a copy's mbarrier must be in the block that gets the data");
}

Step copy_to_shared(Warp& warp, const Instruction& in, Lanes lanes) {
  struct Delivery {
    int lane;
    int rank;
    Mbarrier* barrier;
    bool reads;
  };
  std::vector<Delivery> deliveries;
  const Space space = in.flags & in_pairs ? Space::cluster : in.space;
  for (const int lane : each(lanes)) {
    const Word address = warp.address(in, 2, lane);
    const uint32_t ranks = in.flags & multicasts ? warp.row(in, 3)[lane] & 0xFFFF : 1;
    const int reader = ranks >> warp.block->rank & 1 ? warp.block->rank : first_lane(ranks);
    for (const int rank : each(ranks)) {
      // With cta_group::2, the barrier's address picks the even or the odd block of each pair.
      const int signalled = in.flags & in_pairs ? (rank & ~1) | (address >> rank_shift & 1) : rank;
      Mbarrier* barrier =
          find_mbarrier(warp, in, lane_bit(lane), space,
                        in.flags & multicasts ? in_block(address, signalled) : address);
      if (barrier == nullptr) return Step::blocked;
      deliveries.push_back({lane, rank, barrier, rank == reader});
    }
  }
  for (const auto& [lane, rank, barrier, reads] : deliveries) {
    Word destination = warp.address(in, 0, lane);
    if (in.flags & multicasts) destination = in_block(destination, rank);
    require_same_block(warp, in, lane, destination, *barrier);
    BulkCopy bulk(warp, in, lane);
    const Stamp stamp = begin_copy(warp, in, lane, *barrier, bulk.bytes());
    Copy copy{warp,
              in,
              async_access(warp, in, Via::bulk, stamp, false),
              async_access(warp, in, Via::bulk, stamp, true),
              in.type,
              reads};
    bulk.run(copy, destination);
  }
  return Step::next;
}

// st.async and red.async. Operands: the address, the barrier, the elements.
Step store_async(Warp& warp, const Instruction& in, Lanes lanes) {
  std::array<Mbarrier*, warp_size> barriers{};
  for (const int lane : each(lanes)) {
    barriers[lane] = find_mbarrier(warp, in, lane_bit(lane), in.space, warp.address(in, 1, lane));
    if (barriers[lane] == nullptr) return Step::blocked;
  }
  const uint32_t size = bytes_of(in.type), bytes = size * in.count;
  for (const int lane : each(lanes)) {
    std::array<uint8_t, chunk_bytes> values{};
    for (int i = 0; i < in.count; ++i)
      std::memcpy(&values[size_t{size} * i], &warp.row(in, 2 + i)[lane], size);
    const Word address = warp.address(in, 0, lane);
    const Place to = locate_shared(warp, in, lane, {in.space, address, bytes, bytes, true});
    require_same_block(warp, in, lane, address, *barriers[lane]);
    const Stamp stamp = begin_copy(warp, in, lane, *barriers[lane], bytes);
    Copy copy{warp, in, {}, async_access(warp, in, Via::st_async, stamp, true), in.type, false};
    copy.move(to, {values.data()}, bytes);
  }
  return Step::next;
}

void take_reduction(Decoder& d) {
  d.in.flags |= reduces;
  d.in.mode = d.require_one_of({"add", "min", "max", "and", "or", "xor", "inc", "dec"});
  d.take("noftz");
}

bool decode_groups(Decoder& d, bool bulk) {
  const int kind = d.take_one_of({"commit_group", "wait_group", "wait_all"});
  if (kind < 0) return false;
  d.in.flags = !bulk                         ? 1 << cp_async_queue
               : kind == 1 && d.take("read") ? 1 << bulk_read_queue
                                             : 1 << bulk_read_queue | 1 << bulk_write_queue;
  d.expect_operands(kind == 1);
  d.in.has_effect = false;
  if (kind == 1) d.in.target = std::min<Word>(d.immediate(d[0]), UINT32_MAX);
  if (kind != 1) d.emit(commit_group);
  if (kind != 0) d.emit(wait_for_groups);
  return true;
}

void decode_cp_async(Decoder& d) {
  if (d.take("mbarrier")) {
    d.require("arrive");
    d.in.mode = d.take("noinc");
    d.type({Type::b64});
    d.expect_operands(1);
    d.in.space = d.address(d[0], d.take_space());
    return d.emit(arrive_after_copies);
  }
  const bool only_16 = d.has("cg"), policy = d.take_cache_hints();
  if (d.take_space() != Space::shared || d.take_space() != Space::global)
    d.refuse("copies from .global to .shared only");
  d.expect_operands(3 + policy, 4 + policy);
  const Word size = d.immediate(d[2]);
  if (size != 16 && (only_16 || (size != 4 && size != 8))) d.refuse("cannot copy that many bytes");
  d.in.target = size;
  d.address(d[0], Space::shared);
  d.address(d[1], Space::global);
  const Term& taken = d[d.size() == size_t{4} + policy ? 3 : 2];
  if (d.is_predicate(taken)) d.in.flags = has_ignore_flag;
  d.input(taken);
  d.emit(copy_async);
}

void decode_bulk(Decoder& d, bool reduction) {
  Instruction& in = d.in;
  const bool tensor = d.take("tensor");
  in.count = tensor ? d.require_one_of({"1d", "2d", "3d", "4d", "5d"}) + 1 : 0;
  if (tensor && d.take_one_of({"tile", "tile::gather4", "tile::scatter4"}) > 0) {
    d.require_sm(100);
    if (in.count != 2) d.refuse("picks rows of a matrix only");
    in.flags |= picks_rows;
  }
  if (in.count >= 3 && d.take("im2col")) in.flags |= im2col;
  if (const int group = d.take_one_of({"cta_group::1", "cta_group::2"}); group >= 0) {
    d.require_specific({100, 103});
    if (group == 1) in.flags |= in_pairs;
  }
  const bool policy = d.take_cache_hints();
  if (d.take("prefetch")) {
    d.require("L2");
    d.require("global");
    d.address(d[0], Space::generic);
    return d.emit(do_nothing);
  }
  in.space = d.take_space();
  const Space from = d.take_space();
  const bool stores = in.space == Space::global;
  if (stores ? from != Space::shared
             : (in.space != Space::shared && in.space != Space::cluster) ||
                   (from != Space::global && (tensor || from != Space::shared)))
    d.refuse("cannot copy between these spaces");
  in.target = static_cast<uint32_t>(from);
  d.require(stores ? "bulk_group" : "mbarrier::complete_tx::bytes");
  if (!stores && d.take("multicast::cluster")) in.flags |= multicasts;
  if (reduction) take_reduction(d);
  if (reduction && !tensor)
    in.type = d.type({Type::b32, Type::b64, Type::u32, Type::u64, Type::s32, Type::s64, Type::f16,
                      Type::bf16, Type::f32, Type::f64});

  const size_t barrier = tensor ? 2 : 3;
  const size_t offsets = (in.flags & im2col) != 0;
  if (offsets != 0 && stores) d.refuse("the simulator has im2col for loads only");
  d.expect_operands(barrier + !stores + offsets + ((in.flags & multicasts) != 0) + policy);
  const auto map_or = [&](const Term& term, Space space) {
    if (!tensor || space != Space::global) return static_cast<void>(d.address(term, space));
    if (term.kind != Term::Kind::address || term.parts.size() != 2)
      d.refuse("expected [map, {coordinates}]");
    if (d.address(term, Space::generic) != Space::generic)
      d.refuse("the map needs a generic address");
  };
  map_or(d[0], in.space);
  map_or(d[1], from);
  if (stores)
    d.constant(0);
  else
    d.address(d[barrier], in.space);
  if (in.flags & multicasts)
    d.input(d[barrier + offsets + 1]);
  else
    d.constant(0);
  if (tensor)
    d.inputs(d[stores ? 0 : 1].parts[1], in.flags & picks_rows ? 5 : in.count);
  else
    d.input(d[2]);
  if (offsets != 0) d.inputs(d[barrier + 1], in.count - 2);
  d.emit(stores ? copy_to_global : copy_to_shared);
}

void decode_store_async(Decoder& d) {
  d.require_sm(90);
  d.take_ordering(Order::weak, Scope::cluster);
  d.require("mbarrier::complete_tx::bytes");
  if (d.opcode == "red") take_reduction(d);
  d.in.space = d.take_space();
  d.take_vector();
  d.in.type = d.type(
      {Type::b32, Type::b64, Type::u32, Type::u64, Type::s32, Type::s64, Type::f32, Type::f64});
  if (d.in.count * bytes_of(d.in.type) > 16) d.refuse("stores at most 16 bytes");
  d.expect_operands(3);
  d.address(d[0], d.in.space);
  d.address(d[2], d.in.space);
  d.inputs(d[1], d.in.count, d.in.type);
  d.emit(store_async);
}

}  // namespace

bool decode_copy(Decoder& d) {
  if ((d.opcode != "cp" && d.opcode != "st" && d.opcode != "red") || !d.take("async")) return false;
  d.in.has_effect = true;
  if (d.opcode != "cp") {
    decode_store_async(d);
    return true;
  }
  const bool bulk = d.take("bulk");
  d.require_sm(bulk ? 90 : 80);
  if (decode_groups(d, bulk)) return true;
  if (bulk)
    decode_bulk(d, d.take("reduce"));
  else
    decode_cp_async(d);
  return true;
}

}  // namespace kiln::sim
