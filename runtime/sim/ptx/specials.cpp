#include "runtime/sim/machine/machine.h"
#include "runtime/sim/ptx/decoder.h"
#include "runtime/sim/ptx/vector_registers.h"

namespace kiln::sim {
namespace {

struct Special {
  std::string_view name;
  bool has_axes;
  Word (*value)(const Warp&, int lane, uint32_t axis);
};

const detail::LaunchConfig& config(const Warp& warp) { return warp.launch->config; }

Word zero(const Warp&, int, uint32_t) { return 0; }
Word reserved_bytes(const Warp&, int, uint32_t) { return shared_start; }

constexpr Special specials[] = {
    {"%tid", true,
     [](const Warp& w, int lane, uint32_t axis) -> Word {
       return unflatten(w.index * warp_size + lane, config(w).block)[axis];
     }},
    {"%ntid", true,
     [](const Warp& w, int, uint32_t axis) -> Word { return config(w).block[axis]; }},
    {"%ctaid", true, [](const Warp& w, int, uint32_t axis) -> Word { return w.block->id[axis]; }},
    {"%nctaid", true,
     [](const Warp& w, int, uint32_t axis) -> Word { return config(w).grid[axis]; }},
    {"%clusterid", true,
     [](const Warp& w, int, uint32_t axis) -> Word {
       return w.block->id[axis] / config(w).cluster[axis];
     }},
    {"%nclusterid", true,
     [](const Warp& w, int, uint32_t axis) -> Word {
       return config(w).grid[axis] / config(w).cluster[axis];
     }},
    {"%cluster_ctaid", true,
     [](const Warp& w, int, uint32_t axis) -> Word {
       return w.block->id[axis] % config(w).cluster[axis];
     }},
    {"%cluster_nctaid", true,
     [](const Warp& w, int, uint32_t axis) -> Word { return config(w).cluster[axis]; }},
    {"%cluster_ctarank", false, [](const Warp& w, int, uint32_t) -> Word { return w.block->rank; }},
    {"%cluster_nctarank", false,
     [](const Warp& w, int, uint32_t) -> Word { return w.launch->cluster_size; }},
    {"%is_explicit_cluster", false,
     [](const Warp& w, int, uint32_t) -> Word { return w.launch->cluster_size > 1; }},
    {"%laneid", false, [](const Warp&, int lane, uint32_t) -> Word { return lane; }},
    {"%warpid", false, [](const Warp& w, int, uint32_t) -> Word { return w.index; }},
    {"%nwarpid", false,
     [](const Warp& w, int, uint32_t) -> Word {
       return w.launch->card.threads_per_sm / warp_size;
     }},
    {"%smid", false,
     [](const Warp& w, int, uint32_t) -> Word {
       return (Word{w.cluster->index} * w.launch->cluster_size + w.block->rank) %
              w.launch->options.sms;
     }},
    {"%nsmid", false, [](const Warp& w, int, uint32_t) -> Word { return w.launch->options.sms; }},
    {"%gridid", false, [](const Warp&, int, uint32_t) -> Word { return 1; }},
    {"%lanemask_eq", false, [](const Warp&, int lane, uint32_t) -> Word { return lane_bit(lane); }},
    {"%lanemask_lt", false, [](const Warp&, int lane, uint32_t) { return low_bits(lane); }},
    {"%lanemask_le", false, [](const Warp&, int lane, uint32_t) { return low_bits(lane + 1); }},
    {"%lanemask_ge", false, [](const Warp&, int lane, uint32_t) { return ~low_bits(lane); }},
    {"%lanemask_gt", false, [](const Warp&, int lane, uint32_t) { return ~low_bits(lane + 1); }},
    {"%dynamic_smem_size", false,
     [](const Warp& w, int, uint32_t) -> Word { return config(w).shared_bytes; }},
    {"%total_smem_size", false,
     [](const Warp& w, int, uint32_t) -> Word {
       return round_up(config(w).shared_bytes + w.launch->program.static_shared_bytes, 128);
     }},
    {"%aggr_smem_size", false,
     [](const Warp& w, int, uint32_t) -> Word {
       return config(w).shared_bytes + w.launch->program.static_shared_bytes + shared_start;
     }},
    {"%reserved_smem_offset_1", false,
     [](const Warp& w, int, uint32_t) -> Word {
       return w.block->rank << rank_shift | reserved_scratch;
     }},
    {"%reserved_smem_offset_0", false, zero},
    {"%reserved_smem_offset_begin", false, zero},
    {"%reserved_smem_offset_end", false, reserved_bytes},
    {"%reserved_smem_offset_cap", false, reserved_bytes},
    {"%clock_hi", false, zero},
    {"%globaltimer_hi", false, zero},
    {"%current_graph_exec", false, zero},
    // The driver passes a cooperative launch the address of its grid barrier in these two.
    {"%envreg1", false,
     [](const Warp& w, int, uint32_t) -> Word { return w.launch->grid_barrier_address() >> 32; }},
    {"%envreg2", false,
     [](const Warp& w, int, uint32_t) -> Word { return w.launch->grid_barrier_address(); }},
};

}  // namespace

SpecialRow special_register(std::string_view name) {
  const std::string_view stem = name.substr(0, name.find('.'));
  const std::string_view suffix = name.substr(stem.size());
  const size_t axis = component_index(suffix);
  for (const Special& special : specials) {
    if (special.name != stem || (special.has_axes ? axis > 3 : !suffix.empty())) continue;
    if (axis == 3) return {.value = zero};
    return {.value = special.value, .argument = special.has_axes ? static_cast<uint32_t>(axis) : 0};
  }
  // The driver's other registers, and the performance counters.
  for (int i = 0; i < 32; ++i) {
    const std::string number = std::to_string(i);
    if (name == "%envreg" + number ||
        (i < 8 && (name == "%pm" + number || name == "%pm" + number + "_64")))
      return {.value = zero};
  }
  return {};
}

}  // namespace kiln::sim
