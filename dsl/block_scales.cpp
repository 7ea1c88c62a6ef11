#include "dsl/block_scales.h"

#include <cmath>

#include "dsl/core/debug.h"
#include "dsl/core/host.h"
#include "dsl/core/math.h"
#include "dsl/core/shape.h"
#include "dsl/mma.h"
#include "dsl/threads.h"
#include "dsl/tiled.h"
#include "dsl/trace/view.h"

namespace kiln {

using namespace detail;
using enum BlockFormat;

namespace {

/// An instruction takes this much of each row.
constexpr int step_bytes = 32;

bool has_4_bits(BlockFormat format) { return format >= mxfp4; }
bool has_6_bits(BlockFormat format) { return format == mxfp6_e2m3 || format == mxfp6_e3m2; }
int scales_in_step(BlockFormat format) {
  return 2 * elements_in_16_bytes(format) / scale_group(format);
}

/// The value of a float with no infinity or NaN, from the low bits of a u32.
Value decode(const Value& bits, int exponent_bits, int fraction_bits) {
  const int width = exponent_bits + fraction_bits, bias = (1 << (exponent_bits - 1)) - 1;
  const Value placed = (bits & ((1 << width) - 1)) << (23 - fraction_bits) | bits >> width << 31;
  return bitcast(placed, f32) * std::ldexp(1.0, 127 - bias);
}

/// The codes of 32 6-bit elements of each row, from `first` on, as u32.
Value six_bit_codes(const Tensor& operand, const Value& first) {
  const Shape shape{tile_shape(operand, "add")[0], 32};
  const Value row = iota(shape, 0), k = iota(shape, 1) + first, bit = k / 16 * 128 + k % 16 * 6;
  const auto byte = [&](const Value& index) { return cast(gather(operand, {row, index}), u32); };
  return (byte(bit / 8) | byte((bit + 5) / 8) << 8) >> cast(bit % 8, u32) & 63;
}

/// 32 elements of each row, from `first` on, times their scales.
Value widened(const Tensor& operand, const Tensor& scales, const Value& first, BlockFormat format) {
  const Shape shape{tile_shape(operand, "add")[0], 32};
  const Value row = iota(shape, 0), k = iota(shape, 1) + first;
  Value element;
  if (has_4_bits(format)) {
    element = decode(cast(gather(operand, {row, k / 2}), u32) >> cast(k % 2 * 4, u32), 2, 1);
  } else if (has_6_bits(format)) {
    element = decode(six_bit_codes(operand, first), format == mxfp6_e2m3 ? 2 : 3,
                     format == mxfp6_e2m3 ? 3 : 2);
  } else {
    element = cast(
        bitcast(load(operand.window(shape, {0, first})), format == mxfp8_e4m3 ? e4m3 : e5m2), f32);
  }
  const Value scale = gather(scales, {row, k / scale_group(format)});
  if (format == nvfp4) return cast(element * cast(bitcast(scale, e4m3), f32), bf16);
  // The least scale is a subnormal f32, and the greatest code is a NaN.
  const Value power = cast(scale, u32) << 23 | cast(scale == 0 || scale == 255, u32) << 22;
  return cast(element * bitcast(power, f32), bf16);
}

/// Decoded in a product's layout, each element would be decoded by several warps, and spill.
Tensor staged(const Value& decoded) {
  const Tensor buffer = shared(decoded.shape(), decoded.dtype(), "decoded");
  store(buffer, decoded);
  return buffer;
}

Values packed(const Values& bytes) {
  Values words;
  for (size_t i = 0; i < bytes.size(); i += 4)
    words.push_back(cast(bytes[i], u32) | cast(bytes[i + 1], u32) << 8 |
                    cast(bytes[i + 2], u32) << 16 | cast(bytes[i + 3], u32) << 24);
  return words;
}

/// One step's scales of each row, as a word in all of that row's places.
Value scale_words(const Tensor& scales, const Value& step, int count) {
  const int64_t rows = tile_shape(scales, "add")[0];
  Value words = zeros({rows, 1}, u32);
  for (int i = 0; i < count; ++i)
    words = words | cast(load(scales.window({rows, 1}, {0, step * count + i})), u32) << 8 * i;
  return broadcast_to(words, {rows, step_bytes});
}

/// Bytes lie in a warp's registers as e4m3's do, whatever they hold.
Value add_by_warps(const Value& acc, const Tensor& a, const Tensor& a_scales, const Tensor& b,
                   const Tensor& b_scales, const Value& step, BlockFormat format) {
  const int64_t m = acc.dim(0), n = acc.dim(1);
  const TiledMma tiled{"mma.m16n8k32.e4m3", current_role().warps / 2, 2};
  const ThreadValueLayout left = tiled.a({m, step_bytes}), right = tiled.b({step_bytes, n});
  const int count = scales_in_step(format);
  const auto bytes_of = [&](const Tensor& operand, int64_t rows) {
    return has_6_bits(format) ? staged(cast(six_bit_codes(operand, step * step_bytes), u8))
                              : operand.tile({rows, step_bytes}, {0, step});
  };
  const Values a_words = packed(fragment(load(bytes_of(a, m)), left));
  const Values b_words = packed(fragment(load(bytes_of(b, n).transpose()), right));
  const Values a_factors = fragment(scale_words(a_scales, step, count), left);
  const Values b_factors = fragment(transpose(scale_words(b_scales, step, count)), right);
  constexpr std::string_view elements[] = {"e4m3", "e5m2", "e2m3", "e3m2", "e2m1", "e2m1"};
  const std::string text = fmt::format(
      "mma.sync.aligned.m16n8k{0}.row.col.kind::{1}.block_scale.scale_vec::{2}X.f32.{3}.{3}.f32.{4}"
      " {{$0, $1, $2, $3}}, {{$4, $5, $6, $7}}, {{$8, $9}}, {{$10, $11, $12, $13}}, $14, {{0, 0}}, "
      "$15, {{0, 0}};",
      has_4_bits(format) ? 64 : 32,
      format == nvfp4   ? "mxf4nvf4"
      : format == mxfp4 ? "mxf4"
                        : "mxf8f6f4",
      count, elements[static_cast<int>(format)], format == nvfp4 ? "ue4m3" : "ue8m0");
  const Values before = fragment(acc, tiled.c({m, n}));
  Values after;
  for (size_t j = 0; j < b_words.size() / 2; ++j) {
    for (size_t i = 0; i < a_words.size() / 4; ++i) {
      Values operands(&a_words[4 * i], &a_words[4 * i] + 4);
      operands.insert(operands.end(), &b_words[2 * j], &b_words[2 * j] + 2);
      operands.insert(operands.end(), &before[after.size()], &before[after.size()] + 4);
      // Of four lanes, the first gives the scales of its upper row and the second of its lower.
      operands.push_back(where(lane() % 2 == 0, a_factors[16 * i], a_factors[16 * i + 4]));
      operands.push_back(b_factors[8 * j]);
      for (const Value& sum : inline_ptx(text, {f32, f32, f32, f32}, operands))
        after.push_back(sum);
    }
  }
  return from_fragment(after, tiled.c({m, n}));
}

}  // namespace

int scale_group(BlockFormat format) { return format == nvfp4 ? 16 : 32; }
int elements_in_16_bytes(BlockFormat format) { return has_4_bits(format) ? 32 : 16; }

ScaledSum::ScaledSum(const Shape& shape, BlockFormat format, Location where)
    : shape_(shape), format_(format) {
  Trace::in_launch(where, "a ScaledSum");
  if (shape.size() != 2 || shape[0] % 128 != 0 || shape[1] % 128 != 0 ||
      (current_role().warps != 4 && current_role().warps != 8))
    reject("a ScaledSum has two extents, multiples of 128, and a role of 4 or 8 warps");
  if (!target().tensor_memory) {
    in_registers_.emplace(zeros(shape, f32));
    return;
  }
  in_tensor_memory_ = tensor_memory(shape, f32, {.name = "scaled sum"});
  done_.emplace(current_role().copies, 1, "scaled sum");
  store(*in_tensor_memory_, 0.0);
}

void ScaledSum::add(const Tensor& a, const Tensor& a_scales, const Tensor& b,
                    const Tensor& b_scales, Location where) {
  Trace::in_launch(where, "add");
  const int64_t bytes = tile_shape(a, "add").back(), steps = bytes / step_bytes;
  for (const auto& [operand, scales, rows] :
       {std::tie(a, a_scales, shape_[0]), std::tie(b, b_scales, shape_[1])})
    if (!operand.state().is_shared() || operand.dtype() != u8 || scales.dtype() != u8 ||
        bytes % 128 != 0 || tile_shape(operand, "add") != Shape{rows, bytes} ||
        tile_shape(scales, "add") != Shape{rows, steps * scales_in_step(format_)})
      reject(
          "add: {} with {} is not shared u8[{},K], for K a multiple of 128, with a scale for each "
          "{} elements",
          to_string(operand), to_string(scales), rows, scale_group(format_));
  if (in_tensor_memory_) return add_in_tensor_memory(a, a_scales, b, b_scales);
  if (target().warp_block_scales) {
    for (const Value& step : range(steps))  // Unrolled, its loads would spill.
      *in_registers_ = add_by_warps(*in_registers_, a, a_scales, b, b_scales, step, format_);
    return;
  }
  for (const Value& k : range(0, bytes / 16 * elements_in_16_bytes(format_), 32))
    *in_registers_ = mma(staged(widened(a, a_scales, k, format_)),
                         staged(widened(b, b_scales, k, format_)).transpose(), *in_registers_);
}

void ScaledSum::add_in_tensor_memory(const Tensor& a, const Tensor& a_scales, const Tensor& b,
                                     const Tensor& b_scales) {
  const auto stored = [](const Tensor& scales) {
    const Shape shape = tile_shape(scales, "add");
    const TensorMemory matrix =
        tensor_memory({128, shape[0] * shape[1] / 128}, u32, {.name = "scales"});
    store_scales(matrix, scales);
    return matrix;
  };
  const BlockScales scales{format_, stored(a_scales), stored(b_scales)};
  sync_threads();
  start_mma(a, b.transpose(), *in_tensor_memory_, {.scales = scales});
  // Two phases in each call, so that the parity is known however often a loop comes here.
  const Barrier done = (*done_)[current_role().copies > 1 ? role_copy() : 0];
  for (const int parity : {0, 1}) {
    arrive_after_products(done);
    done.wait(parity);
    if (parity == 0) sync_threads();
  }
}

Value ScaledSum::result(Location where) const {
  return in_tensor_memory_ ? load(*in_tensor_memory_, where) : Value(*in_registers_);
}

}  // namespace kiln
