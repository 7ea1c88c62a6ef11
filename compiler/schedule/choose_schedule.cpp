// Ranks the schedules that a launch's loops of products could have, and writes the best on the
// launch. It keeps what the author has marked and what a configuration has settled, and changes no
// operation.
//
//   kiln.launch { scf.for { ... kiln.mma ... } }
//     =>   kiln.launch {kiln.schedule = {persistent = 1, split = 1, overlap = 1, lag2 = 1, ...}}

#include <set>

#include "compiler/analysis/uses.h"
#include "compiler/passes/passes.h"
#include "compiler/schedule/dependences.h"
#include "compiler/schedule/persist.h"
#include "compiler/schedule/ping_pong.h"
#include "compiler/schedule/producer.h"
#include "compiler/schedule/schedule.h"
#include "compiler/schedule/split_roles.h"
#include "compiler/schedule/split_rows.h"
#include "compiler/schedule/split_sums.h"
#include "compiler/schedule/stages.h"
#include "compiler/schedule/stream_k.h"
#include "compiler/targets/budget.h"

namespace kiln::ir {

namespace {

/// Lags are tried for so many products of a loop.
constexpr size_t most_searched = 6;
constexpr size_t runners_up = 3;

struct Ranked {
  Schedule schedule;
  double period = 0;
  int registers = 0;
};

std::optional<int> mark_on(MmaOp product) {
  const auto mark = product->getAttrOfType<IntegerAttr>(lag_attribute);
  return mark ? std::optional(static_cast<int>(mark.getInt())) : std::nullopt;
}

/// Refuses marks that no target could follow. Products with no mark may lag as they must.
void check_marks(LaunchOp launch) {
  for (MmaOp product : collect<MmaOp>(launch)) {
    if (!mark_on(product)) continue;
    Dependences body(*product->getBlock());
    if (!body.loop()) fail(product, "lag: the product must be directly in a `range`");
    for (auto [node, op] : llvm::zip(body.graph.nodes, body.ops))
      if (!op->hasAttr(lag_attribute) || product->isBeforeInBlock(op)) node.tensor = 0;
    SmallVector<int> lags;
    for (MmaOp other : body.products)
      if (const std::optional<int> lag = mark_on(other)) lags.push_back(*lag);
    if (!modulo::stages_for(body.graph, lags))
      fail(product,
           "lag: this product would run before a result that it needs\n"
           "  it cannot lag less than a product that it depends on, nor so much more "
           "that the next iteration's lacks its result");
  }
}

class Search {
 public:
  Search(LaunchOp launch, Operation* scope, ArrayRef<Feed> feeds)
      : launch_(launch),
        feeds_(feeds),
        rates_(rates_of(target_of(launch))),
        settled_(launch->getAttrOfType<DictionaryAttr>(schedule_attribute)),
        given_(Schedule::of(launch)),
        warps_(Team(feeds.front().loads.front()).warps) {
    for (Block* block : innermost_blocks(feeds))
      for (const bool hold : {false, true}) loops_[hold].emplace_back(*block, feeds, hold);
    by_warpgroups_ =
        llvm::all_of(collect<MmaOp>(scope), [&](MmaOp op) { return suits_warpgroups(op, warps_); });
    has_tall_rows_ = llvm::any_of(collect<MmaOp>(scope),
                                  [&](MmaOp op) { return shape_of(op)[0] > int64_t{16} * warps_; });
    can_hold_ = llvm::any_of(feeds, [](const Feed& f) { return llvm::any_of(f.loads, can_hold); });
    is_light_ = llvm::all_of(loops_[0], is_light);
    if (!by_warpgroups_) no_split_ = no_overlap_ = "the products are not warpgroups'";
    if (by_warpgroups_ && in_tensor_memory()) find_obstacles_in_tensor_memory();
    if (scope != launch) no_split_ = no_persisting_ = "the author has made roles";
    Slice producer(scope);
    for (const Feed& feed : feeds)
      for (LoadOp load : feed.loads) producer.add(load);
    if (no_split_.empty()) no_split_ = obstacle_to_split(launch, producer.draws());
    loads_after_loop_ = !find_epilogue(feeds, producer).loads.empty();
    for (const Dependences& loop : loops_[0])
      if (no_overlap_.empty()) no_overlap_ = loop.obstacle();
    const Blocks blocks(launch, feeds);
    if (no_persisting_.empty()) no_persisting_ = blocks.obstacle_to_persisting();
    can_pair_ = no_persisting_.empty() && blocks.can_pair();
    can_repeat_tile_ = blocks.can_repeat_tile();
    no_parts_ = obstacle_to_parts(launch, feeds);
    no_stream_k_ = obstacle_to_stream_k(launch, feeds);
    has_budgets_ = scope == launch;
    may_alternate_ = is_light_ && llvm::none_of(loops_[0], waits_for_lone_product) &&
                     PingPong::has_registers(launch, are_all_tma(feeds));
  }

