#include <cmath>
#include <random>

#include "dsl/kiln.h"
#include "kernels/library.h"
#include "runtime/plan.h"
#include "tests/runtime/sim/support.h"

namespace kiln::test {
namespace {

struct Format {
  std::string name;
  DType elements, scales;
  int exponent_bits, fraction_bits;

  int bits() const { return 1 + exponent_bits + fraction_bits; }
  int group() const { return scales == e4m3 ? 16 : 32; }
};

/// Random elements and scales, whose products add up exactly in f32.
struct Scaled {
  Scaled(Device& device, const Format& format, int64_t rows, int64_t k, unsigned seed) {
    std::mt19937 random(seed);
    const int64_t row_bytes = format.bits() == 4 ? k / 2 : k,
                  groups = (k + format.group() - 1) / format.group();
    std::vector<std::byte> bytes(rows * row_bytes), scale_bytes;
    const int bias = (1 << (format.exponent_bits - 1)) - 1, one = 1 << format.fraction_bits;
    double scale = 0;
    for (int64_t i = 0; i < rows * k; ++i) {
      if (i % k % format.group() == 0) {
        const int code = static_cast<int>(random() % 3);
        scale = format.scales == e4m3 ? 1 + code / 2.0 : std::ldexp(1.0, code - 1);
        scale_bytes.push_back(std::byte(format.scales == e4m3 ? 0x38 + 4 * code : 126 + code));
      }
      const int exponent = bias - 1 + static_cast<int>(random() % 3),
                fraction = static_cast<int>(random() % one);
      const int negative = static_cast<int>(random() % 2);
      const double magnitude = std::ldexp(fraction + (exponent > 0 ? one : 0),
                                          std::max(exponent, 1) - bias - format.fraction_bits);
      values.push_back(scale * (negative ? -magnitude : magnitude));
      const int code =
          (negative << format.exponent_bits | exponent) << format.fraction_bits | fraction;
      const int64_t first = format.bits() == 6 ? i / 16 * 128 + i % 16 * 6 : i * format.bits();
      for (int bit = 0; bit < format.bits(); ++bit)
        bytes[(first + bit) / 8] |= std::byte((code >> bit & 1) << (first + bit) % 8);
    }
    arrays = {Array::from_bytes(device, format.elements, {rows, row_bytes}, bytes),
              Array::from_bytes(device, format.scales, {rows, groups}, scale_bytes)};
  }

