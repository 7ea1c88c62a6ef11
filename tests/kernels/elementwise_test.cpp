#include <cmath>

#include "kernels/library.h"
#include "tests/kernels/harness.h"

namespace kiln::test {

using enum Storage;

TEST_CASE("add is right for any storage") {
  for (const Storage storage : {dense, odd, transposed, reversed}) {
    check({"add", {normal(bf16, {37, 131}).stored(storage), normal(bf16, {37, 131})}});
    check({"add", {normal(f32, {3, 5, 70}), normal(f32, {3, 5, 70})}, {}, storage});
  }
  check({"add", {normal(f16, {9001}), normal(f16, {9001}).stored(odd)}, {}, dense, "sm_80"});
}

TEST_CASE("add broadcasts as NumPy does") {
  check({"add", {normal(bf16, {3, 50, 264}), normal(bf16, {264})}});
  check({"add", {normal(f32, {4, 1, 33}), normal(f32, {7, 1})}});
  check({"add", {normal(f32, {}), normal(f32, {5, 3})}});
  check({"add", {normal(f32, {}), normal(f32, {})}});
  CHECK(results({"add", {normal(f32, {0, 3}), normal(f32, {1, 3})}})[0].shape ==
        std::vector<int64_t>{0, 3});
  check_refused({"add", {normal(f32, {2, 3}), normal(f32, {2})}}, "f32[2,3]");
}

TEST_CASE("add promotes as PyTorch does") {
  const auto type = [](DType a, DType b, const std::vector<int64_t>& b_shape = {2}) {
    return results({"add", {integers(a, {2}, 0, 1), integers(b, b_shape, 0, 1)}})[0].dtype;
  };
  CHECK(type(f16, bf16) == f32);
  CHECK(type(i64, f16) == f16);
  CHECK(type(u8, i8) == i16);
  CHECK(type(boolean, i32) == i32);
  CHECK(type(bf16, f64, {}) == bf16);
  check({"add", {integers(u8, {99}, 0, 255), integers(i8, {99}, -128, 127)}});
  const Data a{boolean, {3}, {0, 1, 1}}, b{boolean, {3}, {0, 0, 1}};
  CHECK(results({"add", {a, b}})[0].values == std::vector<double>{0, 1, 1});
}

TEST_CASE("activations are right from tail to tail") {
  for (const DType type : {f16, bf16, f32, f64}) {
    const Data x =
        normal(type, {3001}, 0, 3).with(inf, {0}).with(nan, {1}).with(-0.0, {2}).with(-96, {3});
    check({"gelu", {x}});
    check({"gelu", {x}, {{"approximate", true}}});
    check({"swiglu", {x.with(-64, {3}), normal(type, {3001})}});
  }
  CHECK(std::abs(results({"gelu", {{f32, {}, {1}}}})[0].values[0] - 0.8413447) < 1e-6);
  check_refused({"gelu", {integers(i32, {3}, 0, 1)}}, "f16, bf16, f32 or f64");
}

TEST_CASE("swiglu's gradients are its slopes") {
  const Data grad = normal(f64, {99}), gate = normal(f64, {99}, 0, 3), up = normal(f64, {99});
  const std::vector<Data> slopes = results({"swiglu_backward", {grad, gate, up}});
  const auto silu = [](double x) { return x / (1 + std::exp(-x)); };
  for (int i = 0; i < 99; ++i) {
    const double x = gate.values[i], slope = (silu(x + 1e-5) - silu(x - 1e-5)) / 2e-5;
    CHECK(std::abs(slopes[0].values[i] - grad.values[i] * slope * up.values[i]) < 1e-8);
    CHECK(std::abs(slopes[1].values[i] - grad.values[i] * silu(x)) < 1e-12);
  }
}

TEST_CASE("cast rounds floats and truncates to integers") {
  for (const DType type : {bf16, f16, f64, e4m3, e5m2, i8, i64, boolean}) {
    const Data x = normal(f32, {4100}, 0, 20).with(0, {7});
    check({"cast", {x}, {{"to", type}}});
  }
  check({"cast", {normal(bf16, {33, 70}).stored(transposed)}, {{"to", f32}}});
  const Data ties{f32, {2}, {1 + 0x1p-8, 1 + 0x3p-8}};
  CHECK(results({"cast", {ties}, {{"to", bf16}}})[0].values == std::vector{1.0, 1 + 0x1p-6});
}

TEST_CASE("dropout follows Philox, whatever the storage") {
  check({"dropout", {normal(bf16, {5003})}, {{"p", 0.25}, {"seed", int64_t{7} << 32 | 5}}});
  check({"dropout", {normal(f32, {41, 53}).stored(transposed)}, {{"seed", 1}}, odd});
  for (const double p : {0.0, 1.0})
    check({"dropout", {normal(f32, {99})}, {{"p", p}, {"seed", 2}}});
  // Philox's published answer for a key and counter of 0 is 6627e8d5 e169c58d bc57ac4c 9b00dbd8.
  CHECK(results({"dropout", {{f32, {4}, {1, 1, 1, 1}}}, {{"p", 0.75}, {"seed", 0}}})[0].values ==
        std::vector<double>{0, 4, 0, 0});
  check_refused({"dropout", {normal(f32, {3})}, {{"p", 1.5}, {"seed", 0}}}, "from 0 to 1");
}

TEST_CASE("dropout needs a seed, and a fresh one compiles nothing") {
  const Data x = normal(f32, {300});
  check_refused({"dropout", {x}}, "'seed' is missing");
  const Data first = results({"dropout", {x}, {{"seed", 1}}})[0];
  const size_t variants = library_kernel("dropout").known_variants().size();
  CHECK(results({"dropout", {x}, {{"seed", 2}}})[0].values != first.values);
  CHECK(library_kernel("dropout").known_variants().size() == variants);
}

TEST_CASE("transpose swaps any two axes") {
  check({"transpose", {normal(bf16, {136, 200})}});
  check({"transpose", {normal(f32, {67, 129}).stored(odd)}, {}, dense, "sm_80"});
  check({"transpose", {normal(bf16, {1100, 7})}});
  check({"transpose", {integers(i8, {3, 600}, -100, 100)}});
  check({"transpose", {normal(f32, {5, 3, 18, 2})}, {{"axis0", 0}, {"axis1", 2}}});
  check({"transpose", {normal(f64, {9, 4, 11})}, {{"axis0", -1}, {"axis1", 0}}});
  const Data y = results({"transpose", {{f32, {2, 3}, {1, 2, 3, 4, 5, 6}}}})[0];
  CHECK(y.shape == std::vector<int64_t>{3, 2});
  CHECK(y.values == std::vector<double>{1, 4, 2, 5, 3, 6});
  check_refused({"transpose", {normal(f32, {2, 3})}, {{"axis0", 2}}}, "out of range");
}

TEST_CASE("rope rotates halves or neighbours") {
  for (const bool interleaved : {false, true}) {
    check({"rope",
           {normal(bf16, {2, 3, 19, 64}), normal(f32, {19, 32}), normal(f32, {19, 32})},
           {{"interleaved", interleaved}}});
    check({"rope",
           {normal(f32, {5, 3, 6}).stored(odd), normal(f32, {5, 1, 3}), normal(f32, {5, 1, 3})},
           {{"interleaved", interleaved}}});
  }
  const Data x{f32, {4}, {1, 2, 3, 4}}, zero{f32, {2}, {0, 0}}, one{f32, {2}, {1, 1}};
  CHECK(results({"rope", {x, zero, one}})[0].values == std::vector<double>{-3, -4, 1, 2});
  check_refused({"rope", {normal(f32, {3}), zero, one}}, "even");
  check_refused({"rope", {x, normal(f32, {3, 2}), one}}, "must broadcast");
}

}  // namespace kiln::test
