#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <numeric>
#include <random>

#include "compiler/layout/algebra.h"
#include "runtime/error.h"

using namespace kiln;
using kiln::layouts::_;

namespace {

using Offsets = std::vector<int64_t>;
constexpr int trials = 1500;

/// Every offset in order, from the definition alone, so that laws do not lean on `operator()`.
Offsets table(const Layout& layout) {
  Offsets offsets{0};
  for (const auto& [extent, stride] : layout.leaves()) {
    const size_t count = offsets.size();
    for (int64_t step = 1; step < extent; ++step)
      for (size_t i = 0; i < count; ++i) offsets.push_back(offsets[i] + step * stride);
  }
  return offsets;
}

Offsets sorted(Offsets offsets) {
  std::ranges::sort(offsets);
  return offsets;
}

Offsets first_integers(int64_t count) {
  Offsets offsets(count);
  std::iota(offsets.begin(), offsets.end(), 0);
  return offsets;
}

/// The table of `outer` after `inner`.
Offsets through(const Layout& outer, const Layout& inner) {
  Offsets offsets = table(inner);
  for (int64_t& offset : offsets) offset = outer(offset);
  return offsets;
}

class RandomLayouts {
 public:
  int64_t below(int64_t bound) { return static_cast<int64_t>(engine_() % bound); }

  Layout any() {
    std::vector<Layout::Leaf> leaves(1 + below(4));
    for (auto& leaf : leaves) leaf = {1 + below(6), below(3) == 0 ? below(2) : below(40)};
    return nested(leaves);
  }

  /// Injective, with gaps of up to `spread` times what lies below them: 1 gives a bijection.
  Layout injective(int spread) {
    std::vector<Layout::Leaf> leaves(1 + below(4));
    int64_t stride = 1;
    for (auto& leaf : leaves) {
      leaf = {1 + below(4), stride * (1 + below(spread))};
      stride = leaf.extent * leaf.stride;
    }
    for (size_t i = leaves.size(); i > 1; --i) std::swap(leaves[i - 1], leaves[below(i)]);
    return nested(leaves);
  }

  /// Some of the prime-sized digits of `layout`'s coordinate, in any order: a tile that divides it.
  Layout tile_of(const Layout& layout) {
    std::vector<Layout::Leaf> leaves;
    int64_t position = 1;
    for (auto [extent, stride] : layout.leaves()) {
      for (int64_t prime = 2; extent > 1; ++prime) {
        for (; extent % prime == 0; extent /= prime, position *= prime)
          if (below(2) == 0)
            leaves.insert(leaves.begin() + below(leaves.size() + 1), {prime, position});
      }
    }
    return leaves.empty() ? Layout() : nested(leaves);
  }

 private:
  Layout nested(std::span<const Layout::Leaf> leaves) {
    if (leaves.size() == 1) {
      const Layout leaf = Layout::from_leaves(leaves);
      return below(4) == 0 ? Layout::of({leaf}) : leaf;
    }
    std::vector<Layout> modes;
    for (size_t at = 0; at < leaves.size();) {
      const size_t count = 1 + below(std::min(leaves.size() - at, leaves.size() - 1));
      modes.push_back(nested(leaves.subspan(at, count)));
      at += count;
    }
    return Layout::of(modes);
  }

  std::mt19937_64 engine_{20240607};
};

}  // namespace

TEST_CASE("evaluation, size, cosize and printing agree with the definition") {
  RandomLayouts random;
  for (int trial = 0; trial < trials; ++trial) {
    const Layout layout = random.any();
    const Offsets offsets = table(layout);
    INFO(layout);
    REQUIRE(through(layout, Layout(layout.size(), 1)) == offsets);
    REQUIRE(layout.cosize() == std::ranges::max(offsets) + 1);
    REQUIRE(parse_layout(to_string(layout)) == layout);
  }
}

TEST_CASE("coalesce keeps the function and leaves nothing to merge") {
  RandomLayouts random;
  for (int trial = 0; trial < trials; ++trial) {
    const Layout layout = trial % 2 ? random.any() : random.injective(2);
    const Layout flat = coalesce(layout);
    INFO(layout);
    REQUIRE(table(flat) == table(layout));
    REQUIRE(flat.depth() <= 1);
    const auto leaves = flat.leaves();
    for (size_t i = 1; i < leaves.size(); ++i)
      REQUIRE(leaves[i - 1].extent * leaves[i - 1].stride != leaves[i].stride);
  }
}

TEST_CASE("composition is right or refused") {
  RandomLayouts random;
  int answered = 0;
  for (int trial = 0; trial < 4 * trials; ++trial) {
    const Layout a = random.any();
    const int64_t extent = 1 + random.below(12);
    const Layout b = trial % 2 ? random.injective(2) : Layout(extent, random.below(13));
    INFO(a << " o " << b);
    Layout result;
    try {
      result = composition(a, b);
    } catch (const Error&) {
      continue;
    }
    ++answered;
    REQUIRE(table(result) == through(a, b));
  }
  CHECK(answered > trials);
}

