#pragma once

#include <string_view>

#include "core/control.h"
#include "core/memory.h"

// Taking over the schedule: roles, barriers and asynchronous copies.
namespace kiln {

struct RoleOptions {
  int warps = 4;
  int registers = 0;  ///< For each thread: 24 to 256, by 8. Needs whole groups of four warps.
  int copies = 1;     ///< That many groups of `warps` run the body, each on its own.
  std::string_view name = "role";
};
/// Gives `body` to warps of its own. Consecutive roles run side by side. A scalar `Var` from
/// outside starts afresh in each role, and cannot be read after the roles if one assigned it.
KILN_API void role(const RoleOptions& options, const std::function<void()>& body,
                   Location where = Location::current());
/// Which copy of the role this is.
KILN_API Value role_copy(Location where = Location::current());
/// The enclosing role's options; outside roles, the launch's warps.
KILN_API RoleOptions current_role();

KILN_API int cluster_size();
KILN_API Value cluster_rank(Location where = Location::current());

/// A barrier among the role's threads.
KILN_API void sync_threads(Location where = Location::current());
/// A barrier among all threads of the cluster.
KILN_API void sync_cluster(Location where = Location::current());
/// A barrier among all threads of a cooperative launch.
KILN_API void sync_grid(Location where = Location::current());
/// In a `dependent` launch, waits until the launch before it has finished and its writes are seen.
KILN_API void wait_for_previous_launch(Location where = Location::current());
/// Lets a `dependent` launch after this one start.
KILN_API void start_next_launch(Location where = Location::current());

/// One mbarrier. `arrive` counts once for each warp of the role; under a condition that depends on
/// the thread, once for each thread that runs it.
class KILN_API Barrier {
 public:
  Barrier(const Value& group, const Value& index) : group_(group), index_(index) {}

  void arrive(Location where = Location::current()) const;
  /// Arrives on this barrier in block `rank` of the cluster. It publishes no writes to that block.
  void arrive_in(const Operand& rank) const;
  /// Waits for the end of a phase of this parity. A new barrier is in phase 0, and passes parity 1.
  void wait(const Operand& parity) const;

  const Value& group() const { return group_; }
  const Value& index() const { return index_; }

 private:
  Value group_, index_;
};

/// An array of mbarriers, set up once, when the block starts.
class KILN_API Barriers {
 public:
  /// A phase ends after `arrivals`.
  Barriers(int count, int arrivals, std::string_view name = "barriers",
           Location where = Location::current());

  Barrier operator[](const Operand& index) const { return {group_, index}; }

 private:
  Value group_;
};

struct CopyOptions {
  /// Every block of the cluster makes this same copy, so each fetches a part for all of them.
  bool multicast = false;
  /// Shared to global: adds to the destination atomically.
  bool add = false;
  Cache cache = Cache::standard;
  bool allow_tma = true;
};

/// Copies a tile between global and shared memory, by TMA or `cp.async` where the tensor allows.
/// The result is pending, for `wait`: a copy to shared memory is then done, and one from it has
/// read its source. A copy into a pipeline's stage completes on the stage's barrier instead.
/// With a register tensor, or a view that depends on the thread, each thread copies its own
/// elements at once, in the widest accesses that they allow.
KILN_API Value copy(const Tensor& source, const Tensor& destination, CopyOptions options = {},
                    Location where = Location::current());
/// Global to shared. When it is done it counts as one arrival on `barrier`.
KILN_API void copy(const Tensor& source, const Tensor& destination, const Barrier& barrier,
                   CopyOptions options = {}, Location where = Location::current());
/// The first value of a `Var` that holds pending copies.
KILN_API Value nothing_pending(Location where = Location::current());

}  // namespace kiln
