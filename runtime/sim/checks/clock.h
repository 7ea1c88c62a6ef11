#pragma once

#include <array>
#include <memory>
#include <vector>

#include "runtime/sim/ptx/types.h"

// Vector clocks. An actor is a warp, one of its queues of copies, a warpgroup's wgmmas, or the
// copies that signal one mbarrier. Each access is stamped with its actor's time and its lanes:
//
//   warp 1, time 5:  lanes 0-31 store                 stamp {warp 1, 5, lanes 0-31}
//                    lane 0 arrives on an mbarrier    releases {warp 1, 5, lane 0}; time is now 6
//   warp 2:          waits, and so acquires that      it may read what lane 0 stored, and no more
//
// Had warp 1 run bar.warp.sync first, lane 0 would have released {warp 1, 5, all lanes}.
namespace kiln::sim {

struct Stamp {
  uint32_t cluster = 0;
  uint32_t time = 0;
  Lanes lanes = 0;
  uint16_t actor = 0;
  uint16_t warp = 0;  ///< Who issued it, counted through the cluster.
};

/// How far each actor of one cluster has got: dense for whole warps, sparse for some lanes.
class Times {
 public:
  /// The lanes of `actor` whose accesses up to `time` are covered.
  Lanes lanes_at(uint16_t actor, uint32_t time) const {
    if (whole(actor) >= time) return all_lanes;
    Lanes lanes = 0;
    for (const Partial& partial : partials_)
      if (partial.actor == actor && partial.time >= time) lanes |= partial.lanes;
    return lanes;
  }
  void add(uint16_t actor, Lanes lanes, uint32_t time);
  void join(const Times& other);
  bool covers(const Times& other) const;
  bool empty() const { return whole_.empty() && partials_.empty(); }
  void clear() {
    whole_.clear();
    partials_.clear();
  }

 private:
  struct Partial {
    uint16_t actor;
    Lanes lanes;
    uint32_t time;
  };

  uint32_t whole(uint16_t actor) const { return actor < whole_.size() ? whole_[actor] : 0; }
  void drop_covered();

  std::vector<uint32_t> whole_;
  std::vector<Partial> partials_;
};

/// An immutable map from clusters to their times. Maps share structure, so a chain of N blocks
/// that each learn all that the last one knew costs N log N, not N squared.
struct ClusterMap;

/// A set of accesses, as seen from one cluster.
struct Frontier {
  Times local;
  std::shared_ptr<const ClusterMap> remote;

  Lanes remote_lanes(const Stamp& stamp) const;
  void join(const Frontier& other);
  bool empty() const { return local.empty() && !remote; }
};

/// The ways in which an access can precede a point of the program.
enum class Layer : uint8_t {
  ordered,  ///< It happens before.
  /// It is over, so its memory can be reused, but a generic write may not be visible. A remote
  /// mbarrier arrival at block scope gives this.
  freed,
  reached,        ///< The program has got past it, which orders no memory: relaxed arrivals.
  barrier_inits,  ///< It is visible if it is an mbarrier.init.
  shared_proxy,   ///< A fence.proxy.async for shared memory lies on the way.
  global_proxy,
  map_proxy,     ///< A fence.proxy.tensormap that acquires lies on the way.
  tensor_fence,  ///< A tcgen05.fence::after_thread_sync does.
};

constexpr uint8_t bit(Layer layer) { return 1U << static_cast<int>(layer); }

class Clock {
 public:
  Frontier& edit(Layer layer) {
    used_ |= 1U << static_cast<int>(layer);
    return layers_[static_cast<int>(layer)];
  }
  const Frontier& operator[](Layer layer) const { return layers_[static_cast<int>(layer)]; }

  /// The lanes of `stamp`'s actor that a layer covers, seen from `cluster`.
  Lanes lanes(Layer layer, const Stamp& stamp, uint32_t cluster) const {
    const Frontier& frontier = (*this)[layer];
    if (stamp.cluster == cluster) return frontier.local.lanes_at(stamp.actor, stamp.time);
    return frontier.remote_lanes(stamp);
  }

  void join(const Clock& other);
  /// Joins, with what `other` orders counting only as `freed` or `reached`.
  void join_weakly(const Clock& other, Layer layer);
  bool empty() const { return used_ == 0; }
  void clear();

  /// Joins `other`, a clock of `cluster`, into this one, which belongs to no cluster.
  void join_exported(const Clock& other, uint32_t cluster);
  /// The reverse. With `own_only`, takes only what is known of `cluster` itself.
  void join_imported(const Clock& exported, uint32_t cluster, bool own_only);

 private:
  std::array<Frontier, 8> layers_;
  uint32_t used_ = 0;
};

/// A clock for each lane of a warp: one in common, and more for lanes that have learnt more.
class LaneClocks {
 public:
  /// The clock that `lanes` share; `live` are the lanes that have not exited.
  Clock& of(Lanes lanes, Lanes live);
  /// Joins into `out` all that any of `lanes` knows.
  void collect(Lanes lanes, Clock& out) const;
  /// What any of `viewers` knows of a stamp.
  Lanes lanes(Lanes viewers, Layer layer, const Stamp& stamp, uint32_t cluster) const {
    Lanes known = common_.lanes(layer, stamp, cluster);
    for (const Group& group : groups_)
      if (group.lanes & viewers) known |= group.clock.lanes(layer, stamp, cluster);
    return known;
  }
  const Clock& common() const { return common_; }
  /// Every lane learns what any knows.
  Clock& merge();
  bool empty() const { return common_.empty() && groups_.empty(); }
  void clear() {
    common_.clear();
    groups_.clear();
  }

 private:
  struct Group {
    Lanes lanes;
    Clock clock;
  };

  Clock common_;
  std::vector<Group> groups_;
};

}  // namespace kiln::sim
