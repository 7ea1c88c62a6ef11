#include "dsl/block_scales.h"

#include <cmath>

#include "dsl/core/debug.h"
#include "dsl/core/host.h"
#include "dsl/core/math.h"
#include "dsl/core/shape.h"
#include "dsl/explicit/scales.h"
#include "dsl/mma.h"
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

/// The codes of 6-bit elements, as u32. Each 16 are in the first three words of four.
Value six_bit_codes(const Value& bytes) {
  const Values words = split(reshape(bitcast(bytes, u32), {bytes.dim(0), -1, 4}), 2, 4);
  const Value bit = cast(iota({1, 1, 16}, 2), u32) * 6;
  const Value low = where(bit < 32, words[0], where(bit < 64, words[1], words[2]));
  const Value high = where(bit < 32, words[1], words[2]);
  return reshape((low >> bit % 32 | high << 1 << (31 - bit % 32)) & 63, bytes.shape());
}

/// Of bytes that hold two 4-bit codes, or one wider one.
Value elements_of(const Value& bytes, BlockFormat format) {
  if (has_4_bits(format)) {
    const Value pairs = expand_dims(cast(bytes, u32), 2) >> cast(iota({1, 1, 2}, 2) * 4, u32);
    return reshape(decode(pairs, 2, 1), {bytes.dim(0), -1});
  }
  if (!has_6_bits(format)) return cast(bitcast(bytes, format == mxfp8_e4m3 ? e4m3 : e5m2), f32);
  return format == mxfp6_e2m3 ? decode(cast(bytes, u32), 2, 3) : decode(cast(bytes, u32), 3, 2);
}

/// One step's elements of each row, times their scales.
Value widened(const Value& bytes, const Tensor& scales, BlockFormat format) {
  const Value elements = elements_of(bytes, format);
  const int64_t rows = bytes.dim(0), count = scales_in_step(format);
  const Value codes = load(scales);
  // The least power is a subnormal f32, and the greatest code is a NaN.
  const Value factors =
      format == nvfp4
          ? cast(bitcast(codes, e4m3), f32)
          : bitcast(cast(codes, u32) << 23 | cast(codes == 0 || codes == 255, u32) << 22, f32);
  const Value groups = reshape(elements, {rows, count, -1}) * expand_dims(factors, 2);
  return cast(reshape(groups, {rows, -1}), bf16);
}

/// For each row and step, a word with its scales.
Value scale_words(const Tensor& scales, int count) {
  const Shape given = tile_shape(scales, "add"), shape{given[0], given[1] / count};
  Value words = zeros(shape, u32);
  for (int i = 0; i < count; ++i)
    words = words | cast(gather(scales, {iota(shape, 0), iota(shape, 1) * count + i}), u32)
                        << 8 * i;
  return words;
}

/// `sum + a b'` by block-scaled tensor cores, whose bytes lie as e4m3's do, whatever they hold.
Value scaled_product(const Value& a, const Value& b, const Values& scales, const Value& sum,
                     BlockFormat format) {
  const Value product = mma(bitcast(a, e4m3), transpose(bitcast(b, e4m3)), sum);
  auto op = tracing().get(product).getDefiningOp<ir::MmaOp>();
  const ScaledTypes types = types_of(format);
  op.getScalesMutable().assign(tracing().get(scales));
  op.setElement(types.element);
  op.setScaleType(types.scale);
  op.setGroup(types.group);
  return product;
}

}  // namespace

int scale_group(BlockFormat format) { return format == nvfp4 ? 16 : 32; }
int elements_in_16_bytes(BlockFormat format) { return has_4_bits(format) ? 32 : 16; }

ScaledSum::ScaledSum(const Shape& shape, BlockFormat format, Location where)
    : format_(format), sum_(zeros(shape, f32, where), where) {
  if (shape.size() != 2 || shape[0] % 128 != 0 || shape[1] % 128 != 0)
    reject("a ScaledSum has two extents, which are multiples of 128");
}

void ScaledSum::add(const Tensor& a, const Tensor& a_scales, const Tensor& b,
                    const Tensor& b_scales, Location where) {
  Trace::in_launch(where, "add");
  const Shape shape = sum_.shape();
  const int64_t bytes = tile_shape(a, "add").back(), steps = bytes / step_bytes;
  const int count = scales_in_step(format_);
  for (const auto& [operand, scales, rows] :
       {std::tie(a, a_scales, shape[0]), std::tie(b, b_scales, shape[1])})
    if (operand.dtype() != u8 || scales.dtype() != u8 || bytes % 128 != 0 ||
        tile_shape(operand, "add") != Shape{rows, bytes} ||
        tile_shape(scales, "add") != Shape{rows, steps * count})
      reject(
          "add: {} with {} is not u8[{},K], for K a multiple of 128, with a scale for each {} "
          "elements",
          to_string(operand), to_string(scales), rows, scale_group(format_));

  if (target().tensor_memory) {
    sum_ = scaled_product(load(a), load(b), {scale_cells(a_scales), scale_cells(b_scales)}, sum_,
                          format_);
    return;
  }
  // What threads decode or hold for all the steps at once would spill.
  const int64_t together = !target().warp_block_scales || has_6_bits(format_) ? 1
                           : format_ == nvfp4                                 ? 2
                                                                              : 4;
  const auto add_part = [&](const Value& part) {
    const auto own = [&](const Tensor& x, int64_t width) {
      return x.tile({tile_shape(x, "add")[0], together * width}, {0, part});
    };
    const auto codes = [&](const Tensor& x) {
      const Value loaded = load(own(x, step_bytes));
      return has_6_bits(format_) ? cast(six_bit_codes(loaded), u8) : loaded;
    };
    const Tensor left = own(a_scales, count), right = own(b_scales, count);
    sum_ = target().warp_block_scales
               ? scaled_product(codes(a), codes(b),
                                {scale_words(left, count), transpose(scale_words(right, count))},
                                sum_, format_)
               : mma(widened(codes(a), left, format_), transpose(widened(codes(b), right, format_)),
                     sum_);
  };
  if (steps == together) return add_part(0);
  for (const Value& part : range(steps / together)) add_part(part);
}

}  // namespace kiln
