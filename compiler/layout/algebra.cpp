// The primitives: coalescing, composition, complement and the inverses.

#include "compiler/layout/algebra.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "compiler/layout/explained.h"
#include "compiler/layout/modes.h"

namespace kiln {
namespace {

using namespace detail;
using Leaf = Layout::Leaf;
using Leaves = std::vector<Leaf>;

std::optional<bool> decided(const Int& condition) {
  return condition.is_constant() ? !condition.is(0) : condition.run_time()->decide();
}

/// The answer to a question that decides the shape of a result.
bool holds(const Int& condition) {
  const std::optional<bool> answer = decided(condition);
  if (!answer) throw LayoutError("the answer depends on values that only the device knows");
  return *answer;
}

Int either(const Int& a, const Int& b) {
  return a.is(1) || b.is(0) ? a : a.is(0) || b.is(1) ? b : greatest(a, b);
}
Int divides(const Int& divisor, const Int& x) { return is_equal(x % radix(divisor), 0); }

/// With `ask`, the call is asked about run-time strides; without, those never continue each other.
bool continues(const Leaf& first, const Leaf& second, bool ask) {
  if (first.stride.axis() != second.stride.axis()) return false;
  if (first.extent.is_constant() && first.stride.is_constant() && second.stride.is_constant())
    return __int128_t{first.extent.value()} * first.stride.value() == second.stride.value();
  return ask && first.stride.axis() == Int::no_axis &&
         decided(is_equal(first.extent * first.stride, second.stride)).value_or(false);
}

Leaves merged(const Leaves& leaves, bool ask = false) {
  Leaves result;
  for (const Leaf& leaf : leaves) {
    if (leaf.extent.is(1)) continue;
    if (!result.empty() && continues(result.back(), leaf, ask))
      result.back().extent = result.back().extent * leaf.extent;
    else
      result.push_back(leaf);
  }
  return result;
}

/// Composes leaves with one layout, whose last leaf runs on past its extent.
class Composer {
 public:
  /// Unless `checked`, it refuses whatever would need a check of the call.
  Composer(const Layout& a, bool checked) : checked_(checked), a_(a.leaves()) {
    if (a_.empty()) a_.emplace_back();
    if (a_.back().extent.is(1)) a_.back().extent = 2;
    a_ = merged(a_);
    reached_.resize(a_.size() - 1);
  }

  Layout after(const Layout& b) {
    Layout result = b.map([&](const Leaf& leaf) { return steps(leaf); });
    // Each leaf was composed alone, which is exact only if their sums never carry.
    for (size_t i = 0; i < reached_.size(); ++i) {
      const Int &extent = a_[i].extent, &reached = reached_[i];
      if (!reached.is_constant() || reached >= extent.divisor())
        need(is_less(reached, radix(extent)), [&] {
          return "the right side's modes add up past extent " + to_string(extent) +
                 ", so no layout is their composition";
        });
    }
    return result;
  }

 private:
  void need(const Int& condition, const std::function<std::string()>& cause) const {
    insist(checked_ || condition.is_constant() ? condition : Int(0), cause);
  }

  /// Takes `b.extent` steps of `b.stride` through the leaves.
  Layout steps(const Leaf& b) {
    if (b.stride.axis() != Int::no_axis) throw LayoutError("the right side gives coordinates");
    if (b.stride.is(0) || (checked_ && decided(is_equal(b.stride, 0)) == true))
      return {b.extent, 0};
    Leaves result;
    Int count = b.extent, step = b.stride;
    for (size_t i = 0; i < reached_.size(); ++i) {
      const Int extent = radix(a_[i].extent);
      const bool surely_fits = count.is_constant() && step.is_constant() && !extent.is_constant() &&
                               a_[i].extent.divisor() % (count * step) == 0;
      const Int fit = surely_fits ? count : divide_up(extent, radix(step));
      // A tile keeps a constant extent in the calls where it lies within this leaf.
      const bool inside_now =
          checked_ && count.is_constant() && decided(is_less(fit, count)) == false;
      const Int taken = inside_now ? count : fit.is(1) ? fit : least(fit, count);
      if (!surely_fits && !(count.is(1) && !result.empty())) {
        // A step that does not divide the extent is exact only while it stays inside this leaf.
        const Int inside =
            is_less(step, extent) * either(divides(step, extent), is_equal(taken, count));
        need(either(divides(extent, step), inside), [&] {
          return "stride " + to_string(step) + " and extent " + to_string(a_[i].extent) +
                 " do not divide each other";
        });
        need(divides(taken, count), [&] {
          return to_string(count) + " elements do not split into runs of " + to_string(taken);
        });
      }
      if (!taken.is(1) && !count.is(1)) {
        result.push_back({taken, step * a_[i].stride});
        reached_[i] = reached_[i] + (taken - 1) * step;
        count = count / radix(taken);
      }
      step = surely_fits ? Int(1) : divide_up(step, extent);
    }
    if (!count.is(1) || result.empty()) result.push_back({count, step * a_.back().stride});
    return Layout::from_leaves(result);
  }

