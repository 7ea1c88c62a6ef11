#include "tests/kernels/harness.h"

namespace kiln::test {

TEST_CASE("embedding copies rows") {
  check({"embedding", {integers(i64, {3, 21}, 0, 10), normal(bf16, {11, 264})}});
  check({"embedding", {integers(i32, {4}, 0, 2), normal(f32, {3, 2501}).stored(Storage::odd)}});
  check({"embedding", {integers(i64, {}, 0, 4), normal(f32, {5, 3}).stored(Storage::transposed)}});
}

TEST_CASE("embedding stops at an index that names no row") {
  const Data indices = integers(i64, {3, 700}, 0, 10), weight = normal(f32, {11, 4});
  for (const int64_t index : {int64_t{11}, int64_t{-1}, (int64_t{1} << 32) + 1})
    check_refused({"embedding", {indices.with(static_cast<double>(index), {2099}), weight}},
                  "index " + std::to_string(index) + " is out of range: weight has 11 rows");
  check_refused({"embedding", {{u8, {1}, {255}}, weight}}, "index 255 is");
  check({"embedding", {{i8, {1}, {127}}, normal(f32, {300, 4})}});
}

TEST_CASE("top_k sorts, and gives ties to the earlier element") {
  check({"top_k", {normal(f32, {70, 20})}, {{"k", 3}}});
  check({"top_k", {normal(bf16, {2, 5003}).with(nan, {4000})}, {{"k", 50}}});
  check({"top_k", {normal(bf16, {2, 5003}).with(nan, {7, 4000, 4001})}, {{"k", 9}}});
  check({"top_k", {integers(u8, {3, 2100}, 0, 0).with(1, {1050})}, {{"k", 4}}});
  check({"top_k", {integers(i32, {2, 3, 6}, -2, 1).stored(Storage::odd)}, {{"k", 6}}});
  const std::vector<Data> top =
      results({"top_k", {{f32, {5}, {-inf, 2, nan, 2, -inf}}}, {{"k", 4}}});
  CHECK(top[1].values == std::vector<double>{2, 1, 3, 0});
  CHECK(results({"top_k", {normal(f32, {2, 3})}, {{"k", 0}}})[0].shape ==
        std::vector<int64_t>{2, 0});
  check_refused({"top_k", {normal(f32, {2, 3})}, {{"k", 4}}}, "greater than");
}

TEST_CASE("top_k selects from long rows, for any k and type") {
  check({"top_k", {normal(bf16, {2, 20001}).with(inf, {3, 39000})}, {{"k", 50}}});
  check({"top_k",
         {normal(f32, {1, 9001}, -5).stored(Storage::reversed)},
         {{"k", 300}},
         Storage::odd});
  check({"top_k", {normal(f64, {2, 1500}).with(-nan, {9}).with(nan, {2})}, {{"k", 33}}});
  check({"top_k", {integers(i64, {1, 4500}, -3, 3).stored(Storage::odd)}, {{"k", 2600}}});
  check({"top_k",
         {integers(f16, {2, 1030}, -1, 0).with(-0.0, {0, 7}).with(-inf, {1029})},
         {{"k", 1030}}});
  for (const int k : {3, 40}) check({"top_k", {integers(boolean, {1, 2100}, 0, 1)}, {{"k", k}}});
  check({"top_k", {normal(f64, {2, 3000}).stored(Storage::transposed)}, {{"k", 5}}});
  check({"top_k", {normal(f16, {513, 2050})}, {{"k", 2}}});
  // The ties that make up k lie in several blocks.
  const Data ties = integers(i8, {1, 40000}, -128, 127);
  check({.kernel = "top_k", .inputs = {ties}, .settings = {{"k", 700}}, .max_cluster = 2});
  check({"top_k", {ties}, {{"k", 250}}, Storage::dense, "sm_80"});
}

TEST_CASE("pooling handles strides, padding and ragged edges") {
  for (const char* kernel : {"max_pool2d", "avg_pool2d"}) {
    check({kernel, {normal(bf16, {2, 3, 21, 30}, -9).with(nan, {40})}});
    check({kernel,
           {normal(f32, {3, 13, 9}, -9)},
           {{"kernel_size", 3}, {"stride", 2}, {"padding", 1}}});
    check({kernel,
           {normal(f32, {2, 2, 8, 11}).stored(Storage::transposed)},
           {{"kernel_size", 5}, {"stride", 1}, {"padding", 2}}});
    for (const int stride : {1, 2, 5, 2'000'000'000})
      check({kernel,
             {normal(f16, {5, 23, 7}).with(nan, {0}).with(inf, {160}).stored(Storage::reversed)},
             {{"kernel_size", 3}, {"stride", stride}, {"padding", 1}}});
    for (const auto& [size, padding] : {std::pair(3, 0), {2, 1}, {5, 2}})
      check({kernel,
             {normal(f32, {2, 12, 2}, -9)},
             {{"kernel_size", size}, {"stride", 3}, {"padding", padding}, {"ceil_mode", true}}});
    check_refused({kernel, {normal(f32, {1, 1, 4})}}, "does not fit");
    check_refused({kernel, {normal(f32, {1, 4, 4})}, {{"stride", 0}}}, "stride must be positive");
  }
  for (const int size : {3, 4})
    check({"max_pool2d",
           {normal(bf16, {2, 14, 11}, -9)},
           {{"kernel_size", size},
            {"stride", 2},
            {"padding", 1},
            {"dilation", 2},
            {"ceil_mode", size == 3}}});
  check_refused({"max_pool2d", {normal(f32, {1, 4, 4})}, {{"dilation", 0}}}, "dilation must be");
  CHECK(results({"avg_pool2d", {{f32, {2, 3}, {1, 2, 3, 5, 8, 9}}}, {{"ceil_mode", true}}})[0]
            .values == std::vector<double>{4, 6});
  const Data x{f32, {1, 2, 2}, {4, 8, 12, 16}};
  CHECK(results({"avg_pool2d", {x}, {{"padding", 1}}})[0].values ==
        std::vector<double>{1, 2, 3, 4});
}

}  // namespace kiln::test