  /// The best first.
  std::vector<Ranked> rank() {
    size_t products = 0;
    for (const Dependences& loop : loops_[0]) products = std::max(products, loop.products.size());
    Schedule schedule{.epilogue = given_.epilogue, .stages = given_.stages};
    schedule.lags.resize(products);
    as_written_ = estimate(schedule);
    for (unsigned bits = 0; bits < 16; ++bits) {
      unsigned bit = 0;
      for (int* flag : {&schedule.split, &schedule.hold, &schedule.overlap, &schedule.turns})
        *flag = static_cast<int>(bits >> bit++ & 1);
      for (const int occupancy :
           std::set{given_.occupancy, is_settled("occupancy") ? given_.occupancy : 2}) {
        schedule.occupancy = occupancy;
        try_lags(schedule, 0);
      }
    }
    if (ranked_.empty()) refuse();
    llvm::stable_sort(ranked_,
                      [](const Ranked& a, const Ranked& b) { return a.period < b.period; });
    drop_those_without_room();
    ranked_.resize(std::min(ranked_.size(), 1 + runners_up));
    choose_epilogue();
    // The model says little about the grid, so the tuner gets its other forms too.
    for (auto [persistent, pairs] : {std::pair(1, 1), {1, 0}, {0, 0}}) {
      Ranked other = ranked_.front();
      if (other.schedule.persistent == persistent && other.schedule.pairs == pairs) continue;
      other.schedule.persistent = persistent;
      other.schedule.pairs = pairs;
      if (obstacle_to(other.schedule).empty()) ranked_.push_back(other);
    }
    // Nor does it know the grid's size, on which it depends whether splitting the sums pays.
    for (Ranked other : ranked_) {
      other.schedule.stream_k = 1;
      if (!obstacle_to(other.schedule).empty()) continue;
      ranked_.push_back(other);
      break;
    }
    for (const int parts : {2, 4})
      if (const Schedule other{.parts = parts}; obstacle_to(other).empty())
        ranked_.push_back({other});
    return ranked_;
  }

  void explain_choice(const Ranked& best) const {
    const Dependences& first = loops_[best.schedule.hold].front();
    if (!is_light_ && !no_overlap_.empty() && by_warpgroups_)
      explain(launch_, "products do not overlap other work: " + no_overlap_);
    if (no_overlap_.empty() && !no_split_.empty() && warps_ > 4)
      explain(launch_, "warpgroups do not split the rows: " + no_split_);
    explain(launch_, "schedule: " + best.schedule.to_string());
    if (!best.schedule.overlap) return;
    const modulo::Graph graph = *retimed(first, best.schedule);
    const double period = best.period / static_cast<double>(loops_[0].size());
    explain(launch_, fmt::format("expected: {:.0f} cycles an iteration, and {} registers for tiles",
                                 period, best.registers));
    for (const std::string& line : modulo::draw(graph, modulo::overlapped(graph), period, rates_))
      explain(launch_, line);
  }

