#include "compiler/lowering/addresses.h"

namespace kiln::ir {

namespace {

int64_t identity_of(Value value) { return reinterpret_cast<intptr_t>(value.getAsOpaquePointer()); }

std::string vector_suffix(ValueRange words) {
  const unsigned bits = words.front().getType().getIntOrFloatBitWidth();
  return (words.size() > 1 ? fmt::format(".v{}", words.size()) : "") +
         fmt::format(".{}{}", bits == 8 ? 'u' : 'b', bits);
}

std::string registers_text(size_t first, size_t count) {
  return count == 1 ? fmt::format("${}", first) : operand_list(first, count);
}

}  // namespace

Addresses::Addresses(Lowering& at, const Access& access, ArrayRef<Value> first)
    : at_(at), access_(access) {
  for (int axis = 0; axis < access.root_rank(); ++axis)
    first_.push_back(access.axis_along(axis) < 0 ? at.i32(0) : first[access.axis_along(axis)]);
  if (access.global) {
    start_ = access_.global.getAddress();
    for (auto [origin, part, stride] :
         llvm::zip(access.origin, first_, access_.global.getStrides())) {
      const Value elements = at.make<arith::MulIOp>(at.wide(at.add(origin, part)), at.wide(stride));
      start_ = at.add(start_, at.mul(elements, access.bytes));
    }
    return;
  }
  // An origin that leaves the swizzle alone is added last, which keeps the rest out of loops.
  const Storage storage(access.alloc);
  start_ = at.shared_address(access.alloc);
  if (const Value peer = access_.window.getPeer()) start_ = at.in_block(start_, peer);
  for (int axis = 0; axis < access.root_rank(); ++axis) {
    Value& origin = access_.origin[axis];
    if (constant_of(origin)) continue;
    const Value narrow = at.resize(origin, at.getI32Type());
    if (is_multiple_of(origin, storage.period(axis))) {
      start_ = at.add(start_, storage_offset(at, storage, axis, narrow, access.bytes));
    } else {
      first_[axis] = at.add(first_[axis], narrow);
    }
    origin = at.i32(0);
  }
}

int64_t Addresses::constant_part(int root_axis, ArrayRef<int64_t> offset) const {
  const int along = access_.axis_along(root_axis);
  return along < 0 ? 0 : offset[along];
}

Value Addresses::index_part(int root_axis, ArrayRef<int64_t> offset) const {
  const Value index = access_.index_on(root_axis);
  return index ? at_.register_at(index, offset) : Value();
}

Place Addresses::place(ArrayRef<int64_t> offset) {
  return access_.global ? global_place(offset) : shared_place(offset);
}

Place Addresses::global_place(ArrayRef<int64_t> offset) {
  Place place{start_};
  Point key;
  for (auto [axis, stride] : llvm::enumerate(access_.global.getStrides())) {
    int64_t steps = constant_part(axis, offset);
    const Value index = index_part(axis, offset);
    if (const std::optional<int64_t> known = constant_of(stride);
        known && std::abs(*known * steps) < (1 << 20))
      place.offset += std::exchange(steps, 0) * *known * access_.bytes;
    key.append({steps, identity_of(index)});
    if (steps == 0 && !index) continue;
    Value& base = bases_[key];
    if (!base) {
      // Stepping on from the last row needs few multiples of the stride, each of which a loop keeps
      // in registers.
      auto& [last_steps, last_base] = last_rows_[Point(ArrayRef(key).drop_back(2))];
      const bool steps_on = !index && last_base;
      const Value distance =
          at_.wide(index ? at_.add(index, steps) : at_.i32(steps - (steps_on ? last_steps : 0)));
      base = at_.add(steps_on ? last_base : place.base,
                     at_.mul(at_.make<arith::MulIOp>(distance, at_.wide(stride)), access_.bytes));
      if (!index) std::tie(last_steps, last_base) = std::pair(steps, base);
    }
    place.base = base;
  }
  return place;
}

Place Addresses::shared_place(ArrayRef<int64_t> offset) {
  const Storage storage(access_.alloc);
  Place place;
  Point key;
  for (int axis = 0; axis < access_.root_rank(); ++axis) {
    const int64_t steps = *constant_of(access_.origin[axis]) + constant_part(axis, offset);
    const int64_t rest = steps < 0 ? steps : steps % storage.period(axis);
    place.offset += storage.offset(axis, steps - rest);
    key.append({rest, identity_of(index_part(axis, offset))});
  }
  Value& base = bases_[key];
  if (!base) {
    Value bytes = at_.i32(0);
    for (int axis = 0; axis < access_.root_rank(); ++axis) {
      Value coordinate = at_.add(first_[axis], key[2 * axis]);
      if (const Value index = index_part(axis, offset))
        coordinate = at_.add(coordinate, at_.resize(index, at_.getI32Type()));
      bytes = at_.add(bytes, storage_offset(at_, storage, axis, coordinate, access_.bytes));
    }
    if (storage.swizzle())
      bytes =
          at_.make<arith::XOrIOp>(bytes, at_.bit_and(at_.div(bytes, 8), storage.swizzle() - 16));
    base = at_.add(start_, bytes);
  }
  place.base = base;
  return place;
}

Value Addresses::in_bounds(int axis, Value part) {
  const Value begin = access_.window.getBegin()[axis], end = access_.window.getEnd()[axis];
  const Value first = at_.add(at_.sub(access_.origin[axis], begin), first_[axis]);
  return at_.below(at_.add(first, part), at_.sub(end, begin));
}

Value Addresses::inside(ArrayRef<int64_t> offset, int except) {
  Value inside = access_.mask ? at_.register_at(access_.mask, offset) : Value();
  for (int axis = 0; axis < std::ssize(access_.window.getEnd()); ++axis) {
    if (axis == except) continue;
    const int64_t steps = constant_part(axis, offset);
    const Value index = index_part(axis, offset);
    Value& known = bounds_[{axis, steps, identity_of(index)}];
    if (!known) known = in_bounds(axis, index ? at_.add(index, steps) : at_.i32(steps));
    inside = at_.both(inside, known);
  }
  return inside;
}

Value Addresses::inside_along(int axis, ArrayRef<int64_t> offset, Value distance) {
  if (access_.window.getEnd().empty()) return {};
  return in_bounds(access_.axes[axis], at_.add(distance, offset[axis]));
}

std::string Addresses::space() const {
  WindowOp window = access_.window;
  return access_.global ? ".global" : window.getPeer() ? ".shared::cluster" : ".shared";
}

Value storage_offset(Emitter& at, const Storage& storage, int axis, Value coordinate, int bytes) {
  const Digits digits = storage.digits_on(axis);
  Value offset = at.i32(0);
  for (const Digit& digit : digits) {
    const bool last = &digit == &digits.back();
    offset = at.add(
        offset, at.mul(last ? coordinate : at.rem(coordinate, digit.extent), digit.step * bytes));
    if (!last) coordinate = at.div(coordinate, digit.extent);
  }
  return offset;
}

Value unswizzled_address(Lowering& at, const Access& access) {
  const Storage storage(access.alloc);
  Value address = at.shared_address(access.alloc);
  for (auto [axis, origin] : llvm::enumerate(access.origin))
    address = at.add(address, storage_offset(at, storage, axis, at.resize(origin, at.getI32Type()),
                                             access.bytes));
  return address;
}

Registers load_words(Emitter& at, const std::string& opcode, Place place, Value padding,
                     int64_t count, const MemoryOptions& options) {
  const Registers fill = at.pack(Registers(count, padding));
  Registers operands{place.base};
  if (options.policy) operands.push_back(options.policy);
  const std::string text =
      fmt::format("{}{}{} {}, [${} + {}]{};", opcode, options.policy ? ".L2::cache_hint" : "",
                  vector_suffix(fill), registers_text(0, fill.size()), fill.size(), place.offset,
                  options.policy ? fmt::format(", ${}", fill.size() + 1) : "");
  return at.ptx(text, ValueRange(fill).getTypes(), operands,
                {options.predicate, options.predicate ? ValueRange(fill) : ValueRange()});
}

void store_elements(Emitter& at, const std::string& opcode, Place place, ValueRange elements,
                    const MemoryOptions& options) {
  Registers operands = at.pack(elements);
  const size_t count = operands.size();
  const std::string text =
      fmt::format("{}{}{} [${} + {}], {}{};", opcode, options.policy ? ".L2::cache_hint" : "",
                  vector_suffix(operands), count, place.offset, registers_text(0, count),
                  options.policy ? fmt::format(", ${}", count + 1) : "");
  operands.push_back(place.base);
  if (options.policy) operands.push_back(options.policy);
  at.ptx(text, {}, operands, {options.predicate});
}

void for_each_run(const Distribution& tile, int axis, int64_t run,
                  function_ref<void(const Point&, ArrayRef<int64_t>)> visit) {
  const int64_t stride = run > 1 ? tile.register_stride(axis) : 1;
  SmallVector<int64_t, 16> registers(run);
  for (int64_t first = 0; first < tile.register_count(); ++first) {
    if (first / stride % run != 0) continue;
    for (int64_t i = 0; i < run; ++i) registers[i] = first + i * stride;
    visit(tile.offset_of(first), registers);
  }
}

}  // namespace kiln::ir
