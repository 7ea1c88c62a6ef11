// Rotary position embeddings.

#include "kernels/common.h"
#include "kernels/families.h"
#include "kernels/map.h"

namespace kiln::kernels {
namespace {

/// The first `width` elements of a last axis, as pairs: element i with i + width / 2, or with its
/// neighbour.
class Rotation {
 public:
  Rotation(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved,
           std::optional<int64_t> width)
      : interleaved_(interleaved), width_(width) {
    require_float(x);
    require(x.rank() > 0, "x needs an axis to rotate");
    const Value rotated = width ? Value(*width) : x.dim(-1);
    require(rotated % 2 == 0, width ? "width must be even" : "x's last extent must be even");
    require(rotated >= 0 && rotated <= x.dim(-1), "width must be from 0 to x's last extent");
    half_ = choose(rotated % 16 == 0) ? assume_multiple(rotated / 2, 8) : rotated / 2;
    for (const Tensor& table : {cos, sin})
      require_shape(halves(x)[0], broadcast_shapes(halves(x)[0].shape(), table.shape()),
                    "cos and sin must broadcast to x's shape with its last extent halved");
  }

  std::vector<Tensor> halves(const Tensor& tensor) const {
    const Tensor pairs = width_ ? tensor.slice(-1, 0, *width_) : tensor;
    const Tensor split = pairs.unflatten(-1, interleaved_ ? Values{half_, 2} : Values{2, half_});
    return {split.select(interleaved_ ? -1 : -2, 0), split.select(interleaved_ ? -1 : -2, 1)};
  }

  /// The elements that are not rotated, if there can be any.
  std::optional<Tensor> rest(const Tensor& tensor) const {
    return width_ ? std::optional(tensor.slice(-1, *width_, tensor.dim(-1) - *width_))
                  : std::nullopt;
  }

  void copy_rest(const Tensor& from, const Tensor& to) const {
    if (width_) map_elements({*rest(from)}, {*rest(to)}, [](const Values& v) { return v; });
  }