 private:
  bool is_settled(StringRef field) const { return settled_ && settled_.contains(field); }

  /// Whether shared memory has room for the stages that were asked for, or else for `enough`, and
  /// for `slice_bytes` of a result.
  bool has_room_for(const Schedule& s, int enough = 0, int64_t slice_bytes = 0) const {
    const int asked = s.stages > 0 ? s.stages : static_cast<int>(LaunchOp(launch_).getStages());
    const int stages = asked > 0 ? asked : std::max(enough, s.fewest_stages());
    if (stages < s.fewest_stages()) return false;
    const SharedRoom room = room_with(launch_, s, stages);
    return room.with_thinnest_slices >= 0 && room.without_slices >= slice_bytes;
  }

  /// Lags and split rows can repeat the buffers that a loop's values pass through, and a second
  /// block or an epilogue takes room too. Measuring that is slow, so it stops at the first schedule
  /// that fits. If none does, one that needs no more than stages may yet run with too few.
  void drop_those_without_room() {
    const Schedule& best = ranked_.front().schedule;
    const auto needs_more = [](const Ranked& r) {
      return r.schedule.occupancy > 1 || r.schedule.epilogue;
    };
    if (!best.split && best.deepest_lag() == 0 && !needs_more(ranked_.front())) return;
    auto first = llvm::find_if(ranked_, [&](const Ranked& r) { return has_room_for(r.schedule); });
    if (first == ranked_.end()) first = llvm::find_if_not(ranked_, needs_more);
    if (first == ranked_.begin()) return;
    const std::string cause = "shared memory has no room for the schedule " + best.to_string();
    if (first == ranked_.end()) fail(launch_, "this schedule cannot hold: {}", cause);
    explain(launch_, cause);
    ranked_.erase(ranked_.begin(), first);
  }

  /// A consumer that loads its epilogue's tiles itself keeps the tensor cores waiting. That costs
  /// more than the stages that the loop gives up for them, as long as three are left.
  void choose_epilogue() {
    Ranked best = ranked_.front();
    Schedule& s = best.schedule;
    s.epilogue = 1;
    // A second block, or sums in tensor memory, cover the wait. A stage is read all at once, for
    // which the largest accumulators leave no registers.
    const bool gains = by_warpgroups_ && !in_tensor_memory() &&
                       std::max<int>(s.occupancy, launch_.getOccupancy()) < 2 &&
                       accumulator_size(launch_) <= accumulator_registers;
    if (gains && !is_settled("epilogue") && obstacle_to(s).empty() &&
        has_room_for(s, 3, epilogue_bytes / 2))
      ranked_.insert(ranked_.begin(), best);
  }

  bool in_tensor_memory() const { return target_of(launch_).tensor_memory; }

  void find_obstacles_in_tensor_memory() {
    if (is_light_ || LaunchOp(launch_).getCluster() > 1)
      no_split_ = no_overlap_ = "products in tensor memory that only add up are better paired";
    else if (!fit_in_tensor_memory(launch_))
      no_split_ = no_overlap_ = "tensor memory cannot hold all their results at once";
    else if (llvm::any_of(collect<MmaOp>(launch_),
                          [&](MmaOp op) { return shape_of(op)[0] % (int64_t{32} * warps_) != 0; }))
      no_split_ = "fewer than 128 rows each would halve the products' speed";
  }

  /// Whether a loop does little but multiply.
  static bool is_light(const Dependences& loop) {
    double tensor = 0, other = 0;
    for (const modulo::Node& node : loop.graph.nodes) {
      tensor += node.tensor;
      other += node.issue + node.special;
    }
    return 8 * other < tensor;
  }

  /// Whether each iteration needs the result of its only product, which nothing can then overlap.
  static bool waits_for_lone_product(const Dependences& loop) {
    return loop.products.size() == 1 &&
           !llvm::all_of(loop.products.front()->getUsers(), is_control);
  }

