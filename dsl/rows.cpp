// A block's chunks of its rows, and the passes that store them.

#include "compiler/ir/distribution.h"
#include "dsl/batch_invariance.h"
#include "dsl/core/host.h"
#include "dsl/core/pointers.h"
#include "dsl/core/shape.h"
#include "dsl/mma.h"
#include "dsl/schedule.h"
#include "dsl/threads.h"
#include "dsl/trace/cluster.h"
#include "dsl/trace/operands.h"
#include "dsl/trace/row_tiling.h"

namespace kiln {

using namespace detail;

namespace {

/// Moves a dense tensor's short rows as one run, through shared memory.
class Packed {
 public:
  Packed(const Rows::State& state, const Tensor& tensor)
      : shape_{state.tiling.rows, state.tiling.columns},
        length_(state.x.dim(-1)),
        run_(tensor.flatten()
                 .slice(0, state.first_row * length_, shape_[0] * length_)
                 .window({shape_[0] * shape_[1]}, {0})),
        table_(shared({shape_[0] * shape_[1]}, tensor.dtype(), "short rows")) {}

  static bool suits(const Rows::State& state, const Tensor& tensor) {
    return state.tiling.packed && tensor.rank() == state.x.rank() && is_dense(tensor);
  }

  Value load_rows(const Value& padding) const {
    store(table_, load(run_));
    return row_a_thread(load(places(), {.padding = padding, .mask = iota(shape_, 1) < length_}));
  }

  void store_rows(const Value& chunk) const {
    store(places(), row_a_thread(broadcast_to(chunk, shape_)), {.mask = iota(shape_, 1) < length_});
    store(run_, load(table_));
  }

 private:
  Tensor places() const { return elements(table_, {iota(shape_, 0) * length_ + iota(shape_, 1)}); }

  Value row_a_thread(const Value& chunk) const {
    const int64_t threads = 32 * current_role().warps;
    return arrange(chunk,
                   {shape_, Layout({threads, shape_[0] * shape_[1] / threads}, {1, threads})});
  }

