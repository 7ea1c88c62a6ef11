#pragma once

#include "../../compiler/layout/layout.h"
#include "value.h"

// Control flow that happens on the GPU. Each construct is a C++ range whose body is traced once:
//
//   for (Value k : range(n)) ...
//   for (auto _ : when(k == 0)) ...
//
// C++'s own `break` and `return` cannot leave one; `leave_if` can.
namespace kiln {

namespace detail {

/// A traced region, open from `begin` until its iterator reaches the end.
class KILN_API TracedRegion {
 public:
  enum class Kind : uint8_t { range, loop, when, otherwise };

  TracedRegion(Kind kind, Values operands, Location where);
  TracedRegion(const TracedRegion&) = delete;
  TracedRegion& operator=(const TracedRegion&) = delete;
  ~TracedRegion();

  void open();
  void finish_body();
  bool is_open() const { return scope_ >= 0; }
  Value index() const;

 private:
  Kind kind_;
  Values operands_;
  Location where_;
  bool opened_ = false;
  int scope_ = -1;
  size_t first_fingerprint_ = 0;
};

}  // namespace detail

/// A traced region whose body receives `item(index)`.
template <class Item>
class TracedRange {
 public:
  struct End {};
  struct Iterator {
    TracedRange* range;
    auto operator*() const { return range->item_(range->region_.index()); }
    void operator++() { range->region_.finish_body(); }
    bool operator!=(End) const { return range->region_.is_open(); }
  };

  TracedRange(detail::TracedRegion::Kind kind, Values operands, Item item, Location where)
      : region_(kind, std::move(operands), where), item_(std::move(item)) {}

  Iterator begin() {
    region_.open();
    return {this};
  }
  End end() { return {}; }

 private:
  detail::TracedRegion region_;
  Item item_;
};

/// A range that gives `item(i)` for each i: the way to write a tile scheduler.
template <class Item>
TracedRange<Item> mapped_range(const Operand& begin, const Operand& end, const Operand& step,
                               Item item) {
  return {detail::TracedRegion::Kind::range, {begin, end, step}, std::move(item), end.where};
}

/// As Python's. The step may be negative or a run-time value; a step of 0 makes no iteration.
inline auto range(const Operand& begin, const Operand& end, const Operand& step = 1) {
  return mapped_range(begin, end, step, [](const Value& index) { return index; });
}
inline auto range(const Operand& end) { return range(0, end); }

namespace detail {
inline auto region(TracedRegion::Kind kind, Values operands, Location where) {
  auto nothing = [](const Value&) { return Nothing{}; };
  return TracedRange<decltype(nothing)>(kind, std::move(operands), nothing, where);
}
}  // namespace detail

inline auto when(const Operand& condition) {
  return detail::region(detail::TracedRegion::Kind::when, {condition}, condition.where);
}
/// The else branch of the last `when` in this region.
inline auto otherwise(Location where = Location::current()) {
  return detail::region(detail::TracedRegion::Kind::otherwise, {}, where);
}
/// Repeats until a `leave_if`: a while loop.
inline auto loop(Location where = Location::current()) {
  return detail::region(detail::TracedRegion::Kind::loop, {}, where);
}
/// Leaves the innermost `range` or `loop` at once, if the scalar `condition` holds.
KILN_API void leave_if(const Operand& condition);

}  // namespace kiln
