#pragma once

#include "dsl/trace/offsets.h"
#include "dsl/trace/registers.h"

// Accesses that each thread makes to its own view, in which elements are numbered as in CuTe: the
// leftmost mode fastest. Neighbours in memory move together, whatever their numbers.
namespace kiln::detail {

struct ThreadAccess {
  int max_bytes = 16;
  Values mask;  ///< Empty, or a bool for each element.
  bool check_bounds = true;
  Cache cache = Cache::standard;
};

class ThreadView {
 public:
  /// The numbers of elements that one instruction can move.
  using Run = llvm::SmallVector<int64_t, 16>;
  struct Address {
    Value base;
    int64_t offset = 0;
  };

  ThreadView(const Tensor& tensor, std::string_view what);

  int64_t count() const { return count_; }
  /// Gives 0 past an edge and under a false mask.
  Elements read(const ThreadAccess& access = {}) const;
  void write(llvm::ArrayRef<Element> elements, const ThreadAccess& access = {}) const;
  /// Starts copying runs of `access.max_bytes` to shared memory, unless alignment or an edge rules
  /// that out. With `fills`, a false mask gives zeros.
  bool start_copy(const ThreadView& to, const ThreadAccess& access, bool fills) const;

  /// All elements, in the longest equal runs that are contiguous and aligned.
  std::vector<Run> runs(int max_bytes) const;
  bool is_run(const Run& run) const;
  Address address(int64_t element) const;
  Value inside(int64_t element) const;

 private:
  /// Where the edges may cut a run.
  enum class Cut : uint8_t { nowhere, at_end, anywhere };

  bool has_edges() const { return state_.is_global() || state_.overhangs; }
  Cut cut_of(const Run& run, Value* remaining = nullptr) const;
  Value wanted(int64_t element, const ThreadAccess& access) const;
  bool is_all_or_nothing(const Run& run, const ThreadAccess& access) const;
  std::string opcode(const char* operation, int64_t count, Cache cache) const;
  Values load_run(const Run& run, const Value& predicate, Cache cache) const;
  void store_run(const Run& run, Values words, const Value& predicate, Cache cache) const;
  Values load_cut_run(const Run& run, const ThreadAccess& access) const;
  llvm::SmallVector<int64_t> register_offsets() const;

  Tensor tensor_;
  const TensorState& state_;
  int bytes_;
  int64_t count_ = 1;
  std::optional<Offsets> offsets_;
  Layout constant_part_, run_time_part_;  // Of the offsets' layout, by stride.
  mutable std::optional<Value> base_;
};

}  // namespace kiln::detail
