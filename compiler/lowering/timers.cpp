#include "compiler/lowering/lowering.h"
#include "runtime/internal/timer_records.h"

// The timers' state is in registers that the PTX names, so it needs no place among a loop's values.
namespace kiln::ir {

namespace {

using kiln::detail::timer_edge;
using kiln::detail::TimerRecord;

constexpr const char* read_clock = "mov.u32 kiln_timer_began, %clock;";

IntegerAttr site_count(Lowering& at) {
  return at.launch->getParentOp()->getAttrOfType<IntegerAttr>(timers_attribute);
}

std::string as_field(StringRef text) {
  std::string field = text.empty() ? "?" : text.str();
  std::ranges::replace_if(
      field, [](char c) { return !llvm::isPrint(c) || c == '|' || c == '$'; }, '?');
  return field;
}

void record(Lowering& at, StringRef what, Value stage) {
  const int64_t site = site_count(at).getInt() + 1;
  at.launch->getParentOp()->setAttr(timers_attribute, at.getI64IntegerAttr(site));
  Team& team = at.team;
  at.ptx(fmt::format(
             "{}{}|{}|{}|{}|{}|{}|{}|{}\n"
             "{{\n.reg .pred has_room;\n.reg .b32 now;\nmov.u32 now, %clock;\n"
             "setp.lt.u64 has_room, kiln_timer_next, kiln_timer_end;\n"
             "@has_room st.global.v4.b32 [kiln_timer_next], {{kiln_timer_began, now, $0, $1}};\n"
             "add.u64 kiln_timer_next, kiln_timer_next, {};\n}}",
             kiln::detail::timer_site_comment, site, entry_name(at.launch),
             team.role ? as_field(team.role.getName()) : "block", team.first_warp,
             team.role ? team.warps : 0, team.copies, as_field(what), as_field(describe(at.where)),
             sizeof(TimerRecord)),
         {}, {at.i32(site), stage ? stage : at.i32(-1)});
}

}  // namespace

void start_timers(Lowering& at) {
  if (!site_count(at)) return;
  at.launch.setDependent(false);  // The timers write before the launch would wait.
  Emitter host(&at.launch->getBlock()->front());
  const Value bytes = host.constant(host.getI64Type(), kiln::detail::timer_bytes);
  const Value buffer =
      WorkspaceOp::create(host, at.launch.getLoc(), host.getI64Type(), bytes, true);

  Value others = at.lane();
  for (const Id axis : {Id::block_x, Id::block_y, Id::block_z})
    others = at.make<arith::OrIOp>(others, at.special_register(axis));
  constexpr int64_t share = sizeof(TimerRecord) * kiln::detail::timer_records_a_warp;
  const Value first = at.add(buffer, at.mul(at.div(at.block_thread(), 32), share));
  at.ptx(fmt::format(".reg .b64 kiln_timer_next, kiln_timer_end;\n.reg .b32 kiln_timer_began;\n"
                     "mov.b64 kiln_timer_next, $0;\nmov.b64 kiln_timer_end, $1;\n{}",
                     read_clock),
         {}, {first, at.select(at.equal(others, 0), at.add(first, share), first)});
  record(at, timer_edge, {});
}

void finish_timers(Lowering& at) {
  if (!site_count(at)) return;
  at.ptx(read_clock);
  record(at, timer_edge, {});
}

void with_timer(Lowering& at, Operation* op, function_ref<void()> lower) {
  if (!isa<AwaitOp, WaitGroupOp, SyncOp>(op) || !site_count(at)) return lower();
  at.ptx(read_clock);
  lower();
  if (auto await = dyn_cast<AwaitOp>(op)) {
    auto barriers = await.getBarriers().getDefiningOp<BarriersOp>();
    record(at, barriers ? barriers.getName() : "barrier", await.getIndex());
  } else if (auto group = dyn_cast<WaitGroupOp>(op)) {
    record(at, group.getQueue() == Queue::mma ? "products" : "copies", {});
  } else {
    record(at, "threads", {});
  }
}

}  // namespace kiln::ir
