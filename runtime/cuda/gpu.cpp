#include "kiln/runtime/cuda/gpu.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "kiln/runtime/cuda/driver.h"
#include "kiln/runtime/cuda/side_streams.h"
#include "kiln/runtime/cuda/timer.h"
#include "kiln/runtime/internal/growing_list.h"
#include "kiln/runtime/internal/memo.h"
#include "kiln/runtime/internal/text.h"

namespace kiln::cuda {
namespace {

using detail::refuse;

/// Kiln's cubins come from CUDA 13's assembler. An older driver compiles their PTX instead.
constexpr int cubin_version = 13000;
/// Freed workspace is kept up to this size, since asking the system again takes a millisecond.
constexpr uint64_t kept_workspace_bytes = uint64_t{256} << 20;

/// A GPU that Kiln does not know runs the PTX of the nearest portable target.
std::string_view target_of(int capability) {
  if (const char* asked = std::getenv("KILN_GPU_TARGET"); asked != nullptr && *asked != 0) {
    for (const auto& [name, needs] : {std::pair("sm_80", 80), {"sm_86", 86}, {"sm_89", 89}})
      if (std::string_view(asked) == name && capability >= needs) return name;
    refuse("KILN_GPU_TARGET must be sm_80, sm_86 or sm_89, and no newer than the GPU");
  }
  switch (capability) {
    case 80: return "sm_80";
    case 86:
    case 87: return "sm_86";
    case 90: return "sm_90a";
    case 100: return "sm_100a";
    case 103: return "sm_103a";
    case 120: return "sm_120a";
    default: return "sm_89";
  }
}

int tensor_map_type(DType type) {
  switch (type) {
    case i16:
    case u16: return 1;
    case u32: return 2;
    case i32: return 3;
    case u64: return 4;
    case i64: return 5;
    case f16: return 6;
    case f32: return 7;
    case f64: return 8;
    case bf16: return 9;
    case tf32: return 11;
    default: return 0;  // Bytes.
  }
}

/// Lets this thread load and create things while some stream is being captured.
class OutsideCapture {
 public:
  explicit OutsideCapture(const Driver& api) : api_(api) { api_.exchange_capture_mode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture() { api_.exchange_capture_mode(&mode_); }

 private:
  const Driver& api_;
  int mode_ = 2;  // Relaxed.
};

/// Makes a context of one GPU current. The caller's own is used if it is on that GPU. A thread
/// with none is given the primary context for good, as the CUDA runtime would do.
class ContextScope {
 public:
  explicit ContextScope(int ordinal) : api_(driver()) {
    int current = -1;
    const Result result = api_.context_device(&current);
    if (result == success && current == ordinal) return;
    constexpr const char* doing = "choosing a context";
    if (result != invalid_context) check(result, doing);
    // Retained each time and never released, so that it is alive even after a reset.
    Handle primary = nullptr;
    check(api_.retain_primary_context(&primary, ordinal), doing);
    check(result == success ? api_.push_context(primary) : api_.set_context(primary), doing);
    pushed_ = result == success;
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() {
    Handle popped = nullptr;
    if (pushed_) api_.pop_context(&popped);
  }

  const Driver* operator->() const { return &api_; }
  const Driver& operator*() const { return api_; }

 private:
  const Driver& api_;
  bool pushed_ = false;
};

struct DriverConfig {
  DriverConfig(const detail::LaunchConfig& from, Handle stream)
      : config{{from.grid[0], from.grid[1], from.grid[2]},
               {from.block[0], from.block[1], from.block[2]},
               from.shared_bytes,
               stream,
               attributes.data(),
               0} {
    const auto [x, y, z] = from.cluster;
    if (x * y * z > 1) attributes[config.attribute_count++] = {LaunchAttribute::cluster, {x, y, z}};
    if (from.cooperative)
      attributes[config.attribute_count++] = {LaunchAttribute::cooperative, {1}};
    if (from.dependent) attributes[config.attribute_count++] = {LaunchAttribute::dependent, {1}};
  }

  std::array<LaunchAttribute, 3> attributes;
  LaunchConfig config;
};

/// What `load` gives. Launching a context's own function spares the driver a look-up.
struct Entry {
  struct InContext {
    uint64_t context;
    Handle function;
  };

  static Entry& from(detail::Function loaded) {
    return *static_cast<Entry*>(const_cast<void*>(loaded));
  }
  const InContext* in(uint64_t context) const {
    return functions.find([=](const InContext& known) { return known.context == context; });
  }

