#pragma once

#include "kernels/attention/page_table.h"
#include "kernels/attention/problem.h"

namespace kiln::kernels::detail {

/// A tile of one sequence's rows, with a share of their keys. It stands for each head of the cache.
/// Row r is token r / group, and head r % group of those that share the keys.
struct Job {
  Sequence sequence;
  Value top;  ///< The first row.
  Value share, shares;
  Value part;  ///< Where it leaves its result, if there are several shares.
};

/// Cuts a batch of any lengths into jobs, on the device, so that a call can be captured in a graph.
/// A sequence whose tiles would take far longer than the others' has its keys shared out.
class Jobs {
 public:
  /// Launches the plan. `rows` is the extent of a tile, and the device runs `places` blocks at
  /// once.
  Jobs(const AttentionOptions& options, const PageTable& table, const Tensor& starts,
       const Value& tokens, const Value& heads, const Value& group, int64_t rows,
       const Value& places);

  /// In a launch, whose blocks along x share the work: stops if `starts` or `table` is wrong. Even
  /// then, no job reaches outside a tensor.
  void check() const;

  /// Whether tiles are so few that each has many shares. Those then make just one wave of blocks.
  bool are_few() const { return are_few_; }
  /// Enough for any lengths. The jobs and parts that are not needed have no queries.
  Value count() const { return jobs_.dim(0); }
  Value parts() const { return parts_.dim(0); }
  Job job(const Value& number) const { return read(jobs_[number]); }
  Job of_part(const Value& number) const { return read(parts_[number]); }

 private:
  static Job read(const Tensor& record);
  Sequence sequence(const Value& index) const;
  void plan(const Sequence& own) const;

  const AttentionOptions& options_;
  PageTable table_;
  Tensor starts_, jobs_, parts_;
  Value tokens_, group_;
  int64_t rows_;
  bool are_few_ = false;
  Value budget_;  ///< About how many jobs a head is to have.
};

}  // namespace kiln::kernels::detail
