// A block's accesses take effect in program order, whichever threads make them.

#include "tests/dsl/support.h"

namespace kiln::test {

namespace {

constexpr int64_t side = 32;

/// Other threads than `whole`'s own hold this view's elements.
Tensor crossed(const Tensor& x) {
  return elements(x, {iota({side, side}, 1), iota({side, side}, 0)});
}
Tensor whole(const Tensor& x) { return x.tile({side, side}, {0, 0}); }

/// `first` must leave x as 5s, and `second` give what x holds then. x starts as 2s.
void check_order(DType type, const std::function<void(const Tensor&)>& first,
                 const std::function<Value(const Tensor&)>& second) {
  const HostTile twos = random_tile(type, {side, side}, 2, 2);
  const auto body = [&](const Tensors& t) {
    first(whole(t[0]));
    store(whole(t[1]), second(crossed(t[0])));
  };
  check_block({twos, twos}, body, Numbers(side * side, 5), {.warps = 8});
}

}  // namespace

TEST_CASE("ordered accesses and atomics follow each other in program order") {
  using enum Order;
  using T = const Tensor&;
  const std::function<void(T)> writes[] = {[](T x) { store(x, 5); },
                                           [](T x) { store(x, 5, {.order = relaxed}); },
                                           [](T x) { store(x, 5, {.order = release}); },
                                           [](T x) { atomic_add(x, 3, {.order = relaxed}); },
                                           [](T x) { atomic_max(x, 5, {.order = relaxed}); }};
  const std::function<Value(T)> reads[] = {
      [](T x) { return load(x); }, [](T x) { return load(x, {.order = relaxed}); },
      [](T x) { return load(x, {.order = acquire}); },
      [](T x) { return atomic_add(x, 3, {.order = relaxed}); },
      [](T x) { return atomic_exchange(x, 0, {.order = relaxed}); }};
  for (const auto& write : writes)
    for (const auto& read : reads) check_order(i32, write, read);
}

TEST_CASE("atomics whose results are unused keep their order where it matters") {
  constexpr Order relaxed = Order::relaxed;
  check_block({random_tile(i32, {side, side}, 2, 2)},
              [](const Tensors& t) {
                atomic_add(whole(t[0]), 3, {.order = relaxed});
                atomic_max(crossed(t[0]), 4, {.order = relaxed});
              },
              Numbers(side * side, 5), {.warps = 8});
  check_block({random_tile(f32, {side, side}, 1 << 30, 1 << 30)},
              [](const Tensors& t) {
                atomic_add(whole(t[0]), -0x1p30, {.order = relaxed});
                atomic_add(crossed(t[0]), 1, {.order = relaxed});
              },
              Numbers(side * side, 1), {.warps = 8});
}

TEST_CASE("a tensor reached through its address is ordered with the tensor itself") {
  const HostTile twos = random_tile(i32, {side, side}, 2, 2);
  const auto body = [](const Tensors& t) {
    store(whole(t[0]), 5);
    const Tensor same = tensor_at(address_of(t[0]), i32, {side, side}, {side, 1});
    store(whole(t[1]), load(crossed(same)));
  };
  check_block({twos, twos}, body, Numbers(side * side, 5), {.warps = 8});
}

}  // namespace kiln::test
