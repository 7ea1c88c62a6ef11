#include "kernels/families.h"
#include "kernels/reduction.h"

namespace kiln::kernels {
namespace {

/// Checks the arguments, and gives the axis of the classes: as in PyTorch, 1 unless it is the only.
int class_axis(const Tensor& logits, const Tensor& target) {
  require_float(logits);
  require(logits.rank() > 0, "logits needs an axis of classes");
  require(is_integer(target.dtype()), "target must hold integers");
  const int axis = logits.rank() > 1 ? 1 : 0;
  Values shape = logits.shape();
  shape.erase(shape.begin() + axis);
  require_shape(target, shape, "target must have the shape of logits without its axis of classes");
  return axis;
}

Normalizer normalizer_of(Rows& rows, const Tensor& logits) {
  return rows.normalizer([&] { return widen(rows.load(logits, -infinity)); },
                         math_for(logits.dtype()));
}

/// Stops at a label that `exists`, names no class and is not ignored.
void check_labels(const Value& label, const Value& exists, const Value& classes,
                  const Value& ignored) {
  check((label >= 0 && label < classes) || label == ignored || !exists,
        "target {} is out of range: logits has {} classes", {label, classes});
}

/// 1 for each label that counts toward the mean. It checks them too, which in the launch over rows
/// would take registers.
Value counted(const Tensor& target, const Value& label, const Value& index, const Value& classes,
              const Value& ignored) {
  check_labels(label, index >= 0 && index < target.numel(), classes, ignored);
  return cast(label != ignored, index_type());
}

Tensor cross_entropy(Tensor logits, Tensor target, Scalar<i64> ignore_index, bool reduce,
                     bool upcast) {
  const int axis = class_axis(logits, target);
  const DType type = arithmetic_type(logits.dtype());
  Tensor loss = output(reduce ? Values{} : target.shape(), upcast ? type : logits.dtype());
  const Tensor each = reduce ? workspace({target.numel()}, type) : loss;
  const auto row_losses = [&](Rows& rows) {
    const Value label = load(rows.each(target));
    const Normalizer row = normalizer_of(rows, logits);
    // Any earlier, and the row's loads would wait behind the label's.
    const Value picked = widen(rows.pick(logits, label));
    rows.store_each(each, where(label == ignore_index, 0, row.top - picked + log(row.total)));
    if (!reduce) check_labels(label, valid(rows.each(target)), logits.dim(axis), ignore_index);
  };
  for_rows(logits, axis, row_losses, {.passes = Passes::one_reduction});
  if (!reduce) return loss;

  const auto loss_and_count = [&](const Values& v, const Value& index) {
    return Values{v[1], counted(target, v[0], index, logits.dim(axis), ignore_index)};
  };
  const auto mean = [](const Values& totals) { return totals[0] / totals[1]; };
  reduce_axis({target.flatten(), each}, 0,
              {loss_and_count, {cast(0, type), cast(0, index_type())}, add_each, mean}, loss);
  return loss;
}

/// The gradient of the logits. `grad` is that of the mean loss, or else of each row's.
Tensor cross_entropy_backward(Tensor grad, Tensor logits, Tensor target, Scalar<i64> ignore_index,
                              bool reduce) {
  const int axis = class_axis(logits, target);
  const DType type = arithmetic_type(logits.dtype());
  require_float(grad);
  require_shape(grad, reduce ? Values{} : target.shape(), "grad must have the loss's shape");
  Tensor dx = output(logits.shape(), logits.dtype(), {.in_place = true});
  const Tensor weights = reduce ? workspace({1}, type) : grad;
  if (reduce) {
    const auto count_of = [&](const Values& v, const Value& index) {
      return Values{counted(target, v[0], index, logits.dim(axis), ignore_index)};
    };
    const auto share = [&](const Values& count) { return cast(load(grad), type) / count[0]; };
    reduce_axis({target.flatten()}, 0, {count_of, {cast(0, index_type())}, add_each, share},
                weights);
  }
  for_rows(logits, axis, [&](Rows& rows) {
    const Value label = load(rows.each(target));
    const Value given = cast(load(reduce ? weights[0] : rows.each(weights)), type);
    const Value weight = where(label == ignore_index, 0, given);
    const Normalizer row = normalizer_of(rows, logits);
    if (!reduce) check_labels(label, valid(rows.each(target)), logits.dim(axis), ignore_index);
    const Value scale = weight / row.total, column = cast(label, index_type());
    rows.store(dx, [&] {
      const Value e = exp(widen(rows.load(logits, -infinity)) - row.top, math_for(dx.dtype()));
      return e * scale - where(rows.columns() == column, weight, 0);
    });
  });
  return dx;
}

}  // namespace

void add_loss_kernels(std::vector<Kernel>& library) {
  library.push_back(
      define("cross_entropy", cross_entropy,
             {"logits", "target", {"ignore_index", -100}, {"reduce", true}, {"upcast", false}}));
  library.push_back(define("cross_entropy_backward", cross_entropy_backward,
                           {"grad", "logits", "target", {"ignore_index", -100}, {"reduce", true}}));
}

}  // namespace kiln::kernels
