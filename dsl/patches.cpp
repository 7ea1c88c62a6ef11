#include "dsl/patches.h"

#include "dsl/core/debug.h"
#include "dsl/core/math.h"
#include "dsl/core/shape.h"
#include "dsl/trace/view.h"

namespace kiln {

using namespace detail;

Value Slide::count(const Operand& extent) const {
  if (span < 1 || step < 1) refuse_at(extent.where, "a slide's span and step must be positive");
  return maximum(extent + (int64_t{before} + after - span + step), 0) / step;
}

Patches::Patches(const Tensor& x, const std::vector<Slide>& slides, int64_t rows,
                 const Operand& first)
    : x_(x), slides_(slides), indices_(slides.size() + 1) {
  Trace::in_launch(first.where, "Patches");
  if (slides.empty() || slides.size() > 3 || x.rank() != std::ssize(slides) + 2 ||
      !x.state().is_global() || x.state().is_indexed())
    reject("Patches needs a global [N, 1 to 3 axes, C] and a slide for each axis, not {} and {}",
           to_string(x), slides.size());
  if (rows < 1) reject("Patches needs at least one row");
  Value number = as_index(first, "Patches") + iota({rows, 1}, 0);
  for (int axis = x.rank() - 2; axis > 0; --axis) {
    const Slide& slide = slides[axis - 1];
    const Value count = maximum(slide.count(x.dim(axis)), 1), rest = number / count;
    indices_[axis] = (number - rest * count) * slide.step - slide.before;
    number = rest;
  }
  indices_[0] = number;
}

Tensor Patches::tile(const Values& offsets, int64_t channels, const Operand& first_channel) const {
  Trace::in_launch(first_channel.where, "a tile of patches");
  const int spatial = static_cast<int>(slides_.size());
  if (std::ssize(offsets) != spatial)
    reject("these patches need {} offsets, not {}", spatial, offsets.size());
  Values origin{0};
  for (auto [offset, slide] : llvm::zip(offsets, slides_))
    origin.push_back(clamp(as_index(offset, "an offset"), 0, slide.span - 1));
  origin.push_back(first_channel);

  TensorState view = x_.state();
  const auto own =
      llvm::map_to_vector(llvm::seq(x_.rank() - 1), [&](int mode) { return view.own_axis(mode); });
  const bool whole = llvm::all_of(llvm::seq(x_.rank() - 1), [&](int mode) {
    return view.axes[own[mode]].is_whole(view.extent(mode)) && !view.axes[own[mode]].inner;
  });
  view = make_view(view).window({channels}, origin).state();
  for (auto [axis, index] : llvm::zip(own, indices_)) view.axes[axis].index = index;
  for (int axis = 0; whole && axis < spatial; ++axis) {
    const Slide& s = slides_[axis];
    view.axes[own[axis + 1]].sweep = {spatial - 1 - axis, -s.before, s.after - s.span + 1, s.step,
                                      s.span};
  }
  view.replace_modes(0, 0, {Layout(indices_[0].dim(0), 0)});
  return make_view(view);
}

}  // namespace kiln
