#pragma once

#include <vector>

#include "fused.h"

// Each file of kernels adds its own to the library.
namespace kiln::kernels {

inline void add_pair(std::vector<Kernel>& library, const FusedKernel& pair) {
  library.insert(library.end(), {pair, pair.backward});
}

void add_activation_kernels(std::vector<Kernel>& library);
void add_attention_kernels(std::vector<Kernel>& library);
void add_attention_backward_kernels(std::vector<Kernel>& library);
void add_attention_plain_kernels(std::vector<Kernel>& library);
void add_block_scaled_kernels(std::vector<Kernel>& library);
void add_causal_conv_kernels(std::vector<Kernel>& library);
void add_delta_rule_kernels(std::vector<Kernel>& library);
void add_decode_kernels(std::vector<Kernel>& library);
void add_divergence_kernels(std::vector<Kernel>& library);
void add_group_norm_kernels(std::vector<Kernel>& library);
void add_hyper_coefficient_kernels(std::vector<Kernel>& library);
void add_hyper_connection_kernels(std::vector<Kernel>& library);
void add_rope_kernels(std::vector<Kernel>& library);
void add_mla_kernels(std::vector<Kernel>& library);
void add_elementwise_kernels(std::vector<Kernel>& library);
void add_conv_kernels(std::vector<Kernel>& library);
void add_fp8_kernels(std::vector<Kernel>& library);
void add_grouped_kernels(std::vector<Kernel>& library);
void add_int4_kernels(std::vector<Kernel>& library);
void add_sparse_kernels(std::vector<Kernel>& library);
void add_indexing_kernels(std::vector<Kernel>& library);
void add_loss_kernels(std::vector<Kernel>& library);
void add_matmul_kernels(std::vector<Kernel>& library);
void add_append_kernels(std::vector<Kernel>& library);
void add_indexer_kernels(std::vector<Kernel>& library);
void add_neighborhood_kernels(std::vector<Kernel>& library);
void add_serving_kernels(std::vector<Kernel>& library);
void add_moe_kernels(std::vector<Kernel>& library);
void add_router_kernels(std::vector<Kernel>& library);
void add_quantize_kernels(std::vector<Kernel>& library);
void add_norm_kernels(std::vector<Kernel>& library);
void add_pooling_kernels(std::vector<Kernel>& library);
void add_sample_kernels(std::vector<Kernel>& library);
void add_ssd_kernels(std::vector<Kernel>& library);
void add_softmax_kernels(std::vector<Kernel>& library);
void add_sum_kernels(std::vector<Kernel>& library);
void add_top_k_kernels(std::vector<Kernel>& library);

}  // namespace kiln::kernels