  Handle kernel = nullptr;
  detail::GrowingList<InContext> functions;
};

struct EncodedMap {
  detail::TensorMapSpec spec;
  std::array<std::byte, 128> bytes;
};

bool same_map(const detail::TensorMapSpec& a, const detail::TensorMapSpec& b) {
  const auto all_of = [](const detail::TensorMapSpec& spec) {
    // Bound by position, so that a new member cannot be forgotten here.
    const auto& [dtype, rank, address, extents, byte_strides, box, swizzle_bytes, im2col, lower,
                 upper, steps] = spec;
    return std::tie(address, dtype, rank, extents, byte_strides, box, swizzle_bytes, im2col, lower,
                    upper, steps);
  };
  return all_of(a) == all_of(b);
}

/// Drivers set a bit in Blackwell's maps, and im2col maps, that makes TMA fault on small tensors.
constexpr unsigned fault_byte = 10, fault_mask = 1U << 5;

bool has_fault_bit(const void* map) {
  return (static_cast<const uint8_t*>(map)[fault_byte] & fault_mask) != 0;
}

void clear_fault_bit(void* map) { static_cast<uint8_t*>(map)[fault_byte] &= ~fault_mask; }

class Gpu final : public Device {
 public:
  explicit Gpu(int ordinal)
      : ordinal_(ordinal),
        capability_(10 * attribute(DeviceAttribute::major) + attribute(DeviceAttribute::minor)),
        sm_count_(attribute(DeviceAttribute::sm_count)),
        target_(target_of(capability_)) {
    if (capability_ < 80) {
      refuse(name(), " is too old: it is sm_", capability_, ", and Kiln needs sm_80 or later");
    }
  }

  std::string name() const override {
    std::array<char, 256> text{};
    check(driver().device_name(text.data(), text.size() - 1, ordinal_), "giving its name");
    return text.data();
  }
  std::string_view target() const override { return target_; }
  int sm_count() const override { return sm_count_; }
  bool is_simulator() const override { return false; }
  int ordinal() const override { return ordinal_; }

  void* allocate(size_t bytes) override {
    void* memory = nullptr;
    check(ContextScope(ordinal_)->allocate(&memory, std::max<size_t>(bytes, 1)), "allocating");
    return memory;
  }

  void release(void* memory) noexcept override {
    quietly([&](const Driver& api) { api.release(memory); });
  }

  void upload(void* destination, const void* source, size_t bytes) override {
    const ContextScope api(ordinal_);
    check(api->synchronize_context(), "uploading");
    check(api->upload(destination, source, bytes), "uploading");
    // A copy from pageable memory returns once it is staged.
    check(api->synchronize_stream(nullptr), "uploading");
  }

  void download(void* destination, const void* source, size_t bytes) override {
    const ContextScope api(ordinal_);
    check(api->synchronize_context(), "downloading");
    check(api->download(destination, source, bytes), "downloading");
  }

  void copy(void* destination, const void* source, size_t bytes) override {
    const ContextScope api(ordinal_);
    check(api->synchronize_context(), "copying");
    check(api->copy(destination, source, bytes), "copying");
    check(api->synchronize_stream(nullptr), "copying");
  }

  void fill(void* destination, uint8_t byte, size_t bytes, void* stream) override {
    check(ContextScope(ordinal_)->fill(destination, byte, bytes, stream), "filling memory");
  }

  void synchronize(void* stream) override {
    check(ContextScope(ordinal_)->synchronize_stream(stream), "waiting for a stream");
  }

  detail::Function load(std::string_view ptx, std::span<const char> cubin, std::string_view entry,
                        uint32_t shared_bytes) override {
    const ContextScope api(ordinal_);
    const OutsideCapture relaxed(*api);
    const int most_shared = attribute(DeviceAttribute::max_shared_bytes);
    if (shared_bytes > static_cast<uint32_t>(most_shared)) {
      refuse(entry, " needs ", shared_bytes, " bytes of shared memory; ", name(), " has ",
             most_shared);
    }
    const bool native = target_.substr(3).starts_with(std::to_string(capability_));
    const bool use_cubin = !cubin.empty() && native && api->version >= cubin_version;
    std::string image(use_cubin ? std::string_view(cubin.data(), cubin.size()) : ptx);

    constexpr const char* doing = "loading a kernel";
    const std::lock_guard lock(mutex_);
    auto library = libraries_.find(image);
    if (library == libraries_.end()) {
      Handle made = nullptr;
      check(api->load_library(&made, image.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0),
            doing);
      library = libraries_.emplace(std::move(image), made).first;
    }
    Handle kernel = nullptr;
    check(api->get_kernel(&kernel, library->second, std::string(entry).c_str()), doing);
    Entry& loaded = entries_[kernel];
    if (loaded.kernel == nullptr) loaded.kernel = kernel;
    // Loading is lazy; this makes it happen now, and not in the first launch.
    add_current_context(*api, loaded);

    constexpr auto shared = KernelAttribute::max_dynamic_shared_bytes;
    int allowed = 0;
    check(api->get_kernel_attribute(&allowed, shared, kernel, ordinal_), doing);
    if (shared_bytes > static_cast<uint32_t>(allowed)) {
      check(api->set_kernel_attribute(shared, shared_bytes, kernel, ordinal_), doing);
    }
    if (capability_ >= 90) {
      // A GPU without clusters of 16 may refuse this. Only a launch that needs them then fails.
      api->set_kernel_attribute(KernelAttribute::non_portable_cluster, 1, kernel, ordinal_);
    }
    return &loaded;
  }

