#include "runtime/array.h"

#include <algorithm>
#include <cstring>

#include "runtime/internal/geometry.h"
#include "runtime/internal/text.h"

namespace kiln {
namespace {

using detail::refuse;

template <class T>
void upload(const Array& array, const std::vector<T>& values) {
  if (std::ssize(values) != element_count(array)) {
    refuse(describe(array), " needs ", element_count(array), " values, not ", values.size());
  }
  if (values.empty()) return;
  const DType dtype = array.dtype();
  const size_t size = size_of(dtype);
  std::vector<std::byte> bytes(values.size() * size);
  for (size_t i = 0; i < values.size(); ++i) {
    if (std::is_integral_v<T> && (dtype == i64 || dtype == u64)) {
      std::memcpy(&bytes[i * size], &values[i], sizeof(T));  // A double would lose the low bits.
    } else {
      encode(dtype, static_cast<double>(values[i]), &bytes[i * size]);
    }
  }
  array.device().upload(array.view().data, bytes.data(), bytes.size());
}

template <class T>
std::vector<T> download(const Array& array) {
  const std::vector<std::byte> bytes = array.bytes();
  const DType dtype = array.dtype();
  const size_t size = size_of(dtype);
  std::vector<T> values(bytes.size() / size);
  for (size_t i = 0; i < values.size(); ++i) {
    if constexpr (!std::is_integral_v<T>) {
      values[i] = static_cast<T>(decode(dtype, &bytes[i * size]));
    } else if (dtype == i64 || dtype == u64) {
      std::memcpy(&values[i], &bytes[i * size], size);
    } else {
      encode(i64, decode(dtype, &bytes[i * size]), &values[i]);
    }
  }
  return values;
}

detail::Footprint footprint_of(TensorView view) {
  const detail::Geometry geometry = detail::canonicalize(view);
  if (!geometry.valid) refuse(describe(view), " has a negative extent or reaches past any memory");
  return geometry.footprint;
}

}  // namespace

Array::Array(Device& device, DType dtype, const std::vector<int64_t>& shape)
    : device_(&device), view_(row_major(nullptr, dtype, shape)) {
  memory_bytes_ = footprint_of(view_).end;
  view_.device = device.ordinal();
  if (memory_bytes_ == 0) return;
  view_.data = device.allocate(memory_bytes_);
  memory_.reset(view_.data, [&device](void* memory) { device.release(memory); });
}

Array::Array(Device& device, DType dtype, const std::vector<int64_t>& shape,
             const std::vector<float>& values)
    : Array(device, dtype, shape) {
  upload(*this, values);
}

Array::Array(Device& device, DType dtype, const std::vector<int64_t>& shape,
             const std::vector<double>& values)
    : Array(device, dtype, shape) {
  upload(*this, values);
}

Array::Array(Device& device, DType dtype, const std::vector<int64_t>& shape,
             const std::vector<int64_t>& values)
    : Array(device, dtype, shape) {
  upload(*this, values);
}

Array Array::from_bytes(Device& device, DType dtype, const std::vector<int64_t>& shape,
                        std::span<const std::byte> bytes) {
  Array array(device, dtype, shape);
  if (bytes.size() != array.memory_bytes_) {
    refuse(describe(array), " needs ", array.memory_bytes_, " bytes, not ", bytes.size());
  }
  if (!bytes.empty()) device.upload(array.view_.data, bytes.data(), bytes.size());
  return array;
}

Array Array::strided(const std::vector<int64_t>& shape, const std::vector<int64_t>& strides,
                     int64_t offset) const {
  if (shape.size() != strides.size()) {
    refuse("a view of ", shape.size(), " axes was given ", strides.size(), " strides");
  }
  const uintptr_t address =
      reinterpret_cast<uintptr_t>(view_.data) + static_cast<uint64_t>(offset) * size_of(dtype());
  Array other = *this;
  other.view_ = row_major(reinterpret_cast<void*>(address), dtype(), shape);
  other.view_.device = view_.device;
  std::copy(strides.begin(), strides.end(), other.view_.strides.begin());
  const detail::Footprint footprint = footprint_of(other.view_);
  const auto base = reinterpret_cast<uintptr_t>(memory_.get());
  if (!footprint.empty() && (footprint.begin < base || footprint.begin > footprint.end ||
                             footprint.end > base + memory_bytes_)) {
    refuse("the view ", describe(other), " reaches outside its array");
  }
  return other;
}

std::vector<int64_t> Array::shape() const {
  return {view_.shape.begin(), view_.shape.begin() + view_.rank};
}

std::vector<std::byte> Array::bytes() const {
  const detail::Footprint footprint = footprint_of(view_);
  if (footprint.empty()) return {};
  std::vector<std::byte> memory(footprint.end - footprint.begin);
  device_->download(memory.data(), reinterpret_cast<void*>(footprint.begin), memory.size());
  if (view_.strides == row_major(nullptr, dtype(), shape()).strides) return memory;

  const int64_t size = size_of(dtype());
  const std::byte* origin = &memory[reinterpret_cast<uintptr_t>(view_.data) - footprint.begin];
  std::vector<std::byte> gathered(element_count(view_) * size);
  std::array<int64_t, max_rank> index{};
  int64_t offset = 0;
  for (size_t at = 0; at < gathered.size(); at += size) {
    std::memcpy(&gathered[at], origin + offset * size, size);
    for (int axis = view_.rank - 1; axis >= 0; --axis) {
      if (++index[axis] < view_.shape[axis]) {
        offset += view_.strides[axis];
        break;
      }
      offset -= view_.strides[axis] * (view_.shape[axis] - 1);
      index[axis] = 0;
    }
  }
  return gathered;
}

std::vector<float> Array::floats() const { return download<float>(*this); }
std::vector<double> Array::doubles() const { return download<double>(*this); }
std::vector<int64_t> Array::integers() const { return download<int64_t>(*this); }

std::vector<Array> run_call(const Kernel& kernel, Device& device, const Call& call) {
  std::vector<Array> outputs;
  std::vector<Argument> positional(call.positional.begin(), call.positional.end());
  for (const TensorView& output : kernel.outputs(device, call)) {
    const std::vector<int64_t> shape(output.shape.begin(), output.shape.begin() + output.rank);
    positional.emplace_back(outputs.emplace_back(device, output.dtype, shape)).tensor.fresh = true;
  }
  kernel.launch(device, {positional, call.named, call.workspace});
  return outputs;
}

}  // namespace kiln
