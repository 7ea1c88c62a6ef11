#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "runtime/error.h"
#include "runtime/sim/checks/poison.h"
#include "runtime/sim/machine/global_memory.h"
#include "runtime/sim/ptx/program.h"
#include "runtime/sim/simulator.h"

// The state of a running launch. One host thread runs all of a cluster, so only `Launch` and global
// memory are shared between threads.
namespace kiln::sim {

struct Block;
struct Cluster;
struct Launch;

inline std::array<uint32_t, 3> unflatten(uint64_t index, const std::array<uint32_t, 3>& extents) {
  return {static_cast<uint32_t>(index % extents[0]),
          static_cast<uint32_t>(index / extents[0] % extents[1]),
          static_cast<uint32_t>(index / extents[0] / extents[1])};
}

/// What some lanes last waited for, in case it never comes.
struct Wait {
  enum class Kind : uint8_t {
    none,
    lanes,    ///< `value`: the lanes that have not come
    barrier,  ///< `value`: its number
    cluster_barrier,
    mbarrier,  ///< `value`: its shared address
    memory,    ///< `value`: the host address that is polled, in `owner` if shared
    warpgroup,
    registers,      ///< `value`: how many for each thread
    tensor_memory,  ///< `value`: how many columns
  };

  Kind kind = Kind::none;
  uint32_t pc = 0;
  Word value = 0;
  const Block* owner = nullptr;
};

/// Lanes of a warp that are at one instruction.
struct Path {
  uint32_t pc = 0;
  Lanes lanes = 0;
  bool stalled = false;
  Wait wait;
};

/// Asynchronous copies that each thread commits and waits for in groups.
struct CopyQueue {
  uint32_t time = 1;  ///< That of the copies which are not yet committed.
  Lanes issuers = 0;
  std::vector<std::pair<Lanes, uint32_t>> groups;
  std::array<uint32_t, warp_size> done{};  ///< The time up to which each lane has waited.

  void commit(Lanes lanes) { groups.emplace_back(lanes, time++); }
  void wait(Lanes lanes, uint32_t newest_left);
};

/// A warp has these four actors: its threads, and each of its queues.
enum Queue : uint8_t { cp_async_queue, bulk_read_queue, bulk_write_queue, queue_count };
inline constexpr int actors_per_warp = 1 + queue_count;

/// One warp's view of its wgmmas, and of the registers that they use.
struct WgmmaState {
  struct Register {
    uint32_t busy_until = 0;  ///< The last wgmma that used it.
    uint32_t wgmma_pc = 0;
    uint32_t touched = 0;  ///< `1 + fences` when another instruction last used it, or 0.
    uint32_t touch_pc = 0;
    bool is_accumulator = false;
    bool is_copy = false;      ///< It only holds a copy of a busy register.
    bool is_constant = false;  ///< What touched it only set it to a constant.
  };
  struct Group {
    uint32_t last = 0;
    Clock issuers;
  };

  uint32_t issued = 0, done = 0, fences = 0;
  bool fenced_since_commit = false;
  /// The last wgmma since the last fence, or the greatest number once a loop has gone round.
  uint32_t straight_to = 0;
  std::deque<Group> groups;
  std::vector<Register> registers;
};

/// One warp's tcgen05 operations of one kind.
struct TensorQueue {
  /// 0 until it is first used. The next actor follows it up to each fence::before_thread_sync.
  uint16_t actor = 0;
  uint32_t time = 1;  ///< That of the operations which are not yet committed or waited for.
};

struct TensorState {
  TensorQueue core, loads, stores;
  /// What the last MMA wrote, and when. The next need not record the same again.
  std::array<uint32_t, 3> last_product{};
};

/// A device-wide fence and the flag that goes with it belong in one thread, by the ISA's letter.
/// Working libraries put a barrier between them, so outside strict mode barriers carry these.
struct FenceRelay {
  Clock fenced, unfenced;

  void clear() {
    fenced.clear();
    unfenced.clear();
  }
};

enum class Turn : uint8_t { idle, progressed };

struct Warp {
  /// Sets a warp that has been placed in a block to its first instruction.
  void start();
  /// Runs until every lane waits, or for a while.
  Turn run();

  Word* row(uint32_t index) { return registers.data() + size_t{index} * warp_size; }
  Word* row(const Instruction& in, int operand) { return row(in.operands[operand].row); }
  Word address(const Instruction& in, int operand, int lane) {
    return row(in, operand)[lane] + in.operands[operand].offset;
  }
  /// The lanes whose predicate in a row is true.
  Lanes true_lanes(uint32_t index) {
    const Word* values = row(index);
    Lanes lanes = 0;
    for (int lane = 0; lane < warp_size; ++lane)
      lanes |= static_cast<Lanes>(values[lane] & 1) << lane;
    return lanes;
  }
  uint8_t* local(int lane);
  uint32_t pc_of(const Instruction& in) const;
  Step block_on(const Instruction& in, Wait::Kind kind, Word value = 0) {
    wait = {kind, pc_of(in), value};
    return Step::blocked;
  }
  /// Notes that a read of memory saw what `fingerprint` sums up. Returns whether the warp has seen
  /// the same since it last did anything that others can tell.
  bool repeats_poll(Word fingerprint);

