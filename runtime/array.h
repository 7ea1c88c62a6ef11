#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <vector>

#include "kernel.h"

namespace kiln {

/// A tensor that owns its memory, on a device that must outlive it. Copies share the memory.
class KILN_API Array {
 public:
  /// Row-major and not initialised.
  Array(Device& device, DType dtype, const std::vector<int64_t>& shape);
  /// Row-major, from one value for each element, converted as by `encode`.
  Array(Device& device, DType dtype, const std::vector<int64_t>& shape,
        const std::vector<float>& values);
  Array(Device& device, DType dtype, const std::vector<int64_t>& shape,
        const std::vector<double>& values);
  Array(Device& device, DType dtype, const std::vector<int64_t>& shape,
        const std::vector<int64_t>& values);
  Array(Device& device, DType dtype, const std::vector<int64_t>& shape,
        std::initializer_list<double> values)
      : Array(device, dtype, shape, std::vector<double>(values)) {}
  /// Row-major, from elements that are already encoded.
  static Array from_bytes(Device& device, DType dtype, const std::vector<int64_t>& shape,
                          std::span<const std::byte> bytes);

  /// Another view of the same memory. Strides and `offset` count elements.
  Array strided(const std::vector<int64_t>& shape, const std::vector<int64_t>& strides,
                int64_t offset = 0) const;

  Device& device() const { return *device_; }
  DType dtype() const { return view_.dtype; }
  std::vector<int64_t> shape() const;
  const TensorView& view() const { return view_; }
  operator const TensorView&() const { return view_; }

  // These wait for the device, and give the elements in row-major order.
  std::vector<float> floats() const;
  std::vector<double> doubles() const;
  std::vector<int64_t> integers() const;
  std::vector<std::byte> bytes() const;

 private:
  Device* device_;
  TensorView view_;
  std::shared_ptr<void> memory_;
  size_t memory_bytes_ = 0;
};

inline const TensorView& view_of(const Array& array) { return array.view(); }

/// Allocates the outputs, which `call` leaves out, and launches on the device's default stream.
/// The simulator reports an element of theirs that the kernel leaves unwritten.
KILN_API std::vector<Array> run_call(const Kernel& kernel, Device& device, const Call& call);

/// `run(rms_norm, device, x, weight, Named{"eps", 1e-6})[0].floats()`
template <class... Arguments>
std::vector<Array> run(const Kernel& kernel, Device& device, const Arguments&... arguments) {
  return run_call(kernel, device, call_with(arguments...));
}

}  // namespace kiln
