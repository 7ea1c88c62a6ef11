// Cluster launch control: a running cluster takes over the work of one that has not started.
#include "runtime/sim/instructions/lanewise.h"
#include "runtime/sim/instructions/mbarrier.h"
#include "runtime/sim/ptx/decoder.h"

namespace kiln::sim {
namespace {

/// The first block's three coordinates, then whether there is such a block.
using Response = std::array<uint32_t, 4>;

// Operands: the response's address and the barrier's. `mode` is 1 to answer every block.
Step try_cancel(Warp& warp, const Instruction& in, Lanes lanes) {
  const uint32_t ranks =
      in.mode != 0 ? low_bits(warp.launch->cluster_size) : 1U << warp.block->rank;
  const auto barrier = [&](int lane, int rank) {
    return find_mbarrier(warp, in, lane_bit(lane), Space::cluster,
                         in_block(warp.address(in, 1, lane), rank));
  };
  for (const int lane : each(lanes))
    for (const int rank : each(ranks))
      if (barrier(lane, rank) == nullptr) return Step::blocked;
  for (const int lane : each(lanes)) {
    Response response{};
    if (const std::optional<uint32_t> cluster = warp.launch->cancel_cluster()) {
      const auto [x, y, z] = warp.launch->block_id(*cluster, 0);
      response = {x, y, z, 1};
    }
    for (const int rank : each(ranks)) {
      const Place place = locate(warp, in, lane,
                                 {Space::cluster, in_block(warp.address(in, 0, lane), rank),
                                  sizeof response, sizeof response, true});
      Access access = access_by(warp, in, lane_bit(lane), true);
      access.record.stamp = begin_copy(warp, in, lane, *barrier(lane, rank), sizeof response);
      access.record.via = Via::bulk;
      store(access, place, reinterpret_cast<const uint8_t*>(response.data()), sizeof response);
    }
  }
  return Step::next;
}

void decode_query(Decoder& d) {
  enum { x, y, z, is_canceled, all };
  const int query = d.require_one_of({"get_first_ctaid::x", "get_first_ctaid::y",
                                      "get_first_ctaid::z", "is_canceled", "get_first_ctaid"});
  if (query == all) d.require("v4");
  d.type({query == is_canceled ? Type::pred : Type::b32});
  d.type({Type::b128});
  const uint32_t row = d.row_of(d[1], Type::b128);
  const std::span<const Term> results = Decoder::elements(d[0]);
  if (results.size() != (query == all ? 4 : 1)) d.refuse("has the wrong number of results");
  for (size_t i = 0; i < results.size(); ++i) {
    const int word = query == all ? i : query;
    d.output(results[i]);
    d.input_row(row + word / 2);
    d.constant(word % 2 * 32);
    d.emit(lanewise([](Arguments x) { return x.a >> x.b; }));
  }
}

}  // namespace

bool decode_launch_control(Decoder& d) {
  if (d.opcode != "clusterlaunchcontrol") return false;
  d.require_sm(100);
  d.expect_operands(2);
  if (d.require_one_of({"try_cancel", "query_cancel"}) == 1) {
    decode_query(d);
    return true;
  }
  d.require("async");
  d.require("mbarrier::complete_tx::bytes");
  d.type({Type::b128});
  d.in.mode = d.take("multicast::cluster::all");
  if (d.in.mode != 0) d.require_specific({100, 103, 120});
  const Space space = d.take_space();
  d.address(d[0], space);
  d.address(d[1], space);
  d.in.has_effect = true;
  d.emit(try_cancel);
  return true;
}

}  // namespace kiln::sim
