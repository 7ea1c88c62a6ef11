#include "runtime/sim/simulator.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "runtime/sim/checks/report.h"
#include "runtime/sim/checks/traffic.h"
#include "runtime/sim/instructions/tensor_map.h"
#include "runtime/sim/machine/machine.h"
#include "runtime/sim/ptx/lexer.h"

namespace kiln {
namespace sim {
namespace {

using detail::LaunchConfig;
using Extents = std::array<uint32_t, 3>;

constexpr size_t allocation_alignment = 256;
constexpr int max_sms = 1024;
// Persistent grids are sized from this, and small ones go round their loops.
constexpr uint32_t advertised_blocks_per_sm = 2;

uint64_t volume(const Extents& extents) {
  const uint64_t area = uint64_t{extents[0]} * extents[1];
  return extents[2] != 0 && area > UINT64_MAX / extents[2] ? UINT64_MAX : area * extents[2];
}

std::string text_of(const Extents& extents) {
  return cat(extents[0], ",", extents[1], ",", extents[2]);
}

const Card& card_named(std::string_view target) {
  std::string names;
  for (const Card& card : cards) {
    if (card.target == target) return card;
    names += cat(names.empty() ? "" : ", ", card.target);
  }
  throw Error(cat("the simulator has no target '", printable(target), "'; it has ", names));
}

/// Applies the entry's own cluster shape, and refuses what the driver would.
LaunchConfig checked(const Program& program, const Card& card, LaunchConfig config, bool has_grid) {
  const auto require = [&](bool condition, const auto&... reason) {
    if (!condition) throw Error(cat("cannot launch ", printable(program.entry), ": ", reason...));
  };
  const LaunchBounds& bounds = program.bounds;
  const uint64_t threads = volume(config.block);
  require(threads > 0 && threads <= max_block_threads && config.block[2] <= 64,
          "a block has from 1 to 1024 threads, at most 64 of them along z");
  if (volume(bounds.required_threads) != 0 && bounds.required_threads != config.block)
    require(false, "it needs a block of ", text_of(bounds.required_threads), " threads");
  require(volume(bounds.max_threads) == 0 || threads <= volume(bounds.max_threads),
          "it allows at most ", volume(bounds.max_threads), " threads a block");
  const uint64_t shared = uint64_t{config.shared_bytes} + program.static_shared_bytes;
  require(shared <= card.shared_per_block, "it needs ", shared, " bytes of shared memory, but ",
          card.target, " gives a block ", card.shared_per_block);
  if (volume(bounds.required_cluster) != 0) {
    if (volume(config.cluster) != 1 && config.cluster != bounds.required_cluster)
      require(false, "it needs a cluster of ", text_of(bounds.required_cluster), " blocks");
    config.cluster = bounds.required_cluster;
  }
  const uint32_t largest = bounds.max_cluster_size != 0
                               ? std::min(bounds.max_cluster_size, card.max_cluster_size)
                               : card.max_cluster_size;
  require(volume(config.cluster) > 0 && volume(config.cluster) <= largest,
          "a cluster has from 1 to ", largest, " blocks on ", card.target);
  require(program.tensor_group < 2 || volume(config.cluster) % 2 == 0,
          "cta_group::2 needs a cluster with an even number of blocks");
  if (!has_grid) return config;
  for (int axis = 0; axis < 3 && bounds.grid_counts_clusters; ++axis)
    config.grid[axis] =
        std::min<uint64_t>(uint64_t{config.grid[axis]} * config.cluster[axis], UINT32_MAX);
  require(volume(config.grid) > 0 && config.grid[0] <= INT32_MAX && config.grid[1] <= 65535 &&
              config.grid[2] <= 65535,
          "a grid has from 1 to 2^31 - 1 blocks along x, and to 65535 along y and z");
  require(volume(config.grid) <= UINT32_MAX, "the simulator runs fewer than 2^32 blocks");
  for (int axis = 0; axis < 3; ++axis)
    require(config.grid[axis] % config.cluster[axis] == 0,
            "the grid is not a whole number of clusters");
  return config;
}

/// Registers count only where the kernel states them: the assembler decides the rest.
uint32_t blocks_per_sm(const Program& program, const Card& card, const LaunchConfig& config) {
  const uint32_t threads = round_up(volume(config.block), warp_size);
  const uint32_t shared = config.shared_bytes + program.static_shared_bytes + shared_start;
  uint64_t blocks = std::min({card.blocks_per_sm, card.threads_per_sm / threads,
                              (card.shared_per_block + shared_start) / shared});
  if (program.bounds.max_registers != 0)
    blocks =
        std::min(blocks, registers_per_sm / (uint64_t{threads} * program.bounds.max_registers));
  else if (program.sets_registers)
    blocks = std::min<uint64_t>(blocks, program.bounds.min_blocks);
  return std::max<uint64_t>(blocks, 1);
}

class Simulator final : public Device {
 public:
  explicit Simulator(const SimulatorOptions& options)
      : options_(options), card_(card_named(options.target)) {
    if (options.sms < 1 || options.sms > max_sms)
      throw Error(cat("the simulator has from 1 to ", max_sms, " SMs, not ", options.sms));
    if (options.max_cluster < 2)
      throw Error(
          cat("the simulator's largest cluster has 2 blocks or more, not ", options.max_cluster));
    card_.max_cluster_size = std::min<uint32_t>(card_.max_cluster_size, options.max_cluster);
  }