 private:
  bool interleaved_;
  std::optional<int64_t> width_;
  Value half_;
};

std::array<Value, 2> rotated(Value a, Value b, Value cos, Value sin) {
  return {a * cos - b * sin, b * cos + a * sin};
}

Tensor rope(Tensor x, Tensor cos, Tensor sin, bool interleaved, std::optional<int64_t> width) {
  const Rotation rotation(x, cos, sin, interleaved, width);
  Tensor y = output(x.shape(), x.dtype(), {.in_place = true});
  const std::vector<Tensor> pair = rotation.halves(x);
  row_map({pair[0], pair[1], cos, sin}, rotated).forward(rotation.halves(y));
  rotation.copy_rest(x, y);
  return y;
}

/// The rotation is linear, so `grad` can stand in for x, which then need not be kept.
void rope_backward(Tensor grad, Tensor cos, Tensor sin, bool interleaved,
                   std::optional<int64_t> width) {
  const Rotation rotation(grad, cos, sin, interleaved, width);
  const Tensor dx = output(grad.shape(), grad.dtype(), {.in_place = true});
  const std::vector<Tensor> pair = rotation.halves(grad), to = rotation.halves(dx);
  row_map({pair[0], pair[1], cos, sin}, rotated).backward(pair, {to[0], to[1], {}, {}});
  rotation.copy_rest(grad, dx);
}

/// The result over `scale`, in fp8, with no rounding in between: a map of the pairs, and of any
/// rest.
std::vector<RowMap> quantized_rope(const Rotation& rotation, const Tensor& x, const Tensor& cos,
                                   const Tensor& sin, const Tensor& scale, DType to) {
  require(to == e4m3 || to == e5m2, "to must be e4m3 or e5m2");
  require_shape(scale, {}, "scale must have no axes");
  const auto quantized = [=](Value v, Value step) { return cast(v * (1 / step), to, saturate); };
  const auto function = [=](Value a, Value b, Value c, Value s, Value step) {
    const auto [first, second] = rotated(a, b, c, s);
    return std::array{quantized(first, step), quantized(second, step)};
  };
  const std::vector<Tensor> pair = rotation.halves(x);
  std::vector<RowMap> maps{row_map({pair[0], pair[1], cos, sin, scale}, function)};
  if (rotation.rest(x)) maps.push_back(row_map({rotation.rest(x), scale}, quantized));
  return maps;
}

Tensor rope_fp8(Tensor x, Tensor cos, Tensor sin, Tensor scale, bool interleaved,
                std::optional<int64_t> width, DType to) {
  const Rotation rotation(x, cos, sin, interleaved, width);
  const std::vector<RowMap> maps = quantized_rope(rotation, x, cos, sin, scale, to);
  Tensor y = output(x.shape(), to);
  maps[0].forward(rotation.halves(y));
  if (width) maps[1].forward({*rotation.rest(y)});
  return y;
}

void rope_fp8_backward(Tensor grad, Tensor x, Tensor cos, Tensor sin, Tensor scale,
                       bool interleaved, std::optional<int64_t> width, DType to) {
  const Rotation rotation(x, cos, sin, interleaved, width);
  require_shape(grad, x.shape(), "grad and x must have one shape");
  const std::vector<RowMap> maps = quantized_rope(rotation, x, cos, sin, scale, to);
  const Tensor dx = output(x.shape(), x.dtype());
  const std::vector<Tensor> pair = rotation.halves(dx);
  maps[0].backward(rotation.halves(grad), {pair[0], pair[1], {}, {}, {}});
  if (width) maps[1].backward({*rotation.rest(grad)}, {*rotation.rest(dx), {}});
}

/// A table of cosines and one of sines. Each is made from three, for time, height and width, which
/// give a section of the columns each. They are small beside x, whose heads share them.
std::array<Tensor, 2> merged(const Tensor& cos, const Tensor& sin, int temporal, int height) {
  require_float(cos);
  require_float(sin);
  require(cos.rank() > 1 && cos.dim(0) == 3, "cos and sin must each stack three tables");
  require_shape(sin, cos.shape(), "cos and sin must have one shape");
  require(temporal >= 0 && height >= 0 && int64_t{temporal} + height <= cos.dim(-1),
          "the sections must fit in a table's last extent");
  const std::array<Value, 4> edges{0, temporal, int64_t{temporal} + height, cos.dim(-1)};
  const std::array tables{workspace(cos[0].shape(), cos.dtype()),
                          workspace(sin[0].shape(), sin.dtype())};
  const auto rows = [](const Tensor& table) { return table.merge_axes(0, table.rank() - 1); };
  const Shape tile{16, 64};
  launch({.grid = {cdiv(rows(cos[0]).dim(0), tile[0]), cdiv(cos.dim(-1), tile[1])}, .warps = 4},
         [&] {
           const auto joined = [&](const Tensor& three) {
             Values sections;
             for (int i = 0; i < 3; ++i)
               sections.push_back(
                   load(rows(three[i])
                            .slice(1, edges[i], edges[i + 1] - edges[i])
                            .window(tile, {block(0) * tile[0], block(1) * tile[1] - edges[i]})));
             return sections[0] + sections[1] + sections[2];
           };
           const Values found{joined(cos), joined(sin)};
           for (const int i : {0, 1})
             store(rows(tables[i]).tile(tile, {block(0), block(1)}), found[i]);
         });
  return tables;
}

Tensor mrope(Tensor x, Tensor cos, Tensor sin, int temporal, int height) {
  const auto [one_cos, one_sin] = merged(cos, sin, temporal, height);
  return rope(x, one_cos, one_sin, false, {});
}

void mrope_backward(Tensor grad, Tensor cos, Tensor sin, int temporal, int height) {
  const auto [one_cos, one_sin] = merged(cos, sin, temporal, height);
  rope_backward(grad, one_cos, one_sin, false, {});
}

}  // namespace

void add_rope_kernels(std::vector<Kernel>& library) {
  const ParameterName interleaved{"interleaved", false};
  library.push_back(define("rope", rope, {"x", "cos", "sin", interleaved, "width"}));
  library.push_back(define_backward(library.back(), rope_backward,
                                    {"grad", "cos", "sin", interleaved, "width"}, {"x"}));
  library.push_back(define("mrope", mrope, {"x", "cos", "sin", "temporal", "height"}));
  library.push_back(define_backward(library.back(), mrope_backward,
                                    {"grad", "cos", "sin", "temporal", "height"}, {"x"}));
  library.push_back(define("rope_fp8", rope_fp8,
                           {"x", "cos", "sin", "scale", interleaved, "width", {"to", e4m3}}));
  library.push_back(define_backward(
      library.back(), rope_fp8_backward,
      {"grad", "x", "cos", "sin", "scale", interleaved, "width", {"to", e4m3}}, {"x"}));
}

}  // namespace kiln::kernels
