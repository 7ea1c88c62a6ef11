#include "compiler/lowering/addresses.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

namespace kiln::ir {

namespace {

std::string operation_for(Update update, Type type) {
  const unsigned bits = type.getIntOrFloatBitWidth();
  switch (update) {
    case Update::add:
      if (isa<IntegerType>(type)) return fmt::format("add.u{}", bits);
      return bits == 16 ? fmt::format("add.noftz.{}", type.isBF16() ? "bf16" : "f16")
                        : fmt::format("add.f{}", bits);
    case Update::max: return fmt::format("max.s{}", bits);
    case Update::min: return fmt::format("min.s{}", bits);
    case Update::umax: return fmt::format("max.u{}", bits);
    case Update::umin: return fmt::format("min.u{}", bits);
    case Update::bit_and: return fmt::format("and.b{}", bits);
    case Update::bit_or: return fmt::format("or.b{}", bits);
    case Update::bit_xor: return fmt::format("xor.b{}", bits);
    case Update::exchange: return fmt::format("exch.b{}", bits);
    default: return fmt::format("cas.b{}", bits);
  }
}

bool needs_no_answer(AtomicOp op) {
  return op.getResult().use_empty() && op.getOrdering() != Ordering::acquire &&
         op.getOrdering() != Ordering::acq_rel;
}

/// How many of a thread's neighbouring floats one instruction can add to.
int64_t sum_run(Lowering& at, AtomicOp op, const Access& access, const Distribution& tile) {
  const int axis = access.global ? access.contiguous_axis() : -1;
  if (!at.target.tma || op.getUpdate() != Update::add || !needs_no_answer(op) || axis < 0 ||
      !isa<FloatType>(access.element) || access.bytes > 4 || access.mask ||
      !access.indices.empty() || !access.is_regular_along(axis))
    return 1;
  return std::gcd(std::gcd(tile.run(axis, 16 / access.bytes), access.edge_multiple(axis)),
                  std::max<int64_t>(1, access.run_alignment(axis) / access.bytes));
}

Value update_one(Lowering& at, AtomicOp op, const std::string& qualifiers, Place place,
                 ValueRange values, Value predicate) {
  const Type type = getElementTypeOrSelf(op.getResult());
  const Value zero = at.zero(type);
  if (op.getUpdate() == Update::load)
    return load_words(at, "ld" + qualifiers, place, zero, 1, {predicate}).front();
  if (op.getUpdate() == Update::store) {
    store_elements(at, "st" + qualifiers, place, values, {predicate});
    return zero;
  }
  Registers operands{place.base};
  llvm::append_range(operands, values);
  const std::string form = qualifiers + "." + operation_for(op.getUpdate(), type);
  if (needs_no_answer(op) && op.getUpdate() < Update::exchange) {
    at.ptx(fmt::format("red{} [$0 + {}], $1;", form, place.offset), {}, operands, {predicate});
    return zero;
  }
  return at
      .ptx(fmt::format("atom{} $0, [$1 + {}], $2{};", form, place.offset,
                       values.size() > 1 ? ", $3" : ""),
           type, operands, {predicate, zero})
      .front();
}

/// Passes each owner's results to its replicas.
void share(Lowering& at, AtomicOp op, const Distribution& tile, Registers& results) {
  const SmallVector<Value> first = at.first_of(tile);
  const int bytes = bytes_of(results.front().getType());
  Value start = at.i32(0);
  for (auto [coordinate, extent] : llvm::zip(first, tile.shape()))
    start = at.add(at.mul(start, extent), coordinate);
  start = at.add(at.shared_address(op.getScratch().getDefiningOp()), at.mul(start, bytes));
  auto for_each_slot = [&](function_ref<void(Value&, Place, Value)> visit) {
    for (auto [reg, result] : llvm::enumerate(results)) {
      const Point offset = tile.offset_of(reg);
      const int64_t index = linearize(offset, computeStrides(tile.shape()));
      visit(result, {start, index * bytes}, at.in_tile(tile, first, offset));
    }
  };
  const Value owner = at.is_owner(tile);
  for_each_slot([&](Value& result, Place slot, Value real) {
    store_elements(at, "st.shared", slot, result, {at.both(owner, real)});
  });
  at.sync_team();
  for_each_slot([&](Value& result, Place slot, Value real) {
    result = load_words(at, "ld.shared", slot, at.zero(result.getType()), 1, {real}).front();
  });
}

}  // namespace

void lower(Lowering& at, AtomicOp op) {
  const Access access = *Access::of(op);
  const Distribution tile = at.distribution_of(op.getResult());
  const SmallVector<Value> first = at.first_of(tile);
  Addresses addresses(at, access, first);
  const Reach reach =
      op.getReach() == Reach::cluster && at.target.max_cluster == 1 ? Reach::cta : op.getReach();
  const std::string qualifiers = fmt::format(".{}.{}{}", stringifyOrdering(op.getOrdering()).str(),
                                             stringifyReach(reach).str(), addresses.space());
  const Value owner = access.per_thread ? Value() : at.is_owner(tile);
  if (const int64_t run = sum_run(at, op, access, tile); run > 1) {
    std::string form = operation_for(Update::add, access.element);
    form.insert(form.rfind('.'), fmt::format(".v{}", run));
    Registers terms;
    for (int64_t reg = 0; reg < tile.register_count(); ++reg)
      terms.push_back(at.register_at(op.getValues().front(), tile.offset_of(reg)));
    for_each_run(tile, access.contiguous_axis(), run, [&](const Point& offset, auto registers) {
      const Place place = addresses.place(offset);
      Registers operands{place.base};
      for (const int64_t reg : registers) operands.push_back(terms[reg]);
      at.ptx(fmt::format("red{}.{} [$0 + {}], {};", qualifiers, form, place.offset,
                         operand_list(1, run)),
             {}, operands,
             {at.both(at.both(owner, at.in_tile(tile, first, offset)), addresses.inside(offset))});
    });
    return at.set(op, terms);
  }
  Registers results;
  for (int64_t reg = 0; reg < tile.register_count(); ++reg) {
    const Point offset = tile.offset_of(reg);
    const auto values =
        llvm::map_to_vector(op.getValues(), [&](Value v) { return at.register_at(v, offset); });
    const Value predicate =
        at.both(at.both(owner, at.in_tile(tile, first, offset)), addresses.inside(offset));
    results.push_back(update_one(at, op, qualifiers, addresses.place(offset), values, predicate));
  }
  if (op.getScratch()) share(at, op, tile, results);
  at.set(op, results);
}

}  // namespace kiln::ir
