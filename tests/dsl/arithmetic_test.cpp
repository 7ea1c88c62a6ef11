#include <bit>
#include <cmath>
#include <random>

#include "tests/dsl/support.h"

namespace kiln::test {

namespace {

using Wide = __int128;

HostTile each(DType type, const HostTile& x, const std::function<Number(Number)>& function) {
  return HostTile::make(type, x.shape, [&](const Index& i) { return function(x.at(i)); });
}

/// Of every element of the column `a` with every element of the row `b`.
HostTile pairs(DType type, const HostTile& a, const HostTile& b,
               const std::function<Number(Number, Number)>& function) {
  return HostTile::make(type, {a.shape[0], b.shape[0]},
                        [&](const Index& i) { return function(a.at(i), b.at(i)); });
}

HostTile column(DType type, const Numbers& values) {
  return {type, {std::ssize(values), 1}, list(type, values).values};
}

Wide floor_quotient(Wide a, Wide b) { return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0); }

}  // namespace

TEST_CASE("integer arithmetic wraps, and divides as C++ does, in every type") {
  for (const DType type : {i8, u8, i16, u16, i32, u32, i64, u64}) {
    const int bits = 8 * size_of(type);
    const Number half = std::ldexp(1.0L, bits - 1);
    const HostTile a = column(type, {0, 1, 36, -36, 35, -35, half - 1, half + 1}),
                   b = list(type, {5, -5, 1, 7, half - 1});
    const auto table = [&](const std::function<Wide(Wide, Wide)>& f, DType result) {
      return pairs(result, a, b, [&](Number x, Number y) { return wrap(result, f(x, y)); });
    };
    const auto of = [&](const std::function<Wide(Wide, Wide)>& f) { return table(f, type); };
    const auto product = [](Wide x, Wide y) { return static_cast<unsigned __int128>(x) * y; };
    const auto pattern = [&](Number x) { return static_cast<uint64_t>(Wide(x)) << (64 - bits); };
    check_tiles({a, b}, [&](const Values& v) -> Claims {
      const Value &x = v[0], &y = v[1];
      return {
          {x + y, of(std::plus())},
          {x - y, of(std::minus())},
          {x * y, of(product)},
          {x / y, of(std::divides())},
          {x % y, of(std::modulus())},
          {(x & y) ^ (~x | y), of([](Wide p, Wide q) { return (p & q) ^ (~p | q); })},
          {x << (y & 7), of([](Wide p, Wide q) { return p << (q & 7); })},
          {x >> (y & 7), of([](Wide p, Wide q) { return p >> (q & 7); })},
          {floor_div(x, y), of(floor_quotient)},
          {floor_mod(x, y), of([](Wide p, Wide q) { return p - floor_quotient(p, q) * q; })},
          {cdiv(x, y), of([](Wide p, Wide q) { return -floor_quotient(-p, q); })},
          {multiply_high(x, y), of([&](Wide p, Wide q) { return product(p, q) >> bits; })},
          {minimum(x, y), of([](Wide p, Wide q) { return std::min(p, q); })},
          {maximum(x, y), of([](Wide p, Wide q) { return std::max(p, q); })},
          {x < y, table(std::less(), boolean)},
          {x >= y, table(std::greater_equal(), boolean)},
          {-x, each(type, a, std::negate())},
          {abs(x), each(type, a, [](Number p) { return std::abs(p); })},
          {popcount(x), each(i32, a, [&](Number p) { return std::popcount(pattern(p)); })},
          {leading_zeros(x),
           each(i32, a, [&](Number p) { return std::min(bits, std::countl_zero(pattern(p))); })},
      };
    });
  }
}

TEST_CASE("cdiv rounds up for all signs, on the host and on the device") {
  static_assert(cdiv(-36, 5) == -7 && cdiv(36, 5) == 8 && cdiv(36, -5) == -7 && cdiv(-36, -5) == 8);
  check_block({random_tile(i32, {36}, 0, 0), list(i32, {0, 0, 0, 0, 0})},
              [](const Tensors& t) {
                const Value n = t[0].dim(0), five = t[1].dim(0);
                const Values all = {cdiv(n, five), cdiv(-n, five), cdiv(n, -five), cdiv(-n, -five),
                                    cdiv(load(t[0][0]) - 36, 5)};
                store(t[1].tile({5}, {0}), tile_of({5}, all, i32));
              },
              {8, -7, -7, 8, -7});
}

