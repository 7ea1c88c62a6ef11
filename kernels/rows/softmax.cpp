#include "kernels/common.h"
#include "kernels/families.h"

namespace kiln::kernels {
namespace {

Tensor softmax(Tensor x, int axis) {
  require(is_float(x.dtype()), "x must hold floats");
  const MathOptions math = size_of(x.dtype()) < 4 ? fast : MathOptions{};
  Tensor y = output(x.shape(), x.dtype(), {.in_place = true});
  for_rows(x, axis, [&](Rows& rows) {
    const auto v = [&] { return cast(rows.load(x, -infinity), x.dtype() == f64 ? f64 : f32); };
    const Normalizer row = rows.normalizer(v, math);
    const Value scale = 1 / row.total;
    rows.store(y, [&] { return exp(v() - row.top, math) * scale; });
  });
  return y;
}

/// The gradient of softmax's input, from the gradient of its result `y`.
Tensor softmax_backward(Tensor grad, Tensor y, int axis) {
  require_float(grad);
  require_float(y);
  require_shape(grad, y.shape(), "grad and y must have one shape");
  Tensor dx = output(y.shape(), y.dtype(), {.in_place = true});
  for_rows(y, axis, [&](Rows& rows) {
    const Value dot = rows.sum([&] { return widen(rows.load(grad)) * widen(rows.load(y)); });
    rows.store(dx, [&] { return (widen(rows.load(grad)) - dot) * widen(rows.load(y)); });
  });
  return dx;
}

}  // namespace

void add_softmax_kernels(std::vector<Kernel>& library) {
  library.push_back(define("softmax", softmax, {"x", {"axis", -1}}));
  library.push_back(define("softmax_backward", softmax_backward, {"grad", "y", {"axis", -1}}));
}

}  // namespace kiln::kernels