  ~Simulator() override {
    for (const auto& [address, bytes] : allocations_) std::free(address);
  }

  std::string name() const override {
    return cat("simulated ", card_.target, " with ", counted(options_.sms, "SM"));
  }
  std::string_view target() const override { return card_.target; }
  int sm_count() const override { return options_.sms; }
  bool is_simulator() const override { return true; }

  void* allocate(size_t bytes) override {
    // The spare bytes keep a small overrun from landing in another allocation.
    const size_t padded = round_up(bytes, allocation_alignment) + allocation_alignment;
    void* memory = padded > bytes ? std::aligned_alloc(allocation_alignment, padded) : nullptr;
    if (memory == nullptr)
      throw Error(cat("the simulator cannot allocate ", bytes, " bytes"), Error::Kind::failure);
    const std::lock_guard lock(mutex_);
    allocations_[memory] = bytes;
    return memory;
  }

  void release(void* memory) noexcept override {
    const std::lock_guard lock(mutex_);
    const auto found = allocations_.find(memory);
    if (found == allocations_.end()) return;
    allocations_.erase(found);
    std::free(memory);
  }

  void upload(void* destination, const void* source, size_t bytes) override {
    download(destination, source, bytes);
  }

  void download(void* destination, const void* source, size_t bytes) override {
    if (bytes != 0) std::memmove(destination, source, bytes);
  }

  void fill(void* destination, uint8_t byte, size_t bytes, void*) override {
    if (bytes != 0) std::memset(destination, byte, bytes);
  }

  void synchronize(void*) override {}

  detail::Function load(std::string_view ptx, std::span<const char>, std::string_view entry,
                        uint32_t) override {
    const Module module = parse_ptx(ptx);
    std::unique_ptr<Program> program = decode(module, entry, card_, data_of(module, ptx));
    const std::lock_guard lock(mutex_);
    return programs_.emplace_back(std::move(program)).get();
  }

  int resident_blocks(detail::Function function, const LaunchConfig& requested) override {
    const auto& program = *static_cast<const Program*>(function);
    if (volume(requested.cluster) > card_.max_cluster_size) return 0;
    const LaunchConfig config = checked(program, card_, requested, false);
    const uint32_t per_sm =
        std::min(blocks_per_sm(program, card_, config), advertised_blocks_per_sm);
    return clusters_at_once(config, per_sm) * volume(config.cluster);
  }

  void encode_tensor_map(const detail::TensorMapSpec& spec, void* map) override {
    if (card_.sm < 90) throw Error(cat(card_.target, " has no tensor maps"));
    // No region holds this address, so a copy that reached it would be found.
    alignas(16) static char nowhere = 0;
    detail::TensorMapSpec placed = spec;
    if (placed.address == nullptr) placed.address = &nowhere;
    sim::encode_tensor_map(placed, map);
  }