TEST_CASE("float arithmetic rounds once, and keeps NaN, infinities and -0.0") {
  for (const DType type : {f16, bf16, f32, f64}) {
    const HostTile a = column(type, {-0.0, 1.375, -7.25, 100, inf, nan}),
                   b = list(type, {3, -0.625, -inf, 1.375, nan});
    const auto of = [&](const std::function<Number(Number, Number)>& f) {
      return pairs(type, a, b, f);
    };
    const auto either_nan = [](Number p, Number q) { return std::isnan(p) || std::isnan(q); };
    check_tiles({a, b}, [&](const Values& v) -> Claims {
      const Value &x = v[0], &y = v[1];
      return {
          {x + y, of(std::plus())},
          {x - y, of(std::minus())},
          {x * y, of(std::multiplies())},
          {x / y, of(std::divides())},
          {x % y, of([](Number p, Number q) { return std::fmod(p, q); })},
          {fma(x, y, 2), of([](Number p, Number q) { return p * q + 2; })},
          {minimum(x, y),
           of([&](Number p, Number q) { return either_nan(p, q) ? nan : std::min(p, q); })},
          {maximum(x, y),
           of([&](Number p, Number q) { return either_nan(p, q) ? nan : std::max(p, q); })},
          {minimum(x, y, Nan::skip), of([](Number p, Number q) { return std::fmin(p, q); })},
          {maximum(x, y, Nan::skip), of([](Number p, Number q) { return std::fmax(p, q); })},
          {x == y, pairs(boolean, a, b, std::equal_to())},
          {x != y, pairs(boolean, a, b, std::not_equal_to())},
          {x <= y, pairs(boolean, a, b, std::less_equal())},
          {x > y, pairs(boolean, a, b, std::greater())},
          {where(x < y || !(y > 0 && x > 0), x, y),
           of([](Number p, Number q) { return p < q || !(q > 0 && p > 0) ? p : q; })},
          {-x, each(type, a, std::negate())},
          {abs(x), {0, 1.375, 7.25, 100, inf, nan}},
          {clamp(x, -1, 2), {-0.0, 1.375, -1, 2, 2, nan}},
          {floor(x), {-0.0, 1, -8, 100, inf, nan}},
          {ceil(x), {-0.0, 2, -7, 100, inf, nan}},
          {round(x * 4 + 1), {1, 6, -28, fit(type, 401), inf, nan}},
          {isnan(x), {0, 0, 0, 0, 0, 1}},
          {isinf(y), {0, 0, 1, 0, 0}},
          {floor_div(slice(x, 0, 1, 2), 2), {0, -4}},
          {floor_mod(slice(x, 0, 1, 2), 2), {1.375, 0.75}},
      };
    });
  }
}

TEST_CASE("a tile's quotients are exact, whether or not its numbers are moderate") {
  std::mt19937 engine(1);
  // The first two lie within the range of the quick path, and the last two leave it.
  for (const int exponents : {4, 59, 70, 148}) {
    const auto draw = [&](const Index& shape) {
      return HostTile::make(f32, shape, [&](const Index&) -> Number {
        const auto digits = static_cast<float>(engine() % 4 ? engine() >> 9 : 0x7fffff);
        const int exponent = static_cast<int>(engine() % (2 * exponents)) - exponents;
        return std::ldexp((engine() % 2 ? 1 : -1) * (1 + digits * 0x1p-23F), exponent);
      });
    };
    const HostTile a = draw({32, 128}), b = draw({32, 128}), c = draw({32, 1});
    const auto over = [&](const HostTile& x, const HostTile& y) {
      return HostTile::make(f32, a.shape, [&](const Index& i) -> Number {
        return static_cast<float>(x.at(i)) / static_cast<float>(y.at(i));
      });
    };
    const HostTile zeros = each(f32, a, [](Number x) { return x * 0; });
    check_tiles({a, b, c}, [&](const Values& v) -> Claims {
      return {{v[0] / v[1], over(a, b)},
              {v[0] / v[2], over(a, c)},
              {v[0] / 3, over(a, list(f32, {3}))},
              {1 / (v[0] * 0 / v[1]), over(list(f32, {1}), over(zeros, b))}};
    });
  }
}

TEST_CASE("a scaled tile's maximum is its greatest scaled element, whatever the factor's sign") {
  std::mt19937 engine(1);
  const HostTile a = HostTile::make(f32, {32, 128}, [&](const Index& i) -> Number {
    return std::ldexp(static_cast<float>(engine() >> 8) - 0x1p23F,
                      static_cast<int>(i[0]) * 7 - 150);
  });
  for (const float factor : {0.3F, 3e30F, -0.3F}) {
    const HostTile tops = HostTile::make(f32, {32, 1}, [&](const Index& i) -> Number {
      float top = -INFINITY;
      for (int64_t j = 0; j < 128; ++j)
        top = std::max(top, static_cast<float>(a.at({i[0], j})) * factor);
      return top;
    });
    check_tiles(
        {a}, [&](const Values& v) -> Claims { return {{max(v[0] * factor, 1, keep_dims), tops}}; });
  }
}