  Shape shape_;
  Value length_;
  Tensor run_, table_;
};

/// Where a warp has several rows, a few lanes take each, so that reductions need fewer shuffles.
Value with_few_lanes_a_row(const Rows::State& state, const Value& chunk) {
  const int64_t rows = state.tiling.rows, columns = state.tiling.columns;
  const int64_t warps = state.tiling.warps, run = run_of(state.x);
  const int64_t lanes = std::max<int64_t>(32 * warps / rows, 8);
  if (chunk.dim(0) == 1 || lanes >= 32 || columns <= lanes * run || columns % (lanes * run) != 0 ||
      !state.x.is_contiguous(state.axis) || !choose(state.x.dim(state.axis) % run == 0))
    return chunk;
  const int64_t rows_at_once = 32 * warps / lanes;
  if (rows % rows_at_once != 0) return chunk;
  const Layout layout({{lanes, rows_at_once}, {run, columns / (lanes * run), rows / rows_at_once}},
                      {{run * rows, 1}, {rows, lanes * run * rows, rows_at_once}});
  return arrange(chunk, {chunk.shape(), layout});
}

/// The compiler would choose a layout by the tensors' alignment, and with it the order of sums.
Value in_invariant_layout(const Rows::State& state, const Value& chunk) {
  if (chunk.dim(0) != state.tiling.rows) return chunk;
  const int threads = 32 * state.tiling.warps;
  const Shape shape = chunk.shape();
  const bool along_rows = state.x.is_contiguous(state.axis);
  int64_t run = run_of(state.x);
  if (!along_rows || !choose(state.x.dim(state.axis) % run == 0)) run = 1;
  while (run > 1 && (shape[1] % run != 0 || run * threads > ir::product(shape))) run /= 2;
  Trace& trace = tracing();
  const mlir::Value tile = trace.get(chunk);
  const ir::ThreadsAttr layout = ir::blocked(trace.builder.getContext(), shape,
                                             {int{along_rows}, int{!along_rows}}, run, threads);
  return trace.wrap(trace.emit<ir::ArrangeOp>(tile.getType(), tile, layout), chunk.dtype());
}

void prefetch_next(const Rows::State& state, const Tensor& tensor) {
  if (state.next_row && tensor.rank() == state.x.rank())
    prefetch(state.window(tensor, *state.next_row, state.origin_of(0)));
}

/// Small blocks that load two tensors have enough requests in flight, and prefetching only slows
/// them. That shows when the second is loaded, so the first one's prefetch is called off then.
void prefetch_early(Rows::State& state, const Tensor& tensor) {
  if (!state.next_row || tensor.rank() != state.x.rank()) return;
  Trace& trace = tracing();
  if (state.lone_prefetch) {
    state.lone_prefetch->setOperand(0, trace.get(false));
    return state.next_row.reset();
  }
  mlir::Block& block = *trace.builder.getInsertionBlock();
  const mlir::Operation* load = &block.back();
  prefetch_next(state, tensor);
  const bool is_small = state.tiling.cluster == 1 && state.tiling.warps <= 8;
  if (is_small && &block.back() != load && llvm::isa<mlir::scf::IfOp>(block.back()))
    state.lone_prefetch = &block.back();
}

void store_chunk(const Rows::State& state, const Tensor& tensor, const Tensor& window,
                 const Value& chunk) {
  const Value converted = cast(chunk, tensor.dtype());
  if (Packed::suits(state, tensor)) return Packed(state, tensor).store_rows(converted);
  store(window, converted);
}

}  // namespace

Value Rows::State::origin_of(const Value& round) const {
  return (round * tiling.cluster + place) * tiling.columns - shift;
}

Value Rows::State::rounds() const {
  return cdiv(x.dim(axis) - origin_of(0), tiling.columns * tiling.cluster);
}

bool Rows::State::is_exact() const {
  return !tiling.shifted && tiling.held && !saved &&
         choose(x.dim(axis) == tiling.columns * tiling.cluster);
}

const Value& Rows::State::origin(Location where) const {
  Trace::at(where);
  if (!current) reject("a chunk exists only in a pass over the row, such as `sum` or `store`");
  return *current;
}

void Rows::State::visit(const Value& round, const std::function<void()>& body, Location where) {
  Trace::at(where);
  if (current) reject("a pass over the row cannot start inside another");
  current.emplace(origin_of(round));
  body();
  current.reset();
  // L1 keeps a vector that all rows share, at no cost in registers.
  std::vector<Loaded> kept;
  for (const Loaded& entry : loaded)
    if (tiling.held && entry.tensor.rank() == x.rank()) kept.push_back(entry);
  loaded = std::move(kept);
}

Tensor Rows::State::own_rows(const Tensor& rows) const {
  return end_row ? rows.slice(1, 0, *end_row) : rows;
}

Tensor Rows::State::window(const Tensor& tensor, const Value& row, const Value& origin) const {
  if (tensor.rank() <= 1 && (tensor.rank() == 0 || x.rank() > 1))
    return tensor.flatten().expand_dims(0).window({1, tiling.columns}, {0, origin});
  if (tensor.rank() != x.rank())
    reject("a tensor of {} axes has no chunk in rows of one with {}", tensor.rank(), x.rank());
  return own_rows(as_rows(tensor, axis))
      .window({tiling.rows, tiling.columns}, {group, row, origin});
}

std::optional<Tensor> Rows::State::shifted_window(const Tensor& vector, const Value& origin) const {
  for (const auto& [source, table] : shifted_copies)
    if (&source.state() == &vector.state())
      return table.window({1, tiling.columns}, {shift, assume_multiple(origin + shift, 16)});
  return std::nullopt;
}

Tensor Rows::chunk(const Tensor& tensor, Location where) const {
  const State& s = state_;
  const Tensor window = s.window(tensor, s.first_row, s.origin(where));
  const bool aligned = s.tiling.shifted && tensor.rank() == s.x.rank() && shifts_like(tensor, s.x);
  return aligned ? window.assume_aligned() : window;
}

Tensor Rows::each(const Tensor& tensor, Location where) const {
  const State& s = state_;
  const Tensor rows = as_rows(s.x, s.axis);
  return s.own_rows(tensor.flatten(0, -1, where).unflatten(0, {rows.dim(0), rows.dim(1), 1}))
      .window({s.tiling.rows, 1}, {s.group, s.first_row, 0});
}

Value Rows::columns(Location where) const {
  return iota({1, state_.tiling.columns}, 1, where) + state_.origin(where);
}

Value Rows::inside(Location where) const {
  const RowTiling& tiling = state_.tiling;
  const Value length = state_.x.dim(state_.axis), index = columns(where);
  if (state_.is_exact()) return full({1, tiling.columns}, true, boolean);
  // As unsigned, an index before the row is past its end.
  const DType type = unsigned_of_size(size_of(index_type()));
  return cast(index, type) < cast(length, type);
}

Value Rows::count(Location where) const {
  const Value &origin = state_.origin(where), length = state_.x.dim(state_.axis);
  if (state_.is_exact()) return cast(state_.tiling.columns, index_type());
  return maximum(minimum(origin + state_.tiling.columns, length) - maximum(origin, 0), 0);
}

Value Rows::pick(const Tensor& tensor, const Operand& column) const {
  const State& s = state_;
  const Value row = s.first_row + iota({s.tiling.rows, 1}, 0, column.where);
  return gather(as_rows(tensor, s.axis), {s.group, row, column});
}

Value Rows::load(const Tensor& tensor, double padding, Location where) {
  State& s = state_;
  const Value& origin = s.origin(where);
  for (const State::Loaded& earlier : s.loaded)
    if (&earlier.tensor.state() == &tensor.state() && earlier.padding == padding)
      return earlier.chunk;
  const Value fill = tensor.dtype() == boolean ? Value(padding > 0) : cast(padding, tensor.dtype());
  std::optional<Tensor> nearer;
  if (padding == 0) {
    nearer = s.shifted_window(tensor, origin);
    for (const State::Staged& staged : s.staged) {
      if (&staged.vector.state() != &tensor.state()) continue;
      if (staged.pending) wait(*staged.pending);
      nearer = staged.chunk;
    }
  }
  const Tensor window = nearer ? *nearer : chunk(tensor, where);
  const auto arranged = batch_invariant() ? in_invariant_layout : with_few_lanes_a_row;
  s.loaded.push_back({tensor, padding,
                      Packed::suits(s, tensor)
                          ? Packed(s, tensor).load_rows(fill)
                          : arranged(s, kiln::load(window, {.padding = fill}))});
  if (s.totals.empty()) prefetch_early(s, tensor);
  return s.loaded.back().chunk;
}

Value Rows::load_each(const Tensor& tensor, Location where) const {
  // The assembler moves a value that all lanes share to a uniform register, and waits for the load
  // there and then. Behind this mask, which always holds, it cannot tell that they share it.
  const Value always =
      inline_ptx(".reg .b32 own; mov.u32 own, %lanemask_eq; setp.ne.u32 $0, own, $1;", {boolean},
                 {cast(0, u32)}, {.pure = true}, where)[0];
  return kiln::load(each(tensor, where), {.mask = always}, where);
}

Value Rows::load_repeated(const Tensor& tensor, int64_t times, Location where) {
  const RowTiling& tiling = state_.tiling;
  if (times < 2 || tiling.shifted || tiling.columns % times != 0) return load(tensor, 0, where);
  const int64_t count = tiling.columns / times;
  const Value firsts = pick(tensor, state_.origin(where) + iota({1, count}, 1) * times);
  return reshape(broadcast_to(expand_dims(firsts, -1), {tiling.rows, count, times}),
                 {tiling.rows, tiling.columns});
}

void Rows::for_chunks(const std::function<void()>& body, Location where) {
  if (state_.phase == State::Phase::reducing) return;
  // A block that goes round many rows prefetches late, or all blocks' next rows would overfill L2.
  if (!state_.totals.empty()) {
    for (const State::Loaded& loaded : state_.loaded) prefetch_next(state_, loaded.tensor);
    state_.next_row.reset();
  }
  if (state_.tiling.held) return state_.visit(0, body, where);
  // Backward, as L2 may still have the end of the last pass.
  for (Value round : range({state_.rounds(), where}))
    state_.visit(state_.rounds() - 1 - round, body, where);
}

void Rows::store(const Tensor& tensor, const Chunk& chunk, Location where) {
  store(std::vector{tensor}, [&] { return Values{chunk()}; }, where);
}

void Rows::store(const std::vector<Tensor>& tensors, const std::function<Values()>& chunks,
                 Location where) {
  const auto body = [&] {
    const Values values = chunks();
    if (values.size() != tensors.size())
      refuse_at(where, "store needs a chunk for each of {} tensors", tensors.size());
    for (auto [tensor, value] : llvm::zip(tensors, values))
      store_chunk(state_, tensor, chunk(tensor, where), value);
  };
  for_chunks(body, where);
}

void Rows::store_each(const Tensor& tensor, const Operand& value) {
  if (state_.phase == State::Phase::storing) return;
  const Value converted = cast(value, tensor.dtype());
  for (auto _ : when(state_.place == 0)) kiln::store(each(tensor), converted);
}

void Rows::store_cumsum(const Tensor& tensor, DType accumulator, const Chunk& chunk,
                        Location where) {
  const RowTiling& tiling = state_.tiling;
  if (state_.saved) refuse_at(where, "store_cumsum does not go with column_sums on rows this long");
  Var carry = zeros({tiling.rows, 1}, accumulator, where);
  const auto running_sums = [&] {
    const Value terms = cast(chunk(), accumulator);
    if (tiling.held && tiling.cluster == 1) return cumsum(terms, 1);
    const Value total = kiln::sum(terms, 1, keep_dims), before = carry;
    if (tiling.cluster == 1) {
      carry += total;
      return cumsum(terms, 1) + before;
    }
    const Value totals = gather_over_cluster({total})[0];
    carry += kiln::sum(totals, 0);
    const Value earlier = kiln::where(iota(totals.shape(), 0) < state_.place, totals, 0);
    return cumsum(terms, 1) + (before + kiln::sum(earlier, 0));
  };
  const auto body = [&] {
    const Value sums = running_sums();
    store_chunk(state_, tensor, this->chunk(tensor, where), sums);
  };
  if (tiling.held) return state_.visit(0, body, where);
  // All blocks of a cluster take part in each round.
  const Value span = state_.x.dim(state_.axis) + state_.shift;
  for (Value round : range(cdiv(span, tiling.columns * tiling.cluster)))
    state_.visit(round, body, where);
}

void Rows::add_to_columns(int which, const Operand& value) {
  const State& s = state_;
  s.origin(value.where);
  if (which < 0 || which >= std::ssize(s.totals))
    reject("the options' column_sums has no number {}, or this pass reduces", which);
  const Value end = s.end_row.value_or(as_rows(s.x, s.axis).dim(1));
  s.totals[which](s.tiling.rows == 1
                      ? Value(value)
                      : where(s.first_row + iota({s.tiling.rows, 1}, 0) < end, value, 0));
}

}  // namespace kiln
