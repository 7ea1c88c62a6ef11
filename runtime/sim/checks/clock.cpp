#include "runtime/sim/checks/clock.h"

#include <algorithm>

namespace kiln::sim {

/// A trie on the cluster's index, low digits first. Each node also holds the one key that ends
/// there, so a lookup takes as many steps as the index has digits.
struct ClusterMap {
  static constexpr uint32_t radix = 8;

  std::shared_ptr<const Times> times;
  std::array<std::shared_ptr<const ClusterMap>, radix> children;
};

namespace {

using MapPointer = std::shared_ptr<const ClusterMap>;
using TimesPointer = std::shared_ptr<const Times>;

const Times* find(const ClusterMap* map, uint32_t cluster) {
  for (; map != nullptr && cluster != 0; cluster /= ClusterMap::radix)
    map = map->children[cluster % ClusterMap::radix].get();
  return map == nullptr ? nullptr : map->times.get();
}

MapPointer single(uint32_t cluster, const Times& times) {
  auto map = std::make_shared<ClusterMap>();
  if (cluster == 0)
    map->times = std::make_shared<const Times>(times);
  else
    map->children[cluster % ClusterMap::radix] = single(cluster / ClusterMap::radix, times);
  return map;
}

TimesPointer joined(const TimesPointer& a, const TimesPointer& b) {
  if (!a || a == b || (b && b->covers(*a))) return b;
  if (!b || a->covers(*b)) return a;
  auto both = std::make_shared<Times>(*a);
  both->join(*b);
  return both;
}

// Returns one of its operands wherever it can, which keeps later joins short.
MapPointer joined(const MapPointer& a, const MapPointer& b) {
  if (!a || a == b) return b;
  if (!b) return a;
  ClusterMap both{joined(a->times, b->times)};
  for (uint32_t i = 0; i < ClusterMap::radix; ++i)
    both.children[i] = joined(a->children[i], b->children[i]);
  if (both.times == b->times && both.children == b->children) return b;
  if (both.times == a->times && both.children == a->children) return a;
  return std::make_shared<const ClusterMap>(std::move(both));
}

}  // namespace

void Times::drop_covered() {
  std::erase_if(partials_,
                [&](const Partial& p) { return p.lanes == 0 || p.time <= whole(p.actor); });
}

void Times::add(uint16_t actor, Lanes lanes, uint32_t time) {
  if (time <= whole(actor)) return;
  if (lanes != all_lanes) {
    const Lanes known = lanes_at(actor, time);
    if ((lanes & ~known) == 0) return;
    lanes = (lanes | known) == all_lanes ? all_lanes : lanes & ~known;
  }
  if (lanes == all_lanes) {
    if (actor >= whole_.size()) whole_.resize(actor + 1);
    whole_[actor] = time;
  } else {
    // No lane is in two of an actor's partials, so an actor has at most 32.
    Partial added{actor, lanes, time};
    for (Partial& partial : partials_) {
      if (partial.actor != actor) continue;
      if (partial.time == time) added.lanes |= partial.lanes;
      partial.lanes &= ~added.lanes;
    }
    partials_.push_back(added);
  }
  drop_covered();
}

void Times::join(const Times& other) {
  const size_t count = other.whole_.size();
  if (whole_.size() < count) whole_.resize(count);
  uint32_t* mine = whole_.data();
  const uint32_t* theirs = other.whole_.data();
  for (size_t i = 0; i < count; ++i) mine[i] = std::max(mine[i], theirs[i]);
  drop_covered();
  for (const Partial& partial : other.partials_) add(partial.actor, partial.lanes, partial.time);
}

bool Times::covers(const Times& other) const {
  for (size_t actor = 0; actor < other.whole_.size(); ++actor)
    if (lanes_at(actor, other.whole_[actor]) != all_lanes) return false;
  return std::all_of(other.partials_.begin(), other.partials_.end(), [&](const Partial& partial) {
    return (partial.lanes & ~lanes_at(partial.actor, partial.time)) == 0;
  });
}

Lanes Frontier::remote_lanes(const Stamp& stamp) const {
  const Times* times = find(remote.get(), stamp.cluster);
  return times == nullptr ? 0 : times->lanes_at(stamp.actor, stamp.time);
}

void Frontier::join(const Frontier& other) {
  local.join(other.local);
  if (other.remote && other.remote != remote) remote = joined(remote, other.remote);
}

/// A tcgen05 fence serves only the thread that runs it.
constexpr uint32_t passed_on = ~uint32_t{bit(Layer::tensor_fence)};

static void join_within_warp(Clock& clock, const Clock& other) {
  clock.join(other);
  if (!other[Layer::tensor_fence].empty())
    clock.edit(Layer::tensor_fence).join(other[Layer::tensor_fence]);
}

void Clock::join(const Clock& other) {
  const uint32_t passed = other.used_ & passed_on;
  for (const int layer : each(passed)) layers_[layer].join(other.layers_[layer]);
  used_ |= passed;
}

void Clock::join_weakly(const Clock& other, Layer weaker) {
  for (const int index : each(other.used_)) {
    const auto layer = static_cast<Layer>(index);
    if (layer <= weaker)
      edit(weaker).join(other[layer]);
    else if (weaker == Layer::freed)
      edit(layer).join(other[layer]);
  }
}

void Clock::clear() {
  for (const int layer : each(used_)) {
    layers_[layer].local.clear();
    layers_[layer].remote.reset();
  }
  used_ = 0;
}

void Clock::join_exported(const Clock& other, uint32_t cluster) {
  for (const int layer : each(other.used_)) {
    const Frontier& from = other.layers_[layer];
    MapPointer& map = layers_[layer].remote;
    map = joined(joined(map, from.remote), single(cluster, from.local));
  }
  used_ |= other.used_;
}

void Clock::join_imported(const Clock& exported, uint32_t cluster, bool own_only) {
  for (const int layer : each(exported.used_)) {
    const Frontier& from = exported.layers_[layer];
    if (const Times* own = find(from.remote.get(), cluster))
      edit(static_cast<Layer>(layer)).local.join(*own);
    if (!own_only) edit(static_cast<Layer>(layer)).join(from);
  }
}

Clock& LaneClocks::of(Lanes lanes, Lanes live) {
  if ((live & ~lanes) == 0) return common_;
  for (Group& group : groups_)
    if (group.lanes == lanes) return group.clock;
  if (groups_.size() >= size_t{2} * warp_size) {  // Many different sets: keep one for each lane.
    std::vector<Group> singles;
    for (const int lane : each(live)) {
      singles.push_back({lane_bit(lane), {}});
      for (const Group& group : groups_)
        if (group.lanes & lane_bit(lane)) join_within_warp(singles.back().clock, group.clock);
    }
    groups_ = std::move(singles);
  }
  groups_.push_back({lanes, {}});
  return groups_.back().clock;
}

void LaneClocks::collect(Lanes lanes, Clock& out) const {
  out.join(common_);
  for (const Group& group : groups_)
    if (group.lanes & lanes) out.join(group.clock);
}

Clock& LaneClocks::merge() {
  for (const Group& group : groups_) join_within_warp(common_, group.clock);
  groups_.clear();
  return common_;
}

}  // namespace kiln::sim
