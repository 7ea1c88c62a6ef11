#pragma once

#include <memory>

#include "core/math.h"
#include "schedule.h"

namespace kiln {

namespace detail {
struct PipelineState;
struct StageState;
}  // namespace detail

/// One slot of a pipeline, held by its producer or its consumer.
class KILN_API Stage {
 public:
  explicit Stage(std::shared_ptr<detail::StageState> state) : state_(std::move(state)) {}

  /// This slot of the pipeline's buffer number `buffer`.
  Tensor operator[](int buffer) const;
  /// The producer says that its stores to the stage are done. Copies need no commit.
  void commit(Location where = Location::current()) const;
  /// The consumer gives the stage back.
  void release(Location where = Location::current()) const;
  /// Releases the stage once the product `pending`, which reads it, is done.
  void release_after(const Operand& pending) const;
  /// Releases the stage once the role's `start_mma`s so far are done.
  void release_after_products(Location where = Location::current()) const;

 private:
  std::shared_ptr<detail::StageState> state_;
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
  explicit Pipeline(std::shared_ptr<detail::PipelineState> state) : state_(std::move(state)) {}

  /// Waits for the next free stage.
  Stage produce(Location where = Location::current()) const;
  /// Waits for the next full stage.
  Stage consume(Location where = Location::current()) const;
  /// Waits for the next full stage now, such as while a product runs, so that `consume` need not.
  /// A loop that does this for its next iteration gains most if it is also done before the loop.
  void wait_ahead(Location where = Location::current()) const;
  /// Moves this consumer past stages that another one takes.
  void skip(const Operand& stages) const;

 private:
  std::shared_ptr<detail::PipelineState> state_;
};

/// A pipeline of `stages` slots, each with one buffer like each of the shared `buffers`.
KILN_API Pipeline pipeline(int stages, const std::vector<Tensor>& buffers,
                           PipelineOptions options = {}, Location where = Location::current());

/// Lets the copies of a role take turns, in order, from copy 0. Declare it before the roles.
class KILN_API Turns {
 public:
  explicit Turns(int copies, Location where = Location::current());

  void take(Location where = Location::current());
  void pass(Location where = Location::current());

 private:
  int copies_;
  Barriers barriers_;
  Var parity_;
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
