#include "kernels/library.h"

#include <algorithm>

#include "kernels/families.h"
#include "runtime/error.h"

namespace kiln {

std::span<const Kernel> library() {
  static const std::vector<Kernel> all = [] {
    std::vector<Kernel> list;
    kernels::add_attention_kernels(list);
    kernels::add_attention_plain_kernels(list);
    kernels::add_attention_backward_kernels(list);
    kernels::add_block_scaled_kernels(list);
    kernels::add_causal_conv_kernels(list);
    kernels::add_delta_rule_kernels(list);
    kernels::add_decode_kernels(list);
    kernels::add_activation_kernels(list);
    kernels::add_divergence_kernels(list);
    kernels::add_group_norm_kernels(list);
    kernels::add_hyper_coefficient_kernels(list);
    kernels::add_hyper_connection_kernels(list);
    kernels::add_rope_kernels(list);
    kernels::add_mla_kernels(list);
    kernels::add_elementwise_kernels(list);
    kernels::add_conv_kernels(list);
    kernels::add_fp8_kernels(list);
    kernels::add_grouped_kernels(list);
    kernels::add_int4_kernels(list);
    kernels::add_sparse_kernels(list);
    kernels::add_indexing_kernels(list);
    kernels::add_loss_kernels(list);
    kernels::add_matmul_kernels(list);
    kernels::add_append_kernels(list);
    kernels::add_indexer_kernels(list);
    kernels::add_neighborhood_kernels(list);
    kernels::add_serving_kernels(list);
    kernels::add_moe_kernels(list);
    kernels::add_router_kernels(list);
    kernels::add_quantize_kernels(list);
    kernels::add_norm_kernels(list);
    kernels::add_pooling_kernels(list);
    kernels::add_sample_kernels(list);
    kernels::add_ssd_kernels(list);
    kernels::add_softmax_kernels(list);
    kernels::add_sum_kernels(list);
    kernels::add_top_k_kernels(list);
    std::ranges::sort(list, {}, &Kernel::name);
    return list;
  }();
  return all;
}

const Kernel& library_kernel(std::string_view name) {
  for (const Kernel& kernel : library())
    if (kernel.name() == name) return kernel;
  throw Error("the library has no kernel named '" + std::string(name) + "'");
}

}  // namespace kiln