  static bool is_bound_by_special(const Dependences& loop) {
    double tensor = 0, special = 0;
    for (const modulo::Node& node : loop.graph.nodes)
      tensor += node.tensor, special += node.special;
    return special > 0.8 * tensor;
  }

  /// The registers of a consumer's thread.
  int budget_for(const Schedule& s) const {
    LaunchOp launch = launch_;
    const int occupancy = std::max<int>(s.occupancy, launch.getOccupancy());
    const int start = registers_at_start(static_cast<int>(launch.getWarps()) + 4, occupancy);
    if (!has_budgets_) return start;
    return std::max(
        start, share_registers(target_of(launch), warps_, INT32_MAX, are_all_tma(feeds_), occupancy)
                   .consumer);
  }

  std::optional<int> fixed_lag(size_t index) const {
    for (const Dependences& loop : loops_[0])
      if (index < loop.products.size() && mark_on(loop.products[index]) && no_overlap_.empty())
        return mark_on(loop.products[index]);
    return is_settled(fmt::format("lag{}", index + 1)) ? std::optional(given_.lag_of(index))
                                                       : std::nullopt;
  }

  /// Tries each lag for the products from `index` on, up to one or to the greatest before them.
  void try_lags(Schedule& schedule, size_t index) {
    if (index == schedule.lags.size()) return consider(schedule);
    const std::optional<int> fixed = fixed_lag(index);
    int most = index > 0 && index < most_searched ? 1 : 0;
    for (size_t i = 0; i < index; ++i) most = std::max(most, schedule.lags[i]);
    for (const int lag :
         std::set{fixed.value_or(index < most_searched ? 0 : most), fixed.value_or(most)}) {
      schedule.lags[index] = lag;
      try_lags(schedule, index + 1);
    }
  }

  std::string obstacle_to(const Schedule& s) const {
    if (s.persistent && !no_persisting_.empty()) return no_persisting_;
    if (s.pairs && !(s.persistent && can_pair_))
      return "pairs need persistent blocks that share an operand";
    if (s.parts > 1 && !no_parts_.empty()) return no_parts_;
    if (s.parts > 1 && (s.persistent || s.split || s.alternate || s.occupancy > 1))
      return "parts exclude persistent, split, alternate and occupancy";
    if (s.stream_k && !no_stream_k_.empty()) return no_stream_k_;
    if (s.stream_k && !s.persistent) return "stream_k needs persistent blocks";
    if (s.stream_k && s.pairs && !can_repeat_tile_)
      return "pairs with stream_k cannot load from a tensor that the launch writes";
    if (s.epilogue && (!loads_after_loop_ || s.splits_sums()))
      return "epilogue needs a tile that TMA can load after the loop, and sums that are whole";
    if (s.split && !no_split_.empty()) return no_split_;
    if ((s.overlap || s.hold || s.deepest_lag() > 0) && !no_overlap_.empty()) return no_overlap_;
    if ((s.hold || s.occupancy > 1) && in_tensor_memory())
      return "hold and occupancy are for products that sum in registers";
    if (s.hold && !can_hold_) return "no left operand stays the same in the loop";
    if (s.occupancy > 1 && (warps_ > 8 || !no_persisting_.empty() || !no_overlap_.empty() ||
                            LaunchOp(launch_).getOccupancy() > 0 || s.alternate))
      return "only blocks of one or two warpgroups that the compiler places can share an SM";
    if (s.turns && !(s.split && s.overlap)) return "turns need split and overlap";
    if (s.alternate && (s.split || s.overlap || s.deepest_lag() > 0))
      return "alternate excludes split, overlap and lags";
    if (s.lags.size() > as_written_.schedule.lags.size()) return "the loop has fewer products";
    for (const Dependences& loop : loops_[0])
      if (!retimed(loop, s)) return "a product would run before a result that it needs";
    return "";
  }

