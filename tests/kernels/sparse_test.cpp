#include "tests/kernels/product_reference.h"

namespace kiln::test {
namespace {

/// Zeroes two, three or four of each four, in every pattern.
Data sparse_weight(DType type, int64_t m, int64_t depth) {
  Data w = normal(type, {m, depth});
  const Data places = integers(i32, {m * depth / 4, 2}, 0, 4);
  for (int64_t i = 0; i < m * depth; ++i)
    if (const auto own = static_cast<double>(i % 4);
        at(places, i / 4, 0) != own && at(places, i / 4, 1) != own)
      w.values[i] = 0;
  return w;
}

void check_sparse(int64_t m, int64_t n, int64_t depth, DType type = bf16,
                  const std::string& target = "sm_90a", int blockings = 0,
                  Storage storage = Storage::dense) {
  const Data w = sparse_weight(type, m, depth), b = normal(type, {depth, n});
  const std::vector<Data> packed = results({"compress_sparse", {w}, {}, Storage::dense, target});
  Trial trial{
      "sparse_matmul", {packed[0], packed[1], b.stored(storage)}, {}, Storage::dense, target};
  check_blockings(trial, blockings, sums_of(m, n, depth, [&](int64_t i, int64_t j, int64_t k) {
                    return at(w, i, k) * at(b, k, j);
                  }));
}

}  // namespace

TEST_CASE("sparse_matmul of a compressed weight equals the dense product") {
  check_sparse(264, 264, 592, bf16, "sm_90a", 5, Storage::transposed);
  check_sparse(0, 8, 64);
  check_sparse(8, 8, 0);
  check_sparse(75, 33, 148, f16);
  for (const char* target : {"sm_80", "sm_100a", "sm_120a"})
    check_sparse(72, 88, 144, bf16, target);
}

TEST_CASE("compress_sparse prunes to the two largest, in the documented format") {
  constexpr int64_t row = 27, column = 96;
  Data w{f16, {30, 104}, std::vector<double>(30 * 104)};
  std::ranges::copy(std::array{1, -5, 2, 3, 7, 7, 7, 0}, &w.values[row * 104 + column]);
  const std::vector<Data> out = results({"compress_sparse", {w}, {{"prune", true}}});
  CHECK(std::ranges::equal(std::span(&out[0].values[(row * 104 + column) / 2], 4),
                           std::array{-5, 3, 7, 7}));
  std::vector<double> positions(512);
  positions[256 + row / 16 * 64 + row % 8 * 8 + column % 64 / 16 * 2 + row / 8 % 2] = 1 | (3 ^ 1)
                                                                                              << 2;
  CHECK(out[1].values == positions);
}

TEST_CASE("compress_sparse refuses a weight that is not 2:4") {
  const Data w =
      sparse_weight(bf16, 50, 200).with(1, {37 * 200 + 132, 37 * 200 + 133, 37 * 200 + 135});
  check_refused({"compress_sparse", {w}},
                "not 2:4 sparse: row 37 has more than two nonzeros in columns 132 to 135");
  check_refused({"compress_sparse", {normal(bf16, {2, 6})}}, "multiple of 4");
}

}  // namespace kiln::test
