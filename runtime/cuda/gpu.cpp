#include "runtime/cuda/gpu.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "runtime/cuda/context.h"
#include "runtime/cuda/ptx_version.h"
#include "runtime/cuda/side_streams.h"
#include "runtime/cuda/tensor_maps.h"
#include "runtime/cuda/timer.h"
#include "runtime/cuda/workspace_pool.h"
#include "runtime/internal/growing_list.h"
#include "runtime/internal/text.h"

namespace kiln::cuda {
namespace {

using detail::refuse;

/// Kiln's cubins come from CUDA 13's assembler. An older driver compiles their PTX instead.
constexpr int cubin_version = 13000;
/// CUDA promises clusters of this many blocks, where a context has as many SMs in one group.
constexpr int portable_cluster = 8;

/// A GPU that Kiln does not know runs the PTX of the nearest portable target.
std::string_view target_of(int capability) {
  if (const char* asked = std::getenv("KILN_GPU_TARGET"); asked != nullptr && *asked != 0) {
    for (const auto& [name, needs] : {std::pair("sm_80", 80), {"sm_86", 86}, {"sm_89", 89}})
      if (std::string_view(asked) == name && capability >= needs) return name;
    refuse("KILN_GPU_TARGET must be sm_80, sm_86 or sm_89, and no newer than the GPU");
  }
  switch (capability) {
    case 80: return "sm_80";
    case 90: return "sm_90a";
    case 100: return "sm_100a";
    case 103: return "sm_103a";
    case 120: return "sm_120a";
    default: return capability < 89 ? "sm_86" : "sm_89";
  }
}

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
  std::atomic<bool> wide_clusters = false;
  detail::GrowingList<InContext> functions;
};

/// What a GPU and its partitions have in common.
struct Shared {
  struct Partition {
    Context context;
    std::unique_ptr<Device> device;  ///< Null for a context of another GPU.
  };

  Shared(int ordinal, int capability) : pool(ordinal), maps(ordinal, capability) {}

  WorkspacePool pool;
  TensorMaps maps;
  std::mutex mutex;
  detail::GrowingList<Partition> partitions;
  std::unordered_map<Handle, Entry> entries;
  /// By image, and never unloaded: a captured graph may outlive every handle to its kernels.
  std::unordered_map<std::string, Handle> libraries;
};

/// A whole GPU, or its partition for one context.
class Gpu final : public Device {
 public:
  explicit Gpu(int ordinal)
      : ordinal_(ordinal),
        capability_(10 * attribute(DeviceAttribute::major) + attribute(DeviceAttribute::minor)),
        sm_count_(attribute(DeviceAttribute::sm_count)),
        target_(target_of(capability_)),
        shared_(std::make_shared<Shared>(ordinal, capability_)) {
    if (capability_ < 80) {
      refuse(name(), " is too old: it is sm_", capability_, ", and Kiln needs sm_80 or later");
    }
  }

  Gpu(const Gpu& whole, Handle context, int sm_count)
      : ordinal_(whole.ordinal_),
        capability_(whole.capability_),
        sm_count_(sm_count),
        target_(whole.target_),
        context_(context),
        shared_(whole.shared_) {}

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

  Device& partition(void* stream) override {
    if (Device* found = partition_of(context_of(stream))) return *found;
    // The thread has no context, or one of another GPU.
    const ContextScope api(ordinal_);
    Device* found = partition_of(context_of(nullptr));
    return found != nullptr ? *found : *this;
  }

  detail::Function load(std::string_view ptx, std::span<const char> cubin, std::string_view entry,
                        uint32_t shared_bytes) override {
    const ContextScope api(ordinal_, context_);
    const OutsideCapture relaxed(*api);
    const int most_shared = attribute(DeviceAttribute::max_shared_bytes);
    if (shared_bytes > static_cast<uint32_t>(most_shared)) {
      refuse(entry, " needs ", shared_bytes, " bytes of shared memory; ", name(), " has ",
             most_shared);
    }
    const bool native = target_.substr(3).starts_with(std::to_string(capability_));
    const bool use_cubin = !cubin.empty() && native && api->version >= cubin_version;
    if (!use_cubin) check_ptx_version(ptx, entry, api->version);
    std::string image(use_cubin ? std::string_view(cubin.data(), cubin.size()) : ptx);

    constexpr const char* doing = "loading a kernel";
    const std::lock_guard lock(shared_->mutex);
    auto library = shared_->libraries.find(image);
    if (library == shared_->libraries.end()) {
      Handle made = nullptr;
      check(api->load_library(&made, image.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0),
            doing);
      library = shared_->libraries.emplace(std::move(image), made).first;
    }
    Handle kernel = nullptr;
    check(api->get_kernel(&kernel, library->second, std::string(entry).c_str()), doing);
    Entry& loaded = shared_->entries[kernel];
    if (loaded.kernel == nullptr) loaded.kernel = kernel;
    // Loading is lazy; this makes it happen now, and not in the first launch.
    add_current_context(*api, loaded);

    constexpr auto shared = KernelAttribute::max_dynamic_shared_bytes;
    int allowed = 0;
    check(api->get_kernel_attribute(&allowed, shared, kernel, ordinal_), doing);
    if (shared_bytes > static_cast<uint32_t>(allowed)) {
      check(api->set_kernel_attribute(shared, shared_bytes, kernel, ordinal_), doing);
    }
    // A GPU may refuse this, and then has no clusters beyond the portable size.
    if (capability_ >= 90)
      loaded.wide_clusters = api->set_kernel_attribute(KernelAttribute::non_portable_cluster, 1,
                                                       kernel, ordinal_) == success;
    return &loaded;
  }