  uint16_t actor() const { return id * actors_per_warp; }
  uint16_t actor(Queue queue) const { return actor() + 1 + queue; }
  Stamp stamp(Lanes lanes) const;
  Stamp stamp(Lanes lanes, Queue queue);
  /// The lanes of `stamp` that any of `viewers` has in a layer.
  Lanes knows(Lanes viewers, Layer layer, const Stamp& stamp) const;
  /// Joins into `out` all that `lanes` have done and know.
  void release(Lanes lanes, Clock& out);
  /// The same, but into a layer that orders less.
  void release_weakly(Lanes lanes, Clock& out, Layer layer);
  void acquire(Lanes lanes, const Clock& clock) { clocks.of(lanes, live).join(clock); }
  /// Orders what `lanes` have done before what they do next.
  void synchronize(Lanes lanes);
  void hand_over(Lanes lanes, FenceRelay& relay) const;
  void take_over(Lanes lanes, const FenceRelay& relay);

  Launch* launch = nullptr;
  Cluster* cluster = nullptr;
  Block* block = nullptr;
  uint32_t index = 0;  ///< In the block.
  uint16_t id = 0;     ///< In the cluster.
  bool checks = false;

  std::vector<Word> registers;
  std::vector<uint8_t> local_memory;
  uint32_t local_bytes = 0;                  ///< For each lane. It grows with the stack.
  std::vector<std::vector<Word>> set_aside;  ///< By lane: the frames under recursive calls.
  std::vector<Path> paths;
  Lanes live = 0;
  uint64_t steps = 0, clock_reads = 0;
  Wait wait;
  bool halted = false;  ///< It went wrong, most likely through a finding that has been deferred.
  bool acted = false;   ///< In this turn, it has done something that others can tell.
  std::array<Word, 16> polls{};
  uint32_t poll_count = 0;
  std::vector<std::string> last_printed;  ///< By lane.
  uint32_t printed_at = 0;

  int barrier = -1;  ///< The named barrier that it waits at.
  uint32_t barrier_votes = 0, barrier_voters = 0;
  Lanes cluster_arrived = 0, cluster_released = 0;
  uint32_t register_count = 0;
  Lanes follow_last_launch = 0;  ///< Those known to follow a griddepcontrol.wait.

  uint32_t time = 1;
  bool has_waited = false;  ///< On an mbarrier, since its lanes last met.
  LaneClocks clocks;
  /// By scope: what a fence has made ready for relaxed writes to release, and what relaxed reads
  /// have seen for a fence to acquire.
  std::array<LaneClocks, 3> fenced, unfenced;
  std::array<CopyQueue, queue_count> queues;
  WgmmaState wgmma;
  TensorState tensor;
  Poison poison;

 private:
  bool gather(size_t path, const Instruction& in, Lanes& lanes);
  void note_meeting(Lanes lanes);
  void split(size_t path, Lanes lanes, uint32_t pc);
  void exit_lanes(const Instruction& in, Lanes lanes);
  bool run_path(size_t path, int& budget);
};

struct NamedBarrier {
  uint32_t expected = 0;  ///< In warps; 0 for the whole block.
  uint32_t arrived = 0;   ///< A bit for each warp.
  uint32_t arrivals = 0, votes = 0, voters = 0;
  Stamp first;
  uint32_t first_pc = 0;
  Clock clock;
  FenceRelay relay;
};

struct Mbarrier {
  /// Someone's use of the barrier.
  struct Use {
    Stamp stamp;
    uint32_t pc = 0;
  };
  struct Clocks {
    Clock near;  ///< What any wait acquires.
    Clock far;   ///< What other blocks released, which takes a wait at cluster scope.
  };

  Block* block = nullptr;
  uint32_t address = 0;
  bool valid = false;
  uint32_t phase = 0;
  int64_t expected = 0, pending = 0, bytes = 0;
  uint16_t actor = 0;
  uint32_t copies = 0;  ///< The time of its actor.
  Clocks gathering, completed;
  std::vector<Use> waiters;  ///< Who has seen the last phase end; one for each warp.
  std::vector<Use> loose;    ///< Additions to what the phase is owed, which no arrival follows yet.
  Use set_up, last_arrival;
};

/// The end of an asynchronous copy, which is yet to reach its barrier.
struct Completion {
  Mbarrier* barrier = nullptr;
  Mbarrier::Use copy;
  uint32_t bytes = 0, arrivals = 0;
  uint64_t round = 0;
};

/// What has been released through one address.
struct Flag {
  struct Narrow {
    uint32_t cluster, rank;
    Scope scope;
    Clock clock;
  };

