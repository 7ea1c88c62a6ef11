#include "runtime/tensor_view.h"

#include <algorithm>

#include "runtime/internal/dlpack.h"
#include "runtime/internal/geometry.h"
#include "runtime/internal/text.h"

namespace kiln {

using detail::refuse;

std::string describe(const TensorView& tensor) {
  std::string text = detail::concat(tensor.dtype, "[");
  for (int axis = 0; axis < std::min(tensor.rank, max_rank); ++axis) {
    text += detail::concat(axis > 0 ? "," : "", tensor.shape[axis]);
  }
  return text + "]";
}

int64_t element_count(const TensorView& tensor) {
  uint64_t count = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) count *= tensor.shape[axis];
  return static_cast<int64_t>(count);
}

TensorView row_major(void* data, DType dtype, std::span<const int64_t> shape) {
  if (shape.size() > max_rank) {
    refuse("a tensor has ", shape.size(), " axes; the most is ", max_rank);
  }
  TensorView view{.data = data, .dtype = dtype, .rank = static_cast<int>(shape.size())};
  uint64_t stride = 1;  // May wrap: such a view is refused where it is used.
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.shape[axis] = shape[axis];
    view.strides[axis] = static_cast<int64_t>(stride);
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return view;
}

TensorView detail::from_dltensor(const void* dltensor) {
  const auto& tensor = *static_cast<const DLTensor*>(dltensor);
  const std::optional<DType> dtype = from_dlpack(tensor.dtype);
  if (!dtype) {
    refuse("DLPack's type of code ", tensor.dtype.code, ", ", tensor.dtype.bits, " bits and ",
           tensor.dtype.lanes, " lanes is not one of Kiln's dtypes");
  }
  if (tensor.ndim < 0 || (tensor.ndim > 0 && tensor.shape == nullptr)) {
    refuse("a DLPack tensor has no shape");
  }
  void* data =
      reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset);
  TensorView view = row_major(data, *dtype, std::span<const int64_t>(tensor.shape, tensor.ndim));
  if (tensor.strides != nullptr) std::copy_n(tensor.strides, view.rank, view.strides.begin());
  switch (tensor.device.device_type) {
    case kDLCPU: view.device = TensorView::host; break;
    case kDLCUDA: view.device = tensor.device.device_id; break;
    // Pinned and managed memory can be reached from the host and from any GPU.
    case kDLCUDAHost:
    case kDLCUDAManaged: view.device = TensorView::unstated; break;
    default:
      refuse("a tensor is on DLPack's device type ", static_cast<int>(tensor.device.device_type),
             ", which is neither CUDA nor the host");
  }
  return view;
}

detail::TensorClass detail::classify(const TensorView& tensor,
                                     const std::vector<int64_t>* fixed_lengths) {
  TensorView canonical = tensor;
  TensorClass layout = canonicalize(canonical).layout;
  if (fixed_lengths != nullptr && layout.unit_axis >= 0 &&
      std::ranges::count(*fixed_lengths, tensor.shape[layout.unit_axis]) == 0) {
    layout.aligned_extent = false;
    layout.aligned_strides = tensor.rank == 1;
  }
  return layout;
}

}  // namespace kiln