  bool checked_;
  Leaves a_;
  std::vector<Int> reached_;  // In each leaf but the last, the furthest that the sum of steps goes.
};

bool is_constant(const Layout& layout) {
  return std::ranges::all_of(layout.leaves(), [](const Leaf& leaf) {
    return leaf.extent.is_constant() && leaf.stride.is_constant();
  });
}

/// `a` after `right_side(a)`. If known divisors do not settle that, the call is asked which of a's
/// leaves continue each other, and is checked for the rest.
Layout composed(const Layout& a, const std::function<Layout(const Layout&)>& right_side) {
  const Layout b = right_side(a);
  try {
    return Composer(a, false).after(b);
  } catch (const LayoutError&) {
    // Strides along axes stay apart whatever the call is, and their tensor has another way.
    if (a.axis_count() > 0 || (is_constant(a) && is_constant(b))) throw;
  }
  Leaves leaves = a.leaves();
  const auto is_one = [](const Leaf& leaf) { return decided(is_equal(leaf.extent, 1)) == true; };
  if (!leaves.empty())
    leaves.erase(std::remove_if(leaves.begin(), leaves.end() - 1, is_one), leaves.end() - 1);
  const bool ends_with_one = !leaves.empty() && leaves.back().extent.is(1);
  Leaves joined = merged(leaves, true);
  // Past its size, a layout runs on along its last leaf, however short that is.
  if (ends_with_one) joined.push_back(leaves.back());
  const Layout fewest = Layout::from_leaves(joined);
  return Composer(fewest, true).after(right_side(fewest));
}

/// A leaf, and how far the layout's integer coordinate moves for one step along it.
struct PlacedLeaf : Leaf {
  Int position;
};

/// The leaves that move, by rising stride.
std::vector<PlacedLeaf> leaves_by_stride(const Layout& layout) {
  if (layout.is_swizzled() || layout.axis_count() > 0)
    throw LayoutError("this needs a layout of plain offsets");
  Leaves leaves = layout.leaves();
  if (leaves.size() > 1)
    std::erase_if(leaves, [](const Leaf& l) { return decided(is_equal(l.extent, 1)) == true; });
  std::vector<PlacedLeaf> sorted;
  Int position = 1;
  for (const Leaf& leaf : merged(leaves, true)) {
    const auto is_larger = [&](const Leaf& l) { return holds(is_less(leaf.stride, l.stride)); };
    if (decided(is_equal(leaf.stride, 0)) != true)
      sorted.insert(std::ranges::find_if(sorted, is_larger), {leaf, position});
    position = position * leaf.extent;
  }
  return sorted;
}

}  // namespace

std::function<std::string()>& detail::operation_in_progress() {
  thread_local std::function<std::string()> describe = [] { return std::string(); };
  return describe;
}

void detail::insist(const Int& condition, const std::function<std::string()>& cause) {
  if (condition.is(0)) throw LayoutError(cause());
  if (!condition.is_constant()) condition.run_time()->require(operation_in_progress()() + cause());
}

Layout detail::compose(const Layout& a, const Layout& b) {
  return composed(a, [&](const Layout&) { return b; });
}

Layout detail::divide(const Layout& layout, const Layout& tile) {
  return composed(layout, [&](const Layout& whole) {
    return Layout::of({tile, complement_in(tile, coalesce(whole).shape())});
  });
}

Layout detail::complement_in(const Layout& layout, const IntTuple& size) {
  Leaves gaps;
  Int covered = 1;
  for (const PlacedLeaf& leaf : leaves_by_stride(layout)) {
    insist(1 - is_less(leaf.stride, covered), [&] {
      return to_string(layout) + " has no complement, as its modes overlap or interleave";
    });
    gaps.push_back({leaf.stride / radix(covered), covered});
    covered = leaf.stride * leaf.extent;
  }
  // Rounding up leaf by leaf keeps the result composable with a layout of this shape.
  Int copies = 1, divisor = radix(covered);
  const std::vector<Int> extents = size.leaves();
  for (const Int& extent : extents) {
    if (extent.is_constant() && extent < 1) throw LayoutError("the size must be positive");
    copies = copies * divide_up(extent, divisor);
    if (&extent != &extents.back()) divisor = divide_up(divisor, radix(extent));
  }
  gaps.push_back({copies, covered});
  return Layout::from_leaves(merged(gaps));
}

Layout detail::keeping_swizzle(const Layout& original, const Layout& result) {
  return original.is_swizzled() ? result.swizzled(original.swizzle(), original.offset()) : result;
}

Layout coalesce(const Layout& layout) {
  return keeping_swizzle(layout, Layout::from_leaves(merged(layout.leaves())));
}

Layout coalesce(const Layout& layout, const IntTuple& profile) {
  if (!profile.is_tuple()) return coalesce(layout);
  if (profile.rank() > layout.rank())
    throw LayoutError("coalesce: the profile " + to_string(profile) + " has more modes than " +
                      to_string(layout));
  std::vector<Layout> modes = layout.plain().modes();
  for (int i = 0; i < profile.rank(); ++i) modes[i] = coalesce(modes[i], profile[i]);
  return keeping_swizzle(layout, Layout::of(modes));
}

Layout filter(const Layout& layout) {
  Leaves leaves = layout.leaves();
  std::erase_if(leaves, [](const Leaf& leaf) {
    return leaf.stride.axis() == Int::no_axis && decided(is_equal(leaf.stride, 0)) == true;
  });
  return keeping_swizzle(layout, Layout::from_leaves(merged(leaves)));
}

Layout complement(const Layout& layout, const IntTuple& size) {
  return explained("complement", [&] { return complement_in(layout, size); }, layout, size);
}

Layout complement(const Layout& layout) { return complement(layout, layout.span()); }

Layout right_inverse(const Layout& layout) {
  const auto compute = [&] {
    Leaves inverse;
    Int reached = 1;
    for (const PlacedLeaf& leaf : leaves_by_stride(layout)) {
      if (!holds(is_equal(leaf.stride, reached))) continue;
      inverse.push_back({leaf.extent, leaf.position});
      reached = reached * leaf.extent;
    }
    return Layout::from_leaves(merged(inverse));
  };
  return explained("right_inverse", compute, layout);
}

Layout left_inverse(const Layout& layout) {
  const auto compute = [&]() -> Layout {
    Leaves inverse;
    PlacedLeaf previous{{.extent = 1, .stride = 1}, 0};
    for (const PlacedLeaf& leaf : leaves_by_stride(layout)) {
      insist(divides(previous.stride, leaf.stride), [&] {
        return "stride " + to_string(previous.stride) + " does not divide stride " +
               to_string(leaf.stride);
      });
      inverse.push_back({leaf.stride / radix(previous.stride), previous.position});
      previous = leaf;
    }
    if (inverse.empty()) return {layout.shape().product(), 0};
    inverse.push_back({previous.extent, previous.position});
    return Layout::from_leaves(merged(inverse));
  };
  return explained("left_inverse", compute, layout);
}

Layout upcast(const Layout& layout, int64_t factor) {
  const auto scaled = [&](const Leaf& leaf) -> Layout {
    const Int stride = leaf.stride;
    if (stride.is(0)) return {leaf.extent, 0};
    const bool packs = stride.is_constant() && stride < factor;
    const Int per_element = packs ? factor / stride : Int(1);
    insist(packs ? divides(stride, factor) : divides(factor, stride),
           [&] { return "stride " + to_string(stride) + " does not suit the wider elements"; });
    if (leaf.extent.is_constant() && leaf.extent < per_element) return {1, 1};
    insist(divides(per_element, leaf.extent),
           [&] { return "extent " + to_string(leaf.extent) + " ends within a wider element"; });
    return {leaf.extent / per_element, packs ? Int(1) : stride / factor};
  };
  const auto compute = [&] {
    if (factor < 1) throw LayoutError("the factor must be positive");
    Layout result = layout.plain().map(scaled);
    if (!layout.is_swizzled()) return result;
    const Swizzle old = layout.swizzle();
    const int bits = std::countr_zero<uint64_t>(factor);
    insist(divides(factor, layout.offset()) * (factor >> bits == 1 && bits <= old.base()),
           [] { return "the swizzle would split the wider elements"; });
    return result.swizzled({old.bits(), old.base() - bits, old.shift()}, layout.offset() / factor);
  };
  return explained("upcast", compute, layout, Int(factor));
}

Layout downcast(const Layout& layout, int64_t factor) {
  const auto compute = [&] {
    if (factor < 1 || (layout.is_swizzled() && !std::has_single_bit<uint64_t>(factor)))
      throw LayoutError("the factor must be positive, and with a swizzle a power of two");
    bool widened = false;
    Layout result = layout.plain().map([&](const Leaf& leaf) -> Layout {
      if (leaf.stride.is(1) && !std::exchange(widened, true)) return {leaf.extent * factor, 1};
      return {leaf.extent, leaf.stride * factor};
    });
    if (!widened && factor > 1) throw LayoutError("no mode has stride 1");
    if (!layout.is_swizzled()) return result;
    const Swizzle old = layout.swizzle();
    return result.swizzled(
        {old.bits(), old.base() + std::countr_zero<uint64_t>(factor), old.shift()},
        layout.offset() * factor);
  };
  return explained("downcast", compute, layout, Int(factor));
}

Layout by_argument::append(const Layout& x, const Layout& mode) {
  std::vector<Layout> modes = x.plain().modes();
  modes.push_back(mode);
  return detail::keeping_swizzle(x, Layout::of(modes));
}

Layout by_argument::prepend(const Layout& x, const Layout& mode) {
  std::vector<Layout> modes = x.plain().modes();
  modes.insert(modes.begin(), mode);
  return detail::keeping_swizzle(x, Layout::of(modes));
}

}  // namespace kiln
