#include "compiler/analysis/aliasing.h"

#include "compiler/analysis/data_flow.h"
#include "compiler/analysis/linear.h"

namespace kiln::ir {

/// Bounds on an integer as it would be if nothing wrapped around, in terms of the host's values.
struct Interval {
  bool known = false;
  Linear low, high;

  bool is_within(int64_t least, int64_t most) const {
    return known && low.bounds().first >= least && high.bounds().second <= most;
  }
  bool operator==(const Interval&) const = default;
};

static Interval joined(const Interval& a, const Interval& b) { return a == b ? a : Interval{}; }

namespace {

Value unwidened(Value value) {
  auto widen = value.getDefiningOp<arith::ExtSIOp>();
  return widen ? widen.getIn() : value;
}

bool is_argument(Value value, Field field) {
  auto argument = value.getDefiningOp<ArgumentOp>();
  return argument && argument.getField() == field;
}

/// A slice that the host places moves its tensor's address. This finds the argument's own address
/// again, and how far each axis has moved, by its stride; null is the key of stride 1.
Value undo_slices(Value address, int bytes, const Linearizer& forms,
                  DenseMap<Value, Linear>& shifts) {
  Value argument;
  const Linear form = forms.of(address);
  if (form.constant % bytes != 0) return {};
  shifts[{}].constant = form.constant / bytes;
  for (auto [term, factor] : form.terms) {
    if (is_argument(term, Field::address) && factor == 1 && !std::exchange(argument, term))
      continue;
    if (factor % bytes != 0) return {};
    auto times = term.getDefiningOp<arith::MulIOp>();
    const Value stride = unwidened(times ? times.getRhs() : term);
    if (!is_argument(stride, Field::stride))
      shifts[{}].add(forms.of(term), factor / bytes);
    else
      shifts[stride].add(times ? forms.of(times.getLhs()) : Linear{1}, factor / bytes);
  }
  return argument;
}

Interval between(const Linear& low, const Linear& high) {
  return {low.is_modest() && high.is_modest(), low, high};
}

class Intervals {
 public:
  explicit Intervals(ProgramOp program)
      : forms(program), solved_(program, std::bind_front(&Intervals::derive, this)) {}

  Interval of(Value value) const { return completed(value, solved_.of(value)); }

  Linearizer forms;

 private:
  /// The host's values stand for themselves. Others have at least numbers for bounds.
  Interval completed(Value value, const Interval& found) const {
    if (is_host_value(value)) return between(forms.of(value), forms.of(value));
    if (found.known) return found;
    const IntegerFacts facts = facts_of(value);
    return between({facts.low}, {facts.high});
  }

  Interval derive(Value value, DataFlow<Interval>::Lookup lookup) const {
    Operation* op = owner_of(value);
    if (!value.getType().isInteger() || bytes_of(value.getType()) < 4 ||
        isa<ProgramOp>(op->getParentOp()))
      return {};
    const auto operand = [&](int i) {
      return completed(op->getOperand(i), lookup(op->getOperand(i)));
    };
    const auto counter = [](const Interval& begin, const Interval& end) {
      return begin.is_within(INT32_MIN, INT32_MAX) && end.is_within(INT32_MIN, INT32_MAX)
                 ? between(begin.low, end.high - Linear{1})
                 : Interval{};
    };
    if (scf::ForOp loop = scf::getForInductionVarOwner(value);
        loop && value == loop.getInductionVar())
      return counter(operand(0), operand(1));
    if (const int axis = isa<IdOp>(op) ? grid_axis_of(cast<IdOp>(op)) : -1; axis >= 0)
      return counter(between({}, {}),
                     completed(op->getParentOfType<LaunchOp>().getGrid()[axis], {}));
    const std::optional<int64_t> by = constant_factor(op);
    if (!by && !isa<AssumeOp, arith::ExtSIOp, arith::AddIOp, arith::SubIOp>(op)) return {};
    Interval a = operand(0);
    if (op->getNumOperands() == 1)
      return bytes_of(op->getOperand(0).getType()) >= 4 && a.is_within(INT32_MIN, INT32_MAX)
                 ? a
                 : Interval{};
    const Interval b = operand(1);
    if (!a.known || !b.known) return {};
    if (isa<arith::AddIOp>(op)) return between(a.low.add(b.low), a.high.add(b.high));
    if (isa<arith::SubIOp>(op)) return between(a.low - b.high, a.high - b.low);
    if (*by < 0) std::swap(a.low, a.high);
    return between(Linear().add(a.low, *by), Linear().add(a.high, *by));
  }