TEST_CASE("a divide puts the tile first and keeps every element") {
  RandomLayouts random;
  for (int trial = 0; trial < trials; ++trial) {
    const Layout layout = coalesce(random.injective(3));
    const Layout tile = random.tile_of(layout);
    INFO(layout << " / " << tile);
    const Layout divided = logical_divide(layout, tile);
    REQUIRE(table(composition(layout, tile)) == through(layout, tile));
    REQUIRE(table(divided.mode(0)) == through(layout, tile));
    REQUIRE(sorted(table(divided)) == sorted(table(layout)));
    REQUIRE(table(flat_divide(layout, tile)) == table(divided));
  }
}

TEST_CASE("a layout and its complement cover each offset once") {
  RandomLayouts random;
  for (int trial = 0; trial < trials; ++trial) {
    const Layout layout = random.injective(3);
    const int64_t size = 1 + random.below(500);
    INFO(layout << " in " << size);
    const Layout rest = complement(layout, size), whole = Layout::of({rest, layout});
    REQUIRE(std::ranges::is_sorted(table(rest)));
    REQUIRE(whole.size() >= size);
    REQUIRE(sorted(table(whole)) == first_integers(whole.size()));
  }
}

TEST_CASE("inverses undo their layout") {
  RandomLayouts random;
  for (int trial = 0; trial < trials; ++trial) {
    const Layout any = random.any(), sparse = random.injective(3), dense = random.injective(1);
    INFO(any << " " << sparse << " " << dense);
    REQUIRE(through(any, right_inverse(any)) == first_integers(right_inverse(any).size()));
    REQUIRE(through(left_inverse(sparse), sparse) == first_integers(sparse.size()));
    REQUIRE(through(dense, right_inverse(dense)) == first_integers(dense.size()));
  }
}

TEST_CASE("products repeat a block without overlap") {
  RandomLayouts random;
  for (int trial = 0; trial < trials / 5; ++trial) {
    const Layout block = random.injective(1), copies = random.injective(1);
    INFO(block << " x " << copies);
    const Offsets all = first_integers(block.size() * copies.size());
    REQUIRE(logical_product(block, copies).mode(0) == block);
    REQUIRE(sorted(table(logical_product(block, copies))) == all);
    REQUIRE(sorted(table(blocked_product(block, copies))) == all);
    REQUIRE(sorted(table(raked_product(block, copies))) == all);
  }
}

TEST_CASE("tiles and partitions of a matrix pick the elements that indexing does") {
  RandomLayouts random;
  for (int trial = 0; trial < trials; ++trial) {
    const int64_t m = 1 + random.below(5), n = 1 + random.below(5);
    const int64_t down = 1 + random.below(4), across = 1 + random.below(4);
    const Layout matrix({m * down, n * across}, {random.below(50), random.below(50)});
    const int64_t i = random.below(m), j = random.below(n);
    const int64_t p = random.below(down), q = random.below(across);
    const int64_t expected = matrix(p * m + i, q * n + j);
    INFO(matrix << " by " << m << "x" << n);
    const OffsetLayout tile = local_tile(matrix, {m, n}, {p, q});
    REQUIRE(tile.offset + tile.layout(i, j) == expected);
    const OffsetLayout mine = local_partition(matrix, Layout::row_major({m, n}), i * n + j);
    REQUIRE(mine.offset + mine.layout(p, q) == expected);
    const OffsetLayout row = slice(matrix, {p * m + i, _});
    REQUIRE(row.offset + row.layout(q * n + j) == expected);
  }
}

TEST_CASE("a swizzle is its own inverse and moves only its target bits") {
  RandomLayouts random;
  for (int trial = 0; trial < trials; ++trial) {
    const int64_t bits = random.below(4), base = random.below(5), distance = bits + random.below(3);
    const Swizzle down(bits, base, distance), up(bits, base, -distance);
    const int64_t x = random.below(1 << 14), field = (1 << bits) - 1;
    REQUIRE((down(x) ^ x) == (x >> (base + distance) & field) << base);
    REQUIRE((up(x) ^ x) == (x >> base & field) << (base + distance));
    REQUIRE(down(down(x)) == x);
  }
}

TEST_CASE("operations take each other's results") {
  RandomLayouts random;
  int answered = 0;
  for (int trial = 0; trial < trials; ++trial) {
    Layout layout = random.injective(2);
    for (int step = 0; step < 6; ++step) {
      const Layout other = random.any();
      try {
        switch (random.below(8)) {
          case 0: layout = Layout::of({complement(layout, 24), layout}); break;
          case 1: layout = composition(layout, other); break;
          case 2: layout = tiled_divide(layout, {other}); break;
          case 3: layout = raked_product(layout, other); break;
          case 4: layout = left_inverse(layout); break;
          case 5: layout = right_inverse(layout); break;
          case 6: layout = slice(layout, 0).layout; break;
          default: layout = filter(layout);
        }
        ++answered;
      } catch (const Error&) {
        continue;
      }
      if (layout.size() < 2000) REQUIRE(table(coalesce(layout)) == table(layout));
    }
  }
  CHECK(answered > 3 * trials);
}