  Clock wide;  ///< Exported, at device scope.
  std::vector<Narrow> narrow;
};
using Flags = std::unordered_map<const uint8_t*, Flag>;

struct Warpgroup {
  uint32_t arrived = 0, released = 0;  ///< A bit for each of its warps, at a wgmma.
  std::array<const Instruction*, 4> at{};
  uint16_t actor = 0;
  Clock issuers;
};

struct Block {
  /// Whether a range of shared memory lies inside one variable.
  bool holds(uint32_t offset, uint64_t bytes) const;
  uint32_t offset_of(const uint8_t* byte) const { return byte - memory; }
  /// Ends any named barrier that lacks only warps that have exited.
  void release_abandoned_barriers();
  /// Notes an access that has to end before the block does.
  void admit(const Access& access, const uint8_t* byte);
  /// Reports what the block leaves unfinished.
  void check_exit() const;

  Cluster* cluster = nullptr;
  uint32_t rank = 0;
  std::array<uint32_t, 3> id{};
  std::span<Warp> warps;
  uint32_t live_warps = 0;
  int64_t spare_registers = 0;

  std::vector<uint8_t> storage;
  uint8_t* memory = nullptr;  ///< Indexed by a shared address without its rank.
  std::vector<uint16_t> defined;
  std::unique_ptr<Shadow> shadow;
  std::unordered_map<uint32_t, Origin> poison_origins;  ///< By cell, for poison that was stored.

  std::array<NamedBarrier, 16> barriers;
  std::unordered_map<uint32_t, Mbarrier> mbarriers;
  std::array<Warpgroup, max_block_threads / 128> warpgroups;

  /// Its bytes follow those of shared memory, lane after lane.
  struct {
    uint32_t held = 0;                  ///< A bit for each 32 columns.
    uint32_t largest = tensor_columns;  ///< What the next allocation may ask for.
    Mbarrier::Use last_allocation;
  } tensor_memory;

  Clock exited;  ///< Of the threads that have exited.
  Mbarrier::Use last_exit;
  std::unordered_map<uint64_t, std::pair<Record, const uint8_t*>> visitors;
};

struct Cluster {
  explicit Cluster(Launch& launch);
  void start(uint32_t cluster_index);
  /// Gives each warp a turn.
  Turn run_round();
  bool finished() const { return live_blocks == 0; }
  /// Signals the barriers of copies in flight: all of them, or one.
  void complete_copies(const Mbarrier* only = nullptr);
  void release_barrier_if_complete();
  uint16_t new_actor();

  Launch& launch;
  uint32_t index = 0;
  std::vector<Block> blocks;
  std::vector<Warp> warps;
  uint32_t live_blocks = 0, actors = 0;
  uint16_t last_launch = 0;  ///< The actor that stands for the launch before this one.
  uint64_t rounds = 0;
  std::vector<Completion> completions;
  Flags flags;                   ///< In shared memory.
  std::vector<Traffic> traffic;  ///< Its share of the launch's, until it ends.

  uint32_t barrier_arrived = 0, barrier_missing = 0;  ///< Threads.
  Clock barrier_gathering, barrier_completed;
  Clock scratch;
  FenceRelay scratch_relay;
};

struct Launch {
  const Program& program;
  const detail::LaunchConfig& config;
  const SimulatorOptions& options;
  const Card& card;
  const GlobalMemory& global;
  std::span<const uint8_t> parameters;
  const uint32_t* grid_barrier = nullptr;  ///< Null unless the launch is cooperative.
  uint32_t block_threads = 0, block_warps = 0, cluster_size = 0;
  uint32_t clusters = 0, resident_clusters = 0;

  Word grid_barrier_address() const { return reinterpret_cast<Word>(grid_barrier); }
  std::array<uint32_t, 3> block_id(uint32_t cluster, uint32_t rank) const;
  uint32_t shared_end() const { return program.dynamic_shared_start + config.shared_bytes; }
  uint32_t tensor_start() const { return round_up(shared_end(), Shadow::cell_bytes); }
  void print(std::string_view text);
  /// Takes away a cluster that has not started, if there is one.
  std::optional<uint32_t> cancel_cluster();

  /// Keeps a finding for the launch's end, unless a race that explains it is found first.
  void defer(const Error& error);
  bool has_deferred() const { return deferring.load(std::memory_order_relaxed); }

  /// Strong accesses to global memory take the lock of their address.
  struct Stripe {
    std::mutex mutex;
    Flags flags;
  };
  Stripe& stripe(const uint8_t* byte) {
    return stripes[reinterpret_cast<Word>(byte) / 16 % stripes.size()];
  }

  std::array<Stripe, 31> stripes;
  std::mutex mutex;
  uint32_t started = 0, cancelled = 0;  ///< Clusters from the first on, and from the last back.
  std::vector<Traffic> traffic;         ///< By instruction; empty unless counts are wanted.
  std::optional<Error> deferred;
  std::atomic<bool> deferring = false;
};

/// Runs every block, or throws what went wrong.
void run(Launch& launch);

inline uint32_t Warp::pc_of(const Instruction& in) const {
  return &in - launch->program.code.data();
}
inline uint8_t* Warp::local(int lane) { return local_memory.data() + size_t{local_bytes} * lane; }
inline Stamp Warp::stamp(Lanes lanes) const { return {cluster->index, time, lanes, actor(), id}; }

/// Checks an instruction's registers against the wgmmas in flight.
void touch_wgmma_registers(Warp& warp, const Instruction& in, Lanes lanes);

}  // namespace kiln::sim
