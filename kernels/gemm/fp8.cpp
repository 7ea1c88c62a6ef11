#include "kernels/common.h"
#include "kernels/families.h"
#include "kernels/gemm/blocking.h"

namespace kiln::kernels {
namespace {

/// The side of a block that shares a scale, and how much of K is summed between promotions to f32.
constexpr int64_t block_side = 128;

void require_fp8(DType type) { require(type == e4m3 || type == e5m2, "fp8 is e4m3 or e5m2"); }

/// The scales of an operand that is seen as [lines, K].
class Scales {
 public:
  Scales(const Tensor& scales, const Tensor& operand) : scales_(scales) {
    require(scales.dtype() == f32, "scales must be f32");
    const Value lines = scales.dim(0), steps = scales.dim(1);
    require((lines == 1 || lines == operand.dim(0) || lines == cdiv(operand.dim(0), block_side)) &&
                (steps == 1 || steps == cdiv(operand.dim(1), block_side)),
            "each axis of a scale has extent 1, or one for each 128 of the operand's, or (on M and "
            "N) the operand's");
    varies_along_k_ = choose(steps != 1);
    lines_for_each_ = choose(lines == 1) ? 0 : choose(lines == operand.dim(0)) ? 1 : block_side;
  }

  bool varies_along_k() const { return varies_along_k_; }
  bool varies_by_line() const { return lines_for_each_ == 1; }
  bool is_single() const { return !varies_along_k_ && lines_for_each_ == 0; }

  /// For `count` lines from `first`, which is a multiple of it: a scalar or a [count, 1] tile.
  Value at(const Value& first, int64_t count, const Value& step) const {
    if (lines_for_each_ == 0) return load(scales_[0][step]);
    if (lines_for_each_ == 1) return load(scales_.window({count, 1}, {first, step}));
    if (block_side % count == 0) return load(scales_[first / block_side][step]);
    return gather(scales_, {(first + iota({count, 1}, 0)) / block_side, step});
  }

