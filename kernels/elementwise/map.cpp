#include "kernels/map.h"

#include <algorithm>
#include <bit>

#include "dsl/launch_early.h"

namespace kiln::kernels {
namespace {

/// Two 16-byte accesses for each thread of four warps. Larger tiles are a little slower.
constexpr int64_t tile_bytes = 4096;

Value is_row_major(const Tensor& tensor) {
  Value dense = true, span = 1;
  for (int axis = tensor.rank() - 1; axis >= 0; --axis) {
    if (!tensor.has_stride(axis)) return false;
    dense = dense && (tensor.dim(axis) == 1 || tensor.stride(axis) == span);
    span = span * tensor.dim(axis);
  }
  return dense;
}

/// An axis before the last along which some tensor is contiguous, or -1.
int crossing_axis(const std::vector<Tensor>& tensors) {
  for (const Tensor& tensor : tensors)
    for (int axis = 0; axis + 1 < tensor.rank(); ++axis)
      if (tensor.is_contiguous(axis) && !tensor.is_contiguous(-1)) return axis;
  return -1;
}

/// Views the tensors as [batch, rows, columns], and gives the tile of [rows, columns] for a block.
Shape arrange(std::vector<Tensor>& tensors) {
  int widest = 2;
  Value dense = true;
  for (const Tensor& tensor : tensors) {
    widest = std::max(widest, size_of(tensor.dtype()));
    dense = dense && is_row_major(tensor);
  }
  const int64_t elements = tile_bytes / widest;
  if (tensors[0].rank() < 2 || choose(dense)) {
    for (Tensor& tensor : tensors) tensor = tensor.flatten().expand_dims(0).expand_dims(0);
    return {1, elements};
  }

  const int crossing = crossing_axis(tensors), last = tensors[0].rank() - 1;
  if (crossing < 0) {
    for (Tensor& tensor : tensors) tensor = tensor.merge_axes(0, last).expand_dims(0);
    const int64_t columns = std::bit_ceil<uint64_t>(choose_extent(tensors[0].dim(2), elements));
    return {elements / columns, columns};
  }
  std::vector<int> order;
  for (int axis = 0; axis < last; ++axis)
    if (axis != crossing) order.push_back(axis);
  order.insert(order.end(), {crossing, last});
  for (Tensor& tensor : tensors) tensor = tensor.permute(order).merge_axes(0, last - 1);
  // Both axes need long runs. Part of a sector is slow to write, so unaligned rows get fewer ends.
  const Tensor& y = tensors.back();
  if (!y.is_contiguous(2) || !y.has_stride(1) || choose(y.stride(1) * size_of(y.dtype()) % 32 == 0))
    return {64, 64};
  const int64_t columns =
      std::bit_ceil<uint64_t>(std::max<int64_t>(choose_extent(y.dim(2), 256), 64));
  return {(widest == 8 ? 4096 : 8192) / columns, columns};
}

/// If the rows or the columns are few, and one tensor has them end to end, `for_rows` moves that.
bool map_thin(std::vector<Tensor> tensors, size_t inputs,
              const std::function<Values(const Values&)>& function) {
  constexpr int thin = 32;
  if (choose(tensors[0].dim(2) > thin)) {
    if (choose(tensors[0].dim(1) > thin)) return false;
    for (Tensor& tensor : tensors) tensor = tensor.transpose();
  }
  const auto lead =
      std::ranges::find_if(tensors, [](const Tensor& tensor) { return tensor.is_contiguous(2); });
  if (lead == tensors.end() || choose(tensors[0].dim(0) > 1)) return false;
  for (Tensor& tensor : tensors) tensor = tensor[0];
  const auto body = [&](Rows& rows) {
    Values operands;
    rows.for_chunks([&] {
      for (size_t i = 0; i < inputs; ++i) operands.push_back(rows.load(tensors[i]));
    });
    const Values results = function(operands);
    for (size_t i = inputs; i < tensors.size(); ++i)
      rows.store(tensors[i], [&] { return results.at(i - inputs); });
  };
  for_rows(*lead, 1, body, {.elements_per_thread = size_of(lead->dtype()) < 4 ? 32 : 16});
  return true;
}

}  // namespace

void map_elements(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
                  const std::function<Values(const Values&)>& function, Location where) {
  std::vector<Tensor> tensors;
  for (const Tensor& input : inputs)
    tensors.push_back(input.broadcast_to(outputs[0].shape(), where));
  tensors.insert(tensors.end(), outputs.begin(), outputs.end());
  const Shape tile = arrange(tensors);
  const bool crossing = crossing_axis(tensors) >= 0;
  if (crossing && map_thin(tensors, inputs.size(), function)) return;
  const Value down = cdiv(tensors[0].dim(1), tile[0]), across = cdiv(tensors[0].dim(2), tile[1]);
  const auto body = [&] {
    // Where orders differ, the blocks that run at once make a square too.
    const TileIndex place = crossing            ? banded_tile(block(0), down, across, 4)
                            : choose(down == 1) ? TileIndex{0, block(0)}
                                                : TileIndex{block(0) / across, block(0) % across};
    const Values index = {block(1), place.row, place.column};
    Values operands;
    for (size_t i = 0; i < inputs.size(); ++i)
      operands.push_back(load(tensors[i].tile(tile, index, where), {}, where));
    const Values results = function(operands);
    for (size_t i = 0; i < outputs.size(); ++i)
      store(tensors[inputs.size() + i].tile(tile, index, where),
            {cast(results.at(i), outputs[i].dtype()), where});
  };
  const Grid grid{down * across, tensors[0].dim(0)};
  // An early launch may not use read-only loads, with which unaligned rows are read in wide words.
  crossing ? launch({grid, 8}, body, where) : launch_early({grid, 4}, body, where);
}

}  // namespace kiln::kernels
