#pragma once

#include "core/math.h"
#include "schedule.h"

namespace kiln {

class Pipeline;

/// One slot of a pipeline, held by its producer or its consumer.
class KILN_API Stage {
 public:
  /// This slot of the pipeline's buffer number `buffer`.
  Tensor operator[](int buffer) const;
  /// The producer says that its stores to the stage are done. Copies need no commit.
  void commit(Location where = Location::current()) const;
  /// Commits the stage once the role's `start_mma`s so far are done. In a pair of blocks, block 0
  /// commits for both, and its `produce` waits for both blocks' releases.
  void commit_after_products(Location where = Location::current()) const;
  /// The consumer gives the stage back.
  void release(Location where = Location::current()) const;
  /// Releases the stage once the product `pending`, which reads it, is done.
  void release_after(const Operand& pending) const;
  /// Releases the stage once the role's `start_mma`s so far are done.
  void release_after_products(Location where = Location::current()) const;

  /// The slot's number, and the parity of how often the ring has gone round. With them, tensor
  /// memory and barriers can keep in step with the pipeline.
  const Value& index() const { return index_; }
  const Value& parity() const { return parity_; }

 private:
  friend class Pipeline;
  Stage(const Pipeline& pipeline, bool produces, Location where);

  Value pipeline_, index_, parity_;
  std::vector<Tensor> buffers_;
  bool produces_;
};

struct PipelineOptions {
  /// Each stage goes to one copy of the consuming role, not to all. A copy skips the others'
  /// stages.
  bool in_turn = false;
  bool waits_ahead = false;  ///< Allows `wait_ahead`.
};

/// A ring of shared buffers between a producer and consumers. It derives its barriers' counts from
/// the code that uses it, and keeps its position from loop to loop.
class KILN_API Pipeline {
 public:
  Pipeline(int stages, const std::vector<Tensor>& buffers, PipelineOptions options, Location where);

  /// Waits for the next free stage.
  Stage produce(Location where = Location::current()) const { return {*this, true, where}; }
  /// Waits for the next full stage.
  Stage consume(Location where = Location::current()) const { return {*this, false, where}; }
  /// Waits for the next full stage now, such as while a product runs, so that `consume` need not.
  /// A loop that does this for its next iteration gains most if it is also done before the loop.
  void wait_ahead(Location where = Location::current()) const;
  /// Moves this consumer past stages that another one takes.
  void skip(const Operand& stages) const;

 private:
  friend class Stage;

  Value ring_;
  std::vector<Tensor> buffers_;
  PipelineOptions options_;
};

/// A pipeline of `stages` slots, each with one buffer like each of the shared `buffers`.
inline Pipeline pipeline(int stages, const std::vector<Tensor>& buffers,
                         PipelineOptions options = {}, Location where = Location::current()) {
  return {stages, buffers, options, where};
}

/// Lets the copies of a role take turns, in order, from copy 0. Declare it before the roles.
class KILN_API Turns {
 public:
  explicit Turns(int copies, Location where = Location::current());

  void take(Location where = Location::current()) const;
  void pass(Location where = Location::current()) const;

 private:
  int copies_;
  Value ring_;
};

/// Promises that no two iterations of the innermost `range` store to one place, so that the
/// compiler may run them side by side.
KILN_API void independent_trips(Location where = Location::current());

struct TileIndex {
  Value row, column;
};

/// Tile number `index` of a grid of tiles, in an order that keeps `band` rows in L2 together.
KILN_API TileIndex banded_tile(const Operand& index, const Operand& rows, const Operand& columns,
                               int band = 8);

namespace detail {
KILN_API Values my_tile_numbers(const Operand& rows, const Operand& columns);
KILN_API TileIndex my_tile(const Value& number, const Operand& rows, const Operand& columns,
                           int band);
}  // namespace detail

/// This block's share of a grid of tiles, for a persistent launch. A cluster's blocks get
/// consecutive rows of one column, so that they can share that column's operand; a row may then be
/// past the last. The copies of a role get the block's tiles in turn. Its iterations are
/// independent.
inline auto my_tiles(const Operand& rows, const Operand& columns, int band = 16) {
  const Values iterations = detail::my_tile_numbers(rows, columns);
  return mapped_range(
      iterations[0], Operand(iterations[1], rows.where), iterations[2],
      [=](const Value& number) { return detail::my_tile(number, rows, columns, band); });
}

}  // namespace kiln