 private:
  Tensor scales_;
  bool varies_along_k_;
  int64_t lines_for_each_;  // 0 for all.
};

Tensor as_matrix(Tensor scales) {
  require(scales.rank() == 2 || (scales.rank() < 2 && choose(scales.numel() == 1)),
          "a scale is one number or a matrix");
  while (scales.rank() < 2) scales = scales.expand_dims(0);
  return scales;
}

Value as_row(const Value& scales) { return scales.rank() == 0 ? scales : transpose(scales); }

std::vector<Blocking> scaled_blockings(const Value& rows, const Scales& right, bool promotes) {
  constexpr int64_t k = block_side;
  if (!target().wgmma) return {{128, 128, k, 8}, {64, 64, k, 4}};
  // Two warpgroups on one tile hide each other's promotions, which two that take turns cannot.
  std::vector<Blocking> list{
      {128, 128, k, promotes ? 8 : 4}, {128, 64, k, 8}, {64, 128, k, 8}, {64, 64, k, 8}};
  // The widest tile has no registers left for a scale for each column.
  if (!right.varies_along_k() || !right.varies_by_line())
    list.insert(list.begin(), {{128, 256, k, 8}, {128, 256, k, 8, 2}});
  // Few rows make few tiles, each of which waits for every step's promotion.
  if (choose(rows <= 256))
    list.insert(list.end(), {{64, 128, k, 8, 1, true}, {128, 128, k, 8, 1, true}});
  return list;
}

/// Hopper's fp8 accumulator keeps about 14 bits, so each step's product is added to an f32 tile.
/// That takes registers for both, so a wide tile goes in parts.
Tensor scaled_matmul(Tensor a, Tensor b, Tensor a_scale, Tensor b_scale, DType dtype,
                     bool fast_accumulation) {
  require(a.rank() == 2 && b.rank() == 2, "a and b must be matrices");
  require_fp8(a.dtype());
  require(a.dtype() == b.dtype(), "a and b must have one type");
  require(a.dim(1) == b.dim(0), "the inner extents differ");
  require(is_half(dtype) || dtype == f32, "dtype must be f16, bf16 or f32");
  const Scales left(as_matrix(a_scale), a), right(as_matrix(b_scale).transpose(), b.transpose());
  const Tensor c = output({a.dim(0), b.dim(1)}, dtype);
  work(2 * cast(c.numel(), i64) * a.dim(1),
       cast(a.numel(), i64) + b.numel() + cast(c.numel(), i64) * size_of(dtype));

  a = in_aligned_rows(a), b = in_aligned_rows(b.transpose()).transpose();
  const bool promotes = !fast_accumulation || left.varies_along_k() || right.varies_along_k();
  const Blocking t = choose_blocking(scaled_blockings(c.dim(0), right, promotes),
                                     {c.dim(0), c.dim(1), a.dim(1), block_side});
  const int64_t width = promotes ? std::min(t.n, block_side) : t.n, parts = t.n / width;
  const Cache once = choose(c.dim(0) <= t.m) ? Cache::streaming : Cache::standard;
  launch_product(t, c, a.dim(1), [&](Value i, Value j, Value first_step, Value end_step) {
    // Scales that take few registers are loaded early, and applied together.
    Value early = left.varies_along_k() ? 1 : left.at(i * t.m, t.m, 0);
    if (right.is_single()) early = early * right.at(0, t.n, 0);
    std::vector<Var> acc;
    for (int64_t p = 0; p < parts; ++p) acc.emplace_back(zeros({t.m, width}, f32));
    for (Value k : range(first_step, end_step)) {
      const Value x = load(a.tile({t.m, t.k}, {i, k}));
      const Values y = split(load(b.tile({t.k, t.n}, {k, j}), {.cache = once}), 1, parts);
      Values scales(parts, left.varies_along_k() ? left.at(i * t.m, t.m, k) : 1);
      for (int64_t p = 0; p < parts && right.varies_along_k(); ++p)
        scales[p] = scales[p] * as_row(right.at(j * t.n + p * width, width, k));
      for (int64_t p = 0; p < parts; ++p)
        acc[p] = promotes ? acc[p] + mma(x, y[p]) * scales[p] : mma(x, y[p], acc[p]);
    }
    Value result = concatenate(Values(acc.begin(), acc.end()), 1) * early;
    if (!right.varies_along_k() && !right.is_single())
      result = result * as_row(right.at(j * t.n, t.n, 0));
    return result;
  });
  return c;
}

/// The scale that maps the greatest magnitude to the type's. It is never zero or subnormal.
Value scale_for(const Value& magnitude, DType type) {
  return maximum(magnitude / (type == e4m3 ? 448 : 57344), std::numeric_limits<float>::min());
}

void quantize_whole(const Tensor& x, const Tensor& q, const Tensor& scale) {
  constexpr int64_t tile = 8192;
  const Tensor greatest = workspace({}, f32, {.zeroed = true});
  const Value tiles = cdiv(x.numel(), tile);
  const auto chunk = [&](const Value& i) { return widen(load(x.flatten().tile({tile}, {i}))); };
  launch({.grid = minimum(resident_blocks(), tiles), .warps = 8}, [&] {
    Var magnitude = cast(0, f32);
    for (Value i : range(block(), tiles, block_count()))
      magnitude = maximum(magnitude, max(abs(chunk(i))));
    atomic_max(greatest, magnitude, {.order = Order::relaxed});
  });
  launch({.grid = maximum(tiles, 1), .warps = 8}, [&] {
    // Backward, so that it starts on what the first launch left in L2.
    const Value i = block_count() - 1 - block(), factor = scale_for(load(greatest), q.dtype());
    store(q.flatten().tile({tile}, {i}), cast(chunk(i) * (1 / factor), q.dtype(), saturate));
    for (auto _ : when(i == 0)) store(scale[0][0], factor);
  });
}

void quantize_rows(const Tensor& x, const Tensor& q, const Tensor& scale) {
  for_rows(x, -1, [&](Rows& rows) {
    const auto v = [&] { return widen(rows.load(x)); };
    const Value factor = scale_for(rows.max([&] { return abs(v()); }), q.dtype());
    rows.store(q, [&] { return cast(v() * (1 / factor), q.dtype(), saturate); });
    rows.store_each(scale.select(1, 0), factor);
  });
}

void quantize_blocks(const Tensor& x, const Tensor& q, const Tensor& scale, bool square) {
  const Shape shape{square ? block_side : 32, block_side};
  const Value columns = scale.dim(1);
  launch({.grid = cdiv(x.dim(0), shape[0]) * columns, .warps = square ? 8 : 4}, [&] {
    const Values at{block() / columns, block() % columns};
    const Value v = widen(load(x.tile(shape, at)));
    const Value factor = scale_for(max(abs(v), square ? Axes() : 1, keep_dims), q.dtype());
    store(q.tile(shape, at), cast(v * (1 / factor), q.dtype(), saturate));
    store(scale.tile(factor.shape(), at), factor);
  });
}

/// Gives q and scale, with x about q times the scale of its block. 0 stands for a whole axis.
void quantize_fp8(Tensor x, int block_rows, int block_columns, DType dtype) {
  require(x.rank() == 2, "x must be a matrix");
  require(is_half(x.dtype()) || x.dtype() == f32, "x must be f16, bf16 or f32");
  require_fp8(dtype);
  require(block_columns == 0
              ? block_rows == 0 || block_rows == 1
              : block_columns == block_side && (block_rows == 1 || block_rows == block_side),
          "block_rows by block_columns must be 0 by 0, 1 by 0, 1 by 128 or 128 by 128");
  const auto blocks = [&](int axis, int side) { return side == 0 ? 1 : cdiv(x.dim(axis), side); };
  const Tensor q = output(x.shape(), dtype);
  const Tensor scale = output({blocks(0, block_rows), blocks(1, block_columns)}, f32);
  work(0, cast(x.numel(), i64) * (size_of(x.dtype()) + 1));
  if (block_rows == 0) return quantize_whole(x, q, scale);
  if (block_columns == 0) return quantize_rows(x, q, scale);
  quantize_blocks(x, q, scale, block_rows > 1);
}

}  // namespace

void add_fp8_kernels(std::vector<Kernel>& library) {
  library.push_back(
      define("scaled_matmul", scaled_matmul,
             {"a", "b", "a_scale", "b_scale", {"dtype", bf16}, {"fast_accumulation", false}}));
  library.push_back(define("quantize_fp8", quantize_fp8,
                           {"x", {"block_rows", 0}, {"block_columns", 0}, {"dtype", e4m3}}));
}

}  // namespace kiln::kernels
