// Sends a large store that needs a change of layout through shared memory in slices, and from there
// by TMA if it can. In a launch with products, large atomic additions go the same way.
//
//   %rows = kiln.convert %acc   =>   for each slice:
//   kiln.store %rows, <c>              kiln.store <slice of %acc>, %staged
//                                      kiln.copy %staged, <slice of c> {engine = tma}

#include "compiler/analysis/tma.h"
#include "compiler/analysis/uses.h"
#include "compiler/passes/coalescing.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/shared_room.h"
#include "compiler/targets/budget.h"

namespace kiln::ir {

namespace {

Type sliced_type(Type tile, int axis, int64_t width) {
  const auto whole = cast<RankedTensorType>(tile);
  Point shape(whole.getShape());
  shape[axis] = width;
  return RankedTensorType::get(shape, whole.getElementType(), whole.getEncoding());
}

/// The widest slices of `axis` that all threads have a part of, and of which two fit in `room` if
/// any do. Rows of whole cache lines come before that, as long as one slice fits.
int64_t slice_width(Value tile, int axis, int64_t room) {
  const int64_t budget = std::min(epilogue_bytes, room) / 2;
  const int64_t extent = shape_of(tile)[axis], bytes = bytes_of(getElementTypeOrSelf(tile));
  const Distribution threads(tile.getType());
  for (int64_t line : {128, 16}) {
    int64_t best = extent;
    for (int64_t width = extent; width > threads.last_first(axis); --width) {
      if (extent % width != 0 || width * bytes % line != 0 ||
          (width < extent &&
           !holds_part(tile.getType(), sliced_type(tile.getType(), axis, width), axis, width)))
        continue;
      best = width;
      if (product(shape_of(tile)) / extent * width * bytes > budget) continue;
      // Each slice costs two barriers, which slivers do not repay.
      const bool is_sliver = width * bytes < 32 && product(shape_of(tile)) * bytes <= room;
      return is_sliver ? extent : width;
    }
    if (best < extent && (line == 16 || product(shape_of(tile)) / extent * best * bytes <= room))
      return best;
  }
  return extent;
}

/// Cuts a tile into slices. One that nearly fills the registers leaves no room for what its last
/// operations load and compute, so those are done again for each slice instead.
class Slicer {
 public:
  Slicer(Value tile, int axis, int64_t width) : axis_(axis), width_(width) {
    Operation* last = tile.getDefiningOp();
    if (!last || !tile.hasOneUse() ||
        Distribution(tile.getType()).register_count() <= accumulator_registers ||
        last->getBlock() != tile.user_begin()->getBlock())
      return;
    const auto is_repeated = [&](Operation* op) { return repeated_.contains(op); };
    for (Operation* op = last; op; op = op->getPrevNode())
      if ((op == last || (!op->use_empty() && llvm::all_of(op->getUsers(), is_repeated))) &&
          can_repeat(op, shape_of(tile)))
        repeated_.insert(op);
  }

  Value slice(IrBuilder& at, Value tile, int64_t begin) {
    if (!is_tile(tile) || shape_of(tile)[axis_] <= width_) return tile;
    if (const Value known = slices_.lookup({tile, begin})) return known;
    const auto type = cast<RankedTensorType>(sliced_type(tile.getType(), axis_, width_));
    Operation* op = tile.getDefiningOp();
    if (!repeated_.contains(op))
      return slices_[{tile, begin}] = at.emit<ExtractOp>(type, tile, axis_, begin);
    IRMapping parts;
    for (const Value operand : op->getOperands()) parts.map(operand, slice(at, operand, begin));
    if (auto load = dyn_cast<LoadOp>(op)) {
      Point offset(type.getRank(), 0);
      offset[axis_] = begin;
      parts.map(load.getWindow(), sub_window(at, load.getWindow(), offset, type.getShape()));
    }
    Value part = at.clone(*op, parts)->getResult(0);
    part.setType(type);
    return slices_[{tile, begin}] = part;
  }

 private:
  bool can_repeat(Operation* op, ArrayRef<int64_t> shape) const {
    if (op->getNumResults() != 1 || !is_tile(op->getResult(0))) return false;
    const ArrayRef<int64_t> own = shape_of(op->getResult(0));
    if (own.size() != shape.size() || own[axis_] != shape[axis_]) return false;
    auto load = dyn_cast<LoadOp>(op);
    if (!load) return is_elementwise(op) || isa<BroadcastOp, SplatOp>(op);
    return loads_constant(load) && load.getIndices().empty() && !load.getMask();
  }

