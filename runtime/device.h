#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tensor_view.h"

struct CUstream_st;

namespace kiln {

namespace detail {

/// A loaded entry point, in the device's own terms. It lives as long as the device.
using Function = const void*;

struct TensorMapSpec {
  DType dtype = f32;
  int rank = 0;
  void* address = nullptr;                 ///< Null for a map whose every copy is out of bounds.
  std::array<uint64_t, 5> extents{};       ///< Dimension 0 is innermost.
  std::array<uint64_t, 4> byte_strides{};  ///< Of dimensions 1 and up.
  std::array<uint32_t, 5> box{};
  int swizzle_bytes = 0;
  bool im2col = false;  ///< Then `box` starts with the channels and the pixels.
  std::array<int, 3> lower_corner{}, upper_corner{};
  std::array<uint32_t, 5> steps{1, 1, 1, 1, 1};
};

/// Global memory that a launch may touch, for a device that checks accesses.
struct Region {
  std::string_view name;
  TensorView tensor;
  /// For memory that starts unwritten: where the device notes, from one launch of a call to the
  /// next, which bytes have been written. It starts empty.
  std::vector<uint16_t>* written = nullptr;
  /// The call only reads it, and the caller or an earlier launch has waited for what wrote it.
  bool is_settled = false;
};

struct LaunchConfig {
  std::array<uint32_t, 3> grid{1, 1, 1}, block{1, 1, 1}, cluster{1, 1, 1};
  uint32_t shared_bytes = 0;
  bool cooperative = false;
  bool dependent = false;
  std::span<const Region> regions;  ///< Filled only if `Device::is_simulator()`.
};

/// What timing a kernel, and judging the time, need to know of a GPU.
struct Card {
  size_t l2_bytes = 0;
  double hertz = 0, bytes_a_second = 0;  ///< At its highest clocks.
  int sms = 0;                           ///< Of the whole GPU, also for a partition.
};

}  // namespace detail

/// A GPU or the simulator. `stream` is a CUstream, which the simulator ignores.
class KILN_API Device {
 public:
  Device();
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  virtual std::string name() const = 0;
  /// Such as "sm_90a".
  virtual std::string_view target() const = 0;
  virtual int sm_count() const = 0;
  virtual bool is_simulator() const = 0;
  /// The `TensorView::device` of this device's memory.
  virtual int ordinal() const { return TensorView::host; }

  /// Aligned to 256 bytes.
  virtual void* allocate(size_t bytes) = 0;
  virtual void release(void* memory) noexcept = 0;
  /// These three return when the copy, and all earlier work, is done.
  virtual void upload(void* destination, const void* source, size_t bytes) = 0;
  virtual void download(void* destination, const void* source, size_t bytes) = 0;
  virtual void copy(void* destination, const void* source, size_t bytes);
  virtual void fill(void* destination, uint8_t byte, size_t bytes, void* stream) = 0;
  virtual void synchronize(void* stream) = 0;

  // What the runtime launches through. Programs call kernels instead.

  /// The part of this device that runs the work of `stream`. A green context, or a client of MPS,
  /// has fewer SMs than its GPU.
  virtual Device& partition(void* /*stream*/) { return *this; }
  virtual detail::Function load(std::string_view ptx, std::span<const char> cubin,
                                std::string_view entry, uint32_t shared_bytes) = 0;
  /// 0 if the device cannot run even one cluster of the launch.
  virtual int resident_blocks(detail::Function function, const detail::LaunchConfig& config) = 0;
  /// Writes 128 bytes, aligned to 64.
  virtual void encode_tensor_map(const detail::TensorMapSpec& spec, void* map) = 0;
  /// Points an encoded map at other memory, if the device can.
  virtual bool move_tensor_map(void* /*map*/, void* /*address*/) { return false; }
  /// `arguments` points at each parameter's bytes, as for cuLaunchKernel.
  virtual void launch(detail::Function function, const detail::LaunchConfig& config,
                      void** arguments, void* stream) = 0;
  /// After a call's last launch: throws a finding if it left an element of `output` unwritten.
  virtual void require_written(const detail::Region& /*output*/) {}
  /// Workspace, ordered on a stream.
  virtual void* allocate_on(void* /*stream*/, size_t bytes) { return allocate(bytes); }
  virtual void release_on(void* /*stream*/, void* memory) noexcept { release(memory); }
  /// Fills `sides` with streams that start after the work now on `stream`.
  virtual void fork(void* stream, std::span<void*> sides);
  /// Makes `stream` wait for the streams that `fork` gave.
  virtual void join(void* /*stream*/, std::span<void* const> /*sides*/) {}
  /// None if the device cannot time its work, as the simulator cannot.
  virtual std::optional<detail::Card> card() const { return {}; }
  /// The device's seconds for each of `runs` calls of `launch`, which uses the default stream.
  virtual double time(const std::function<void()>& launch, int runs);

  /// Never shared by two devices, even one made where another was destroyed.
  uint64_t serial() const { return serial_; }

 private:
  uint64_t serial_;
};

/// Whether a driver and a GPU are present.
KILN_API bool has_gpu();
/// Throws, with the cause, if there is no driver or no such GPU.
KILN_API Device& gpu(int ordinal = 0);

/// Where work runs: a device's default stream, or the caller's CUDA stream.
struct Stream {
  Stream(Device& on, void* cuda_stream = nullptr) : device(&on), handle(cuda_stream) {}
  Stream(CUstream_st* cuda_stream) : handle(cuda_stream) {}

  Device* device = nullptr;  ///< Null: the GPU of the caller's context, or else of the tensors.
  void* handle = nullptr;
};

}  // namespace kiln
