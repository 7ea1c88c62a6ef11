#include "compiler/analysis/tma.h"
#include "compiler/analysis/uses.h"
#include "compiler/ir/marks.h"
#include "compiler/lowering/addresses.h"

namespace kiln::ir {

namespace {

/// How a window is cut into the boxes that TMA moves one at a time.
struct Boxes {
  int inner = 0, outer = -1;  ///< Axes of the tile.
  int64_t width = 1, rows = 1;
  int64_t across = 1, down = 1;  ///< How many boxes there are along `inner` and `outer`.
};

Boxes cut_into_boxes(CopyOp op, const Access& global, const Access& shared, int blocks) {
  const Storage storage(shared.alloc);
  Boxes boxes{global.contiguous_axis()};
  for (int axis = 0; axis < global.rank(); ++axis)
    if (axis != boxes.inner && global.shape[axis] > 1) boxes.outer = axis;
  const int64_t height = boxes.outer < 0 ? 1 : global.shape[boxes.outer];
  boxes.width = std::min(storage.inner_extent(), global.shape[boxes.inner]);
  boxes.across = global.shape[boxes.inner] / boxes.width;

  const int64_t row_bytes = boxes.width * global.bytes;
  // Every box must start on the swizzle's period, or on 128 bytes.
  auto starts_well = [&](int axis, int64_t steps) {
    return storage.offset(shared.axes[axis], steps) % storage.alignment() == 0;
  };
  bool fits = storage.inner_axis() == shared.axes[boxes.inner] && boxes.width <= 256 &&
              global.shape[boxes.inner] % boxes.width == 0 &&
              (storage.swizzle() == 0 || row_bytes == storage.swizzle()) &&
              (height == 1 || storage.offset(shared.axes[boxes.outer], 1) == row_bytes) &&
              (boxes.across == 1 || starts_well(boxes.inner, boxes.width));
  for (auto [axis, origin] : llvm::enumerate(shared.origin))
    fits &= storage.offset(axis, constant_of(origin).value_or(known_multiple(origin))) %
                    storage.alignment() ==
                0 ||
            is_multiple_of(origin,
                           storage.period(axis) * 128 /
                               std::gcd<int64_t>(128, storage.offset(axis, storage.period(axis))));
  // A box's rows are evenly spaced, so it stays within the first digit of their axis.
  const auto is_even = [&](int64_t rows) {
    const Digits digits = rows > 1 ? storage.digits_on(shared.axes[boxes.outer]) : Digits();
    return digits.size() < 2 || (digits.front().extent % rows == 0 &&
                                 is_multiple_of(shared.origin[shared.axes[boxes.outer]], rows));
  };
  for (int64_t parts : {boxes.across % blocks == 0 ? 1 : blocks, 1}) {
    for (boxes.down = parts; fits && boxes.down <= height; boxes.down += parts) {
      boxes.rows = height / boxes.down;
      if (height % boxes.down == 0 && boxes.rows <= 256 && is_even(boxes.rows) &&
          (boxes.down == 1 || starts_well(boxes.outer, boxes.rows)))
        return boxes;
    }
  }
  AllocOp alloc = shared.alloc;
  fail(op,
       "copy: TMA cannot reach this window of '{}'\n"
       "  its rows must be dense, and it must start on a multiple of {} bytes",
       alloc.getName().str(), storage.alignment());
}

LogicalResult computed_alike(Value a, Value b) {
  return success(a == b || (!isa<WorkspaceOp>(a.getDefiningOp()) &&
                            OperationEquivalence::isEquivalentTo(
                                a.getDefiningOp(), b.getDefiningOp(), computed_alike, nullptr,
                                OperationEquivalence::IgnoreLocations)));
}

// Where rows end before the tensor does, the map's axis for them is `far` long, and a box is placed
// so that the same rows are past its end. Two more axes, of the tensor's rows and of one stride
// that wraps around 2^64, bring the address back to where it belongs.
constexpr int64_t far = (1 << 30) + 1, wrap = int64_t{1} << 34;

/// The axis of the tensor on which that is so, or -1.
int early_end(Access global) {
  for (auto [axis, end] : llvm::enumerate(global.window.getEnd()))
    if (end != global.global.getExtents()[axis]) return static_cast<int>(axis);
  return -1;
}

/// The type of the elements that a bulk reduction adds.
std::string sum_type(const Access& global) {
  const Type type = global.element;
  return isa<IntegerType>(type) ? fmt::format("u{}", 8 * global.bytes)
         : type.isBF16()        ? "bf16"
                                : fmt::format("f{}", 8 * global.bytes);
}

/// With `shortened`, a box has only as many rows as the tensor's last one does.
Value tensor_map_for(Lowering& at, CopyOp op, const Access& global, ArrayRef<int> order,
                     const Boxes& boxes, int swizzle, bool shortened = false) {
  Emitter host(at.launch);
  GlobalOp tensor = global.global;
  SmallVector<Value> extents, strides;
  SmallVector<int> box;
  for (int axis : order) {
    extents.push_back(tensor.getExtents()[axis]);
    if (axis != order.front())
      strides.push_back(host.mul(host.wide(tensor.getStrides()[axis]), global.bytes));
    box.push_back(axis == order.front() ? boxes.width
                  : boxes.outer >= 0 && axis == global.axes[boxes.outer]
                      ? (shortened ? -boxes.rows : boxes.rows)
                      : 1);
  }
  if (const int axis = early_end(global); axis >= 0) {
    const size_t place = llvm::find(order, axis) - order.begin();
    const Value rows = std::exchange(extents[place], host.i32(far)), stride = strides[place - 1];
    extents.append({rows, host.i32(far)});
    strides.append({stride, host.sub(host.constant(stride.getType(), wrap), stride)});
    box.append({1, 1});
  }
  SmallVector<int> sweeps;
  if (!global.indices.empty()) {
    for (const Sweep& sweep : global.sweeps())
      sweeps.append({sweep.lower, sweep.upper, sweep.step});
    box[1] = static_cast<int>(boxes.rows);
  }
  // Only a sum looks at the elements.
  const std::string dtype = op.getAdd() ? sum_type(global) : fmt::format("u{}", 8 * global.bytes);
  auto map = TensorMapOp::create(host, op.getLoc(), host.getI64Type(), tensor.getAddress(), extents,
                                 strides, dtype, box, swizzle, sweeps);
  for (Value earlier : at.tensor_maps.keys()) {
    if (succeeded(computed_alike(earlier, map))) {
      map.erase();
      return earlier;
    }
  }
  Value filled;
  for (const Value extent : tensor.getExtents())
    filled = host.both(filled, host.make<arith::CmpIOp>(arith::CmpIPredicate::sgt, extent,
                                                        host.zero(extent.getType())));
  at.tensor_maps[map] = host.negate(filled);
  return map;
}

/// Past the end of any axis that TMA is used on.
constexpr int64_t outside = small_limit;

/// Where a window's part of the tensor begins, on one axis.
Value begin_of(Lowering& at, Access global, size_t axis) {
  return global.window.getBegin().empty() ? at.i32(0) : global.window.getBegin()[axis];
}

/// TMA's coordinates have 32 bits. One that has more must not wrap around into the tensor.
Value narrowed(Lowering& at, Value coordinate) {
  const Type type = coordinate.getType();
  if (type.isInteger(32)) return coordinate;
  return at.resize(
      at.make<arith::MinSIOp>(at.make<arith::MaxSIOp>(coordinate, at.constant(type, -outside)),
                              at.constant(type, outside)),
      at.getI32Type());
}

/// TMA takes several times as long to zero a row past the end as to load one. Where a copy need not
/// pad, its box on the edge comes from a second map with fewer rows, and later boxes are left out.
class ShortBoxes {
 public:
  /// Blocks that multicast keep in step by waiting for each other's boxes, so they need them all.
  static bool suit(CopyOp op, const Access& global, const Boxes& boxes) {
    WindowOp window = global.window;
    return op->hasAttr(unpadded_attribute) && !op.getMulticast() && boxes.rows > 1 &&
           global.indices.empty() && early_end(global) < 0 && !window.getEnd().empty() &&
           constant_of(window.getBegin()[global.axes[boxes.outer]]) == 0;
  }

