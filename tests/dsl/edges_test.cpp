// Tiles at the edges of tensors and slices, where each way of copying has rules of its own.

#include "tests/dsl/support.h"

namespace kiln::test {

namespace {

constexpr int64_t side = 64;

std::vector<Device*> all_targets() {
  std::vector<Device*> all = devices();
  for (const char* target : {"sm_80", "sm_100a", "sm_120a"}) all.push_back(&simulator_for(target));
  return all;
}

/// Where a tile goes: a tensor's rows, the end of the slice of them, and the tile's origin.
struct Place {
  int64_t rows, end, row, column;
};

using Store = std::function<void(const Tensor& c, const Values& place, const Value& tile)>;

/// Checks that `put` adds to zeros just the elements of a tile that are inside the edges.
void check_stores(const std::vector<Place>& places, const Store& put) {
  const HostTile a = random_tile(f16, {side, side}, 1, 9);
  const HostTile identity =
      HostTile::make(f16, {side, side}, [](const Index& i) { return i[0] == i[1]; });
  const Kernel kernel = kernel_of(4, [&](const Tensors& t) {
    launch({}, [&] {
      const Value tile = mma(t[0].tile({side, side}, {0, 0}), t[1].tile({side, side}, {0, 0}));
      put(t[3], {load(t[2][0]), load(t[2][1]), load(t[2][2])}, tile);
    });
  });
  for (Device* device : all_targets()) {
    for (const Place& p : places) {
      INFO(device->name() << ": " << p.rows << " rows to " << p.end << ", at " << p.row << ", "
                          << p.column);
      const Array c = upload(*device, random_tile(f32, {p.rows, side}, 0, 0));
      const HostTile numbers = list(i64, {Number(p.end), Number(p.row), Number(p.column)});
      launch_on(*device, kernel,
                {upload(*device, a), upload(*device, identity), upload(*device, numbers), c});
      const HostTile expected = HostTile::make(f32, c.shape(), [&](const Index& i) -> Number {
        const Index from = {i[0] - p.row, i[1] - p.column};
        return i[0] < p.end && a.contains(from) ? a.at(from) : 0;
      });
      CHECK(difference(download(c).values, expected.values) == "");
    }
  }
}

}  // namespace

TEST_CASE("a product stored to an empty slice, or an empty tensor, stores nothing") {
  const std::vector<Place> places = {
      {80, 0, 0, 0},   {80, -5, 0, 0}, {80, 1, 0, 0}, {80, 0, 64, 0},
      {80, 70, 64, 0}, {0, 0, 0, 0},   {0, 9, 0, 0},  {80, 80, int64_t{1} << 32, 0}};
  check_stores(places, [](const Tensor& c, const Values& at, const Value& tile) {
    store(c.slice(0, 0, at[0]).window({side, side}, {maximum(at[1], 0), 0}), tile);
  });
  check_stores({{80, 0, 0, 0}, {80, INT32_MAX, 0, 0}, {0, 0, 0, 0}},
               [](const Tensor& c, const Values& at, const Value& tile) {
                 store(c.slice(0, 0, cast(at[0], i32)).tile({side, side}, {0, 0}), tile);
               });
}

TEST_CASE("a tile that starts before its tensor is stored, or added, in part") {
  const std::vector<Place> places = {{80, 80, -3, 0},
                                     {80, 80, 0, -8},
                                     {40, 40, -63, -60},
                                     {80, 80, 20, 8},
                                     {80, 80, -64, 0},
                                     {0, 0, -3, 0},
                                     {80, 80, -(int64_t{1} << 32), 0}};
  const auto window = [](const Tensor& c, const Values& at) {
    return c.window({side, side}, {at[1], assume_multiple(at[2], 4)});
  };
  check_stores(places, [&](const Tensor& c, const Values& at, const Value& tile) {
    store(window(c, at), tile);
  });
  check_stores(places, [&](const Tensor& c, const Values& at, const Value& tile) {
    const Tensor staged = shared({side, side}, f32);
    store(staged, tile);
    wait(copy(staged, window(c, at), {.add = true}));
  });
  check_stores({{80, 80, -64, 0}, {80, 80, 64, 0}, {80, 80, 0, -64}},
               [](const Tensor& c, const Values& at, const Value& tile) {
                 store(c.tile({side, side}, {at[1] / side, at[2] / side}), tile);
               });
}

TEST_CASE("tiles of an empty tensor load as zeros") {
  const Kernel kernel = kernel_of(3, [](const Tensors& t) {
    launch({}, [&] {
      Var sums = ones({side, side}, f32);
      for (const Value& k : range(2))
        sums = mma(t[0].tile({side, side}, {0, k}), t[1].tile({side, side}, {k, 0}), sums);
      store(t[2].tile({side, side}, {0, 0}), sums);
    });
  });
  for (Device* device : all_targets()) {
    for (const Index& shape : {Index{0, 128}, Index{side, 0}}) {
      INFO(device->name());
      const Array c = upload(*device, random_tile(f32, {side, side}, 7, 7));
      launch_on(*device, kernel,
                {upload(*device, random_tile(f16, shape, 1, 9)),
                 upload(*device, random_tile(f16, {128, side}, 1, 9)), c});
      CHECK(difference(download(c).values, Numbers(side * side, 1)) == "");
    }
  }
}

}  // namespace kiln::test
