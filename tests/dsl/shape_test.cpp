#include "tests/dsl/support.h"

namespace kiln::test {

TEST_CASE("factories make what they say") {
  check_tiles({list(f32, {2.5})}, [](const Values& v) -> Claims {
    const Value x = reshape(v[0], {});
    return {
        {zeros({2}, bf16), list(bf16, {0, 0})},
        {ones({3}, u8), list(u8, {1, 1, 1})},
        {zeros_like(v[0]), list(f32, {0})},
        {full({2, 1}, x, f64), {f64, {2, 1}, {2.5, 2.5}}},
        {10 - 3 * arange(4), list(i32, {10, 7, 4, 1})},
        {iota({5, 3, 7}, 1), {i32, {1, 3, 1}, {0, 1, 2}}},
        {tile_of({2, 2}, {1, x, -3, 4}, f16), {f16, {2, 2}, {1, 2.5, -3, 4}}},
        {lowest(i8), Numbers{-128}},
        {highest(u16), Numbers{65535}},
        {lowest(f32), Numbers{-inf}},
    };
  });
}

TEST_CASE("shape operations move each element to its place, for any extents and warps") {
  for (const auto& [shape, type, warps] :
       {std::tuple(Shape{3, 6, 7}, i16, 3), {{4, 8, 16}, f32, 4}, {{2, 2, 1}, i64, 1}}) {
    const int64_t a = shape[0], b = shape[1], c = shape[2];
    const HostTile h = random_tile(type, shape, -999, 999),
                   picks = random_tile(i32, {a, 5, c}, -1, b);
    const auto make = [&](const Shape& result, const std::function<Number(const Index&)>& element) {
      return HostTile::make(type, result, element);
    };
    const HostTile second = make({a, 1, c}, [&](auto& i) { return h.at(with(i, 1, 1)); });
    const HostTile inserted = make(shape, [&](auto& i) { return i[1] == 1 ? 5 : h.at(i); });
    const auto body = [&](const Values& v) -> Claims {
      const Value &x = v[0], one = reshape(v[2], {}), fives = full({a, 1, c}, 5, type);
      return {
          {reshape(x, {c, -1}), {type, {c, a * b}, h.values}},
          {squeeze(expand_dims(x, 1), 1), h},
          {expand_dims(x, -1), {type, {a, b, c, 1}, h.values}},
          {permute(x, {2, 0, 1}),
           make({c, a, b}, [&](auto& i) { return h.at({i[1], i[2], i[0]}); })},
          {transpose(x), make({a, c, b}, [&](auto& i) { return h.at({i[0], i[2], i[1]}); })},
          {broadcast_to(x, {3, a, b, c}), make({3, a, b, c}, [&](auto& i) { return h.at(i); })},
          {concatenate({x, fives}, 1),
           make({a, b + 1, c}, [&](auto& i) { return i[1] < b ? h.at(i) : 5; })},
          {stack({x, x + 1}, -1),
           make({a, b, c, 2}, [&](auto& i) { return h.at({i[0], i[1], i[2]}) + i[3]; })},
          {slice(x, 1, 1, 1), second},
          {slice(x, 1, one, 1), second},
          {split(x, 1, 2)[1],
           make({a, b / 2, c}, [&](auto& i) { return h.at(with(i, 1, i[1] + b / 2)); })},
          {insert(x, 1, 1, fives), inserted},
          {insert(x, 1, one, fives), inserted},
          {flip(x, 0), make(shape, [&](auto& i) { return h.at(with(i, 0, a - 1 - i[0])); })},
          {take_along_axis(x, v[1], 1), make(picks.shape,
                                             [&](auto& i) {
                                               const Index from = with(i, 1, picks.at(i));
                                               return h.contains(from) ? h.at(from) : 0;
                                             })},
      };
    };
    check_tiles({h, picks, list(i32, {1})}, body, {.warps = warps});
  }
}

TEST_CASE("products are exact on small integers, in every type, for ragged and batched tiles") {
  for (const auto& [type, total, shape] : {std::tuple(f16, f32, Shape{1, 64, 32, 16}),
                                           {bf16, f32, {1, 5, 19, 7}},
                                           {e4m3, f32, {1, 16, 32, 8}},
                                           {tf32, f32, {1, 16, 8, 24}},
                                           {i8, i32, {1, 17, 33, 9}},
                                           {f64, f64, {1, 8, 5, 8}},
                                           {f32, f32, {1, 1, 1, 32}},
                                           {f16, f32, {3, 16, 16, 8}}}) {
    INFO(name_of(type));
    const auto batched = [&](int64_t rows, int64_t columns) {
      return shape[0] > 1 ? Shape{shape[0], rows, columns} : Shape{rows, columns};
    };
    const HostTile a = random_tile(type, batched(shape[1], shape[2]), -4, 4, 1),
                   b = random_tile(type, batched(shape[2], shape[3]), -4, 4, 2);
    const HostTile c = HostTile::make(total, batched(shape[1], shape[3]), [&](const Index& i) {
      Number sum = 3;
      for (int64_t k = 0; k < shape[2]; ++k)
        sum += a.at(with(i, i.size() - 1, k)) * b.at(with(i, i.size() - 2, k));
      return sum;
    });
    check_tiles({a, b}, [&](const Values& v) -> Claims {
      return {{mma(v[0], v[1], full(c.shape, 3, total)), c}};
    });
  }
}

TEST_CASE("an f32 product keeps all its bits unless tf32 is asked for") {
  const HostTile a{f32, {16, 16}, Numbers(256, 1 + 0x1p-12)};
  const HostTile unit = HostTile::make(f32, a.shape, [](const Index& i) { return i[0] == i[1]; });
  check_tiles({a, unit}, [&](const Values& v) -> Claims {
    return {{mma(v[0], v[1]), a}, {mma(cast(v[0], tf32), cast(v[1], tf32)), Numbers(256, 1)}};
  });
}

}  // namespace kiln::test
