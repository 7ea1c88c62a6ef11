#include "compiler/analysis/aliasing.h"

namespace kiln::ir {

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

/// The least or greatest value of `form` anywhere in the launch, in terms of the host's values.
std::optional<Linear> extreme_of(Linear form, bool greatest, const Linearizer& forms) {
  const auto is_devices = [](const auto& term) { return !is_host_value(term.first); };
  for (auto* term = llvm::find_if(form.terms, is_devices); term != form.terms.end();
       term = llvm::find_if(form.terms, is_devices)) {
    const auto [value, factor] = *term;
    const bool upper = greatest == (factor > 0);
    const IntegerFacts facts = facts_of(value);
    Linear bound{upper ? facts.high : facts.low};
    auto loop = dyn_cast<scf::ForOp>(Value(value).getParentBlock()->getParentOp());
    auto id = value.getDefiningOp<IdOp>();
    Value end;
    if (loop && value == loop.getInductionVar()) end = loop.getUpperBound();
    if (id && id.getId() >= Id::block_x && id.getId() <= Id::block_z)
      end = id->getParentOfType<LaunchOp>()
                .getGrid()[static_cast<int>(id.getId()) - static_cast<int>(Id::block_x)];
    if (upper && end && is_host_value(end) && host_facts_of(end).fits(end.getType())) {
      const Linear limit = forms.of(end);
      if (const auto [low, high] = limit.bounds(); low >= INT32_MIN && high <= INT32_MAX)
        bound = limit - Linear{1};
    }
    if (!llvm::isInt<32>(bound.constant) || !llvm::isInt<24>(factor)) return std::nullopt;
    form.terms.erase(value);
    form.add(bound, factor);
  }
  return form;
}

}  // namespace

Footprint::Footprint(const Access& access, const Linearizer& forms) {
  GlobalOp tensor = access.global;
  WindowOp window = access.window;
  if (window.getEnd().empty() || !is_host_value(tensor.getAddress())) return;
  DenseMap<Value, Linear> shifts;
  const Value argument = undo_slices(tensor.getAddress(), access.bytes, forms, shifts);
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
    const auto add = [&](Value value, int64_t past, bool is_end) {
      Linear form = forms.of(value);
      // A coordinate that wraps to a negative number is outside the tensor, and so does no harm.
      const auto [low, high] = form.bounds();
      if (low < INT32_MIN || high + past > (past > 0 ? UINT32_MAX : INT32_MAX)) return;
      if (std::optional<Linear> bound = extreme_of(form.add({is_end ? past : 0}), is_end, forms))
        (is_end ? own.ends : own.begins).push_back(bound->add(shift));
    };
    own.begins.push_back(shift);
    if (is_host_value(tensor.getExtents()[axis])) add(tensor.getExtents()[axis], 0, true);
    if (access.index_on(axis)) continue;
    const int along = access.axis_along(axis);
    for (const bool is_end : {false, true})
      add(access.origin[axis], along < 0 ? 1 : access.shape[along], is_end);
  }
  // A shift along an axis that the view has dropped would be mistaken for one along another.
  if (llvm::all_of(shifts, [](const auto& left) {
        return left.second.terms.empty() && left.second.constant == 0;
      }))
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

}  // namespace kiln::ir