  int resident_blocks(detail::Function kernel, const detail::LaunchConfig& config) override {
    constexpr const char* doing = "finding a kernel's occupancy";
    const ContextScope api(ordinal_);
    const OutsideCapture relaxed(*api);
    Handle function = nullptr;
    check(api->get_function(&function, Entry::from(kernel).kernel), doing);
    const int cluster = config.cluster[0] * config.cluster[1] * config.cluster[2];
    int count = 0;
    if (cluster == 1) {
      const int threads = config.block[0] * config.block[1] * config.block[2];
      check(api->blocks_per_sm(&count, function, threads, config.shared_bytes), doing);
      return count * sm_count_;
    }
    detail::LaunchConfig one_cluster = config;
    one_cluster.grid = config.cluster;
    one_cluster.cooperative = one_cluster.dependent = false;
    const DriverConfig query(one_cluster, nullptr);
    check(api->active_clusters(&count, function, &query.config), doing);
    return count * cluster;
  }

  void encode_tensor_map(const detail::TensorMapSpec& spec, void* map) override {
    const uint64_t hash = detail::mix(
        detail::mix(spec.box[1], reinterpret_cast<uintptr_t>(spec.address)), spec.extents[1]);
    const bool served = recent_maps_.use(hash, [&](EncodedMap& recent) {
      if (same_map(recent.spec, spec)) {
        std::memcpy(map, recent.bytes.data(), recent.bytes.size());
      } else {
        encode_anew(spec, map);
        recent.spec = spec;
        std::memcpy(recent.bytes.data(), map, recent.bytes.size());
      }
    });
    if (!served) encode_anew(spec, map);
  }

  bool move_tensor_map(void* map, void* address) override {
    const bool was_cleared = !has_fault_bit(map);
    if (driver().move_tensor_map(map, address) != success) return false;
    if (was_cleared) clear_fault_bit(map);
    return true;
  }

  void launch(detail::Function kernel, const detail::LaunchConfig& config, void** arguments,
              void* stream) override {
    DriverConfig launch(config, stream);
    // Before Hopper a launch cannot begin early, and plain stream order is right.
    if (config.dependent && capability_ < 90) --launch.config.attribute_count;
    Entry& entry = Entry::from(kernel);
    const Driver& api = driver();
    uint64_t context = 0;
    const Entry::InContext* known =
        api.context_id(nullptr, &context) == success ? entry.in(context) : nullptr;
    if (known != nullptr &&
        api.launch(&launch.config, known->function, arguments, nullptr) == success)
      return;

    // The thread has another context or none, or the stream is of another than the thread's.
    const ContextScope scope(ordinal_);
    if (api.context_id(nullptr, &context) == success && entry.in(context) == nullptr) {
      const OutsideCapture relaxed(api);
      const std::lock_guard lock(mutex_);
      add_current_context(api, entry);
    }
    check(api.launch(&launch.config, entry.kernel, arguments, nullptr), "launching a kernel");
  }

  void* allocate_on(void* stream, size_t bytes) override {
    const ContextScope api(ordinal_);
    void* memory = nullptr;
    check(api->allocate_async(&memory, bytes, pool(*api), stream), "allocating workspace");
    return memory;
  }

  void release_on(void* stream, void* memory) noexcept override {
    quietly([&](const Driver& api) { api.release_async(memory, stream); });
  }

  void fork(void* stream, std::span<void*> sides) override {
    const ContextScope api(ordinal_);
    const OutsideCapture relaxed(*api);
    fork_streams(stream, sides);
  }

  void join(void* stream, std::span<void* const> sides) override {
    const ContextScope api(ordinal_);
    join_streams(stream, sides);
  }

  std::optional<detail::Card> card() const override {
    // Memory moves data on both edges of its clock.
    const double transfers = 2e3 * attribute(DeviceAttribute::memory_kilohertz);
    return detail::Card{static_cast<size_t>(attribute(DeviceAttribute::l2_bytes)),
                        1e3 * attribute(DeviceAttribute::kilohertz),
                        transfers * attribute(DeviceAttribute::memory_bits) / 8};
  }

  double time(const std::function<void()>& launch, int runs) override {
    return time_on_default_stream(*ContextScope(ordinal_), launch, runs);
  }