  DataFlow<Interval> solved_;
};

/// The part of an argument that a window can reach.
class Footprint {
 public:
  Footprint(const Access& access, const Intervals& ranges);

  bool is_apart_from(const Footprint& other) const;

 private:
  struct Axis {
    Value stride;
    SmallVector<Linear, 2> begins, ends;  ///< Each is a bound by itself.
  };

  Value argument_;  // Its address; null if nothing is known.
  std::vector<Axis> axes_;
};

Footprint::Footprint(const Access& access, const Intervals& ranges) {
  GlobalOp tensor = access.global;
  WindowOp window = access.window;
  if (window.getEnd().empty() || !is_host_value(tensor.getAddress())) return;
  DenseMap<Value, Linear> shifts;
  const Value argument = undo_slices(tensor.getAddress(), access.bytes, ranges.forms, shifts);
  for (auto [axis, stride] : llvm::enumerate(tensor.getStrides())) {
    // Other strides come from reshaping or broadcasting, where two places may be one element.
    const bool is_unit = constant_of(stride) == 1;
    const Value key = is_unit ? Value() : stride;
    if ((!is_unit && !is_argument(stride, Field::stride)) ||
        llvm::any_of(axes_, [&](const Axis& earlier) { return earlier.stride == key; }))
      return;
    Axis& own = axes_.emplace_back(Axis{key});
    const Linear shift = shifts.lookup(key);
    shifts.erase(key);
    own.begins.push_back(shift);
    const Value extent = tensor.getExtents()[axis];
    if (Interval size = ranges.of(extent);
        is_host_value(extent) && size.is_within(INT32_MIN, INT32_MAX))
      own.ends.push_back(size.high.add(shift));
    // A coordinate that wraps to a negative number is outside the tensor, and so does no harm.
    Interval origin = ranges.of(access.origin[axis]);
    const int64_t past = access.extent_along(axis);
    if (access.index_on(axis) || !origin.is_within(INT32_MIN, UINT32_MAX - past)) continue;
    own.begins.push_back(origin.low.add(shift));
    own.ends.push_back(origin.high.add(shift).add({past}));
  }
  // A shift along an axis that the view has dropped would be mistaken for one along another.
  if (llvm::all_of(shifts, [](const auto& left) { return left.second == Linear(); }))
    argument_ = argument;
}

bool Footprint::is_apart_from(const Footprint& other) const {
  const auto precedes = [](const Axis& a, const Axis& b) {
    return llvm::any_of(a.ends, [&](const Linear& end) {
      return llvm::any_of(b.begins,
                          [&](const Linear& begin) { return (begin - end).bounds().first >= 0; });
    });
  };
  if (!argument_ || argument_ != other.argument_ ||
      !std::ranges::equal(axes_, other.axes_, {}, &Axis::stride, &Axis::stride))
    return false;
  return llvm::any_of(llvm::zip(axes_, other.axes_), [&](const auto& pair) {
    const auto& [a, b] = pair;
    return precedes(a, b) || precedes(b, a);
  });
}

}  // namespace

llvm::IntEqClasses part_by_range(LaunchOp launch, ArrayRef<Access> accesses) {
  const Intervals ranges(launch->getParentOfType<ProgramOp>());
  llvm::IntEqClasses parts(accesses.size());
  std::vector<Footprint> footprints;
  for (auto [i, access] : llvm::enumerate(accesses)) {
    footprints.emplace_back(access, ranges);
    for (size_t j = 0; j < i; ++j)
      if (!footprints[i].is_apart_from(footprints[j])) parts.join(i, j);
  }
  parts.compress();
  return parts;
}

}  // namespace kiln::ir
