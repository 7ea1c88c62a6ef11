#include "dsl/launch_control.h"

#include "dsl/core/host.h"
#include "dsl/core/math.h"
#include "dsl/schedule.h"
#include "dsl/threads.h"
#include "dsl/trace/operands.h"

namespace kiln {

using namespace detail;

namespace {

constexpr int answered = 16, ready = 24;

void wait_on(const Value& barrier, const Value& parity) {
  inline_ptx(
      ".reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [$0], $1; @!done bra "
      "again;",
      {}, {barrier, parity});
}

/// Tells the cluster's first block that this warp has read the last answer.
void say_ready(const Value& answer) {
  inline_ptx(
      ".reg .b32 first; fence.proxy.async.shared::cta; bar.warp.sync -1; mapa.shared::cluster.u32 "
      "first, $0, 0;"
      "@$1 mbarrier.arrive.shared::cluster.b64 _, [first];",
      {}, {answer + ready, lane() == 0});
}

}  // namespace

BlockQueue::BlockQueue(int warps, Location where) {
  Trace& trace = Trace::in_launch(where, "a BlockQueue");
  if (trace.scopes.innermost() != ScopeKind::launch)
    reject("a BlockQueue belongs directly in its launch, before the roles");
  if (warps < 1 || warps > 31) reject("a BlockQueue serves 1 to 31 warps, not {}", warps);
  if (trace.launch->folded || constant_of(block_count(1)) != 1 || constant_of(block_count(2)) != 1)
    reject("a BlockQueue needs a grid along x alone");
  if (!target().launch_control) return;
  answer_ = address_of(shared({4}, u64, "next block"));
  inline_ptx(
      ".reg .b32 t; .reg .pred first; mov.u32 t, %tid.x; setp.eq.u32 first, t, 0;"
      "@first mbarrier.init.shared.b64 [$0], 1; @first mbarrier.init.shared.b64 [$1], $2;",
      {}, {answer_ + answered, answer_ + ready, cast((warps + 1) * cluster_size(), i32)});
  sync_cluster();
}

void BlockQueue::repeat(const std::function<void(const Value&, const Value&)>& body) const {
  Var current = block(), parity = cast(0, i32);
  for (auto _ : loop()) {
    body(current, parity);
    wait_on(answer_ + answered, parity);
    const Value first = inline_ptx(
        ".reg .b128 answer; .reg .pred more; ld.shared.b128 answer, [$1]; mov.b32 $0, -1;"
        "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 more, answer;"
        "@more clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 $0, answer;",
        {i32}, {answer_})[0];
    tracing().get(first).getDefiningOp<ir::PtxOp>().setUniform(true);
    leave_if(first < 0);
    current = cast(first + cluster_rank(), index_type());
    parity ^= 1;
  }
}

void BlockQueue::for_each(const std::function<void(const Value&)>& body, Location where) const {
  Trace::in_launch(where, "for_each");
  if (!answer_.defined()) return body(block());
  repeat([&](const Value& current, const Value&) {
    say_ready(answer_);
    body(current);
  });
}

void BlockQueue::add_role(Location where) const {
  if (!answer_.defined()) return;
  const auto ask = [&](const Value&, const Value& parity) {
    inline_ptx("@$1 mbarrier.arrive.expect_tx.shared.b64 _, [$0], 16;", {},
               {answer_ + answered, lane() == 0});
    say_ready(answer_);
    for (auto _ : when(cluster_rank() == 0 && lane() == 0)) {
      wait_on(answer_ + ready, parity);
      inline_ptx(
          "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes."
          "multicast::cluster::all.b128 [$0], [$1];",
          {}, {answer_, answer_ + answered});
    }
  };
  role({.warps = 1, .name = "launch control"}, [&] { repeat(ask); }, where);
}

}  // namespace kiln
