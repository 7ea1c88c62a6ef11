#include "kiln/kernels/map.h"

#include <algorithm>
#include <bit>

namespace kiln::kernels {
namespace {

constexpr int warps = 8;
/// Two 16-byte accesses a thread keep memory busy, and leave registers for a full SM of threads.
constexpr int64_t tile_bytes = warps * 32 * 32;

Value is_row_major(const Tensor& tensor) {
  Value dense = true, span = 1;
  for (int axis = tensor.rank() - 1; axis >= 0; --axis) {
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
  // Both axes need long runs, so the tile is square unless the tensor is thin.
  std::vector<int> order;
  for (int axis = 0; axis < last; ++axis)
    if (axis != crossing) order.push_back(axis);
  order.insert(order.end(), {crossing, last});
  for (Tensor& tensor : tensors) tensor = tensor.permute(order).merge_axes(0, last - 1);
  if (choose(tensors[0].dim(2) <= 8)) return {512, 8};
  return choose(tensors[0].dim(1) <= 8) ? Shape{8, 512} : Shape{64, 64};
}

}  // namespace

void map_elements(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs,
                  const std::function<Values(const Values&)>& function, Location where) {
  std::vector<Tensor> tensors;
  for (const Tensor& input : inputs)
    tensors.push_back(input.broadcast_to(outputs[0].shape(), where));
  tensors.insert(tensors.end(), outputs.begin(), outputs.end());
  const Shape tile = arrange(tensors);
  const Value down = cdiv(tensors[0].dim(1), tile[0]), across = cdiv(tensors[0].dim(2), tile[1]);
  const auto body = [&] {
    const Value row = block(0) / across;
    const Values index = {row / down, row % down, block(0) % across};
    Values operands;
    for (size_t i = 0; i < inputs.size(); ++i)
      operands.push_back(load(tensors[i].tile(tile, index, where), {}, where));
    const Values results = function(operands);
    for (size_t i = 0; i < outputs.size(); ++i)
      store(tensors[inputs.size() + i].tile(tile, index, where),
            {cast(results.at(i), outputs[i].dtype()), where});
  };
  launch({.grid = tensors[0].dim(0) * down * across, .warps = warps}, body, where);
}

}  // namespace kiln::kernels
