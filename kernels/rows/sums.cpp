#include "kernels/families.h"
#include "kernels/reduction.h"

// Sums, maxima and running sums along an axis.
namespace kiln::kernels {
namespace {

Tensor reduced(const std::vector<Tensor>& inputs, int axis, bool keepdim, DType type,
               const Reduction& reduction) {
  axis = checked_axis(inputs[0], axis);
  Values shape = inputs[0].shape();
  if (!shape.empty()) {
    shape[axis] = 1;
    if (!keepdim) shape.erase(shape.begin() + axis);
  }
  Tensor y = output(shape, type);
  reduce_axis(inputs, axis, reduction, y);
  return y;
}

/// As in PyTorch, integers and bools are summed in 64 bits.
DType sum_type(DType type) { return is_float(type) ? type : i64; }

Tensor sum_kernel(Tensor x, int axis, bool keepdim) {
  const DType wide = arithmetic_type(sum_type(x.dtype()));
  const auto term = [&](const Values& v, const Value&) { return Values{cast(v[0], wide)}; };
  return reduced({x}, axis, keepdim, sum_type(x.dtype()),
                 {.lift = term, .identity = {cast(0, wide)}, .combine = add_each, .padding = 0});
}

Tensor gemv(Tensor a, Tensor x) {
  require_float(a);
  require(a.rank() == 2, "a must be a matrix");
  require_shape(x, {a.dim(1)}, "x must be as long as a row of a");
  require(a.dtype() == x.dtype(), "a and x must have one dtype");
  const auto term = [](const Values& v, const Value&) { return Values{widen(v[0]) * widen(v[1])}; };
  return reduced({a, x.broadcast_to(a.shape())}, 1, false, a.dtype(),
                 {.lift = term,
                  .identity = {cast(0, arithmetic_type(a.dtype()))},
                  .combine = add_each,
                  .padding = 0});
}

/// The type that elements are compared in, after checking that there are some.
DType comparison_type(const Tensor& x, int axis) {
  if (x.rank() > 0) require(x.dim(checked_axis(x, axis)) > 0, "an empty axis has no maximum");
  return size_of(x.dtype()) < 4 && !is_float(x.dtype()) ? i32 : arithmetic_type(x.dtype());
}

Tensor max_kernel(Tensor x, int axis, bool keepdim) {
  const DType type = comparison_type(x, axis);
  const auto term = [&](const Values& v, const Value&) { return Values{cast(v[0], type)}; };
  const auto greater = [](const Values& a, const Values& b) { return Values{maximum(a[0], b[0])}; };
  return reduced(
      {x}, axis, keepdim, x.dtype(),
      {.lift = term, .identity = {lowest(type)}, .combine = greater, .padding = -infinity});
}

Tensor argmax_kernel(Tensor x, int axis, bool keepdim) {
  // Padding before a row has negative indices, which as unsigned lose every tie.
  const DType type = comparison_type(x, axis), place = index_type() == i32 ? u32 : u64;
  const auto term = [&](const Values& v, const Value& index) {
    return Values{cast(v[0], type), cast(index, place)};
  };
  const auto first_greatest = [&](const Values& v) {
    const Value top = max(v[0], 1, keep_dims);
    return Values{top, min(where(is_max(v[0], top), v[1], highest(place)), 1, keep_dims)};
  };
  return reduced({x}, axis, keepdim, i64,
                 {.lift = term,
                  .identity = {lowest(type), highest(place)},
                  .combine = keep_greater,
                  .padding = -infinity,
                  .reduce_rows = first_greatest});
}

Tensor cumsum_kernel(Tensor x, int axis) {
  Tensor y = output(x.shape(), sum_type(x.dtype()), {.in_place = true});
  const auto body = [&](Rows& rows) {
    rows.store_cumsum(y, arithmetic_type(y.dtype()), [&] { return rows.load(x); });
  };
  // Wide sums, and strided rows' addresses, take more registers.
  const bool is_heavy =
      size_of(y.dtype()) == 8 || (x.rank() > 1 && axis != -1 && axis != x.rank() - 1);
  for_rows(x, axis, body, {.elements_per_thread = is_heavy ? 16 : 0, .passes = Passes::one_scan});
  return y;
}

}  // namespace

void add_sum_kernels(std::vector<Kernel>& library) {
  const std::vector<ParameterName> along_axis = {"x", {"axis", -1}, {"keepdim", false}};
  library.push_back(define("argmax", argmax_kernel, along_axis));
  library.push_back(define("cumsum", cumsum_kernel, {"x", {"axis", -1}}));
  library.push_back(define("gemv", gemv, {"a", "x"}));
  library.push_back(define("max", max_kernel, along_axis));
  library.push_back(define("sum", sum_kernel, along_axis));
}

}  // namespace kiln::kernels