  std::vector<Array> arrays;
  std::vector<double> values;
};

const Format e4m3_format{"MXFP8", e4m3, u8, 4, 3}, e5m2_format{"MXFP8", e5m2, u8, 5, 2},
    e2m3_format{"MXFP6", u8, u8, 2, 3}, e3m2_format{"MXFP6", u8, u8, 3, 2},
    mxfp4{"MXFP4", u8, u8, 2, 1}, nvfp4{"NVFP4", u8, e4m3, 2, 1};

int64_t count_wrong(const std::vector<double>& c, const Scaled& a, const Scaled& b, int64_t n,
                    int64_t k) {
  int64_t wrong = 0;
  for (int64_t i = 0; i < std::ssize(c); ++i)
    wrong +=
        c[i] != std::inner_product(a.values.begin() + i / n * k, a.values.begin() + (i / n + 1) * k,
                                   b.values.begin() + i % n * k, 0.0);
  return wrong;
}

void check_product(const std::string& target, const Format& format, const std::string& instruction,
                   int64_t m = 140, int64_t n = 130, int64_t k = 336) {
  INFO(format.name << " with " << format.exponent_bits << " bits of exponent on " << target);
  const auto device = make_simulator({.target = target, .sms = 1});
  const Scaled a(*device, format, m, k, 1), b(*device, format, n, k, 2);
  const auto call =
      call_with(a.arrays[0], a.arrays[1], b.arrays[0], b.arrays[1], Named{"to", f32},
                Named{"fp6_exponent_bits", format.bits() == 6 ? format.exponent_bits : 0});
  const Kernel& kernel = library_kernel("matmul_mx");
  CHECK(count_wrong(run_call(kernel, *device, call)[0].doubles(), a, b, n, k) == 0);
  const auto variant = kernel.variant(target, call);
  CHECK(variant->ptx.find(instruction) != std::string::npos);
  CHECK(variant->warnings == std::vector<std::string>());
}

TEST_CASE("block-scaled products are exact in tensor memory") {
  for (const Format& format : {e4m3_format, e5m2_format, e2m3_format, e3m2_format})
    check_product("sm_100a", format, "tcgen05.mma.cta_group::2.kind::mxf8f6f4");
  check_product("sm_100a", e4m3_format, "tcgen05.mma.cta_group::1.kind::mxf8f6f4", 100);
  check_product("sm_100a", nvfp4, "tcgen05.mma.cta_group::1.kind::mxf4nvf4", 100, 300, 544);
  check_product("sm_100a", e4m3_format, "cta_group::2", 520, 260, 400);
  check_product("sm_100a", mxfp4, "cta_group::2", 130, 5, 0);
  check_product("sm_100a", mxfp4, "kind::mxf4.");
  check_product("sm_103a", nvfp4, "kind::mxf4nvf4", 300, 260, 288);
  check_product("sm_100a", mxfp4, "kind::mxf4.", 3, 5, 0);
}

TEST_CASE("block-scaled products are exact by mma.sync") {
  for (const Format& format : {e4m3_format, e5m2_format, e2m3_format, e3m2_format, mxfp4, nvfp4})
    check_product("sm_120a", format, "block_scale");
}

TEST_CASE("block-scaled products are exact in bf16 on other targets") {
  check_product("sm_80", mxfp4, "mma.sync");
  check_product("sm_89", e4m3_format, "mma.sync");
  check_product("sm_89", nvfp4, "mma.sync");
  check_product("sm_90a", mxfp4, "wgmma");
  check_product("sm_86", e3m2_format, "mma.sync");
}

TEST_CASE("a role's sum reads shared operands, which are free again when it has added them") {
  const Kernel kernel = jit([](Tensor a, Tensor a_scales, Tensor b, Tensor b_scales) {
    const Tensor c = output({128, 128}, f32);
    launch({.grid = 1}, [&] {
      const Pipeline ab = pipeline(2, {shared({128, 128}, u8), shared({128, 128}, u8)});
      role({.warps = 8}, [&] {
        ScaledSum sum({128, 128}, BlockFormat::mxfp4);
        for (Value k : range(3)) {
          const Stage s = ab.consume();
          sum.add(s[0], a_scales.tile({128, 8}, {0, k}), s[1], b_scales.tile({128, 8}, {0, k}));
          s.release();
        }
        store(c.tile({128, 128}, {0, 0}), sum.result());
      });
      role({.warps = 1}, [&] {
        for (Value k : range(3)) {
          const Stage s = ab.produce();
          copy(a.tile({128, 128}, {0, k}), s[0]);
          copy(b.tile({128, 128}, {0, k}), s[1]);
        }
      });
    });
    return c;
  });
  for (const char* target : {"sm_90a", "sm_100a", "sm_120a"}) {
    const auto device = make_simulator({.target = target});
    const Scaled a(*device, mxfp4, 128, 768, 1), b(*device, mxfp4, 128, 768, 2);
    const auto call = call_with(a.arrays[0], a.arrays[1], b.arrays[0], b.arrays[1]);
    CHECK(count_wrong(run_call(kernel, *device, call)[0].doubles(), a, b, 128, 768) == 0);
  }
}

TEST_CASE("scales of the wrong shape are refused") {
  const Array a(simulator(), e4m3, {8, 64}), scales(simulator(), u8, {8, 4});
  CHECK_THAT(error_of(Error::Kind::bad_input,
                      [&] { run(library_kernel("matmul_mx"), simulator(), a, scales, a, scales); }),
             ContainsSubstring("a scale for each 32 elements"));
}

}  // namespace
}  // namespace kiln::test
