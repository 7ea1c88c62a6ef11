// Every function of elements, for test_special_values.py to compare with NumPy and PyTorch.

#include <kiln/kiln.h>

using namespace kiln;

namespace {

constexpr int64_t tile = 128;
using Function = std::function<Values(const Value& x, const Value& y)>;

/// Row i of the output is the function's result i.
void apply(Tensor x, Tensor y, int64_t count, DType type, const Function& function) {
  const Tensor results = output({count, x.dim(0)}, type);
  launch({.grid = cdiv(x.dim(0), tile)}, [&] {
    int row = 0;
    for (const Value& result :
         function(load(x.tile({tile}, {block()})), load(y.tile({tile}, {block()}))))
      store(results.tile({tile}, {row++, block()}), cast(result, type));
  });
}

Kernel elementwise(const char* name, const Function& function) {
  return define(name, apply, {"x", "y", "count", "to"}, function);
}

const Kernel kernels[] = {
    elementwise("same", [](const Value& x, const Value&) -> Values { return {x}; }),
    elementwise("unary",
                [](const Value& x, const Value&) -> Values {
                  return {-x,       abs(x),  floor(x), ceil(x),    round(x), isnan(x),
                          isinf(x), sqrt(x), rsqrt(x), exp(x),     exp2(x),  expm1(x),
                          log(x),   log2(x), log1p(x), sin(x),     cos(x),   tan(x),
                          sinh(x),  cosh(x), tanh(x),  sigmoid(x), erf(x)};
                }),
    elementwise("binary",
                [](const Value& x, const Value& y) -> Values {
                  return {x + y,
                          x - y,
                          x * y,
                          x / y,
                          x % y,
                          floor_div(x, y),
                          floor_mod(x, y),
                          x == y,
                          x != y,
                          x < y,
                          x >= y,
                          x && y,
                          minimum(x, y),
                          maximum(x, y),
                          minimum(x, y, Nan::skip),
                          maximum(x, y, Nan::skip),
                          clamp(x, y, 2),
                          pow(x, y),
                          atan2(x, y)};
                }),
    elementwise("integer", [](const Value& x, const Value& y) -> Values {
      return {-x,     abs(x), x + y, x - y,        x * y, x % y, floor_div(x, y), floor_mod(x, y),
              x << y, x >> y, x < y, minimum(x, y)};
    })};

}  // namespace