TEST_CASE("each small integer becomes its float, from any place in a word") {
  for (const DType type : {i8, u8, i16, u16}) {
    const HostTile a = HostTile::make(
        type, {16, 256}, [&](const Index& i) { return static_cast<Number>((i[0] + i[1]) * 257); });
    check_tiles({a}, [&](const Values& v) -> Claims {
      return {{cast(v[0], f32), each(f32, a, std::identity())}};
    });
  }
}

TEST_CASE("math functions agree with the host's") {
  for (const auto& [type, tolerance] : {std::pair(bf16, 0x1p-7), {f32, 6e-7}, {f64, 2e-15}}) {
    const HostTile a = list(type, {0.015625, 0.3125, 0.75, 1.25, 2.5, 7});
    const auto near = [&](const Operand& actual, Number (*function)(Number), double slack = 1) {
      return Claim(actual, each(type, a, function), tolerance * (type == f32 ? slack : 1));
    };
    const auto inverse_root = [](Number p) { return 1 / std::sqrt(p); };
    const auto logistic = [](Number p) { return 1 / (1 + std::exp(-p)); };
    check_tiles({a}, [&](const Values& v) -> Claims {
      const Value& x = v[0];
      Claims claims = {
          near(tan(x), std::tan),
          near(sinh(x), std::sinh),
          near(cosh(x), std::cosh),
          near(erf(x), std::erf),
          near(expm1(x), std::expm1),
          near(log1p(x), std::log1p),
          near(pow(x, 1.5), [](Number p) { return std::pow(p, 1.5L); }),
          near(atan2(x, -2), [](Number p) { return std::atan2(p, -2.0L); }),
      };
      for (const auto& [options, slack] : {std::pair(MathOptions{}, 1.0), {fast, 1000}}) {
        for (const Claim& claim :
             {near(sqrt(x, options), std::sqrt), near(rsqrt(x, options), inverse_root),
              near(exp(x, options), std::exp, slack), near(exp2(x, options), std::exp2),
              near(log(x, options), std::log, slack), near(log2(x, options), std::log2, slack),
              near(sin(x, options), std::sin, slack), near(cos(x, options), std::cos, slack),
              near(tanh(x, options), std::tanh, slack), near(sigmoid(x, options), logistic)})
          claims.push_back(claim);
      }
      return claims;
    });
  }
}

TEST_CASE("rounding modes and flushing do what they say") {
  using enum Rounding;
  constexpr Number step = 0x1p-23L;
  check_tiles({list(f32, {1, -1}), list(f32, {0x1p-130L})}, [](const Values& v) -> Claims {
    const Value &x = v[0], little = x * 0x1p-30, over = x * (1 + 0x1p-23);
    return {
        {add(x, little, {up}), {1 + step, -1}},
        {add(x, little, {down}), {1, -1 - step}},
        {subtract(x, little, {zero}), {1 - step / 2, -1 + step / 2}},
        {subtract(x, little, {nearest_even}), {1, -1}},
        {multiply(over, over, {up}), {1 + 3 * step, 1 + 3 * step}},
        {fma(x, x, little, {up}), {1 + step, 1}},
        {divide(x, 3, {up}), {0x1.555556p-2, -0x1.555554p-2}},
        {divide(x, 3, fast), {1.0L / 3, -1.0L / 3}, 3e-7},
        {sqrt(abs(x) * 2, {up}), {0x1.6a09e8p0, 0x1.6a09e8p0}},
        {multiply(v[1], 2, {}), Numbers{0x1p-129L}},
        {multiply(v[1], 2, {.flush_to_zero = true}), Numbers{0}},
        {exp2(x * 130, {}), {inf, 0x1p-130L}, 1e-5},
        {exp2(x * 130, {.flush_to_zero = true}), {inf, 0}},
        {cast(over, bf16, up), {1 + 0x1p-7, -1}},
        {cast(over, f16, down), {1, -1 - 0x1p-10}},
        {cast(x * 2.5, i32), {2, -2}},
        {cast(x * 2.5, i32, down), {2, -3}},
        {cast(x * 3.5, i32, nearest_even), {4, -4}},
        {cast(cast(x, i32) * 16777217, f32, up), {16777218, -16777216}},
    };
  });
}

