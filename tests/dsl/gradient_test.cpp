// tests/python holds the derivatives themselves to PyTorch's.

#include "dsl/row_function.h"
#include "tests/dsl/support.h"

namespace kiln::test {
namespace {

using Unary = std::function<Value(const Value&)>;

Value slope(const Unary& function, const Value& x) {
  return vjp([&](const Values& v) { return Values{function(v[0])}; }, {x}).pullback({1})[0];
}

Value all_of(const Tensor& x) { return load(x.tile({8, 8}, {0, 0})); }

TEST_CASE("a gradient can be stopped, replaced, and differentiated again") {
  check_tiles({list(f32, {1, 2, 3, -4})}, [](const Values& in) {
    const Value& x = in[0];
    const auto cube = [](const Value& v) { return v * v * v; };
    const auto straight_through = [](const Value& v) {
      const auto rule = [](const Value& g, const Values& inputs, const Value&) {
        return Values{g * inputs[1], {}};
      };
      return custom_gradient([](const Values& u) { return flip(round(u[0]), 0); }, {v, v + 1},
                             rule);
    };
    return Claims{
        {slope([&](const Value& v) { return v * x; }, x), {1, 2, 3, -4}},
        {slope([](const Value& v) { return v * stop_gradient(v * v); }, x), {1, 4, 9, 16}},
        {slope(straight_through, x), {2, 3, 4, -3}},
        {slope([&](const Value& v) { return slope(cube, v); }, x), {6, 12, 18, -24}},
        {slope([](const Value& v) { return cast(cast(v, i32), f32); }, x), {0, 0, 0, 0}},
        {slope([](const Value& v) { return cast(v, bf16) * 3; }, x), {3, 3, 3, 3}}};
  });
}

TEST_CASE("a mask applies before a rule that moves elements") {
  check_tiles({list(f32, {1, 2, 3, -4})}, [](const Values& in) {
    const auto function = [](const Value& v) {
      const auto rule = [](const Value& g, const Values&, const Value&) {
        return Values{flip(g, 0)};
      };
      const Value flipped =
          custom_gradient([](const Values& u) { return flip(u[0], 0); }, {v}, rule);
      return where(arange(4) == 0, 3 * flipped, 0);
    };
    return Claims{{slope(function, in[0]), {0, 0, 0, 3}}};
  });
}

TEST_CASE("ties and elements that do not count have PyTorch's gradient, or zero for its NaN") {
  check_tiles({list(f32, {0, 2, 2, -200})}, [](const Values& in) {
    const auto of = [&](const Unary& function) { return abs(slope(function, in[0])); };
    return Claims{
        {of([](const Value& v) { return max(v); }), {0, 0.5, 0.5, 0}},
        {of([](const Value& v) { return maximum(v, 0); }), {0.5, 1, 1, 0}},
        {of([](const Value& v) { return clamp(v, 0, 2); }), {1, 1, 1, 0}},
        {of([](const Value& v) { return abs(v); }), {0, 1, 1, 1}},
        {of([](const Value& v) { return prod(v); }), {800, 0, 0, 0}},
        {of([](const Value& v) { return sigmoid(v * v * v * 100); }), {0, 0, 0, 0}},
        {of([](const Value& v) { return where(v > 0, log(v), 0); }), {0, 0.5, 0.5, 0}},
        {of([](const Value& v) { return where(v > 5, v * rsqrt(sum(v * 0)), 0); }), {0, 0, 0, 0}}};
  });
}

TEST_CASE("a product's operands get gradients, from shared memory too") {
  const HostTile a = random_tile(f16, {16, 16}, -3, 3), b = random_tile(f16, {16, 16}, -3, 3, 1);
  check_tiles({a, b}, [](const Values& in) {
    const Tensor held = shared({16, 16}, f16);
    store(held, in[1]);
    const Value found = slope([&](const Value& v) { return mma(v, held); }, in[0]);
    return Claims{{max(abs(found - sum(cast(in[1], f32), 1))), Numbers{0}}};
  });
}

TEST_CASE(
    "a tensor that the function loads gets its gradient added, for each time that it is read") {
  check_block({list(bf16, {1, 2, 3, 4}), list(f32, {10, 10, 10, 10})},
              [](const Tensors& t) {
                const auto function = [&](const Values&) {
                  const Value picked = cast(gather(t[0], {arange(8) / 2 * 2}), f32);
                  return Values{picked * picked + load(t[0].slice(0, 1, 3)[2])};
                };
                vjp(function, {}, {{t[0], t[1]}}).pullback({1});
              },
              {14, 10, 22, 18});
}

TEST_CASE("what has no derivative is refused at its line") {
  check_mistake("inline PTX has no derivative", 2, [](const Tensor& x) {
    const auto function = [](const Value& v) {
      return inline_ptx("mov.b32 $0, $1;", {f32}, {v}, {.pure = true})[0];
    };
    slope(function, all_of(x));
  });
  check_mistake("a store", 2, [](const Tensor& x) {
    const auto function = [&](const Value& v) {
      store(x.tile({8, 8}, {0, 0}), v);
      return all_of(x);
    };
    slope(function, all_of(x));
  });
  check_mistake("an atomic has no derivative", 1, [](const Tensor& x) {
    slope([&](const Value& v) { return atomic_add(x.tile({8, 8}, {0, 0}), v); }, all_of(x));
  });
  check_mistake("another's bits has no derivative", 1, [](const Tensor& x) {
    slope([](const Value& v) { return bitcast(bitcast(v, i32) + 1, f32); }, all_of(x));
  });
  check_mistake("this reduction or scan", 1, [](const Tensor& x) {
    slope([](const Value& v) { return cumprod(v, 0); }, all_of(x));
  });
  check_mistake("`range`", 3, [](const Tensor& x) {
    const auto function = [&](const Value& v) -> Value {
      Var total = v;
      for ([[maybe_unused]] Value i : range(x.dim(0))) total *= v;
      return total;
    };
    slope(function, all_of(x));
  });
  check_mistake("captures a value that has a gradient", 2, [](const Tensor& x) {
    const auto function = [](const Value& v) {
      return custom_gradient([&](const Values& u) { return u[0] * v; }, {v}, {});
    };
    slope(function, all_of(x));
  });
}

TEST_CASE("a row function's reductions work on the rows of any tile") {
  check_tiles({list(f32, {0, 0, 1, 3})}, [](const Values& in) {
    const Value x = reshape(in[0], {2, 2});
    return Claims{{mean(x, -1), {0, 2}},
                  {logsumexp(x), {0.693147, 3.126928}, 1e-6},
                  {pick(x, reshape(arange(2) * 3 - 2, {2, 1})), {0, 3}}};
  });
}

}  // namespace
}  // namespace kiln::test
