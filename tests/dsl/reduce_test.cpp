#include <algorithm>
#include <numeric>

#include "dsl/online_softmax.h"
#include "tests/dsl/support.h"

namespace kiln::test {

namespace {

Number total_of(const Numbers& line) { return std::accumulate(line.begin(), line.end(), 0.0L); }

/// x -> a x + b, composed: associative, and not commutative.
Values compose(const Values& first, const Values& then) {
  return {first[0] * then[0], first[1] * then[0] + then[1]};
}

}  // namespace

TEST_CASE("a softmax's level follows small rises and falls only if it is tight") {
  const HostTile h = random_tile(f32, {16, 8}, -9, 9);
  for (const bool tight : {false, true}) {
    const auto level = [&](const Index& i) {
      return std::ranges::max(h.line(i, 1)) + (tight ? 1 : 0);
    };
    check_tiles({h}, [&](const Values& v) {
      OnlineSoftmax softmax(16, {.tight = tight});
      softmax.make_room_for(v[0]);
      // The last is near the level, but too far below the highest.
      for (const int shift : {3, 1, -2}) softmax.make_room_quickly(v[0] + shift);
      return Claims{{softmax.level(), HostTile::make(f32, {16, 1}, level)}};
    });
  }
}

TEST_CASE("reductions and scans are right on each axis, for any extents and warps") {
  for (const auto& [shape, type, warps] : {std::tuple(Shape{3, 5, 7}, i32, 3),
                                           {{8, 256}, f32, 8},
                                           {{37, 9}, i64, 5},
                                           {{1, 70}, f16, 2}}) {
    const HostTile h = random_tile(type, shape, -9, 9);
    const auto body = [&](const Values& v) {
      const Value& x = v[0];
      Claims claims = {{sum(x), {type, {}, {total_of(h.values)}}}};
      for (int axis = 0; axis < x.rank(); ++axis) {
        const auto folded = [&](DType result, const std::function<Number(const Numbers&)>& f) {
          return HostTile::make(result, with(shape, axis, 1),
                                [&](const Index& i) { return f(h.line(i, axis)); });
        };
        const auto running = [&](bool reverse) {
          return HostTile::make(type, shape, [&](const Index& i) {
            const Numbers line = h.line(i, axis);
            const auto here = line.begin() + i[axis];
            return total_of(reverse ? Numbers(here, line.end()) : Numbers(line.begin(), here + 1));
          });
        };
        using namespace std::ranges;  // NOLINT(google-build-using-namespace)
        for (const Claim& claim :
             Claims{{sum(x, axis, keep_dims), folded(type, total_of)},
                    {kiln::max(x, axis, keep_dims),
                     folded(type, [](auto& l) { return *max_element(l); })},
                    {kiln::min(x, axis, keep_dims),
                     folded(type, [](auto& l) { return *min_element(l); })},
                    {argmax(x, axis, keep_dims),
                     folded(i32, [](auto& l) { return max_element(l) - l.begin(); })},
                    {argmin(x, axis, keep_dims),
                     folded(i32, [](auto& l) { return min_element(l) - l.begin(); })},
                    {any(x == 9, axis, keep_dims),
                     folded(boolean, [](auto& l) { return count(l, 9) > 0; })},
                    {all(x != 9, axis, keep_dims),
                     folded(boolean, [](auto& l) { return count(l, 9) == 0; })},
                    {cumsum(x, axis), running(false)},
                    {cumsum(x, axis, true), running(true)}})
          claims.push_back(claim);
      }
      return claims;
    };
    check_tiles({h}, body, {.warps = warps});
  }
}

TEST_CASE("reductions take several axes, and products and counts have their types") {
  const HostTile h{i32, {2, 2, 2}, {1, 2, 3, 4, 5, 6, 7, 8}};
  check_tiles({h}, [](const Values& v) -> Claims {
    return {
        {sum(v[0], {0, 2}), list(i32, {14, 22})},
        {prod(v[0], {-1, 1}), list(i32, {24, 1680})},
        {cumprod(reshape(v[0], {2, 4}), 1), {1, 2, 6, 24, 5, 30, 210, 1680}},
        {sum(v[0] > 2), {i32, {}, {6}}},
        {sum(ones({1024}, bf16)), {bf16, {}, {1024}}},
    };
  });
}

TEST_CASE("thread counts and distances need not be powers of two") {
  for (const int warps : {1, 2, 3, 7}) {
    const auto body = [](const Values&) -> Claims {
      return {{sum(arange(48) + 1), Numbers{1176}},
              {max(reshape(arange(96), {32, 3}), 0), {93, 94, 95}}};
    };
    check_tiles({}, body, {.warps = warps});
  }
}

TEST_CASE("the first NaN wins, or NaN is skipped if asked") {
  const HostTile h{f32, {5, 2}, {nan, inf, inf, nan, nan, nan, -inf, -inf, 0, -0.0}};
  check_tiles({h}, [](const Values& v) -> Claims {
    return {
        {argmax(v[0], 1), {0, 1, 0, 0, 0}},
        {argmin(v[0], 1), {0, 1, 0, 0, 0}},
        {argmax(v[0], 1, {.nan = Nan::skip}), {1, 0, 0, 0, 0}},
        {max(v[0], 1), {nan, nan, nan, -inf, 0}},
        {min(v[0], 1, {.nan = Nan::skip}), {inf, inf, nan, -inf, -0.0}},
    };
  });
}

TEST_CASE("an author's combiner takes several operands, and a scan keeps their order") {
  const HostTile a = random_tile(u32, {300}, 1, 9, 1), b = random_tile(u32, {300}, 0, 99, 2);
  const auto recurrence = [&](bool reverse) {
    Numbers states(300);
    uint32_t state = 0;
    for (int step = 0; step < 300; ++step) {
      const int i = reverse ? 299 - step : step;
      states[i] = state =
          state * static_cast<uint32_t>(a.values[i]) + static_cast<uint32_t>(b.values[i]);
    }
    return states;
  };
  uint32_t parity = 0;
  for (const Number x : a.values) parity ^= static_cast<uint32_t>(x);
  const auto both = [](const Values& p, const Values& q) {
    return Values{p[0] ^ q[0], p[1] + q[1]};
  };
  const auto body = [&](const Values& v) -> Claims {
    return {
        {scan(v, 0, {1, 0}, compose)[1], recurrence(false)},
        {scan(v, 0, {1, 0}, compose, true)[1], recurrence(true)},
        {stack(reduce(v, 0, {0, 0}, both), 0), {static_cast<Number>(parity), total_of(b.values)}},
    };
  };
  check_tiles({a, b}, body, {.warps = 3});
}

TEST_CASE("a reduction spans the cluster, in any type, and in a loop") {
  const HostTile h = random_tile(i32, {40, 3}, -9, 9);
  const auto body = [&](const Values& v) -> Claims {
    const Value x = v[0] * (cluster_rank() + 1);
    Var total = 0;
    for (Value iteration : range(5)) total += sum(x + iteration, {}, {.cluster = true});
    const HostTile rows = HostTile::make(
        i64, {40}, [&](const Index& i) { return 10 * total_of(h.line({i[0], 0}, 1)); });
    return {
        {total, Numbers{50 * total_of(h.values) + 10 * 4 * 120}},
        {sum(cast(x, i64), 1, {.cluster = true}), rows},
        {any(cluster_rank() == arange(2) * 9, 0, {.cluster = true}), Numbers{1}},
        {min(cast(cluster_rank() + arange(2) - 5, i8), 0, {.cluster = true}), Numbers{-5}},
        {argmax(cluster_rank() == 2 && arange(6) > 3, 0, {.cluster = true}), Numbers{16}},
    };
  };
  check_tiles({h}, body, {.grid = 4, .warps = 2, .cluster = 4});
}

TEST_CASE("argmax, argmin and top_k tell apart neighbouring numbers, zeros and infinities") {
  constexpr Number tiny = 0x1p-149, huge = std::numeric_limits<float>::max();
  const HostTile h{f32, {5, 4}, {tiny,  -0.0, 0,   -tiny, 0,   -0.0, tiny, tiny, huge, inf,
                                 -huge, -inf, inf, inf,   inf, inf,  -inf, 1,    nan,  nan}};
  check_tiles({h}, [&](const Values& v) -> Claims {
    const Sorted best = top_k(v[0], 3);
    return {{argmax(v[0], 1), {0, 2, 1, 0, 2}},
            {argmin(v[0], 1), {3, 0, 3, 0, 2}},
            {argmin(cast(v[0], f64), 1), {3, 0, 3, 0, 2}},
            {best.indices, {0, 1, 2, 2, 3, 0, 1, 0, 2, 0, 1, 2, 2, 3, 1}},
            {best.values,
             {tiny, -0.0, 0, tiny, tiny, 0, inf, huge, -huge, inf, inf, inf, nan, nan, 1}}};
  });
  check_tiles({list(i32, {INT32_MIN, 7, INT32_MIN, INT32_MIN})},
              [](const Values& v) -> Claims { return {{top_k(v[0], 3).indices, {1, 0, 2}}}; });
}

TEST_CASE("sort is stable, and top_k and histogram agree with it") {
  for (const DType type : {f32, i8, u64}) {
    const HostTile h = random_tile(type, {3, 21}, -4, 4);
    const auto order = [&](bool descending, int64_t k) {
      return HostTile::make(i32, {3, k}, [&](const Index& i) {
        const Numbers line = h.line(i, 1);
        Index places(line.size());
        std::iota(places.begin(), places.end(), 0);
        std::stable_sort(places.begin(), places.end(), [&](int64_t p, int64_t q) {
          return descending ? line[p] > line[q] : line[p] < line[q];
        });
        return places[i[1]];
      });
    };
    const HostTile top = order(true, 4);
    check_tiles({h}, [&](const Values& v) -> Claims {
      const Sorted best = top_k(v[0], 4);
      return {
          {sort(v[0]).indices, order(false, 21)},
          {best.indices, top},
          {best.values,
           HostTile::make(type, top.shape, [&](auto& i) { return h.at(with(i, 1, top.at(i))); })},
          {histogram(cast(v[0], i32), 3),
           HostTile::make(i32, {3}, [&](auto& i) { return std::ranges::count(h.values, i[0]); })},
      };
    });
  }
  check_tiles({list(f32, {nan, 0, -inf, -0.0, inf})}, [](const Values& v) -> Claims {
    return {{sort(v[0]).values, {-inf, 0, -0.0, inf, nan}}};
  });
}

}  // namespace kiln::test
