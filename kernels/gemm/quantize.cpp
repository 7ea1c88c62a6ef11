// Rounding to 8 and 4 bits with scales, and back.

#include "kernels/common.h"
#include "kernels/families.h"
#include "kernels/gemm/product.h"

namespace kiln::kernels {
namespace {

void require_wide_matrix(const Tensor& x) {
  require(x.rank() == 2, "x must be a matrix");
  require(is_half(x.dtype()) || x.dtype() == f32, "x must be f16, bf16 or f32");
}

double greatest_of(DType type) { return type == i8 ? 127 : type == e4m3 ? 448 : 57344; }

/// The scale that maps a magnitude to `greatest`. It is never zero or subnormal.
Value scale_for(const Value& magnitude, double greatest) {
  return maximum(magnitude / greatest, std::numeric_limits<float>::min());
}

Value rounded(const Value& x, const Value& scale, DType type) {
  const Value scaled = x * (1 / scale);
  return type == i8 ? cast(scaled, type, Rounding::nearest_even) : cast(scaled, type, saturate);
}

constexpr int64_t chunk = 8192;

/// Launches what finds the greatest magnitude.
Tensor magnitude_of(const Tensor& x) {
  const Tensor greatest = workspace({}, f32, {.zeroed = true});
  const Value chunks = cdiv(x.numel(), chunk);
  launch({.grid = minimum(resident_blocks(), chunks), .warps = 8}, [&] {
    Var magnitude = cast(0, f32);
    for (Value i : range(block(), chunks, block_count()))
      magnitude = maximum(magnitude, max(abs(widen(load(x.flatten().tile({chunk}, {i}))))));
    atomic_max(greatest, magnitude, {.order = Order::relaxed});
  });
  return greatest;
}

void quantize_whole(const Tensor& x, const Tensor& q, const Tensor& scale) {
  const Tensor greatest = magnitude_of(x);
  launch({.grid = maximum(cdiv(x.numel(), chunk), 1), .warps = 8}, [&] {
    // Backward, so that it starts on what the first launch left in L2.
    const Value i = block_count() - 1 - block(),
                factor = scale_for(load(greatest), greatest_of(q.dtype()));
    store(q.flatten().tile({chunk}, {i}),
          rounded(widen(load(x.flatten().tile({chunk}, {i}))), factor, q.dtype()));
    for (auto _ : when(i == 0)) store(scale[0][0], factor);
  });
}

void quantize_rows(const Tensor& x, const Tensor& q, const Tensor& scale) {
  for_rows(x, -1, [&](Rows& rows) {
    const auto v = [&] { return widen(rows.load(x)); };
    const Value factor = scale_for(rows.max([&] { return abs(v()); }), greatest_of(q.dtype()));
    rows.store(q, [&] { return rounded(v(), factor, q.dtype()); });
    rows.store_each(scale.select(1, 0), factor);
  });
}

void quantize_blocks(const Tensor& x, const Tensor& q, const Tensor& scale, int64_t width,
                     bool square) {
  const Shape shape{square ? width : 4096 / width, width};
  const Value columns = scale.dim(1);
  launch({.grid = cdiv(x.dim(0), shape[0]) * columns, .warps = square ? 8 : 4}, [&] {
    const Values at{block() / columns, block() % columns};
    const Value v = widen(load(x.tile(shape, at)));
    const Value factor =
        scale_for(max(abs(v), square ? Axes() : 1, keep_dims), greatest_of(q.dtype()));
    store(q.tile(shape, at), rounded(v, factor, q.dtype()));
    store(scale.tile(factor.shape(), at), factor);
  });
}

/// The shape of the scales of `x`. A side of 0 stands for a whole axis.
Values blocks_of(const Tensor& x, int rows, int columns) {
  const bool is_group = columns == 32 || columns == 64 || columns == 128 || columns == 256;
  require(rows == 1 ? columns == 0 || is_group : rows == columns && (rows == 0 || rows == 128),
          "block_rows by block_columns must be 0 by 0, 128 by 128, or 1 by 0, 32, 64, 128 or 256");
  return {rows == 0 ? 1 : cdiv(x.dim(0), rows), columns == 0 ? 1 : cdiv(x.dim(1), columns)};
}

/// Gives q and scale, with x about q times the scale of its block.
void quantize_fp8(Tensor x, int block_rows, int block_columns, DType dtype) {
  require_wide_matrix(x);
  require(dtype == e4m3 || dtype == e5m2 || dtype == i8, "dtype must be e4m3, e5m2 or i8");
  const Tensor q = output(x.shape(), dtype);
  const Tensor scale = output(blocks_of(x, block_rows, block_columns), f32);
  work(0, cast(x.numel(), i64) * (size_of(x.dtype()) + 1));
  if (block_rows == 0) return quantize_whole(x, q, scale);
  if (block_columns == 0) return quantize_rows(x, q, scale);
  quantize_blocks(x, q, scale, block_columns, block_rows > 1);
}

void dequantize_fp8(Tensor q, Tensor scale, int block_rows, int block_columns, DType dtype) {
  require(q.rank() == 2 && size_of(q.dtype()) == 1, "q must be a matrix of fp8 or i8");
  require(is_half(dtype) || dtype == f32, "dtype must be f16, bf16 or f32");
  require_float(scale);
  require_shape(scale, blocks_of(q, block_rows, block_columns),
                "scale must have an element for each block");
  const Tensor x = output(q.shape(), dtype);
  const int64_t width = block_columns == 0 ? 256 : block_columns;
  const Shape shape{4096 / width, width};
  const Value columns = cdiv(q.dim(1), width);
  launch({.grid = cdiv(q.dim(0), shape[0]) * columns, .warps = 4}, [&] {
    const Values at{block() / columns, block() % columns};
    const Value row = block_rows == 0 ? 0 : coords(q.tile(shape, at), 0) / block_rows;
    const Value factor = gather(scale, {row, block_columns == 0 ? 0 : at[1]});
    store(x.tile(shape, at), cast(cast(load(q.tile(shape, at)), f32) * widen(factor), dtype));
  });
}

/// The nearest e2m1, ties to even. Its magnitudes are 0 to 2 by halves, and then 3, 4 and 6.
Value fp4_code(const Value& x) {
  const Value size = abs(x);
  const Value code = where(size < 2, round(2 * size),
                           where(size < 4, round(size) + 2, minimum(round(size * 0.5) + 4, 7)));
  return cast(code, u32) | bitcast(x, u32) >> 31 << 3;
}

/// Gives the codes, two to a byte, an e4m3 scale for each 16, and the scale of the whole.
void quantize_nvfp4(Tensor x, std::optional<Tensor> given) {
  constexpr int64_t group = 16, rows = 16, width = 256;
  require_wide_matrix(x);
  require(!given || (given->dtype() == f32 && given->rank() == 0),
          "scale must be an f32 with no axes");
  const Tensor codes = output({x.dim(0), cdiv(x.dim(1), 2)}, u8);
  const Tensor scales = output({x.dim(0), cdiv(x.dim(1), group)}, e4m3), whole = output({}, f32);
  const Tensor found = given ? *given : magnitude_of(x);
  const Value columns = maximum(cdiv(x.dim(1), width), 1);
  launch({.grid = maximum(cdiv(x.dim(0), rows), 1) * columns, .warps = 4}, [&] {
    const Values at{block() / columns, block() % columns};
    const Value scale = given ? load(found) : scale_for(load(found), 6 * greatest_of(e4m3));
    const Value v = reshape(widen(load(x.tile({rows, width}, at))), {rows, -1, group});
    const Value own = cast(max(abs(v), 2, keep_dims) / (6 * scale), e4m3, saturate);
    const Value step = cast(own, f32) * scale;
    const Value pairs = reshape(fp4_code(v * where(step == 0, 0, 1 / step)), {rows, -1, 2});
    store(codes.tile({rows, width / 2}, at),
          cast(sum(pairs << cast(4 * iota({1, 1, 2}, 2), u32), 2), u8));
    store(scales.tile({rows, width / group}, at), squeeze(own, 2));
    for (auto _ : when(block() == 0)) store(whole, scale);
  });
}

}  // namespace

void add_quantize_kernels(std::vector<Kernel>& library) {
  const ParameterName rows{"block_rows", 0}, columns{"block_columns", 0};
  library.push_back(define("quantize_fp8", quantize_fp8, {"x", rows, columns, {"dtype", e4m3}}));
  library.push_back(
      define("dequantize_fp8", dequantize_fp8, {"q", "scale", rows, columns, {"dtype", bf16}}));
  library.push_back(define("quantize_nvfp4", quantize_nvfp4, {"x", "scale"}));
}

}  // namespace kiln::kernels