  ShortBoxes(Lowering& at, const Access& global, const Boxes& boxes, Value map)
      : at_(at), map_(map), rows_(boxes.rows) {
    Emitter host(at.launch);
    end_ = host.resize(GlobalOp(global.global).getExtents()[global.axes[boxes.outer]],
                       host.getI32Type());
    last_rows_ = host.add(host.rem(host.add(end_, rows_ - 1), rows_), 1);
    // A change of maps in the middle of a loop delays it, so a whole box keeps the first.
    last_ = host.select(host.equal(last_rows_, rows_), end_, host.sub(end_, last_rows_));
  }

  // Each takes the row at which a box starts.

  Value is_loaded(Value first) const { return at_.compare(arith::CmpIPredicate::slt, first, end_); }
  Value map(Value first, Value whole) const { return at_.select(is_last(first), map_, whole); }
  Value rows(Value first) const {
    return at_.select(is_loaded(first), at_.select(is_last(first), last_rows_, at_.i32(rows_)),
                      at_.i32(0));
  }

 private:
  Value is_last(Value first) const { return at_.compare(arith::CmpIPredicate::eq, first, last_); }

  Lowering& at_;
  Value map_, end_, last_, last_rows_;
  int64_t rows_;
};

void issue_tma(Lowering& at, CopyOp op, const Access& global, const Access& shared, bool loads) {
  const Storage storage(shared.alloc);
  const SmallVector<int> order = tma_order(global);
  const int blocks = op.getMulticast() ? static_cast<int>(at.launch.getCluster()) : 1;
  Boxes boxes = cut_into_boxes(op, global, shared, blocks);
  const Value map = tensor_map_for(at, op, global, order, boxes, storage.swizzle());

  Access from = global, to = shared;
  for (auto [axis, origin] : llvm::enumerate(from.origin)) {
    origin = narrowed(at, origin);
    // Neither a store nor a map that ends early can start before the edge, so such a tile is moved
    // past the other end.
    const Value begin = narrowed(at, begin_of(at, global, axis));
    if (constant_of(begin) != 0)
      origin = at.select(at.make<arith::CmpIOp>(arith::CmpIPredicate::slt, origin, begin),
                         at.i32(outside), origin);
    else if ((!loads || std::cmp_equal(axis, early_end(global))) &&
             !is_never_negative(global.origin[axis]))
      origin = at.make<arith::MinUIOp>(origin, at.i32(outside));
  }
  // No map is empty, so the runtime gives an empty tensor one with extents of 1. To aim past those,
  // a coordinate is changed that is not a constant anyway, which takes no further register.
  int aimed = order.front();
  for (const int axis : order)
    if (!constant_of(from.origin[axis]) && global.sweeps().empty()) aimed = axis;
  from.origin[aimed] = at.select(at.tensor_maps[map], at.i32(16), from.origin[aimed]);
  Value expected = at.i32(product(global.shape) * global.bytes);
  std::optional<ShortBoxes> short_boxes;
  if (ShortBoxes::suit(op, global, boxes)) {
    short_boxes.emplace(at, global, boxes,
                        tensor_map_for(at, op, global, order, boxes, storage.swizzle(), true));
    Value rows = at.i32(0);
    for (int64_t box = 0; box < boxes.down; ++box)
      rows = at.add(
          rows, short_boxes->rows(at.add(from.origin[from.axes[boxes.outer]], box * boxes.rows)));
    expected = at.mul(rows, global.shape[boxes.inner] * global.bytes);
  }
  const bool multicast = blocks > 1 && (boxes.across % blocks == 0 || boxes.down % blocks == 0);
  if (multicast) {
    const bool by_columns = boxes.across % blocks == 0;
    int64_t& count = by_columns ? boxes.across : boxes.down;
    count /= blocks;
    const Value start = at.mul(at.cluster_rank(), count * (by_columns ? boxes.width : boxes.rows));
    for (Access* side : {&from, &to}) {
      Value& origin = side->origin[side->axes[by_columns ? boxes.inner : boxes.outer]];
      origin = at.add(origin, start);
    }
  }
  Registers more_coordinates;
  if (const int axis = early_end(global); axis >= 0) {
    Value& origin = from.origin[axis];
    const Value left = at.sub(at.resize(from.window.getEnd()[axis], at.getI32Type()), origin);
    const Value inside = at.make<arith::MinSIOp>(at.make<arith::MaxSIOp>(left, at.i32(0)),
                                                 at.i32(global.shape[boxes.outer]));
    // With no row inside, any coordinate will do that is not negative.
    const Value last_row = at.make<arith::MaxSIOp>(at.add(at.add(origin, inside), -1), at.i32(0));
    more_coordinates = {last_row, at.i32(far - 1)};
    origin = at.sub(at.i32(far), inside);
  }
  const Value address = unswizzled_address(at, to), policy = at.cache_policy(op.getCaching());
  const Value barrier =
      op.getBarriers() ? at.barrier_address(op.getBarriers(), op.getIndex()) : Value();
  if (barrier)
    at.ptx("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", {}, {barrier, expected});

  for (int64_t index = 0; index < boxes.across * boxes.down; ++index) {
    Point offset(global.rank(), 0);
    offset[boxes.inner] = index % boxes.across * boxes.width;
    if (boxes.outer >= 0) offset[boxes.outer] = index / boxes.across * boxes.rows;
    int64_t bytes = 0;
    for (auto [axis, steps] : llvm::zip(shared.axes, offset)) bytes += storage.offset(axis, steps);
    Registers operands{at.add(address, bytes), map};
    Value is_loaded;
    if (short_boxes) {
      const Value first = at.add(from.origin[from.axes[boxes.outer]], offset[boxes.outer]);
      operands[1] = short_boxes->map(first, map);
      is_loaded = short_boxes->is_loaded(first);
    }
    // With im2col, the window's place is a coordinate and the place within it is an offset.
    Registers within;
    for (int axis : order) {
      const int along = from.axis_along(axis);
      Value coordinate = at.add(from.origin[axis], along < 0 ? 0 : offset[along]);
      if (const Value first = from.index_on(axis)) {
        if (axis != order.back()) within.push_back(at.resize(coordinate, at.getI16Type()));
        coordinate = axis == order.back() ? at.add(coordinate, first) : first;
      }
      operands.push_back(at.resize(coordinate, at.getI32Type()));
    }
    operands.append(more_coordinates);
    const size_t rank = operands.size() - 2;
    const std::string box = fmt::format("[$1, {}]", operand_list(2, rank));
    std::string opcode =
                    fmt::format("cp{}.async.bulk.tensor.{}d", op.getAdd() ? ".reduce" : "", rank),
                text;
    if (op.getPrefetch()) {
      at.ptx(fmt::format("cp.async.bulk.prefetch.tensor.{}d.L2.global {};", rank, box), {},
             operands, {is_loaded});
      continue;
    }
    if (loads) {
      // On sm_120a a copy to `shared::cluster` becomes a call, which undoes register budgets. But
      // `shared::cta` came with PTX 8.6, which many of Hopper's drivers lack.
      const bool to_cluster = multicast || at.target.ptx_version < 86;
      opcode += fmt::format(".shared::{}.global{}.mbarrier::complete_tx::bytes",
                            to_cluster ? "cluster" : "cta", within.empty() ? "" : ".im2col");
      text = fmt::format("[$0], {}, [${}]", box, operands.size());
      operands.push_back(barrier);
      if (!within.empty()) text += ", " + operand_list(operands.size(), within.size());
      operands.append(within);
    } else {
      opcode +=
          op.getAdd() ? ".global.shared::cta.add.bulk_group" : ".global.shared::cta.bulk_group";
      text = box + ", [$0]";
    }
    auto append = [&](const char* modifier, Value operand) {
      opcode += modifier;
      text += fmt::format(", ${}", operands.size());
      operands.push_back(operand);
    };
    if (multicast) append(".multicast::cluster", at.constant(at.getI16Type(), (1 << blocks) - 1));
    if (policy) append(".L2::cache_hint", policy);
    at.ptx(opcode + " " + text + ";", {}, operands, {is_loaded});
  }
}

/// Whether the tile starts before an edge and still reaches past it; null if it cannot.
Value straddles_start(Lowering& at, const Access& global) {
  Value none;
  for (auto [axis, extent] : llvm::zip(global.axes, global.shape)) {
    if (extent == 1) continue;
    const Value origin = global.origin[axis], begin = begin_of(at, global, axis);
    if (constant_of(begin) != 0 || (!is_never_negative(origin) && !is_multiple_of(origin, extent)))
      none = at.both(none, at.negate(at.below(at.add(at.sub(origin, begin), extent), extent)));
  }
  return none ? at.negate(none) : none;
}

/// Stores a tile that a tensor map cannot, as bulk copies of 16 bytes. These join the same group,
/// so nothing else needs to know which way a tile went.
void store_in_chunks(Lowering& at, CopyOp op, const Access& global, const Access& shared) {
  const int inner = global.contiguous_axis();
  const int64_t run = 16 / global.bytes, across = global.shape[inner] / run;
  auto loop =
      scf::ForOp::create(at, at.where, at.i32(0), at.i32(product(global.shape) / run), at.i32(1));
  const OpBuilder::InsertionGuard guard(at);
  at.setInsertionPointToStart(loop.getBody());
  SmallVector<Value> first;
  for (auto [axis, extent] : llvm::enumerate(global.shape))
    first.push_back(static_cast<int>(axis) == inner
                        ? at.mul(at.rem(loop.getInductionVar(), across), run)
                    : extent > 1 ? at.div(loop.getInductionVar(), across)
                                 : at.i32(0));
  const Point here(global.rank(), 0);
  Addresses to(at, global, first);
  const Place destination = to.place(here), source = Addresses(at, shared, first).place(here);
  const std::string sum =
      fmt::format(".add{}.{}", global.bytes == 2 ? ".noftz" : "", sum_type(global));
  at.ptx(fmt::format("cp{}.async.bulk.global.shared::cta.bulk_group{} [$0 + {}], [$1 + {}], 16;",
                     op.getAdd() ? ".reduce" : "", op.getAdd() ? sum : "", destination.offset,
                     source.offset),
         {}, {destination.base, source.base}, {to.inside(here)});
}

void store_by_tma(Lowering& at, CopyOp op, const Access& global, const Access& shared) {
  issue_tma(at, op, global, shared, false);
  if (const Value straddles = straddles_start(at, global))
    at.when(straddles, [&] { store_in_chunks(at, op, global, shared); });
  at.commit_group(Queue::bulk);
}

void lower_cp_async(Lowering& at, CopyOp op, const Access& global, const Access& shared) {
  const int inner = global.contiguous_axis();
  const int64_t run = 16 / global.bytes;
  const Distribution tile(cp_async_layout(op).getDigits(), global.shape);
  const SmallVector<Value> first = at.first_of(tile);
  const Value owner = at.is_owner(tile);
  Addresses from(at, global, first), to(at, shared, first);
  const auto bytes_at = [&](int64_t offset) {
    if (global.edge_multiple(inner) % run == 0) return at.i32(16);
    const Value origin = global.origin[global.axes[inner]];
    const Value left = at.sub(at.sub(WindowOp(global.window).getEnd()[global.axes[inner]], origin),
                              at.resize(at.add(first[inner], offset), origin.getType()));
    return at.select(at.below(left, run), at.mul(at.resize(left, at.getI32Type()), global.bytes),
                     at.i32(16));
  };
  for_each_run(tile, inner, run, [&](const Point& offset, ArrayRef<int64_t>) {
    const Place source = from.place(offset), destination = to.place(offset);
    // Reading no bytes fills with zeros.
    const Value size = at.select(from.inside(offset), bytes_at(offset[inner]), at.i32(0));
    at.ptx(fmt::format("cp.async.cg.shared.global [$0 + {}], [$1 + {}], 16, $2;",
                       destination.offset, source.offset),
           {}, {destination.base, source.base, size},
           {at.both(owner, at.in_tile(tile, first, offset))});
  });
  if (!op.getBarriers()) return at.commit_group(Queue::cp_async);
  // Each thread holds the phase open until its copies land; then the role's one arrival can count.
  const Value barrier = at.barrier_address(op.getBarriers(), op.getIndex());
  at.ptx("cp.async.mbarrier.arrive.shared.b64 [$0];", {}, barrier);
  at.sync_team();
  at.in_leader(false, [&] { at.ptx("mbarrier.arrive.shared.b64 _, [$0];", {}, barrier); });
}

}  // namespace

void lower(Lowering& at, CopyOp op) {
  const Access source = Access::source_of(op), destination(op.getDestination());
  if (op.getEngine() == Engine::cp_async) return lower_cp_async(at, op, source, destination);
  const bool loads = static_cast<bool>(source.global);
  at.in_leader(op.getPerThread(), [&] {
    if (loads) return issue_tma(at, op, source, destination, true);
    store_by_tma(at, op, destination, source);
  });
}

}  // namespace kiln::ir