  void launch(detail::Function function, const LaunchConfig& requested, void** arguments,
              void*) override {
    const auto& program = *static_cast<const Program*>(function);
    const LaunchConfig config = checked(program, card_, requested, true);
    std::vector<uint8_t> parameters(program.parameter_bytes);
    for (size_t i = 0; i < program.parameters.size(); ++i)
      std::copy_n(static_cast<const uint8_t*>(arguments[i]), program.parameters[i].bytes,
                  parameters.begin() + program.parameters[i].offset);

    std::vector<View> views = views_of(config);
    for (const Symbol& symbol : program.data->globals)
      views.emplace_back(symbol.name, symbol.offset, symbol.bytes);
    alignas(16) std::array<uint32_t, 4> grid_barrier{};
    if (config.cooperative)
      views.emplace_back("the grid barrier", reinterpret_cast<Word>(&grid_barrier),
                         sizeof grid_barrier);
    const GlobalMemory global(std::move(views), options_.checks);

    const uint32_t threads = volume(config.block), cluster_size = volume(config.cluster);
    Launch launch{
        .program = program,
        .config = config,
        .options = options_,
        .card = card_,
        .global = global,
        .parameters = parameters,
        .grid_barrier = config.cooperative ? grid_barrier.data() : nullptr,
        .block_threads = threads,
        .block_warps = (threads + warp_size - 1) / warp_size,
        .cluster_size = cluster_size,
        .clusters = static_cast<uint32_t>(volume(config.grid) / cluster_size),
        .resident_clusters = clusters_at_once(config, blocks_per_sm(program, card_, config))};
    if (config.cooperative && launch.clusters > launch.resident_clusters)
      throw Error(cat("cannot launch ", printable(program.entry),
                      ": a cooperative grid must be resident, but only ",
                      launch.resident_clusters * cluster_size, " blocks fit on the ", name()));
    if (options_.count) launch.traffic.resize(program.code.size());
    run(launch);
    if (options_.count) options_.count(program.entry, traffic_by_line(launch));
  }

  void require_written(const detail::Region& output) override {
    const View view(output, options_.checks);
    const std::optional<uint64_t> first = view.first_unwritten();
    if (!first) return;
    fail(Finding::uninitialized, cat("the kernel never writes ", view.describe(*first)),
         {cat(output.name, " is ", describe(output.tensor), ", and that is its first such element"),
          "check that the grid covers the output, and that each tile is stored"});
  }

 private:
  uint32_t clusters_at_once(const LaunchConfig& config, uint32_t per_sm) const {
    return std::max<uint32_t>(options_.sms * per_sm / volume(config.cluster), 1);
  }

  std::shared_ptr<ModuleData> data_of(const Module& module, std::string_view ptx) {
    const bool has_globals =
        std::any_of(module.variables.begin(), module.variables.end(),
                    [](const auto& named) { return named.second.space == Space::global; });
    if (!has_globals) return make_module_data(module);
    const std::lock_guard lock(mutex_);
    std::shared_ptr<ModuleData>& data = modules_[{std::hash<std::string_view>()(ptx), ptx.size()}];
    if (!data) data = make_module_data(module);
    return data;
  }

  std::vector<View> views_of(const LaunchConfig& config) {
    const std::lock_guard lock(mutex_);
    std::vector<View> views;
    if (config.regions.empty())
      for (const auto& [address, bytes] : allocations_)
        views.emplace_back("allocation", reinterpret_cast<Word>(address), bytes);
    for (const detail::Region& region : config.regions) views.emplace_back(region, options_.checks);
    return views;
  }

  const SimulatorOptions options_;
  Card card_;
  std::mutex mutex_;
  std::map<void*, size_t> allocations_;
  std::vector<std::unique_ptr<Program>> programs_;
  std::map<std::pair<size_t, size_t>, std::shared_ptr<ModuleData>> modules_;  ///< By hash and size.
};

}  // namespace
}  // namespace sim

std::unique_ptr<Device> make_simulator(const SimulatorOptions& options) {
  return std::make_unique<sim::Simulator>(options);
}

detail::EntrySignature detail::signature_of(std::string_view ptx, std::string_view entry) {
  const sim::Module module = sim::parse_ptx(ptx);
  const sim::Card* card = &sim::card_named(SimulatorOptions().target);
  for (const sim::Card& other : sim::cards)
    if (!runs_on(module, *card) && runs_on(module, other)) card = &other;
  const auto program = decode(module, entry, *card, make_module_data(module));
  EntrySignature signature{.syncs_grid = program->syncs_grid, .target = card->target};
  for (const sim::Symbol& parameter : program->parameters)
    signature.parameters.push_back(
        {parameter.bytes, sim::type_names[static_cast<int>(parameter.type)]});
  return signature;
}

Device& simulator() {
  // Never destroyed, since static objects may hold its memory.
  static Device* const device = make_simulator().release();
  return *device;
}

}  // namespace kiln
