#include "kernels/common.h"
#include "kernels/families.h"

// Both kernels' gradients follow from their results alone, so the input need not be kept.
namespace kiln::kernels {
namespace {

void softmax(Tensor x, int axis) {
  require(is_float(x.dtype()), "x must hold floats");
  const auto function = [math = math_for(x.dtype())](Value v) {
    const Normalizer row = normalizer(v, math);
    return exp(v - row.top, math) * (1 / row.total);
  };
  row_map({x}, function, {.axis = axis, .types = {x.dtype()}}).forward(/*in_place=*/true);
}

/// Derives `function`, whose gradient needs only its result. So `y` can stand in for its input.
void from_result(const Tensor& grad, const Tensor& y, int axis, Value (*function)(Value)) {
  require_float(grad);
  require_float(y);
  require_shape(grad, y.shape(), "grad and y must have one shape");
  const Tensor dx = output(y.shape(), y.dtype(), {.in_place = true});
  row_map({y}, function, {.axis = axis}).backward({grad}, {dx}, {y});
}

/// In this form of softmax, which is less exact for huge logits, every slope is the result itself.
void softmax_backward(Tensor grad, Tensor y, int axis) {
  from_result(grad, y, axis, [](Value x) { return exp(x - logsumexp(x)); });
}

/// The nearest point of the probability simplex: max(x - threshold, 0), which sums to 1.
Tensor sparsemax(Tensor x, int axis) {
  require_float(x);
  Tensor y = output(x.shape(), x.dtype(), {.in_place = true});
  for_rows(x, axis, [&](Rows& rows) {
    const auto v = [&] { return widen(rows.load(x, -infinity)); };
    const Value top = rows.max(v);
    // Newton's method needs no sort. From below, each step drops elements until none is left to
    // drop.
    Var threshold = full(top.shape(), -1, top.dtype());
    for (auto _ : loop()) {
      const Value last = threshold;
      const Values kept = rows.sums([&] {
        const Value z = v() - top;
        return Values{where(z > last, z, 0), cast(z > last, z.dtype())};
      });
      const Value next = (kept[0] - 1) / kept[1];
      threshold = where(next > last, next, last);
      leave_if(!any(next > last));
    }
    const Value found = threshold;
    rows.store(y, [&] { return maximum(v() - top - found, 0); });
  });
  return y;
}

/// Near a result, sparsemax keeps the same elements, and shifts them to sum to 1.
void sparsemax_backward(Tensor grad, Tensor y, int axis) {
  from_result(grad, y, axis, [](Value x) {
    const Value is_kept = !(x <= 0);
    return where(is_kept, x - (sum(where(is_kept, x, 0)) - 1) / sum(is_kept), 0);
  });
}

}  // namespace

void add_softmax_kernels(std::vector<Kernel>& library) {
  const ParameterName axis{"axis", -1};
  library.push_back(define("softmax", softmax, {"x", axis}));
  library.push_back(define_backward(library.back(), softmax_backward, {"grad", "y", axis}, {"x"}));
  library.push_back(define("sparsemax", sparsemax, {"x", axis}));
  library.push_back(
      define_backward(library.back(), sparsemax_backward, {"grad", "y", axis}, {"x"}));
}

}  // namespace kiln::kernels
