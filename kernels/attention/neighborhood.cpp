// Neighbourhood attention, as NATTEN's. Tokens lie on a grid of up to three axes, and each sees a
// window around itself, which near an edge moves inward and keeps its size.

#include "dsl/launch_early.h"
#include "kernels/attention/block_lists.h"
#include "kernels/common.h"
#include "kernels/families.h"

namespace kiln::kernels {
namespace {

using Number = std::optional<int64_t>;
using Optional = std::optional<Tensor>;
constexpr int64_t side = detail::BlockLists::side;

struct Axis {
  Number extent;  ///< The outermost has none, and takes what a sequence's length leaves.
  int64_t stride, window, dilation;

  Value extent_in(const Value& length) const { return extent ? Value(*extent) : length / stride; }
  Value place_of(const Value& token) const {
    return extent ? token / stride % *extent : token / stride;
  }
  int64_t span() const { return (window - 1) * dilation; }
  Value holds_window(const Value& length) const {
    return cast(extent_in(length), i64) >= window * dilation;
  }
  /// The first place that a token sees. With dilation, the places of each remainder keep apart.
  Value first_seen(const Value& token, const Value& length) const {
    const Value place = place_of(token), remainder = place % dilation;
    const Value count = (extent_in(length) - remainder + dilation - 1) / dilation;
    return remainder + clamp(place / dilation - window / 2, 0, count - window) * dilation;
  }
};

using Axes = std::vector<Axis>;

Axes axes_for(int64_t window, Number width, Number height, Number window_h, Number window_d,
              int64_t dilation) {
  require(width || !height, "a height needs a width");
  require((width || !window_h) && (height || !window_d), "there is a window for a missing axis");
  const std::array extents{width, height, Number()};
  const std::array windows{window, window_h.value_or(window), window_d.value_or(window)};
  for (const int64_t number :
       {width.value_or(1), height.value_or(1), dilation, windows[0], windows[1], windows[2]})
    require(number >= 1 && number <= 1 << 24,
            "extents, windows and dilation must be from 1 to 2^24");
  Axes axes{{width, 1, window, dilation}};
  for (size_t i = 1; const Number inner = axes.back().extent; ++i)
    axes.push_back({extents[i], axes.back().stride * *inner, windows[i], dilation});
  return axes;
}

Value sees(const Axes& axes, const ScorePlace& at, const Value& length) {
  Value all = true;
  for (const Axis& axis : axes) {
    const Value first = axis.first_seen(at.query, length), place = axis.place_of(at.key);
    all = all && cast(place - first, u32) <= axis.span();
    if (axis.dilation > 1) all = all && place % axis.dilation == first % axis.dilation;
  }
  return all;
}

/// Marks each block whose keys, on every axis, reach into the range that its queries see.
Tensor find_blocks(const Axes& axes, const Value& tokens) {
  constexpr int64_t width = 16;
  const Tensor blocks = workspace({1, 1, cdiv(tokens, side), cdiv(tokens, side)}, i32);
  launch_early({.grid = {cdiv(blocks.dim(3), width), blocks.dim(2)}}, [&] {
    const Value query = minimum(block(1) * side + arange(side), tokens - 1);
    const Value column = block() * width + iota({width, 1}, 0);
    const Value key = minimum(column * side + iota({1, side}, 1), tokens - 1);
    Value is_near = true;
    for (const Axis& axis : axes) {
      const Value first = axis.first_seen(query, tokens), place = axis.place_of(key);
      is_near = is_near && place >= min(first) && place <= max(first) + axis.span();
    }
    store(blocks.tile({width}, {0, 0, block(1), block()}), 2 * cast(any(is_near, 1), i32));
  });
  return blocks;
}

/// Only the device knows the longest packed sequence, so blocks for each would have to span all
/// tokens. The outermost axis bounds the keys instead.
AttentionOptions for_packed(const Axes& axes, const Tensor& starts, std::optional<double> scale) {
  require(starts.rank() == 1 && is_integer(starts.dtype()), "starts must be a list of integers");
  const Axis outer = axes.back();
  const auto length_of = [=](const Value& sequence) {
    return cast(gather(starts, {sequence + 1}) - gather(starts, {sequence}), index_type());
  };
  launch_early({.grid = cdiv(starts.dim(0), side)}, [&] {
    const Value sequence = block() * side + arange(side), length = length_of(sequence);
    check(sequence + 1 >= starts.dim(0) || length <= 0 ||
              (length % outer.stride == 0 && outer.holds_window(length)),
          "sequence {} has {} tokens, which do not fill a grid that holds the window",
          {sequence, length});
  });
  const auto score = [=](const Value& scores, const ScorePlace& at) {
    return where(sees(axes, at, length_of(at.sequence)), scores, -infinity);
  };
  // Unlike `first_seen`, these bounds never fall from one remainder to the next.
  const auto keys = [=](const ScorePlace& at) {
    const Value extent = outer.extent_in(length_of(at.sequence));
    const Value unmoved = outer.place_of(at.query) - outer.window / 2 * outer.dilation;
    const Value first = minimum(unmoved, extent - outer.window * outer.dilation);
    const Value last = maximum(unmoved, outer.dilation - 1) + outer.span();
    return KeyRange{maximum(first, 0) * outer.stride, minimum(last + 1, extent) * outer.stride};
  };
  return {.scale = scale, .score = score, .keys = keys, .query_starts = starts};
}

AttentionOptions options_for(const Tensor& q, const Tensor& k, const Axes& axes,
                             std::optional<double> scale, const Optional& starts) {
  require(q.rank() == (starts ? 3 : 4) && k.rank() == q.rank(),
          "q, k and v must be [batch, heads, length, size], or if packed, [tokens, heads, size]");
  const Value length = q.dim(starts ? 0 : 2);
  require(length == k.dim(starts ? 0 : 2), "q and k must have one length");
  require(length % axes.back().stride == 0, "the length must be a multiple of width times height");
  for (const Axis& axis : axes)
    require(axis.holds_window(length),
            "each axis must be as long as its window times the dilation");
  if (starts) return for_packed(axes, *starts, scale);
  return {.scale = scale, .blocks = find_blocks(axes, length), .mask = [=](const ScorePlace& at) {
            return sees(axes, at, length);
          }};
}

void forward(Tensor q, Tensor k, Tensor v, int64_t window, Number width, Number height,
             Number window_h, Number window_d, int64_t dilation, std::optional<double> scale,
             Optional starts) {
  const Axes axes = axes_for(window, width, height, window_h, window_d, dilation);
  attention(q, k, v, options_for(q, k, axes, scale, starts), true);
}

void backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, int64_t window,
              Number width, Number height, Number window_h, Number window_d, int64_t dilation,
              std::optional<double> scale, Optional starts) {
  const Axes axes = axes_for(window, width, height, window_h, window_d, dilation);
  attention_backward(grad, q, k, v, out, lse, options_for(q, k, axes, scale, starts), true);
}

}  // namespace

void add_neighborhood_kernels(std::vector<Kernel>& library) {
  const ParameterName window{"window", 7}, dilation{"dilation", 1};
  library.push_back(define("neighborhood_attention", forward,
                           {"q", "k", "v", window, "width", "height", "window_h", "window_d",
                            dilation, "scale", "starts"}));
  library.push_back(define_backward(library.back(), backward,
                                    {"grad", "q", "k", "v", "result", "lse", window, "width",
                                     "height", "window_h", "window_d", dilation, "scale", "starts"},
                                    {"q", "k", "v"}));
}

}  // namespace kiln::kernels