  static std::optional<modulo::Graph> retimed(const Dependences& loop, const Schedule& schedule) {
    if (schedule.deepest_lag() == 0) return loop.graph;
    const auto stages = modulo::stages_for(loop.graph, schedule.lags);
    return stages && loop.loop() ? std::optional(modulo::retimed(loop.graph, *stages))
                                 : std::nullopt;
  }

  Ranked estimate(const Schedule& s) const {
    Ranked ranked{s};
    // With a lag, a consumer starts all its products together, so its turn holds up no other.
    const int waits = s.deepest_lag() > 0 ? 0 : s.turns;
    for (const Dependences& loop : loops_[s.hold]) {
      const modulo::Graph graph = retimed(loop, s).value_or(loop.graph);
      const auto steps = s.overlap ? modulo::overlapped(graph) : modulo::in_program_order(graph);
      ranked.registers =
          std::max(ranked.registers, modulo::registers_for(graph, steps) + loop.outside_registers);
      // Of schedules that the model cannot tell apart, the simplest wins. Split consumers gain
      // outside the loop, where one can store while another multiplies, but alternate ones gain
      // more.
      const double bias = 1 + (s.overlap + waits + s.occupancy + s.deepest_lag()) / 100. +
                          s.split * (may_alternate_ ? 0.01 : -0.02);
      const int blocks = std::max(1, s.occupancy);
      // Warpgroups that keep their rows and wait for a lone product fall into step without turns,
      // and then idle together. Where each loads new rows, turns gain nothing.
      const bool in_step =
          warps_ > 4 && blocks == 1 && !s.turns && can_hold_ && waits_for_lone_product(loop);
      ranked.period +=
          bias * (in_step ? 1.1 : 1) *
          modulo::period_of(graph, steps, std::max(1, warps_ / 4) * blocks, waits != 0, rates_) /
          blocks;
    }
    return ranked;
  }

  /// Fills in how the grid runs, which follows by rule, and keeps the schedule if it holds.
  void consider(Schedule s) {
    const bool reorders = s.split || s.overlap || s.deepest_lag() > 0 || s.occupancy > 1;
    if (s.deepest_lag() > 0 && !s.overlap && !is_settled("overlap")) return;
    // Consumers with a lag can fall into step for good, which costs up to a sixth of their speed.
    // But where the special functions set the pace, turns only make them wait.
    if (s.split && s.overlap && s.deepest_lag() > 0 && !s.turns && !is_settled("turns") &&
        llvm::none_of(loops_[0], is_bound_by_special))
      return;
    int64_t bytes = 0;
    for (const Feed& feed : feeds_) bytes += feed.is_innermost(feeds_) ? feed.bytes() : 0;
    const auto set = [&](int Schedule::* field, StringRef name, bool wanted) {
      s.*field = is_settled(name) ? given_.*field : static_cast<int>(wanted);
    };
    s.parts = given_.parts, s.stream_k = given_.stream_k;
    // A loop over tiles takes registers, which warps that load their own operands are short of.
    set(&Schedule::persistent, "persistent",
        s.stream_k || (s.parts < 2 && no_persisting_.empty() && by_warpgroups_ &&
                       as_written_.registers + spare_registers <= budget_for(s)));
    // Pairs must keep in step, which costs a loop with other work more than it saves.
    set(&Schedule::pairs, "pairs",
        s.persistent && can_pair_ && (!s.stream_k || can_repeat_tile_) && is_light_ &&
            static_cast<double>(bytes) > rates_.l2_bytes * as_written_.period);
    // Only one of two such consumers multiplies at a time, so other work would find no cover.
    set(&Schedule::alternate, "alternate",
        !reorders && s.parts < 2 &&
            (!s.persistent ||
             (may_alternate_ && as_written_.registers <= accumulator_registers * 3 / 2)));
    if (!s.agrees_with(settled_) || !obstacle_to(s).empty()) return;
    Ranked ranked = estimate(s);
    fewest_registers_ = std::min(fewest_registers_, ranked.registers);
    const bool needs_more = ranked.registers > as_written_.registers || s.occupancy > 1;
    // Four warpgroups on an SM have so few registers that addresses and counters would spill.
    const bool is_crowded = s.occupancy > 1 && warps_ > 4 && !is_settled("occupancy");
    const int spare = fewest_spare_registers + (is_crowded ? spare_registers : 0);
    if (needs_more && ranked.registers + spare > budget_for(s)) return;
    // Holding gains too little to risk a spill for, least of all if a warpgroup has many rows.
    const int safe = !s.hold          ? spare_registers
                     : has_tall_rows_ ? scalar_registers + spare_registers
                     : warps_ > 4     ? scalar_registers
                                      : spare_registers;
    if (needs_more && ranked.registers + safe > budget_for(s)) ranked.period *= 2;
    // Where every schedule spills, the one that spills least gains more than any overlap would.
    ranked.period *= 1 + std::max(0, ranked.registers - budget_for(s)) / 16.;
    ranked_.push_back(std::move(ranked));
  }

