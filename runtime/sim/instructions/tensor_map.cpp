#include "runtime/sim/instructions/tensor_map.h"

#include <algorithm>
#include <cstring>

#include "runtime/sim/checks/report.h"
#include "runtime/sim/machine/memory.h"
#include "runtime/sim/ptx/decoder.h"

namespace kiln::sim {
namespace {

constexpr Type types[] = {Type::u8,  Type::u16, Type::u32, Type::s32, Type::u64,  Type::s64,
                          Type::f16, Type::f32, Type::f32, Type::f64, Type::bf16, Type::f32,
                          Type::f32, Type::u4,  Type::u4,  Type::e2m3};

uint8_t code_of(DType dtype) {
  switch (dtype) {
    case DType::i32: return 3;
    case DType::i64: return 5;
    case DType::f16: return 6;
    case DType::f32:
    case DType::tf32: return 7;
    case DType::f64: return 9;
    case DType::bf16: return 10;
    default: return size_of(dtype) / 2;  // The unsigned types.
  }
}

enum Field : uint8_t {
  global_address,
  rank,
  box_dim,
  global_dim,
  global_stride,
  element_stride,
  elemtype,
  interleave_layout,
  swizzle_mode,
  fill_mode
};

// Operands: the map and the value. `target` is the axis.
Step replace_field(Warp& warp, const Instruction& in, Lanes lanes) {
  for (const int lane : each(lanes)) {
    const Place place =
        locate(warp, in, lane, {in.space, warp.address(in, 0, lane), sizeof(TensorMap), 64, true});
    TensorMap map;
    std::memcpy(&map, place.data, sizeof map);
    const Word value = extend(in.type, warp.row(in, 1)[lane]);
    const uint8_t small = std::min<Word>(value, 0xFF);
    switch (in.mode) {
      case global_address: map.address = value; break;
      case rank: map.last_axis = small; break;
      case box_dim: map.box[in.target] = value; break;
      case global_dim: map.extents[in.target] = value; break;
      case global_stride: map.byte_strides[in.target] = value; break;
      case element_stride: map.element_strides[in.target] = small; break;
      case elemtype: map.type_code = small; break;
      case interleave_layout: map.interleave_code = small; break;
      case swizzle_mode: map.swizzle_code = small; break;
      default: map.fills_with_nan = small;
    }
    Access access = access_by(warp, in, lane_bit(lane), true);
    store(access, place, reinterpret_cast<const uint8_t*>(&map), sizeof map);
  }
  return Step::next;
}

Step publish_map(Warp& warp, const Instruction& in, Lanes lanes) {
  warp.synchronize(lanes);
  const int lane = first_lane(lanes);
  const Place from =
      locate(warp, in, lane, {Space::shared, warp.address(in, 1, lane), sizeof(TensorMap), 64});
  const Place to = locate(warp, in, lane,
                          {Space::global, warp.address(in, 0, lane), sizeof(TensorMap), 64, true});
  Access read = access_by(warp, in, lane_bit(lane), false),
         write = access_by(warp, in, lane_bit(lane), true);
  touch(read, from, sizeof(TensorMap));
  store(write, to, from.data, sizeof(TensorMap));
  warp.synchronize(lanes);
  return Step::next;
}

}  // namespace

Type TensorMap::type() const { return types[type_code]; }

int TensorMap::element_bits() const { return type() == Type::e2m3 ? 6 : bits_of(type()); }

const char* TensorMap::broken_rule() const {
  if (rank() > max_rank) return "the rank must be from 1 to 5";
  if (type_code >= std::size(types)) return "the element type is unknown";
  if (swizzle_code > 3) return "the swizzle must be 0, 32, 64 or 128 bytes";
  if (interleave_code != 0) return "the simulator has no interleaved layouts";
  if (address == 0 || address % 16 != 0)
    return "the address must be a multiple of 16, and not null";
  for (int axis = 0; axis < rank(); ++axis) {
    if (extents[axis] == 0 || extents[axis] > uint64_t{1} << 32)
      return "each extent must be from 1 to 2^32";
    if (box[axis] == 0 || box[axis] > 256) return "each side of the box must be from 1 to 256";
    if (axis == 0) continue;
    if (byte_strides[axis - 1] % 16 != 0 || byte_strides[axis - 1] >> 40 != 0)
      return "each stride must be a multiple of 16 bytes, below 2^40";
    if (element_strides[axis] == 0 || element_strides[axis] > 8)
      return "each element stride must be from 1 to 8";
  }
  if (is_padded() && (box[0] != 128 || extents[0] % 128 != 0 || address % 32 != 0))
    return "padded elements need rows of 128 in the box, a multiple in the tensor, and an address "
           "aligned to 32";
  const uint32_t row_bytes = box[0] * element_bits() / 8;
  if (box[0] * element_bits() % 128 != 0) return "the box's rows must be a multiple of 16 bytes";
  if (swizzle() != 0 && row_bytes > swizzle()) return "the box's rows must fit in the swizzle";
  return nullptr;
}

void encode_tensor_map(const detail::TensorMapSpec& spec, void* bytes) {
  constexpr int widths[] = {0, 32, 64, 128};
  TensorMap map{.address = reinterpret_cast<uint64_t>(spec.address),
                .byte_strides = spec.byte_strides,
                .extents = spec.extents,
                .box = spec.box,
                .last_axis = static_cast<uint8_t>(std::clamp(spec.rank, 0, 6) - 1),
                .type_code = code_of(spec.dtype),
                .swizzle_code = static_cast<uint8_t>(
                    std::find(widths, widths + 4, spec.swizzle_bytes) - widths)};
  map.is_im2col = spec.im2col;
  for (int axis = 0; axis < TensorMap::max_rank; ++axis)
    map.element_strides[axis] = std::min<uint32_t>(spec.steps[axis], UINT8_MAX);
  if (spec.im2col && (spec.rank < 3 || spec.rank > TensorMap::max_rank))
    throw Error("cannot encode a tensor map: im2col needs a rank from 3 to 5");
  for (int axis = 0; spec.im2col && axis < spec.rank - 2; ++axis) {
    const int half = 1 << (16 / (spec.rank - 2) - 1), lower = spec.lower_corner[axis],
              upper = spec.upper_corner[axis];
    if (std::min(lower, upper) < -half || std::max(lower, upper) >= half ||
        static_cast<int64_t>(spec.extents[axis + 1]) + upper <= lower)
      throw Error("cannot encode a tensor map: the corners are out of range, or enclose nothing");
    map.lower_corner[axis] = static_cast<int16_t>(lower);
    map.upper_corner[axis] = static_cast<int16_t>(upper);
  }
  const char* rule = reinterpret_cast<uint64_t>(bytes) % 64 != 0
                         ? "the map itself must be aligned to 64 bytes"
                         : map.broken_rule();
  if (rule != nullptr) throw Error(cat("cannot encode a tensor map: ", rule));
  std::memcpy(bytes, &map, sizeof map);
}

bool decode_tensor_map(Decoder& d) {
  if (d.opcode != "tensormap") return false;
  Instruction& in = d.in;
  d.require_sm(90);
  in.has_effect = true;
  if (d.take("cp_fenceproxy")) {
    for (const char* word :
         {"global", "shared::cta", "tensormap::generic", "release", "sync", "aligned"})
      d.require(word);
    d.require_one_of({"cta", "cluster", "gpu", "sys"});
    d.expect_operands(3);
    d.address(d[0], Space::global);
    d.address(d[1], Space::shared);
    in.meeting = Meeting::live;
    d.emit(publish_map);
    return true;
  }
  d.require_specific({90, 100, 103, 120});
  for (const char* word : {"replace", "tile", "b1024"}) d.require(word);
  in.mode = d.require_one_of({"global_address", "rank", "box_dim", "global_dim", "global_stride",
                              "element_stride", "elemtype", "interleave_layout", "swizzle_mode",
                              "fill_mode"});
  in.type = d.type({Type::b32, Type::b64});
  const bool has_axis = in.mode >= box_dim && in.mode <= element_stride;
  d.expect_operands(2 + has_axis);
  if (has_axis) {
    if (d.immediate(d[1]) >= Word{TensorMap::max_rank} - (in.mode == global_stride))
      d.refuse("there is no such axis");
    in.target = d.immediate(d[1]);
  }
  in.space = d.address(d[0], d.take_space());
  d.input(d[1 + has_axis]);
  d.emit(replace_field);
  return true;
}

}  // namespace kiln::sim
