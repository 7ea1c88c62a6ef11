// Neighbourhood attention, as NATTEN's. Tokens lie on a grid of up to three axes, and each sees a
// window around itself, which near an edge moves inward and keeps its size.

#include "dsl/launch_early.h"
#include "kernels/attention/block_lists.h"
#include "kernels/common.h"
#include "kernels/families.h"

namespace kiln::kernels {
namespace {

using Number = std::optional<int64_t>;
constexpr int64_t side = detail::BlockLists::side;

struct Axis {
  Value extent;
  int64_t stride, window, dilation;

  Value place_of(const Value& token) const { return token / stride % extent; }
  int64_t span() const { return (window - 1) * dilation; }
  /// The first place that a token sees. With dilation, the places of each remainder keep apart.
  Value first_seen(const Value& token) const {
    const Value place = place_of(token), remainder = place % dilation;
    const Value count = (extent - remainder + dilation - 1) / dilation;
    return remainder + clamp(place / dilation - window / 2, 0, count - window) * dilation;
  }
};

/// Marks each block whose keys, on every axis, reach into the range that its queries see.
Tensor find_blocks(const std::vector<Axis>& axes, const Value& tokens) {
  constexpr int64_t width = 16;
  const Tensor blocks = workspace({1, 1, cdiv(tokens, side), cdiv(tokens, side)}, i32);
  launch_early({.grid = {cdiv(blocks.dim(3), width), blocks.dim(2)}}, [&] {
    const Value query = minimum(block(1) * side + arange(side), tokens - 1);
    const Value column = block() * width + iota({width, 1}, 0);
    const Value key = minimum(column * side + iota({1, side}, 1), tokens - 1);
    Value is_near = true;
    for (const Axis& axis : axes) {
      const Value first = axis.first_seen(query), place = axis.place_of(key);
      is_near = is_near && place >= min(first) && place <= max(first) + axis.span();
    }
    store(blocks.tile({width}, {0, 0, block(1), block()}), 2 * cast(any(is_near, 1), i32));
  });
  return blocks;
}

AttentionOptions options_for(const Tensor& q, const Tensor& k, int64_t window, Number width,
                             Number height, Number window_h, Number window_d, int64_t dilation,
                             std::optional<double> scale) {
  require(q.rank() == 4 && k.rank() == 4, "q, k and v must be [batch, heads, length, size]");
  require(q.dim(2) == k.dim(2), "q and k must have one length");
  require(width || !height, "a height needs a width");
  require((width || !window_h) && (height || !window_d), "there is a window for a missing axis");
  const std::array extents{width, height, Number()};
  const std::array windows{window, window_h.value_or(window), window_d.value_or(window)};
  for (const int64_t number :
       {width.value_or(1), height.value_or(1), dilation, windows[0], windows[1], windows[2]})
    require(number >= 1 && number <= 1 << 24,
            "extents, windows and dilation must be from 1 to 2^24");
  std::vector<Axis> axes;
  for (int64_t stride = 1, i = 0;; stride *= extents[i++].value_or(1)) {
    require(q.dim(2) % stride == 0, "the length must be a multiple of width times height");
    axes.push_back(
        {extents[i] ? Value(*extents[i]) : q.dim(2) / stride, stride, windows[i], dilation});
    require(cast(axes.back().extent, i64) >= windows[i] * dilation,
            "each axis must be as long as its window times the dilation");
    if (!extents[i]) break;
  }
  const auto sees = [axes](const ScorePlace& at) {
    Value all = true;
    for (const Axis& axis : axes) {
      const Value first = axis.first_seen(at.query), place = axis.place_of(at.key);
      all = all && cast(place - first, u32) <= axis.span();
      if (axis.dilation > 1) all = all && place % axis.dilation == first % axis.dilation;
    }
    return all;
  };
  return {.scale = scale, .blocks = find_blocks(axes, q.dim(2)), .mask = sees};
}

void forward(Tensor q, Tensor k, Tensor v, int64_t window, Number width, Number height,
             Number window_h, Number window_d, int64_t dilation, std::optional<double> scale) {
  attention(q, k, v, options_for(q, k, window, width, height, window_h, window_d, dilation, scale),
            true);
}

void backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, int64_t window,
              Number width, Number height, Number window_h, Number window_d, int64_t dilation,
              std::optional<double> scale) {
  attention_backward(grad, q, k, v, out, lse,
                     options_for(q, k, window, width, height, window_h, window_d, dilation, scale),
                     true);
}

}  // namespace

void add_neighborhood_kernels(std::vector<Kernel>& library) {
  const ParameterName window{"window", 7}, dilation{"dilation", 1};
  library.push_back(define(
      "neighborhood_attention", forward,
      {"q", "k", "v", window, "width", "height", "window_h", "window_d", dilation, "scale"}));
  library.push_back(define_backward(library.back(), backward,
                                    {"grad", "q", "k", "v", "result", "lse", window, "width",
                                     "height", "window_h", "window_d", dilation, "scale"},
                                    {"q", "k", "v"}));
}

}  // namespace kiln::kernels
