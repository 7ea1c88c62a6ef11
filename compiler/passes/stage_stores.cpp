#include "kiln/compiler/ir/uses.h"
#include "kiln/compiler/passes/coalescing.h"
#include "kiln/compiler/passes/passes.h"

namespace kiln::ir {

namespace {

/// Two slices of this size keep TMA busy, and leave the most to the pipelines.
constexpr int64_t slice_bytes = int64_t{16} * 1024;

Type sliced_type(Type tile, int axis, int64_t width) {
  const auto whole = cast<RankedTensorType>(tile);
  Point shape(whole.getShape());
  shape[axis] = width;
  return RankedTensorType::get(shape, whole.getElementType(), whole.getEncoding());
}

/// The widest slices of `axis` that all threads have a part of, and of which two fit in `room` if
/// any do. Rows of whole cache lines come before that, as long as one slice fits.
int64_t slice_width(Value tile, int axis, int64_t room) {
  const int64_t budget = std::min(slice_bytes, room / 2);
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
      if (product(shape_of(tile)) / extent * width * bytes <= budget) return width;
    }
    if (best < extent && (line == 16 || product(shape_of(tile)) / extent * best * bytes <= room))
      return best;
  }
  return extent;
}

void stage(StoreOp store, Value tile, LaunchOp launch) {
  Access access = *Access::of(store);
  const int axis = access.contiguous_axis();
  const Team team(store);
  // TMA's writes stay unordered for long, so no other access may depend on them.
  const bool by_tma = !store.getNoTma() && tma_axes(access) && !collect<MmaOp>(launch).empty() &&
                      touches_on(access.global, launch).size() == 1;
  const int64_t room = (target_of(store).shared_bytes / std::max<int>(1, launch.getOccupancy()) -
                        shared_bytes_so_far(launch) - 1024) /
                       team.copies;
  const int64_t extent = access.shape[axis];
  const int64_t width = slice_width(tile, axis, room);
  if (!by_tma && width == extent) return;

  OpBuilder builder(store);
  const Location where = store.getLoc();
  const Type type = sliced_type(tile.getType(), axis, width);
  const ArrayRef<int64_t> shape = cast<RankedTensorType>(type).getShape();
  SmallVector<Value> buffers;
  // With a buffer for each slice the threads never wait for TMA, but other exchanges come first.
  const int64_t useful = collect<ConvertOp>(launch).size() == 1
                             ? extent / width
                             : std::min<int64_t>(extent / width, 2);
  const int count = static_cast<int>(std::clamp<int64_t>(
      room / round_up(product(shape) * access.bytes, 1024), 1, std::min<int64_t>(useful, 8)));
  for (int i = 0; i < (by_tma ? count : 1); ++i)
    buffers.push_back(new_shared(builder, where, "staged", shape, access.element));

  for (int64_t index = 0; index < extent / width; ++index) {
    Point offset(access.rank(), 0);
    offset[axis] = index * width;
    const Value window = sub_window(builder, where, access.window, offset, shape);
    const Value part = ExtractOp::create(builder, where, type, tile, axis, offset[axis]);
    if (!by_tma) {
      StoreOp piece = store_window(builder, where, window, part);
      piece.setCaching(store.getCaching());
      builder.setInsertionPoint(piece);
      const ThreadsAttr layout =
          preferred_layout(store.getContext(), shape, team.threads(), {piece});
      store_window(builder, where, buffers.front(), part);
      piece.getValueMutable().assign(load_window(builder, where, buffers.front(), layout));
      builder.setInsertionPoint(store);
      continue;
    }
    // An earlier trip may have stored to the same place, so its writes must have landed.
    if (index == 0) WaitGroupOp::create(builder, where, Queue::bulk, 0);
    if (index >= count) WaitGroupOp::create(builder, where, Queue::bulk_read, count - 1);
    store_window(builder, where, buffers[index % count], part);
    CopyOp::create(builder, where, builder.getType<TokenType>(), buffers[index % count], window,
                   Value(), Value(), Engine::tma, store.getCaching());
  }
  explain(store, fmt::format("store through shared memory, in {} slices{}", extent / width,
                             by_tma ? ", by TMA" : ""));
  store.erase();
}

}  // namespace

void stage_stores(LaunchOp launch) {
  for (StoreOp store : collect<StoreOp>(launch)) {
    const Access access = *Access::of(store);
    auto convert = store.getValue().getDefiningOp<ConvertOp>();
    if (!convert || !access.global || !access.indices.empty() || access.mask ||
        access.contiguous_axis() < 0)
      continue;
    stage(store, convert.getSource(), launch);
    if (convert->use_empty()) convert.erase();
  }
}

}  // namespace kiln::ir