 private:
  int attribute(DeviceAttribute which) const {
    int value = 0;
    check(driver().device_attribute(&value, which, ordinal_), "describing itself");
    return value;
  }

  void encode_anew(const detail::TensorMapSpec& spec, void* map) const {
    constexpr int no_interleave = 0, promote_128_bytes = 2, fill_with_zeros = 0;
    const int swizzle = std::min(spec.swizzle_bytes / 32, 3);
    const auto encode = [&](const Driver& api) {
      if (spec.im2col) {
        return api.encode_im2col_map(map, tensor_map_type(spec.dtype), spec.rank, spec.address,
                                     spec.extents.data(), spec.byte_strides.data(),
                                     spec.lower_corner.data(), spec.upper_corner.data(),
                                     spec.box[0], spec.box[1], spec.steps.data(), no_interleave,
                                     swizzle, promote_128_bytes, fill_with_zeros);
      }
      return api.encode_tensor_map(map, tensor_map_type(spec.dtype), spec.rank, spec.address,
                                   spec.extents.data(), spec.byte_strides.data(), spec.box.data(),
                                   spec.steps.data(), no_interleave, swizzle, promote_128_bytes,
                                   fill_with_zeros);
    };
    // Most threads have a context, so it is looked for only after a failure.
    if (encode(driver()) != success) check(encode(*ContextScope(ordinal_)), "making a tensor map");
    if (capability_ >= 100 || spec.im2col) avoid_small_tensor_fault(spec, map);
  }

  /// The caller holds `mutex_`.
  static void add_current_context(const Driver& api, Entry& entry) {
    Entry::InContext found{};
    check(api.context_id(nullptr, &found.context), "loading a kernel");
    if (entry.in(found.context) != nullptr) return;
    check(api.get_function(&found.function, entry.kernel), "loading a kernel");
    entry.functions.append(found);
  }

  /// Releasing fails only when the context is lost, and the memory with it.
  template <class Action>
  void quietly(const Action& action) const noexcept {
    try {
      action(*ContextScope(ordinal_));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    }
  }

  /// Kiln's own, so that the program's default pool keeps its settings.
  Handle pool(const Driver& api) {
    if (Handle made = pool_.load(std::memory_order_acquire)) return made;
    const std::lock_guard lock(mutex_);
    if (Handle made = pool_.load()) return made;
    const OutsideCapture relaxed(api);
    const PoolProperties properties{.device = ordinal_};
    Handle made = nullptr;
    check(api.create_pool(&made, &properties), "making a memory pool");
    constexpr int release_threshold = 4;
    uint64_t kept = kept_workspace_bytes;
    check(api.set_pool_attribute(made, release_threshold, &kept), "making a memory pool");
    pool_.store(made, std::memory_order_release);
    return made;
  }

  static void avoid_small_tensor_fault(const detail::TensorMapSpec& spec, void* map) {
    uint64_t reach = spec.extents[0] * size_of(spec.dtype);
    for (int axis = 1; axis < spec.rank; ++axis) {
      reach += (spec.extents[axis] - 1) * spec.byte_strides[axis - 1];
    }
    if (reach < (128 << 10)) clear_fault_bit(map);
  }

  int ordinal_, capability_, sm_count_;
  std::string_view target_;
  std::atomic<Handle> pool_ = nullptr;
  detail::Memo<EncodedMap, 1024> recent_maps_;
  std::mutex mutex_;
  std::unordered_map<Handle, Entry> entries_;
  // By image, and never unloaded: a captured graph may outlive every handle to its kernels.
  std::unordered_map<std::string, Handle> libraries_;
};

int gpu_count() {
  int count = 0;
  check(driver().device_count(&count), "being counted");
  return count;
}

}  // namespace

Device& current_gpu(int fallback) {
  int ordinal = 0;
  return gpu(driver().context_device(&ordinal) == success ? ordinal : fallback);
}

}  // namespace kiln::cuda

namespace kiln {

bool has_gpu() {
  try {
    gpu();
    return true;
  } catch (const Error&) {
    return false;
  }
}

Device& gpu(int ordinal) {
  cuda::driver();
  // Never destroyed, so that arrays with static lifetime can still be released.
  static auto& gpus = *new std::vector<std::atomic<Device*>>(cuda::gpu_count());
  if (ordinal < 0 || ordinal >= std::ssize(gpus)) {
    detail::refuse("there is no GPU ", ordinal, ": the driver finds ", gpus.size());
  }
  Device* device = gpus[ordinal].load(std::memory_order_acquire);
  if (device != nullptr) return *device;
  auto* made = new cuda::Gpu(ordinal);
  if (gpus[ordinal].compare_exchange_strong(device, made)) return *made;
  delete made;
  return *device;
}

}  // namespace kiln
