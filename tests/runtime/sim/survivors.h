#pragma once

#include <vector>

// The needless instructions that `hazards_without` cannot tell from needed ones, since that takes
// addresses or other roles. A model read the PTX for each, but for those that say otherwise.
namespace kiln::test {

struct Survivors {
  std::vector<const char*> programs;
  const char* mnemonic;
  int count;  ///< In each program.
};

inline const std::vector<const char*> in_tensor_memory = {"matmul for sm_100a",
                                                          "grouped_matmul for sm_100a"};

/// Their calls are so small that a cluster splits K.
inline const std::vector<const char*> split_products = {
    "add_matmul for sm_90a", "int4_matmul for sm_90a", "linear for sm_90a",
    "linear_activation_gradient for sm_90a"};

inline const std::vector<const char*> conv_gradients = {"conv_backward for sm_90a",
                                                        "conv_transpose_backward for sm_90a"};

inline const std::vector<const char*> int4_products = {"int4_matmul for sm_90a",
                                                       "grouped_int4_matmul for sm_90a"};

inline const Survivors listed_survivors[] = {
    // The next barrier comes before any use of what was set up.
    {{"cumsum for sm_90a", "softmax for sm_90a"}, "bar.sync", 1},
    {{"attention for sm_100a"}, "barrier.sync", 1},
    {in_tensor_memory, "barrier.sync", 1},
    // A lone consumer has met after its last load of tensor memory, to store the result.
    {{"attention for sm_100a", "matmul for sm_100a"}, "barrier.sync", 1},
    // Two barriers lie between a store to tensor memory and its product, or the set-up and its use.
    {{"attention for sm_100a"}, "bar.sync", 6},
    {{"matmul_mx for sm_100a"}, "bar.sync", 3},
    // The operands have come from a producer that waited for the last launch itself.
    {{"attention for sm_100a", "int4_matmul for sm_90a", "matmul for sm_100a",
      "scaled_matmul for sm_90a"},
     "griddepcontrol.wait",
     1},
    // After the launch that checks the groups, the inputs are settled.
    {{"grouped_int4_matmul for sm_90a", "grouped_matmul for sm_90a", "grouped_matmul for sm_100a"},
     "griddepcontrol.wait",
     2},
    // Two barriers follow the set-up, with only one load between them.
    {{"attention_backward for sm_90a", "attention_decode for sm_90a", "mla_decode for sm_90a"},
     "bar.sync",
     2},
    // The last of two cluster barriers, with nothing between them.
    {{"matmul_mx for sm_100a"}, "barrier.cluster.wait", 1},
    // Either barrier parts the threads' waits and copies from the leader's last arrival.
    {{"matmul_mx for sm_90a", "moe for sm_90a"}, "bar.sync", 2},

    // Successive tiles of the result are different elements.
    {{"conv for sm_90a", "conv_transpose for sm_90a"}, "bar.sync", 1},
    {conv_gradients, "bar.sync", 1},
    {{"causal_conv1d_backward for sm_90a"}, "bar.sync", 1},
    {{"mhc_coeffs for sm_90a"}, "bar.sync", 2},
    // Five part stores to different columns, and two a producer's copies to different buffers.
    {{"mhc_coeffs_backward for sm_90a"}, "bar.sync", 7},
    // The wait for the cluster covers the set-up; and a block stores one tile, so its slice is new.
    {split_products, "bar.sync", 2},
    // It parts two reductions, and the second does not overwrite what the first still reads.
    {{"sample for sm_90a"}, "bar.sync", 1},
    // Two outputs may each be an input, so they count as one tensor, but they are never the same.
    {{"add_rms_norm for sm_90a"}, "bar.sync", 1},
    // Each block has one row in this call, so no scratch is used again.
    {{"dyt_backward for sm_90a", "modulated_rms_norm_backward for sm_90a"}, "bar.sync", 1},
    // Both of those; and the barrier between the outputs also comes before the sums are read.
    {{"add_rms_norm_backward for sm_90a", "gated_rms_norm_backward for sm_90a"}, "bar.sync", 3},
    // The ring of the weight's gradient does not wrap round, so no stage is waited for or used
    // again.
    {conv_gradients, "mbarrier.try_wait.parity.shared.b64", 1},
    {conv_gradients, "mbarrier.arrive.shared.b64", 2},
    {conv_gradients, "wgmma.wait_group.sync.aligned", 1},
    // Each thread copies the next tile over the very bytes that it has just read itself.
    {{"matmul for sm_80"}, "bar.sync", 1},
    // These arrivals free the barrier of a group of products, and the next start waits for all
    // threads.
    {in_tensor_memory, "bar.warp.sync", 2},
    {{"attention for sm_100a", "matmul_mx for sm_100a"}, "bar.warp.sync", 2},
    // The consumers have fenced their loads already, for what they hand each other.
    {{"attention_backward for sm_90a"}, "fence.proxy.async.shared::cta", 1},
    // What was read since the last barrier is the next stage, not the one that is released.
    {{"sparse_matmul for sm_90a"}, "bar.warp.sync", 2},

    // The first wait takes this group and the next together.
    {{"attention for sm_80", "matmul for sm_80"}, "cp.async.commit_group", 1},
    // The loop has one iteration in this call, so what it fetches ahead is never read.
    {{"quantize_fp8 for sm_90a"}, "cp.async.commit_group", 1},
    {{"quantize_fp8 for sm_90a"}, "cp.async.wait_group", 1},
    // Only products of one shape use these sums before the next wait for all groups.
    {{"mla_decode for sm_90a"}, "wgmma.commit_group.sync.aligned", 1},
    {{"mla_decode for sm_90a"}, "wgmma.wait_group.sync.aligned", 1},

    // A ring's first wait for a free stage passes at once, and nobody waits for its last release.
    {{"attention_backward for sm_90a"}, "mbarrier.try_wait.parity.shared.b64", 1},
    {{"attention_backward for sm_90a", "mla_decode for sm_90a"}, "mbarrier.arrive.shared.b64", 1},
    {{"attention for sm_100a"}, "mbarrier.try_wait.parity.shared.b64", 2},
    {{"attention for sm_100a"}, "mbarrier.arrive.shared.b64", 3},
    // A block's share of K does not fill its ring in this call, so no stage is used again.
    {split_products, "mbarrier.try_wait.parity.shared.b64", 1},
    {split_products, "mbarrier.arrive.shared.b64", 1},
    {{"grouped_int4_matmul for sm_90a"}, "mbarrier.try_wait.parity.shared.b64", 1},
    {{"grouped_int4_matmul for sm_90a"}, "mbarrier.arrive.shared.b64", 1},
    {{"int4_matmul for sm_90a"}, "fence.proxy.async.shared::cta", 1},
    {int4_products, "bar.warp.sync", 1},
    // Nor is one here, where the loops have a single iteration.
    {{"mhc_coeffs for sm_90a"}, "bar.warp.sync", 1},
    {{"mhc_coeffs_backward for sm_90a"}, "fence.proxy.async.shared::cta", 2},
    {{"mhc_coeffs_backward for sm_90a"}, "bar.warp.sync", 3},
    {{"mla_decode for sm_90a"}, "bar.warp.sync", 1},

    // The compiler orders a role's own accesses to what it hands over; the mbarriers do that too.
    {{"attention_backward for sm_90a", "mla_decode for sm_90a"}, "bar.sync", 3},
    // The other warpgroup waited for this stage before it passed the turn.
    {{"mla_decode for sm_90a"}, "mbarrier.try_wait.parity.shared.b64", 2},
    // The levels and the zeroed values change hands with the turn, which has its own.
    {{"mla_decode for sm_90a"}, "bar.warp.sync", 2},
    {{"mla_decode for sm_90a"}, "fence.proxy.async.shared::cta", 1},

    // No other thread has used tensor memory since the start, or since the last such fence.
    {{"attention for sm_100a"}, "tcgen05.fence::after_thread_sync", 4},
    {{"matmul_mx for sm_100a"}, "tcgen05.fence::after_thread_sync", 1},
    {in_tensor_memory, "tcgen05.fence::after_thread_sync", 1},
    // The warp's next use of tensor memory is a store, which has such a fence too.
    {in_tensor_memory, "tcgen05.fence::before_thread_sync", 1},
    {{"attention for sm_100a"}, "tcgen05.fence::before_thread_sync", 2},
    {{"matmul_mx for sm_100a"}, "tcgen05.fence::before_thread_sync", 2},
    // The load has been waited for, and only `dealloc` follows, which is not asynchronous.
    {{"attention for sm_100a"}, "tcgen05.fence::before_thread_sync", 1},
    // After a band of the sums is scaled, the warp stores other columns, and waits for both.
    {{"attention for sm_100a"}, "tcgen05.wait::st.sync.aligned", 1},

    // These were counted and not read. The calls are short, so their rings may not wrap round.
    {{"gated_delta_rule for sm_90a"}, "bar.warp.sync", 1},
    {{"gated_delta_rule for sm_90a"}, "fence.proxy.async.shared::cta", 2},
    {{"gated_delta_rule for sm_90a"}, "mbarrier.arrive.shared.b64", 4},
    {{"gated_delta_rule for sm_90a"}, "mbarrier.try_wait.parity.shared.b64", 4},
    {{"gated_delta_rule_backward for sm_90a"}, "bar.sync", 1},
    {{"gated_delta_rule_backward for sm_90a"}, "bar.warp.sync", 7},
    {{"gated_delta_rule_backward for sm_90a"}, "fence.proxy.async.shared::cta", 13},
    {{"gated_delta_rule_backward for sm_90a"}, "mbarrier.arrive.shared.b64", 8},
    {{"gated_delta_rule_backward for sm_90a"}, "mbarrier.try_wait.parity.shared.b64", 8},
    {{"gated_delta_rule_backward for sm_90a"}, "wgmma.commit_group.sync.aligned", 3},
    {{"gated_delta_rule_backward for sm_90a"}, "wgmma.wait_group.sync.aligned", 2},
    {{"ssd for sm_90a"}, "bar.warp.sync", 1},
    {{"ssd for sm_90a"}, "fence.proxy.async.shared::cta", 1},
    {{"ssd for sm_90a"}, "mbarrier.arrive.shared.b64", 2},
    {{"ssd for sm_90a"}, "mbarrier.try_wait.parity.shared.b64", 2},
    {{"ssd_backward for sm_90a"}, "bar.sync", 2},
    {{"ssd_backward for sm_90a"}, "bar.warp.sync", 6},
    {{"ssd_backward for sm_90a"}, "fence.proxy.async.shared::cta", 5},
    {{"ssd_backward for sm_90a"}, "mbarrier.arrive.shared.b64", 9},
    {{"ssd_backward for sm_90a"}, "mbarrier.try_wait.parity.shared.b64", 9},
    {{"ssd_backward for sm_90a"}, "wgmma.wait_group.sync.aligned", 2},
    {{"causal_conv1d for sm_90a"}, "cp.async.commit_group", 7},
    {{"causal_conv1d_backward for sm_90a"}, "cp.async.commit_group", 31},
    {{"causal_conv1d for sm_90a", "causal_conv1d_backward for sm_90a"}, "cp.async.wait_group", 1},
};

}  // namespace kiln::test