  [[noreturn]] void refuse() const {
    Operation* place = launch_;
    for (MmaOp product : collect<MmaOp>(launch_))
      if (mark_on(product).value_or(0) > 0) place = product;
    Schedule asked = given_;
    if (!is_settled("persistent")) asked.persistent = asked.pairs | asked.stream_k;
    std::string cause = obstacle_to(asked);
    if (fewest_registers_ < INT32_MAX)
      cause = fmt::format("its tiles need {} registers in each thread, and there is room for {}",
                          fewest_registers_, budget_for(given_) - fewest_spare_registers);
    fail(place, "this schedule cannot hold: {}",
         cause.empty() ? "no lags fit both the marks and the loop's dependences" : cause);
  }

  LaunchOp launch_;
  ArrayRef<Feed> feeds_;
  Rates rates_;
  DictionaryAttr settled_;
  Schedule given_;
  int warps_, fewest_registers_ = INT32_MAX;
  std::array<std::vector<Dependences>, 2> loops_;  // Without and with `hold`.
  std::string no_overlap_, no_split_, no_persisting_, no_parts_, no_stream_k_;
  bool by_warpgroups_ = false, can_pair_ = false, can_repeat_tile_ = false, has_budgets_ = false,
       is_light_ = false, may_alternate_ = false, has_tall_rows_ = false, loads_after_loop_ = false,
       can_hold_ = false;
  Ranked as_written_;
  std::vector<Ranked> ranked_;
};

}  // namespace

void choose_schedule(LaunchOp launch) {
  check_marks(launch);
  SmallVector<Operation*> scopes;
  llvm::append_range(scopes, collect<RoleOp>(launch));
  if (scopes.empty()) scopes.push_back(launch);
  SmallVector<std::pair<Operation*, SmallVector<Feed>>> fed;
  for (Operation* scope : scopes) {
    const SmallVector<Feed> feeds = quietly_find_feeds(scope);
    if (llvm::any_of(feeds, std::mem_fn(&Feed::loop))) fed.emplace_back(scope, feeds);
  }
  if (fed.size() != 1 || count_marked_roles(launch) > 1 ||
      !can_have_producer(fed.front().first, launch, fed.front().second)) {
    if (launch->hasAttr(schedule_attribute))
      fail(launch, "this launch has no loop of products that the compiler schedules");
    for (MmaOp product : collect<MmaOp>(launch))
      if (mark_on(product)) explain(product, "lag not followed: the loop has no producer");
    return;
  }
  Search search(launch, fed.front().first, fed.front().second);
  const std::vector<Ranked> ranked = search.rank();
  search.explain_choice(ranked.front());
  const auto attributes = llvm::map_to_vector(ranked, [&](const Ranked& r) -> Attribute {
    return r.schedule.to_attribute(launch.getContext());
  });
  launch->setAttr(schedule_attribute, attributes.front());
  launch->setAttr(runners_up_attribute,
                  ArrayAttr::get(launch.getContext(), ArrayRef(attributes).drop_front()));
}

}  // namespace kiln::ir