TEST_CASE("casts go between every two types") {
  const std::vector<DType> types = {boolean, i8,  u8,   i16, u16, i32,  u32,  i64,
                                    u64,     f16, bf16, f32, f64, tf32, e4m3, e5m2};
  for (const DType from : types) {
    INFO("from " << name_of(from));
    const HostTile a = list(from, {0, 1, -3, 2.5, -0.75, 96, 300});
    check_tiles({a}, [&](const Values& v) {
      Claims claims;
      for (const DType to : types) {
        const Number size = std::ldexp(1.0L, 8 * size_of(to)), low = is_signed(to) ? -size / 2 : 0;
        claims.emplace_back(cast(v[0], to), each(to, a, [&](Number x) -> Number {
                              if (to == boolean) return x != 0 ? 1 : 0;
                              if (is_float(to) || !is_float(from)) return x;
                              return std::clamp(std::trunc(x), low, low + size - 1);
                            }));
      }
      return claims;
    });
  }
}

TEST_CASE("casts saturate, turn NaN into 0, and round ties to even") {
  check_tiles({list(f32, {nan, inf, -1e30, 1 + 0x1p-8, 1 + 0x3p-8})},
              [](const Values& v) -> Claims {
                return {
                    {cast(v[0], i8), {0, 127, -128, 1, 1}},
                    {cast(v[0], u64), {0, 0x1p64L - 1, 0, 1, 1}},
                    {cast(cast(v[0], f64), i32), {0, 0x1p31 - 1, -0x1p31, 1, 1}},
                    {cast(v[0], e4m3, saturate), {nan, 448, -448, 1, 1}},
                    {cast(v[0], bf16), {nan, inf, fit(bf16, -1e30), 1, 1 + 0x1p-6}},
                    {cast(v[0], boolean), {1, 1, 1, 1, 1}},
                };
              });
}

TEST_CASE("a cast to fp8 shows an overflow, unless it is asked to saturate") {
  const Numbers given = {inf, -inf, 1e5, 61440, 61439, -465, 464, nan};
  check_tiles({list(f32, given), list(f64, given)}, [&](const Values& v) {
    const Numbers wide = {inf, -inf, inf, inf, 57344, -448, 448, nan};
    const Numbers narrow = {nan, nan, nan, nan, nan, nan, 448, nan};
    Claims claims = {{cast(1e5, e5m2), Numbers{inf}},
                     {cast(1e5, e4m3, saturate), Numbers{448}},
                     {lowest(e4m3), Numbers{-448}},
                     {highest(e5m2), Numbers{inf}},
                     {cast(v[0], e4m3, saturate) < 1000, {1, 1, 1, 1, 1, 1, 1, 0}}};
    for (const Value& x : v)
      for (const Claim& claim :
           Claims{{cast(x, e5m2), wide},
                  {cast(x, e4m3), narrow},
                  {cast(x, e5m2, saturate), {57344, -57344, 57344, 57344, 57344, -448, 448, nan}},
                  {cast(x, e4m3, saturate), {448, -448, 448, 448, 448, -448, 448, nan}},
                  {cast(x, f16, saturate), {65504, -65504, 65504, 61440, 61440, -465, 464, nan}}})
        claims.push_back(claim);
    return claims;
  });
  check_tiles({list(i32, {-300, -1, 100, 300}), list(u32, {0x1p32 - 1})},
              [](const Values& v) -> Claims {
                return {{cast(v[0], i8, saturate), {-128, -1, 100, 127}},
                        {cast(v[0], u8, saturate), {0, 0, 100, 255}},
                        {cast(v[0], u64, saturate), {0, 0, 100, 300}},
                        {cast(v[1], i32, saturate), Numbers{0x1p31 - 1}}};
              });
}

TEST_CASE("in a launch, the host's scalars wrap as loaded ones do") {
  const Kernel kernel = jit([](Tensor x, Scalar<i32> s) {
    const Tensor y = output({3, 8}, i64);
    const auto hash = [](const Value& seed) { return seed * 1664525 + 1013904223; };
    const Value outside = hash(s);
    launch({}, [&] {
      for (int row = 0; const Value& h : {hash(s), hash(load(x[0])), outside})
        store(y.tile({8}, {row++, 0}),
              tile_of({8},
                      {h >> 16, h / 1000, h % 1000, h, h < 100000000, maximum(h * 64, 0),
                       h >> (s - 12300), h / (s - 12345)},
                      i64));
    });
    return y;
  });
  const std::vector<int64_t> row = {1337, 87628, 868, 87628868, 1, 1313280256, 0, 0};
  for (Device* device : devices()) {
    const auto rows =
        run(kernel, *device, upload(*device, list(i32, {12345})), 12345)[0].integers();
    for (auto first = rows.begin(); first != rows.end(); first += 8)
      CHECK(std::vector(first, first + 8) == row);
  }
}

