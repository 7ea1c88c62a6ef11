#include "runtime/bundle.h"

#include "tests/runtime/check.h"

namespace kiln::test {
namespace {

std::string bundle_of(const Kernel& kernel, const std::vector<TensorView>& examples) {
  BundleWriter writer;
  for (const TensorView& example : examples) writer.add(kernel, "sm_90a", call_with(example));
  return writer.bytes();
}

TEST_CASE("a bundle takes the most specific variant whose assumptions hold") {
  const Kernel kernel = like_input([](Builder& b) {
    const detail::TensorClass& layout = b.plan.signature[0].layout;
    b.variant.ptx = layout.aligned_base ? "aligned" : layout.unit_axis == 1 ? "rows" : "any";
  });
  const Module module =
      parse_bundle(bundle_of(kernel, {view_at(4, f32, {3, 3}, {14, 2}), view_at(4, f32, {3, 3}),
                                      view_at(0, f32, {8, 8})}));
  const auto taken = [&](const TensorView& x) {
    return module["op"].variant("sm_90a", call_with(x))->ptx;
  };
  CHECK(taken(view_at(256, f32, {99, 64})) == "aligned");
  CHECK(taken(view_at(4, f32, {0, 64}, {1, 1})) == "aligned");
  CHECK(taken(view_at(260, f32, {99, 64})) == "rows");
  CHECK(taken(view_at(256, f32, {99, 63}, {64, 1})) == "rows");
  CHECK(taken(view_at(256, f32, {99, 64}, {65, 1})) == "rows");
  CHECK(taken(view_at(256, f32, {99, 1})) == "rows");
  CHECK(taken(view_at(256, f32, {64, 64}, {1, 64})) == "any");
}

TEST_CASE("a call that a bundle cannot serve is told which argument is at fault") {
  const Kernel op = parse_bundle(bundle_of(like_input(), {view_at(0, f32, {8, 8})}))["op"];
  const auto call = [&](const TensorView& x, const char* target = "sm_90a") {
    op.outputs(target, call_with(x));
  };
  CHECK_ERROR("not built for sm_80; its bundle has sm_90a", call(view_at(0, f32, {8, 8}), "sm_80"));
  CHECK_ERROR("'x' to be f32 of rank 2, not f16[8,8]", call(view_at(0, f16, {8, 8})));
  CHECK_ERROR("'x' to be f32 of rank 2, not f32[8]", call(view_at(0, f32, {8})));
  CHECK_ERROR("'x' to be aligned to 16 bytes", call(view_at(4, f32, {8, 8})));
  CHECK_ERROR("'x' to have stride 1 on axis 1", call(view_at(0, f32, {8, 8}, {1, 8})));
  CHECK_ERROR("16 bytes long on axis 1", call(view_at(0, f32, {8, 7}, {8, 1})));
  CHECK_ERROR("strides that are multiples of 16", call(view_at(0, f32, {8, 8}, {9, 1})));
  CHECK_ERROR("32-bit", call(view_at(0, f32, {1 << 28, 8})));
  IdleDevice device;
  CHECK_ERROR("output 0 to be aligned",
              op(device, view_at(256, f32, {8, 8}), view_at(4100, f32, {8, 8})));
  CHECK_ERROR("holds no IR", op.ir("sm_90a", {}));
}

TEST_CASE("a bundle holds each variant once, and one kernel of a name") {
  const TensorView x = view_at(0, f32, {8});
  CHECK(bundle_of(scale_kernel(), {x, view_at(0, f32, {16})}) == bundle_of(scale_kernel(), {x}));
  BundleWriter writer;
  writer.add(like_input(), "sm_80", call_with(x));
  CHECK_ERROR("two different kernels",
              writer.add(hand_made("op", {{"y"}}, [](Builder&) {}), "sm_80", call_with(x)));
  CHECK_ERROR("no kernel 'add'; the module has op", parse_bundle(writer.bytes())["add"]);
}

TEST_CASE("every truncation and every changed byte of a bundle is refused") {
  const std::string bytes = bundle_of(total_kernel(), {view_at(0, f32, {8})});
  int accepted = 0;
  for (size_t at = 0; at < bytes.size(); ++at) {
    std::string changed = bytes;
    changed[at] ^= 1;
    accepted += error_of([&] { parse_bundle(changed); }) == "no error";
    accepted += error_of([&] { parse_bundle(bytes.substr(0, at)); }) == "no error";
  }
  CHECK(accepted == 0);
  CHECK_ERROR("truncated", parse_bundle(bytes.substr(0, 100)));
  CHECK_ERROR("damaged", parse_bundle(bytes + "x"));
  CHECK_ERROR("other kind of file", parse_bundle("\177ELF"));
  CHECK_ERROR("format version 4", parse_bundle(std::string(bytes).replace(8, 1, "\4")));
  CHECK_ERROR("cannot read /no/such: No such file", read_bundle("/no/such"));
  CHECK_ERROR("not a regular file", read_bundle("/"));
}

}  // namespace
}  // namespace kiln::test
