#include "tests/dsl/random_program.h"

#include <algorithm>
#include <numeric>

namespace kiln::test {

namespace {

void trace_all(const std::vector<Step>& steps, Traced& traced) {
  for (const Step& step : steps) step.trace(traced);
}

bool run_all(const std::vector<Step>& steps, Hosted& host) {
  return std::ranges::all_of(steps, [&](const Step& step) { return step.run(host); });
}

std::string name(int id) { return "%" + std::to_string(id); }

}  // namespace

RandomProgram::RandomProgram(uint64_t seed) : engine_(seed) {
  target = chance(70) ? "sm_90a" : one_of<std::string>({"sm_80", "sm_80", "sm_100a", "sm_120a"});
  warps = one_of<int>({1, 2, 3, 4, 4, 4, 5, 6, 8, 12});
  for (int rank : {1, 2, 2, 3}) {
    Shape shape = any_shape(rank);
    for (int64_t& extent : shape) extent *= between(1, 2);
    if (chance(2)) shape[between(0, rank - 1)] = 0;
    add_tensor(any_dtype(), shape);
  }
  for (const DType dtype : {i32, i32, one_of<DType>({i8, u8, i16, u16, u32, i64})})
    scalars.push_back(
        {dtype, {}, {wrap(dtype, static_cast<int64_t>(engine_()) >> between(0, 62))}});
  program_ = region(static_cast<int>(between(3, 9)));
  tensors.push_back({i64, {logged_ + 1}, Numbers(logged_ + 1, -77)});
  placements.push_back({{1}, 0, logged_ + 1});
}

void RandomProgram::trace(const std::vector<Tensor>& arguments,
                          const Values& scalar_arguments) const {
  launch({.warps = warps}, [&] {
    Traced traced{.tensors = arguments, .scalars = scalar_arguments};
    trace_all(program_, traced);
  });
}

std::vector<HostTile> RandomProgram::run() const {
  Hosted host{.tensors = tensors};
  run_all(program_, host);
  return host.tensors;
}

int64_t RandomProgram::between(int64_t low, int64_t high) {
  return low + static_cast<int64_t>(engine_() % (high - low + 1));
}

DType RandomProgram::any_dtype() {
  return one_of<DType>(
      {boolean, i8, u8, i16, u16, i32, i32, u32, i64, u64, f16, bf16, f32, f32, f64});
}

Shape RandomProgram::any_shape(int rank) {
  const bool round = chance(45);
  Shape shape(rank);
  do {
    for (int64_t& extent : shape)
      extent = round        ? int64_t{1} << between(0, rank == 1 ? 11 : 7)
               : chance(70) ? between(1, 12)
                            : between(13, rank == 1 ? 700 : 100);
  } while (count_of(shape) > std::min<int64_t>(most_elements, 400 * warps));
  return shape;
}

Shape RandomProgram::thinned(Shape shape) {
  for (int64_t& extent : shape)
    if (chance(30)) extent = 1;
  if (chance(20)) shape.erase(shape.begin(), shape.begin() + between(0, std::ssize(shape)));
  return shape;
}

int RandomProgram::add_tensor(DType dtype, const Shape& shape, bool dense) {
  const int64_t most = is_float(dtype) ? memory_bound : 100;
  tensors.push_back(HostTile::make(dtype, shape, [&](const Index&) {
    return dtype == boolean ? between(0, 1) : between(-most, most);
  }));
  Index order(shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  if (!dense && chance(30)) std::swap(order.front(), order.back());
  Placement& place =
      placements.emplace_back(Placement{Index(shape.size()), dense || chance(70) ? 16 : 17});
  int64_t span = dense || chance(85) ? 1 : 2;
  for (const int64_t axis : order) {
    place.strides[axis] = dense || chance(90) ? span : -span;
    if (place.strides[axis] < 0) place.offset += std::max<int64_t>(shape[axis] - 1, 0) * span;
    span = span * std::max<int64_t>(shape[axis], 1) + (dense ? 0 : one_of<int>({0, 0, 0, 1, 16}));
  }
  place.span = span + 40;
  return static_cast<int>(tensors.size()) - 1;
}

RandomProgram::Slot RandomProgram::define(const std::string& what, Slot slot,
                                          const std::function<Value(const Traced&)>& trace,
                                          const Element& element) {
  slot.id = static_cast<int>(used_.size());
  used_.push_back(false);
  visible_.push_back(slot);
  text += std::string(2 * depth_, ' ') + name(slot.id) + " = " + what + " : " +
          std::string(name_of(slot.dtype)) + "[";
  for (const int64_t extent : slot.shape) text += std::to_string(extent) + ",";
  text += "]\n";
  const auto record = [=](Traced& traced) {
    traced.values.erase(slot.id);
    traced.values.emplace(slot.id, trace(traced));
  };
  const auto compute = [=](Hosted& host) {
    host.values[slot.id] =
        HostTile::make(slot.dtype, slot.shape, [&](const Index& i) { return element(host, i); });
    return true;
  };
  steps_->push_back({record, compute});
  return slot;
}

RandomProgram::Steps RandomProgram::region(int length, const std::function<void()>& first) {
  Steps steps, *outer = std::exchange(steps_, &steps);
  const size_t visible = visible_.size(), variables = variables_.size();
  ++depth_;
  if (first) first();
  for (int i = 0; i < length; ++i) statement();
  if (variables > 0) assign();
  for (size_t i = variables; i < variables_.size(); ++i) {
    const int id = variables_[i].id;
    define(
        "variable " + name(id), variables_[i],
        [=](const Traced& t) { return Value(t.variables.at(id)); },
        [=](const Hosted& h, const Index& at) { return h.variables.at(id).at(at); });
  }
  for (size_t i = visible; i < visible_.size(); ++i)
    if (!used_[visible_[i].id]) log(visible_[i]);
  --depth_;
  visible_.resize(visible);
  variables_.resize(variables);
  steps_ = outer;
  return steps;
}

void RandomProgram::statement() {
  const int64_t kind = between(0, 99);
  if (kind < 14) return arithmetic();
  if (kind < 20) return static_cast<void>(host_scalar());
  if (kind < 36) return reduction();
  if (kind < 56) return rearrangement();
  if (kind < 59) return product();
  if (kind < 61 && tensors.size() < 10) return tiled_product();
  if (kind < 66) return atomic_update();
  if (kind < 78) return stored();
  if (kind < 84 && loops_ > 0) {
    const int leaves = condition({}).id;
    text += std::string(2 * depth_, ' ') + "leave_if " + name(leaves) + "\n";
    return steps_->push_back({[=](Traced& t) { leave_if(t[leaves]); },
                              [=](Hosted& h) { return h.scalar(leaves) == 0; }});
  }
  if (kind < 88 || depth_ > 3) return static_cast<void>(loaded(any_shape(between(1, 3))));
  const Slot like = any_value(), initial = storable(like.shape, like.dtype);
  const int id = static_cast<int>(used_.size()), first = initial.id;
  used_.push_back(true);
  variables_.emplace_back(initial).id = id;
  text += std::string(2 * depth_, ' ') + "variable " + name(id) + " = " + name(first) + "\n";
  const auto declare = [=](Traced& t) {
    t.variables.erase(id);
    t.variables.emplace(id, Var(t[first]));
  };
  steps_->push_back({declare, [=](Hosted& h) { return h.variables[id] = h[first], true; }});
  return chance(50) ? branch() : repeat();
}

void RandomProgram::assign() {
  const Slot variable = one_of(variables_);
  const int id = variable.id, source = storable(variable.shape, variable.dtype).id;
  text += std::string(2 * depth_, ' ') + "variable " + name(id) + " = " + name(source) + "\n";
  steps_->push_back({[=](Traced& t) { t.variables.at(id) = t[source]; },
                     [=](Hosted& h) { return h.variables[id] = h[source], true; }});
}

void RandomProgram::branch() {
  const int test = condition({}).id;
  text += std::string(2 * depth_, ' ') + "when " + name(test) + "\n";
  const Steps yes = region(between(0, 2));
  text += std::string(2 * depth_, ' ') + "otherwise\n";
  const Steps no = chance(50) ? region(between(0, 2)) : Steps();
  const auto trace = [=](Traced& t) {
    for (auto _ : when(t[test])) trace_all(yes, t);
    if (no.empty()) return;
    for (auto _ : otherwise()) trace_all(no, t);
  };
  steps_->push_back({trace, [=](Hosted& h) { return run_all(h.scalar(test) ? yes : no, h); }});
}

void RandomProgram::repeat() {
  const bool down = chance(30);
  const int begin = small_scalar(down ? 1 : -2, down ? 3 : 0).id, end = small_scalar(-1, 3).id;
  const int step = (down ? small_scalar(-2, -1) : small_scalar(1, 2)).id;
  const int counter = static_cast<int>(used_.size());
  const Slot variable = one_of(variables_);
  text += std::string(2 * depth_, ' ') + "range " + name(begin) + name(end) + name(step) + "\n";
  ++loops_;
  const Steps body = region(between(1, 3), [&] {
    define(
        "index", {}, [=](const Traced& t) { return t[-1 - counter]; },
        [=](const Hosted& h, const Index&) { return h.scalar(-1 - counter); });
    define(
        "variable " + name(variable.id), variable,
        [=](const Traced& t) { return Value(t.variables.at(variable.id)); },
        [=](const Hosted& h, const Index& i) { return h.variables.at(variable.id).at(i); });
  });
  --loops_;
  const auto trace = [=](Traced& t) {
    for (const Value& index : range(t[begin], t[end], t[step])) {
      t.values.erase(-1 - counter);
      t.values.emplace(-1 - counter, index);
      trace_all(body, t);
    }
  };
  const auto run = [=](Hosted& h) {
    for (int64_t i = h.scalar(begin); down ? i > h.scalar(end) : i < h.scalar(end);
         i += h.scalar(step)) {
      h.values[-1 - counter] = {i32, {}, {static_cast<Number>(i)}};
      if (!run_all(body, h)) break;
    }
    return true;
  };
  steps_->push_back({trace, run});
}

void RandomProgram::log(const Slot& slot) {
  const int64_t count = count_of(slot.shape), offset = std::exchange(logged_, logged_ + count);
  text += std::string(2 * depth_, ' ') + "log " + name(slot.id) + " at " + std::to_string(offset) +
          "\n";
  const auto trace = [=](Traced& t) {
    const Tensor cells = t.tensors.back().window({count}, {offset});
    const Values shape(slot.shape.begin(), slot.shape.end());
    store(shape.empty() ? cells[0] : t.tensors.back().slice(0, offset, count).unflatten(0, shape),
          cast(t[slot.id], i64));
  };
  const auto run = [=](Hosted& h) {
    for (int64_t i = 0; i < count; ++i)
      h.tensors.back().values[offset + i] = fit(i64, h[slot.id].values[i]);
    return true;
  };
  steps_->push_back({trace, run});
}

}  // namespace kiln::test
