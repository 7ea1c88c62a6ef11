#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <vector>

#include "dtype.h"

namespace kiln {

inline constexpr int max_rank = 8;

/// A view of the caller's memory. Strides count elements, and may be zero or negative.
struct KILN_API TensorView {
  static constexpr int host = -1;      ///< Host memory, which the simulator takes.
  static constexpr int unstated = -2;  ///< Taken to be on the stream's device.

  void* data = nullptr;
  DType dtype = f32;
  int rank = 0;
  std::array<int64_t, max_rank> shape{};
  std::array<int64_t, max_rank> strides{};
  int device = unstated;  ///< A GPU's ordinal, `host` or `unstated`.
  bool read_only = false;
  /// Of an output that holds nothing yet. The simulator reports any element that a call leaves so.
  bool fresh = false;
  /// Promises that no work in flight writes it, as for a model's weights. The simulator then lets a
  /// dependent launch read it before it waits.
  bool settled = false;
};

/// Such as "bf16[128,64]".
KILN_API std::string describe(const TensorView& tensor);
KILN_API int64_t element_count(const TensorView& tensor);

/// A dense view whose last axis has stride 1. `data` may be null where only the type matters.
KILN_API TensorView row_major(void* data, DType dtype, std::span<const int64_t> shape);
inline TensorView row_major(void* data, DType dtype, std::initializer_list<int64_t> shape) {
  return row_major(data, dtype, std::span(shape.begin(), shape.size()));
}

namespace detail {

// DLPack's structs are recognised by their members, so that Kiln's headers need no dlpack.h.
template <class T>
concept DlpackTensor = requires(T t) { t.byte_offset, t.dtype.lanes, t.device.device_type; };
template <class T>
concept ManagedDlpackTensor = DlpackTensor<decltype(T::dl_tensor)>;

KILN_API TensorView from_dltensor(const void* dltensor);

}  // namespace detail

/// The view of a DLTensor, DLManagedTensor or DLManagedTensorVersioned.
template <class T>
  requires detail::DlpackTensor<T> || detail::ManagedDlpackTensor<T>
TensorView view_of(const T& tensor) {
  if constexpr (detail::DlpackTensor<T>) {
    return detail::from_dltensor(&tensor);
  } else {
    TensorView view = detail::from_dltensor(&tensor.dl_tensor);
    if constexpr (requires { tensor.flags; }) view.read_only = (tensor.flags & 1U) != 0;
    return view;
  }
}

namespace detail {

/// What compiled code may assume about a tensor's layout. The stride of an axis of extent 1 counts
/// as 0 throughout. An empty tensor has address 0 and strides (0, ..., 0, 1), whatever was passed.
struct TensorClass {
  /// The last axis of stride 1; if there is none, the last of extent 1; else -1.
  int unit_axis = -1;
  bool aligned_base = false;     ///< The address is a multiple of 16.
  bool aligned_strides = false;  ///< Every other stride is a multiple of 16 bytes, and none is < 0.
  bool aligned_extent = false;   ///< The unit axis's extent is a multiple of 16 bytes.
  bool small = false;            ///< The element count and every |offset| are below 2^31 - 2^24.

  bool operator==(const TensorClass&) const = default;
};

/// With `fixed_lengths`, it is the class of all tensors like this one but for the length of their
/// rows, unless that length is in the list.
KILN_API TensorClass classify(const TensorView& tensor,
                              const std::vector<int64_t>* fixed_lengths = nullptr);

}  // namespace detail
}  // namespace kiln