  int resident_blocks(detail::Function kernel, const detail::LaunchConfig& config) override {
    constexpr const char* doing = "finding a kernel's occupancy";
    const ContextScope api(ordinal_, context_);
    const OutsideCapture relaxed(*api);
    const Entry& entry = Entry::from(kernel);
    Handle function = nullptr;
    check(api->get_function(&function, entry.kernel), doing);
    const int cluster = config.cluster[0] * config.cluster[1] * config.cluster[2];
    const int threads = config.block[0] * config.block[1] * config.block[2];
    int per_sm = 0;
    check(api->blocks_per_sm(&per_sm, function, threads, config.shared_bytes), doing);
    if (cluster == 1) return per_sm * sm_count_;
    if (cluster > sm_count_) return 0;

    detail::LaunchConfig clustered = config;
    clustered.cooperative = clustered.dependent = false;
    clustered.grid = config.cluster;
    clustered.grid[0] *= 2 * portable_cluster;  // The grid must not be what limits the answers.
    const DriverConfig query(clustered, nullptr);
    if (cluster > portable_cluster) {
      int largest = cluster;
      if (api->largest_cluster != nullptr) api->largest_cluster(&largest, function, &query.config);
      if (!entry.wide_clusters || largest < cluster) return 0;
    }
    int clusters = 0;
    const Result result = api->active_clusters(&clusters, function, &query.config);
    if (result != invalid_cluster_size) check(result, doing);
    return std::min(clusters, per_sm * sm_count_ / cluster) * cluster;
  }

  void encode_tensor_map(const detail::TensorMapSpec& spec, void* map) override {
    if (spec.address != nullptr) return shared_->maps.encode(spec, map);
    // TMA faults unless the map's address is mapped, even in a copy that is all out of bounds.
    std::call_once(has_placeholder_, [&] {
      const ContextScope api(ordinal_, context_);
      const OutsideCapture relaxed(*api);
      placeholder_ = allocate(256);
    });
    detail::TensorMapSpec placed = spec;
    placed.address = placeholder_;
    shared_->maps.encode(placed, map);
  }

  bool move_tensor_map(void* map, void* address) override {
    return shared_->maps.move(map, address);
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
    const ContextScope scope(ordinal_, context_);
    if (api.context_id(nullptr, &context) == success && entry.in(context) == nullptr) {
      const OutsideCapture relaxed(api);
      const std::lock_guard lock(shared_->mutex);
      add_current_context(api, entry);
    }
    check(api.launch(&launch.config, entry.kernel, arguments, nullptr), "launching a kernel");
  }

  void* allocate_on(void* stream, size_t bytes) override {
    return shared_->pool.allocate(*ContextScope(ordinal_), stream, bytes);
  }

  void release_on(void* stream, void* memory) noexcept override {
    quietly([&](const Driver& api) { shared_->pool.release(api, stream, memory); });
  }

  void fork(void* stream, std::span<void*> sides) override {
    const ContextScope api(ordinal_, context_);
    const OutsideCapture relaxed(*api);
    fork_streams(stream, sides);
  }

  void join(void* stream, std::span<void* const> sides) override {
    const ContextScope api(ordinal_, context_);
    join_streams(stream, sides);
  }

  std::optional<detail::Card> card() const override {
    // Memory moves data on both edges of its clock.
    const double transfers = 2e3 * attribute(DeviceAttribute::memory_kilohertz);
    return detail::Card{static_cast<size_t>(attribute(DeviceAttribute::l2_bytes)),
                        1e3 * attribute(DeviceAttribute::kilohertz),
                        transfers * attribute(DeviceAttribute::memory_bits) / 8,
                        attribute(DeviceAttribute::sm_count)};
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

  Device* partition_of(const Context& context) {
    if (context.handle == nullptr) return nullptr;
    const auto is_its = [&](const Shared::Partition& known) { return known.context == context; };
    if (const auto* known = shared_->partitions.find(is_its)) return known->device.get();
    const std::lock_guard lock(shared_->mutex);
    if (const auto* known = shared_->partitions.find(is_its)) return known->device.get();
    Shared::Partition made{context};
    if (const int sms = sm_count_of(context.handle, ordinal_); sms > 0)
      made.device = std::make_unique<Gpu>(*this, context.handle, sms);
    return shared_->partitions.append(std::move(made)).device.get();
  }

  /// The caller holds the mutex.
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

  int ordinal_, capability_, sm_count_;
  std::string_view target_;
  Handle context_ = nullptr;  // Of a partition.
  std::shared_ptr<Shared> shared_;
  std::once_flag has_placeholder_;
  void* placeholder_ = nullptr;  // Never freed, since a captured graph may use it.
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
