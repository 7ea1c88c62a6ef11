#include "kernels/attention/paged.h"
#include "kernels/common.h"
#include "kernels/families.h"

namespace kiln::kernels {

using namespace detail;

void detail::decode_by_tiles(Paged& paged, const Tensor& k, const std::optional<Tensor>& v,
                             int64_t value_size) {
  const DType type = k.dtype();
  const int64_t size = cdiv(specialize(k.dim(3)), 32) * 32, width = cdiv(value_size, 32) * 32;
  const bool is_wide = type == f32 || size > 256;
  // Reading the cache takes longer than wgmma does, even with most of its 64 rows idle.
  const int64_t rows = is_wide || (!target().wgmma && choose(paged.row_count() <= 32)) ? 16 : 64;
  const int64_t key_bytes = (size + (v ? width : 0)) * size_of(type);
  const int64_t keys = key_bytes <= 512 && !is_wide ? 64 : key_bytes <= 1024 ? 32 : 16;
  const int64_t others =
      rows * size * size_of(type) + (target().wgmma && !is_wide ? 1024 : 20 * 1024);
  const auto occupancy = static_cast<int>(
      tunable("occupancy", {1, 2}, target().wgmma && !is_wide && width <= 128 ? 2 : 1));
  const auto stages = static_cast<int>(
      tunable("stages", {2, 3, 4, 5},
              std::clamp<int64_t>((target().shared_bytes / occupancy - others) / (keys * key_bytes),
                                  1, 4)));
  const bool by_tma = target().tma && !paged.gathers() && has_aligned_rows({k, v.value_or(k)});
  const auto waves = static_cast<int>(tunable("waves", {2, 1, 4}));

  paged.run({rows, keys, occupancy, waves}, [&](const Paged::Share& share) {
    std::vector<Tensor> buffers{shared({keys, size}, type, "k")};
    if (v) buffers.push_back(shared({keys, width}, type, "v"));
    const Pipeline cache = pipeline(stages, buffers);
    role({.name = "consumer"}, [&] {
      const Value q = load(paged.queries(size));
      OnlineSoftmax softmax = paged.start_softmax(share, 1);
      Var out = zeros({rows, width}, f32);
      for (Value j : range(share.first, share.end)) {
        const auto logits_of = paged.masking(share, j);
        const Stage stage = cache.consume();
        const Tensor values = v ? stage[1] : stage[0].tile({keys, width}, {0, 0});
        const Value logits = logits_of(mma(q, stage[0].transpose()));
        out *= softmax.make_room_for(logits);
        paged.clear_unused(share, j, {values});
        out = mma(cast(softmax.weigh(logits), type), values, out);
        stage.release();
      }
      paged.finish(out, softmax, 0);
    });
    role({.warps = by_tma ? 1 : 4, .name = "producer"}, [&] {
      for (Value j : range(share.first, share.end)) {
        const Paged::Fetch fetch = paged.look_up(share, j);
        const Stage stage = cache.produce();
        fetch(k, 0, stage[0]);
        if (v) fetch(*v, 0, stage[1]);
      }
    });
  });
}

namespace {

void attention_decode(Tensor q, Tensor k, Tensor v, Tensor page_table, Tensor lengths,
                      std::optional<double> scale, std::optional<int64_t> window,
                      std::optional<double> softcap, std::optional<Tensor> alibi,
                      std::optional<Tensor> sinks) {
  check_cache(k, v, k.dtype());
  const Attended result = decoded(q, v.dim(3));
  Paged paged(q, k, {page_table, lengths, k},
              with_biases({.scale = scale, .window = window, .sinks = sinks}, q, softcap, alibi),
              result);
  decode_by_tiles(paged, k, v, specialize(v.dim(3)));
}

}  // namespace

void add_decode_kernels(std::vector<Kernel>& library) {
  library.push_back(define(
      "attention_decode", attention_decode,
      {"q", "k", "v", "page_table", "lengths", "scale", "window", "softcap", "alibi", "sinks"}));
}

}  // namespace kiln::kernels