  int axis_;
  int64_t width_;
  DenseSet<Operation*> repeated_;
  DenseMap<std::pair<Value, int64_t>, Value> slices_;
};

/// How a tile leaves: in slices of `width` along `axis`, which take turns in the buffers.
struct Staging {
  int axis;
  int64_t width;
  SmallVector<Value> buffers;
};

/// A role, a type of tile and its contiguous axis. TMA's stores of one kind share their buffers.
using StoreKind = std::tuple<Operation*, Type, int>;
using Stagings = DenseMap<StoreKind, Staging>;

StoreKind kind_of(Operation* store, Value tile) {
  return {Team(store).role, tile.getType(), Access::of(store)->contiguous_axis()};
}

int64_t slice_bytes(Value tile, int axis, int64_t room) {
  return product(shape_of(tile)) / shape_of(tile)[axis] * slice_width(tile, axis, room) *
         bytes_of(getElementTypeOrSelf(tile));
}

int64_t thinnest_slice(Value tile, int contiguous) {
  const int across = shape_of(tile).size() == 2 ? 1 - contiguous : contiguous;
  return std::min(slice_bytes(tile, contiguous, 0), slice_bytes(tile, across, 0));
}

/// With no buffers if the store is better off whole. It takes their bytes from `left`.
Staging plan(Operation* store, Value tile, LaunchOp launch, bool by_tma, int64_t& left) {
  const Access access = *Access::of(store);
  Team team(store);
  const int64_t room = left / team.copies;
  int axis = access.contiguous_axis();
  // Where the warps lie along the rows, as in a transposed product, thin slices go across them.
  const int across = access.rank() == 2 ? 1 - axis : axis;
  if (slice_bytes(tile, axis, room) > room && slice_bytes(tile, across, room) <= room)
    axis = across;
  Staging staging{axis, slice_width(tile, axis, room)};
  const int64_t slices = access.shape[axis] / staging.width;
  if (!by_tma && slices == 1) return staging;

  // With a buffer for each slice the threads never wait for TMA, but other stores need theirs too.
  const int64_t useful = !by_tma ? 1 : collect<ConvertOp>(launch).size() == 1 ? 8 : 2;
  const int64_t bytes = round_up(slice_bytes(tile, axis, room), 1024);
  const int64_t count = std::clamp<int64_t>(room / bytes, 1, std::min(slices, useful));
  left -= count * bytes * team.copies;
  IrBuilder at(store);
  if (by_tma) at.setInsertionPointToStart(team.role ? team.role.getBody() : launch.getBody());
  Point shape(access.shape);
  shape[axis] = staging.width;
  const int64_t thinnest = thinnest_slice(tile, access.contiguous_axis());
  for (int i = 0; i < count; ++i) {
    staging.buffers.push_back(new_shared(at, "staged", shape, access.element));
    Access(staging.buffers.back())
        .alloc->setAttr(slice_attribute, at.getI64IntegerAttr(i == 0 ? thinnest : 0));
  }
  return staging;
}

std::string obstacle_to_tma(Operation* store, LaunchOp launch) {
  const Access access = *Access::of(store);
  if (auto plain = dyn_cast<StoreOp>(store); plain && plain.getNoTma()) return "the author said so";
  if (std::string why = TmaFit(access, true).why_not; !why.empty()) return why;
  // TMA's writes stay unordered for long, so no other access may depend on them.
  return touches_on(access.global, launch).size() > 1
             ? "the launch has other accesses to this tensor"
             : "";
}

/// A thread's own additions queue up in front of L2, and it waits for them. TMA's leave it free.
bool suits_tma(AtomicOp op, LaunchOp launch) {
  constexpr int64_t fewest_registers = 16;
  const Access access = *Access::of(op);
  return op.getUpdate() == Update::add && op.getOrdering() == Ordering::relaxed &&
         op.getReach() <= Reach::gpu && op->use_empty() && access.global && access.rank() == 2 &&
         access.indices.empty() && !access.mask && isa<FloatType>(access.element) &&
         access.bytes <= 4 && words_in(op) >= fewest_registers * Team(op).threads() &&
         holds<MmaOp, TmemMmaOp>(*launch) && obstacle_to_tma(op, launch).empty() &&
         TmaFit(access, true).certain();
}

/// Without products, the threads have nothing to get on with while TMA stores.
void stage(Operation* store, Value tile, LaunchOp launch, bool has_products, Stagings& stagings,
           int64_t& room) {
  Access access = *Access::of(store);
  const Team team(store);
  const bool adds = isa<AtomicOp>(store);
  const Caching caching = adds ? Caching::standard : cast<StoreOp>(store).getCaching();
  const std::string why_not = has_products ? obstacle_to_tma(store, launch) : "";
  const bool by_tma = has_products && why_not.empty();
  if (has_products && !by_tma) explain(store, "store not by TMA: " + why_not);
  Staging own;
  Staging& staging = by_tma ? stagings[kind_of(store, tile)] : own;
  if (staging.buffers.empty()) staging = plan(store, tile, launch, by_tma, room);
  const auto& [axis, width, buffers] = staging;
  if (buffers.empty()) return;

  IrBuilder at(store);
  const ArrayRef<int64_t> shape = shape_of(buffers.front());
  const int64_t extent = access.shape[axis], count = std::ssize(buffers);
  Slicer slicer(tile, axis, width);
  for (int64_t index = 0; index < extent / width; ++index) {
    Point offset(access.rank(), 0);
    offset[axis] = index * width;
    const Value window = sub_window(at, access.window, offset, shape);
    const Value part = slicer.slice(at, tile, offset[axis]);
    if (!by_tma) {
      StoreOp piece = store_window(at, window, part);
      piece.setCaching(caching);
      at.setInsertionPoint(piece);
      const ThreadsAttr layout =
          preferred_layout(store->getContext(), shape, team.threads(), {piece});
      store_window(at, buffers.front(), part);
      piece.getValueMutable().assign(load_window(at, buffers.front(), layout));
      at.setInsertionPoint(store);
      continue;
    }
    // An earlier iteration may have stored to the same place, so its writes must have landed.
    if (index == 0) at.emit<WaitGroupOp>(Queue::bulk, 0);
    if (index >= count) at.emit<WaitGroupOp>(Queue::bulk_read, count - 1);
    store_window(at, buffers[index % count], part);
    at.emit<CopyOp>(at.getType<TokenType>(), buffers[index % count], window, Value(), Value(),
                    Engine::tma, caching)
        .setAdd(adds);
  }
  explain(store,
          fmt::format("{} through shared memory, in {} slices{}", adds ? "addition" : "store",
                      extent / width, by_tma ? ", by TMA" : ""));
  store->erase();
}

/// Calls `replace` with each write that could go in slices, and its tile before any change of
/// layout.
void for_each_sliced(LaunchOp launch, function_ref<void(Operation*, Value)> replace) {
  for (StoreOp store : collect<StoreOp>(launch)) {
    const Access access = *Access::of(store);
    auto convert = store.getValue().getDefiningOp<ConvertOp>();
    if (!convert || !access.global || !access.indices.empty() || access.mask ||
        access.contiguous_axis() < 0)
      continue;
    replace(store, convert.getSource());
    if (convert->use_empty()) convert.erase();
  }
  for (AtomicOp op : collect<AtomicOp>(launch)) {
    if (!suits_tma(op, launch)) continue;
    auto convert = op.getValues().front().getDefiningOp<ConvertOp>();
    replace(op, convert ? convert.getSource() : op.getValues().front());
    if (convert && convert->use_empty()) convert.erase();
  }
}

}  // namespace

void stage_stores(LaunchOp launch) {
  const bool has_products = holds<MmaOp, TmemMmaOp>(*launch);
  const auto store_directly = [](LaunchOp trial) {
    for_each_sliced(trial, [](Operation* op, Value tile) {
      if (auto store = dyn_cast<StoreOp>(op)) store.getValueMutable().assign(tile);
    });
  };
  // Each role that stores gets an equal share, or the first would leave the others only slivers.
  llvm::SmallDenseMap<Operation*, int64_t> rooms;
  for_each_sliced(launch, [&](Operation* store, Value) { rooms[Team(store).role] = 0; });
  if (rooms.empty()) return;
  const int64_t all = measure_room(launch, expand_exchanges, store_directly).without_slices;
  for (auto& [role, room] : rooms) room = all / rooms.size();
  // Each kind is sure of its thinnest slice. An addition with no room for that stays as it is.
  DenseMap<StoreKind, int64_t> reserved;
  for_each_sliced(launch, [&](Operation* store, Value tile) {
    const Team team(store);
    const int64_t bytes =
        team.copies * round_up(thinnest_slice(tile, Access::of(store)->contiguous_axis()), 1024);
    if (has_products && obstacle_to_tma(store, launch).empty() &&
        (isa<StoreOp>(store) || bytes <= rooms[team.role]) &&
        reserved.try_emplace(kind_of(store, tile), bytes).second)
      rooms[team.role] -= bytes;
  });
  Stagings stagings;
  for_each_sliced(launch, [&](Operation* store, Value tile) {
    int64_t& room = rooms[Team(store).role];
    if (const auto own = reserved.find(kind_of(store, tile)); own != reserved.end())
      room += std::exchange(own->second, 0);
    else if (isa<AtomicOp>(store))
      return;
    stage(store, tile, launch, has_products, stagings, room);
  });
}

}  // namespace kiln::ir