TEST_CASE("a cast rounds once, also through a type in between") {
  check_tiles({list(f64, {1 + 0x1p-8 + 0x1p-40, 1 + 0x1p-11 + 0x1p-40, 1 + 0x1p-4 + 0x1p-40}),
               list(i64, {0x1p30 + 0x1p22 + 1, -0x1p50 - 0x1p42 - 1})},
              [](const Values& v) -> Claims {
                return {
                    {cast(v[0], bf16), {1 + 0x1p-7, 1, 1 + 0x1p-4}},
                    {cast(v[0], f16), {1 + 0x1p-8, 1 + 0x1p-10, 1 + 0x1p-4}},
                    {cast(v[0], e4m3), {1, 1, 1.125}},
                    {cast(v[1], bf16), {0x1p30 + 0x1p23, -0x1p50 - 0x1p43}},
                };
              });
}

TEST_CASE("bitcast keeps the bits, low ones first") {
  const HostTile words{u32, {2, 2}, {0x3F800000, 0x40004040, 0x04030201, 0xFFFFFFFF}};
  check_tiles({words}, [&](const Values& v) -> Claims {
    const Value bytes = bitcast(v[0], u8);
    return {
        {slice(bitcast(v[0], f32), 1, 0, 1), {1, std::bit_cast<float>(0x04030201)}},
        {slice(bitcast(v[0], bf16), 0, 0, 1), {bf16, {1, 4}, {0, 1, 3, 2}}},
        {slice(bytes, 0, 1, 1), {u8, {1, 8}, {1, 2, 3, 4, 255, 255, 255, 255}}},
        {bitcast(bytes, u32), words},
        {bitcast(v[0], i64), {i64, {2, 1}, {0x400040403F800000, 0x04030201 - 0x1p32}}},
    };
  });
}

TEST_CASE("mixed types promote, and literals take the type that they meet") {
  check_tiles({list(u8, {200}), list(i32, {-3}), list(bf16, {0.5}), list(f16, {2})},
              [](const Values& v) -> Claims {
                return {
                    {v[0] + 100, list(u8, {44})},    {v[0] + 300, list(i32, {500})},
                    {v[0] + v[1], list(i32, {197})}, {v[1] * v[2], list(bf16, {-1.5})},
                    {v[2] + v[3], list(f32, {2.5})}, {v[1] * 0.5, list(f32, {-1.5})},
                    {v[0] > -1, list(boolean, {1})}, {(v[0] > 0) + (v[1] < 0), list(i32, {2})},
                };
              });
}

TEST_CASE("division and remainder of indices truncate below zero too") {
  const auto body = [](const Tensors& t) {
    const Value i = arange(8) - 8;
    const Values rows = {i / 4, i % 4, gather(t[0], {i / 4 + 8}), gather(t[0], {i % 4 + 8})};
    store(t[1].tile({32}, {0}), concatenate(rows, 0));
  };
  const HostTile table = HostTile::make(i32, {16}, [](const Index& i) { return i[0] - 8; });
  const Numbers once = {-2, -1, -1, -1, -1, 0, 0, 0, 0, -3, -2, -1, 0, -3, -2, -1};
  Numbers twice = once;
  twice.insert(twice.end(), once.begin(), once.end());
  check_block({table, random_tile(i32, {32}, 9, 9)}, body, twice);
}

TEST_CASE("Philox gives its published answers, and its distributions their moments") {
  check_tiles(
      {list(u64, {0})},
      [](const Values& v) -> Claims {
        const auto [a, b, c, d] = philox(reshape(v[0], {}), v[0]);
        const Value uniform = random_uniform(7, arange(2048)),
                    normal = random_normal(7, arange(2048));
        return {
            {concatenate({a, b, c, d}, 0), {0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}},
            {all(uniform >= 0 && uniform < 1), Numbers{1}},
            {sum(uniform) / 2048, Numbers{0.5}, 0.05},
            {sum(normal) / 2048 + 1, Numbers{1}, 0.08},
            {sum(normal * normal) / 2048, Numbers{1}, 0.1},
        };
      },
      {.warps = 16});
}

TEST_CASE("pure inline PTX maps over tiles") {
  check_tiles({list(u32, {1, 6})}, [](const Values& v) -> Claims {
    return {{inline_ptx("brev.b32 $0, $1;", {u32}, v, {.pure = true})[0], {0x1p31, 0x3p29}}};
  });
}

}  // namespace kiln::test
