#include <dlpack/dlpack.h>

#include <bit>
#include <cmath>
#include <random>
#include <set>

#include "tests/runtime/check.h"

namespace kiln::test {
namespace {

uint32_t bits_of(DType type, double value) {
  uint32_t bits = 0;
  encode(type, value, &bits);
  return bits;
}

TEST_CASE("narrow floats have their published encodings") {
  CHECK(bits_of(f16, 42) == 0x5140);
  CHECK(bits_of(f16, 65519) == 0x7bff);
  CHECK(bits_of(f16, 65520) == 0x7c00);
  CHECK(bits_of(f16, -0.0) == 0x8000);
  CHECK(bits_of(f16, std::ldexp(1, -24)) == 1);
  CHECK(bits_of(f16, 1e-300) == 0);
  CHECK(bits_of(bf16, -2) == 0xc000);
  CHECK(bits_of(bf16, INFINITY) == 0x7f80);
  CHECK(bits_of(e4m3, 448) == 0x7e);
  CHECK(bits_of(e4m3, -1e9) == 0xff);
  CHECK(bits_of(e4m3, NAN) == 0x7f);
  CHECK(bits_of(e5m2, INFINITY) == 0x7c);
  CHECK(bits_of(tf32, 1 + std::ldexp(1, -12)) == 0x3f800000);
  CHECK(bits_of(i8, -300) == 0x80);
  CHECK(bits_of(u8, NAN) == 0);
  CHECK(bits_of(i32, -2.9) == static_cast<uint32_t>(-2));
}

TEST_CASE("every narrow float round-trips, and halfway goes to the even neighbour") {
  for (auto [type, largest] :
       {std::pair{f16, 0x7bffU}, {bf16, 0x7f7fU}, {e4m3, 0x7eU}, {e5m2, 0x7bU}}) {
    int wrong = 0;
    for (uint32_t code = 0, next = 1; code < largest; ++code, ++next) {
      const double low = decode(type, &code), high = decode(type, &next), half = (low + high) / 2;
      wrong += low >= high || bits_of(type, low) != code || bits_of(type, half) != (next & ~1U) ||
               bits_of(type, std::nextafter(half, 0)) != code ||
               bits_of(type, std::nextafter(half, high)) != next;
      if (type == bf16) wrong += low != std::bit_cast<float>(code << 16);
    }
    CAPTURE(name_of(type));
    CHECK(wrong == 0);
    CHECK(dtype_named(name_of(type)) == type);
  }
}

TEST_CASE("a tensor's class says only what is true of it") {
  using detail::classify;
  using detail::TensorClass;
  CHECK(classify(view_at(256, f16, {128, 64})) == TensorClass{1, true, true, true, true});
  CHECK(classify(view_at(258, f16, {5, 8}, {1, 24})) == TensorClass{0, false, true, false, true});
  CHECK(classify(view_at(256, f32, {4, 4}, {1185, 1})) == TensorClass{1, true, false, true, true});
  CHECK(classify(view_at(256, f32, {4, 4}, {-4, 1})) == TensorClass{1, true, false, true, true});
  CHECK(classify(view_at(256, f32, {4}, {4})) == TensorClass{-1, true, true, false, true});
  CHECK(classify(view_at(256, f32, {1, 8}, {7, 1})).aligned_strides);
  CHECK(classify(view_at(2, f16, {128, 0}, {1, 1})) == TensorClass{1, true, true, true, true});
  CHECK_FALSE(classify(view_at(0, f16, {0, 3})).aligned_extent);
  CHECK_FALSE(classify(view_at(0, f16, {0, int64_t{1} << 33})).small);
  CHECK_FALSE(classify(view_at(256, bf16, {65537, 32768})).small);
  CHECK_FALSE(classify(view_at(256, bf16, {2, 2}, {int64_t{1} << 31, 1})).small);
}

TEST_CASE("DLPack's byte offset, null strides and read-only flag are honoured") {
  std::array<int64_t, 2> shape{3, 5}, strides{1, 3};
  DLManagedTensorVersioned managed{.flags = DLPACK_FLAG_BITMASK_READ_ONLY};
  DLTensor& tensor = managed.dl_tensor;
  tensor = {
      reinterpret_cast<void*>(4096), {kDLCUDA, 1}, 2, {kDLBfloat, 16, 1}, shape.data(), nullptr, 6};
  const TensorView view = view_of(managed);
  CHECK(describe(view) == "bf16[3,5]");
  CHECK(view.data == reinterpret_cast<void*>(4102));
  CHECK((view.strides[0] == 5 && view.strides[1] == 1 && view.device == 1 && view.read_only));
  tensor.strides = strides.data();
  CHECK(Argument(tensor).tensor.strides[1] == 3);
  CHECK_FALSE(view_of(tensor).read_only);
  tensor.device.device_type = kDLOpenCL;
  CHECK_ERROR("neither CUDA nor the host", view_of(tensor));
  tensor.dtype.lanes = 4;
  CHECK_ERROR("not one of Kiln's dtypes", view_of(tensor));
}

TEST_CASE("plan arithmetic is defined for all operands") {
  const auto apply = [](Op op, int64_t a, int64_t b) {
    const std::array<detail::Expr, 3> e{{{.value = a}, {.value = b}, {op, 0, 1}}};
    return detail::evaluate(e, 2, {}, {});
  };
  CHECK(apply(Op::div, -36, 5) == -7);
  CHECK(apply(Op::rem, -36, 5) == -1);
  CHECK(apply(Op::div, 7, 0) == 0);
  CHECK(apply(Op::rem, 7, 0) == 0);
  CHECK(apply(Op::div, INT64_MIN, -1) == INT64_MIN);
  CHECK(apply(Op::rem, INT64_MIN, -1) == 0);
  CHECK(apply(Op::add, INT64_MAX, 1) == INT64_MIN);
  CHECK(apply(Op::shift_left, 1, 64) == 0);
  CHECK(apply(Op::shift_right, -8, 70) == -1);
  CHECK(apply(Op::less, -1, 0) == 1);
  CHECK(apply(Op::min, -1, 0) == -1);
}

std::multiset<int64_t> bytes_of(const TensorView& view) {
  std::multiset<int64_t> bytes;
  for (int64_t element = 0; element < element_count(view); ++element) {
    int64_t offset = 0, rest = element;
    for (int axis = 0; axis < view.rank; rest /= view.shape[axis++]) {
      offset += rest % view.shape[axis] * view.strides[axis];
    }
    for (int byte = 0; byte < size_of(view.dtype); ++byte) {
      bytes.insert(reinterpret_cast<intptr_t>(view.data) + offset * size_of(view.dtype) + byte);
    }
  }
  return bytes;
}

TEST_CASE("overlap is refused exactly when a listing of the bytes shows it") {
  std::mt19937 random(7);
  const auto pick = [&](int low, int high) {
    return low + static_cast<int>(random() % (high - low + 1));
  };
  const Kernel kernel = hand_made("op", {{"x"}}, [](Builder& b) {
    b.output(f32, {b.op(Op::extent, 0, 0), b.op(Op::extent, 0, 1), b.op(Op::extent, 0, 2)});
  });
  IdleDevice device;
  std::array<int, 3> outcomes{};
  for (int trial = 0; trial < 4000; ++trial) {
    const std::vector<int64_t> shape{pick(1, 3), pick(1, 3), pick(1, 4)};
    const auto any_view = [&](DType type) {
      return view_at(4096 + pick(0, 40) * size_of(type), type, shape,
                     {pick(-14, 14), pick(-14, 14), pick(-5, 5)});
    };
    const TensorView x = any_view(trial % 2 == 0 ? f16 : f64), y = any_view(f32);
    const auto read = bytes_of(x), written = bytes_of(y);
    bool itself = false, other = false;
    for (int64_t byte : written) itself |= written.count(byte) > 1, other |= read.contains(byte);
    const int outcome = itself ? 0 : other ? 1 : 2;
    ++outcomes[outcome];
    CAPTURE(trial);
    CHECK_ERROR((std::array{"two elements at one address", "overlaps 'x'", "no error"}[outcome]),
                kernel(device, x, y));
  }
  for (int count : outcomes) CHECK(count > 400);
}

TEST_CASE("two large column slices of one buffer do not overlap") {
  IdleDevice device;
  const int64_t rows = 1 << 24;
  const auto columns = [&](int first) {
    return view_at(4096 + 2 * first, f16, {rows, 4, 64}, {768, 192, 1});
  };
  like_input()(device, columns(0), columns(64));
  CHECK(device.launches == 1);
  CHECK_ERROR("overlaps 'x'", like_input()(device, columns(0), columns(63)));
}

}  // namespace
}  // namespace kiln::test
