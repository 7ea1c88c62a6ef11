#include "runtime/cuda/side_streams.h"

#include <mutex>
#include <vector>

#include "runtime/cuda/context.h"

namespace kiln::cuda {
namespace {

constexpr const char* doing = "launching side by side";

struct Side {
  Context context;
  Handle stream, event;
};

/// A thread that ends leaves its streams to later ones. Destroying them is not safe: their context
/// may be gone.
struct Spare {
  std::mutex mutex;
  std::vector<Side> sides;
};
Spare& spare = *new Spare;

struct ThreadSides {
  ThreadSides() {
    const std::lock_guard lock(spare.mutex);
    sides.swap(spare.sides);
  }
  ThreadSides(const ThreadSides&) = delete;
  ThreadSides& operator=(const ThreadSides&) = delete;
  ~ThreadSides() {
    const std::lock_guard lock(spare.mutex);
    spare.sides.insert(spare.sides.end(), sides.begin(), sides.end());
  }

  std::vector<Side> sides;
};

std::vector<Side>& my_sides() {
  thread_local ThreadSides mine;
  return mine.sides;
}

/// 0 if the stream is not being captured.
uint64_t capture_of(const Driver& api, Handle stream) {
  int status = 0;
  uint64_t id = 0;
  check(api.capture_info(stream, &status, &id, nullptr, nullptr, nullptr), doing);
  return status == 0 ? 0 : id + 1;
}

Side make_side(const Driver& api, const Context& context) {
  constexpr unsigned non_blocking = 1, no_timing = 2;
  Side side{context, nullptr, nullptr};
  check(api.create_stream(&side.stream, non_blocking), doing);
  check(api.create_event(&side.event, no_timing), doing);
  return side;
}

}  // namespace

void fork_streams(Handle stream, std::span<Handle> sides) {
  const Driver& api = driver();
  const Context context = context_of(nullptr);
  const uint64_t capture = capture_of(api, stream);
  std::vector<Side>& mine = my_sides();
  for (size_t next = 0, found = 0; found < sides.size(); ++next) {
    if (next == mine.size()) mine.push_back(make_side(api, context));
    const Side& side = mine[next];
    if (side.context != context) continue;
    // A stream that has joined a capture stays in it until that capture ends.
    const uint64_t its_capture = capture_of(api, side.stream);
    if (its_capture != 0 && its_capture != capture) continue;
    check(api.record_event(side.event, stream), doing);
    check(api.wait_event(side.stream, side.event, 0), doing);
    sides[found++] = side.stream;
  }
}

void join_streams(Handle stream, std::span<const Handle> sides) {
  const Driver& api = driver();
  const Context context = context_of(nullptr);
  for (Handle joined : sides) {
    for (const Side& side : my_sides()) {
      if (side.stream != joined || side.context != context) continue;
      check(api.record_event(side.event, side.stream), doing);
      check(api.wait_event(stream, side.event, 0), doing);
    }
  }
}

}  // namespace kiln::cuda
