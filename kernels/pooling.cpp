#include "kiln/kernels/common.h"
#include "kiln/kernels/families.h"

namespace kiln::kernels {
namespace {

enum class Pool { max, average };

/// Square windows over the last two axes. A stride of 0 stands for the window's size.
Tensor pool2d(Tensor x, int kernel_size, int stride, int padding, Pool pool) {
  require_float(x);
  require(x.rank() >= 2, "x needs a height and a width");
  require(kernel_size > 0 && kernel_size <= 4096, "kernel_size must be from 1 to 4096");
  require(stride >= 0, "stride cannot be negative");
  require(padding >= 0 && padding <= kernel_size / 2,
          "padding must be at most half of kernel_size");
  if (stride == 0) stride = kernel_size;
  Values shape = x.shape();
  for (int axis = x.rank() - 2; axis < x.rank(); ++axis) {
    require(x.dim(axis) > 0 && x.dim(axis) + 2 * padding >= kernel_size,
            "the window does not fit in x");
    shape[axis] = (x.dim(axis) + 2 * padding - kernel_size) / stride + 1;
  }
  Tensor y = output(shape, x.dtype());

  constexpr int64_t tile = 512;
  const double nothing = pool == Pool::max ? -infinity : 0;
  launch({.grid = cdiv(y.numel(), tile), .warps = 4}, [&] {
    const Value index = block() * tile + arange(tile), line = index / y.dim(-1);
    const Value plane = line / y.dim(-2);
    const Value top = line % y.dim(-2) * stride - padding,
                left = index % y.dim(-1) * stride - padding;
    Var result = full({tile}, nothing, arithmetic_type(x.dtype()));
    const auto take = [&](const Value& i, const Value& j) {
      const Value v = widen(
          gather(x.merge_axes(0, x.rank() - 2), {plane, top + i, left + j}, {.padding = nothing}));
      result = pool == Pool::max ? maximum(result, v) : result + v;
    };
    // A small window is unrolled, so that all of its loads are in flight at once.
    const int taps = kernel_size * kernel_size;
    if (kernel_size <= 3) {
      for (int tap = 0; tap < taps; ++tap) take(tap / kernel_size, tap % kernel_size);
    } else {
      for (Value tap : range(taps)) take(tap / kernel_size, tap % kernel_size);
    }
    store(y.flatten().tile({tile}, {block()}),
          cast(pool == Pool::max ? Value(result) : result / taps, y.dtype()));
  });
  return y;
}

}  // namespace

void add_pooling_kernels(std::vector<Kernel>& library) {
  const std::vector<ParameterName> names = {"x", {"kernel_size", 2}, {"stride", 0}, {"padding", 0}};
  library.push_back(define("avg_pool2d", pool2d, names, Pool::average));
  library.push_back(define("max_pool2d", pool2d, names, Pool::max));
}

}  // namespace kiln::kernels
