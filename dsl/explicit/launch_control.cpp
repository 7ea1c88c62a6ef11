#include "dsl/launch_control.h"

#include "dsl/core/host.h"
#include "dsl/core/math.h"
#include "dsl/threads.h"
#include "dsl/trace/operands.h"

namespace kiln {

using namespace detail;

BlockQueue::BlockQueue(int warps, Location where) {
  Trace& trace = Trace::in_launch(where, "a BlockQueue");
  if (trace.scopes.innermost() != ScopeKind::launch)
    reject("a BlockQueue belongs directly in its launch, before the roles");
  if (warps < 1 || warps > 31) reject("a BlockQueue serves 1 to 31 warps, not {}", warps);
  if (trace.launch->folded || constant_of(block_count(1)) != 1 || constant_of(block_count(2)) != 1)
    reject("a BlockQueue needs a grid along x alone");
  if (!target().launch_control) return;
  answer_ = address_of(shared({2}, u64, "next block"));
  answered_ = Barriers(1, 1, "answered")[0];
  ready_ = Barriers(1, (warps + 1) * cluster_size(), "ready for a block")[0];
}

void BlockQueue::repeat(const std::function<void(const Value&, const Value&)>& body) const {
  Trace& trace = tracing();
  Var current = block(), parity = cast(0, i32);
  for (auto _ : loop()) {
    // The cluster's first block asks again once every warp has read the last answer.
    fence_async_proxy();
    ready_->arrive_in(0);
    body(current, parity);
    answered_->wait(parity);
    const Value first = trace.wrap(trace.emit<ir::CancelledOp>(trace.get(answer_)), i32);
    leave_if(first < 0);
    current = cast(first + cluster_rank(), index_type());
    parity ^= 1;
  }
}

void BlockQueue::for_each(const std::function<void(const Value&)>& body, Location where) const {
  Trace::in_launch(where, "for_each");
  if (!answer_.defined()) return body(block());
  repeat([&](const Value& current, const Value&) { body(current); });
}

void BlockQueue::add_role(Location where) const {
  if (!answer_.defined()) return;
  const auto ask = [&](const Value&, const Value& parity) {
    for (auto _ : when(cluster_rank() == 0)) ready_->wait(parity);
    Trace& trace = tracing();
    trace.emit<ir::TryCancelOp>(trace.get(answer_), trace.get(answered_->group()));
  };
  role({.warps = 1, .name = "launch control"}, [&] { repeat(ask); }, where);
}

}  // namespace kiln
