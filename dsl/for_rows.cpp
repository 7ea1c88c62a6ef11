// The launches of `for_rows`.

#include <deque>

#include "dsl/core/host.h"
#include "dsl/core/shape.h"
#include "dsl/launch_early.h"
#include "dsl/mma.h"
#include "dsl/schedule.h"
#include "dsl/trace/operands.h"
#include "dsl/trace/row_tiling.h"

namespace kiln {

using namespace detail;

namespace {

using State = Rows::State;

/// From here on, shifted copies of a vector are worth their launch.
constexpr int64_t many_rows = 64;
/// Blocks prefetch this far ahead: enough to keep memory busy, and far less than L2 holds.
constexpr int64_t lookahead_bytes = 4 << 20;
/// Any more of a block's shared memory would leave fewer blocks on an SM.
constexpr int64_t most_staged_bytes = 32 << 10;
/// Runs of rows are shortened until each SM gets so many blocks, or the last wave would cost more.
constexpr int64_t longest_run = 8, blocks_an_sm = 16;

/// A few rows take little longer than their launch, so it starts early. But the GPU then starts
/// blocks more slowly, too slowly to keep memory busy if each loads less than this.
constexpr int64_t least_early_bytes = 3072;

/// outs[k][r, j] = the sum over i of partials[k][r, i, j]
void sum_partials(const std::vector<Tensor>& partials, const std::vector<Tensor>& outs,
                  bool are_many) {
  if (outs.empty()) return;
  const Value length = outs[0].dim(1);
  const int64_t width = are_many                  ? 512
                        : choose(length <= 4096)  ? 8
                        : choose(length <= 32768) ? 64
                                                  : 512;
  const int64_t depth = 8192 / width;
  launch({.grid = {cdiv(length, width), std::ssize(outs), outs[0].dim(0)}, .warps = 8}, [&] {
    for (size_t k = 0; k < outs.size(); ++k) {
      for (auto _ : when(block(1) == static_cast<int>(k))) {
        const Value run = are_many ? block(2) : Value(0);
        Var total = zeros({depth, width}, partials[k].dtype());
        for (Value i : range(cdiv(partials[k].dim(1), depth)))
          total += load(partials[k].tile({depth, width}, {run, i, block()}));
        store(outs[k].tile({width}, {run, block()}), cast(sum(total, 0), outs[k].dtype()));
      }
    }
  });
}

/// For each vector, a table whose row s has it after s zeros, to line up with a row of that shift.
auto shifted_copies_of(const std::vector<Tensor>& vectors, const Tensor& x) {
  constexpr int64_t tile = 1024;
  const int shifts = run_of(x);
  const Value pitch = cdiv(x.dim(-1) + shifts, 16) * 16;
  std::vector<std::pair<Tensor, Tensor>> copies;
  for (const Tensor& vector : vectors)
    copies.emplace_back(vector, workspace({shifts, pitch}, vector.dtype()));
  launch({.grid = {cdiv(pitch, tile), shifts}, .warps = 8}, [&] {
    Values parts;
    for (const Tensor& vector : vectors)
      parts.push_back(load(vector.window({tile}, {block(0) * tile - block(1)})));
    for (auto [copy, part] : llvm::zip(copies, parts))
      store(copy.second.tile({tile}, {block(1), block(0)}), part);
  });
  return copies;
}

/// A block's running totals of a column sum: in a `table` in shared memory, or else in registers.
class Totals {
 public:
  Totals(const Tensor& table, const Value& zero) : table_(table), held_(zero) {
    if (table_.defined()) store(table_, zero);
  }

  Value read() const { return table_.defined() ? load(table_) : Value(held_); }

  void add(const Value& terms) {
    const Value total = read() + cast(terms, held_.dtype());
    if (table_.defined()) return store(table_, total);
    held_ = total;
  }

 private:
  Tensor table_;
  Var held_;
};

class Launches {
 public:
  Launches(const Tensor& x, int axis, const std::function<void(Rows&)>& body,
           const RowsOptions& options)
      : base_{.x = x, .axis = axis, .tiling = choose_row_tiling(x, axis, options)},
        view_(as_rows(x, axis)),
        body_(body),
        sums_(options.column_sums),
        vectors_(options.per_column),
        inputs_(options.inputs) {
    if (const Tensor* matrix = sums_by_run(options)) {
      runs_ = matrix->dim(0);
      Value fits = axis == x.rank() - 1 && view_.dim(1) == view_.dim(1) / *runs_ * *runs_;
      for (const Tensor& sums : sums_) fits = fits && (sums.rank() == 1 || sums.dim(0) == *runs_);
      require(fits, "column sums that are matrices must part the rows of the last axis evenly");
    }
    std::erase_if(vectors_, [](const Tensor& tensor) { return tensor.rank() != 1; });
    // Unaligned loads take more instructions than a row has time for.
    if (!base_.tiling.shifted || base_.tiling.warps == 1) return;
    if (!vectors_.empty() && choose(view_.dim(1) >= many_rows))
      base_.shifted_copies = shifted_copies_of(vectors_, x);
  }

  void run() {
    RowTiling& tiling = base_.tiling;
    if (sums_.empty()) return takes_runs() ? launch_runs() : launch_tiles();
    if (tiling.held) return launch_with_sums(tiling.cluster);
    std::vector<std::vector<Tensor>> saved;
    base_.saved = &saved;
    base_.phase = State::Phase::reducing;
    launch_tiles();
    base_.phase = State::Phase::storing;
    tiling.cluster = 1;
    tiling.held = true;
    tiling.columns /= tiling.warps / 4;
    tiling.warps = 4;
    launch_with_sums(cdiv(view_.dim(2) + run_of(view_), tiling.columns));
  }

 private:
  Value tiles_a_group() const { return cdiv(view_.dim(1), base_.tiling.rows); }
  Value tiles() const { return view_.dim(0) * tiles_a_group(); }

  State state_of(const Value& tile, const Value& place, const Value& next_tile,
                 const Value& skipped_rows = 0) const {
    const bool one_group = base_.axis == base_.x.rank() - 1;
    State state = base_;
    state.group = one_group ? Value(0) : tile / tiles_a_group();
    state.first_row =
        (one_group ? tile : tile % tiles_a_group()) * state.tiling.rows + skipped_rows;
    state.shift = state.tiling.shifted ? view_[0][state.first_row].misalignment() : Value(0);
    state.place = place;
    // Blocks that wait for each other, or are few on an SM, would leave memory idle.
    const RowTiling& t = state.tiling;
    if (one_group && t.held && t.rows == 1 && (t.cluster > 1 || t.warps >= 8 || !sums_.empty()))
      state.next_row = next_tile + skipped_rows;
    return state;
  }

  /// A cluster's blocks would wait for L2 after they have waited for each other, so they start
  /// their vectors early, in shared memory, which costs no registers.
  bool stages_vectors() const {
    const RowTiling& t = base_.tiling;
    int64_t bytes = 0;
    for (const Tensor& vector : vectors_) bytes += t.columns * size_of(vector.dtype());
    return t.held && t.cluster > 1 && t.rows == 1 && bytes > 0 && bytes <= most_staged_bytes;
  }

  State with_staged_vectors(State state) const {
    if (!stages_vectors() && !state.tiling.ahead) return state;
    const RowTiling& t = state.tiling;
    const Value origin = state.origin_of(0);
    for (const Tensor& vector : vectors_) {
      const Tensor source =
          state.shifted_window(vector, origin).value_or(state.window(vector, 0, origin));
      const Tensor chunk = shared({1, t.columns}, vector.dtype(), "a vector's chunk");
      state.staged.push_back({vector, chunk, copy(source, chunk, {.allow_tma = false})});
    }
    return state;
  }

  void run_body(State state) const {
    Rows rows(state);
    body_(rows);
  }

  void launch_blocks(const Value& count, const std::function<void()>& each) const {
    const RowTiling& t = base_.tiling;
    // Two registers for each element of a chunk, or four with column sums, where a light chunk is
    // held to 96 so that one more block fits. Sums that stay in registers take up to four more.
    const int64_t elements = cdiv(t.rows * t.columns, 32 * t.warps);
    const int64_t budget = sums_.empty()    ? 1024
                           : t.ahead        ? (elements <= 16 ? 512 : 256)
                           : elements <= 16 ? 640
                                            : 512;
    const int warps_an_sm = static_cast<int>(budget / std::max<int64_t>(32, elements));
    // Rows prefetch into L2 for themselves, which leaves shared memory to more blocks.
    const LaunchOptions options{count, t.warps, t.cluster, std::max(warps_an_sm / t.warps, 1),
                                /*stages=*/1};
    // Started early, the blocks that add column sums up would crowd onto the first idle SMs.
    // A cluster's blocks would need more registers, since their loads could not be read-only ones.
    if (sums_.empty() && t.cluster == 1 &&
        t.rows * t.columns * size_of(view_.dtype()) >= least_early_bytes)
      launch_early(options, each);
    else
      launch(options, each);
  }

  /// How many tiles ahead to prefetch.
  int64_t lookahead() const {
    const RowTiling& t = base_.tiling;
    return cdiv(lookahead_bytes, t.rows * t.columns * t.cluster * size_of(view_.dtype()));
  }

  void launch_tiles() const {
    launch_blocks(tiles() * base_.tiling.cluster, [&] {
      const Value tile = block() / base_.tiling.cluster;
      run_body(with_staged_vectors(state_of(tile, cluster_rank(), tile + lookahead())));
    });
  }

  /// Beside 16-bit rows, fetching several vectors again for each is what fills L2's bandwidth.
  bool takes_runs() const {
    return stages_vectors() && vectors_.size() > 1 && size_of(view_.dtype()) <= 2 &&
           (!base_.tiling.shifted || is_evenly_spaced(base_.x));
  }

  /// A cluster stages its vectors once, for a run of rows that have one shift.
  void launch_runs() const {
    const int cluster = base_.tiling.cluster, period = base_.tiling.shifted ? run_of(view_) : 1;
    const Value rows = clamp(tiles() / (blocks_an_sm * sm_count() / cluster + 1), 1, longest_run);
    const auto first_of = [&](const Value& run) {
      return run / period * period * rows + run % period;
    };
    launch_blocks(cdiv(tiles(), period * rows) * period * cluster, [&] {
      const Value run = block() / cluster, first = first_of(run);
      const Value end = minimum(first + period * rows, tiles());
      const auto staged = with_staged_vectors(state_of(first, cluster_rank(), first)).staged;
      for (Value tile : range(first, end, period)) {
        const Value next = where(tile + period < end, tile + period, first_of(run + lookahead()));
        State state = state_of(tile, cluster_rank(), next);
        state.staged = staged;
        run_body(std::move(state));
      }
    });
  }

  /// Copies the chunks of the inputs to `buffers`.
  Values fetch(const State& state, const std::vector<Tensor>& buffers) const {
    Values pending;
    for (auto [input, buffer] : llvm::zip(inputs_, buffers))
      pending.push_back(copy(state.window(input, state.first_row, state.origin_of(0)), buffer,
                             {.allow_tma = false}));
    return pending;
  }

  Tensor new_totals(DType type) const {
    const int64_t rows = base_.tiling.rows, columns = base_.tiling.columns;
    if (view_.is_contiguous(2)) return shared({rows, columns}, type, "column sums");
    // The compiler might pad a short axis to twice the size that the tiling has allowed for.
    const IntTuple strides = view_.is_contiguous(1) ? IntTuple{1, rows} : IntTuple{columns, 1};
    return shared(Layout({rows, columns}, strides), 0, type, "column sums");
  }

  /// Teams of `blocks` go round the tiles of a run of rows, and leave a row of partial sums each.
  void launch_with_sums(const Value& blocks) const {
    const RowTiling& tiling = base_.tiling;
    // Shifts repeat every `period` rows; rounding to that wastes less of two waves than of one.
    const int period = tiling.shifted ? run_of(view_) : 1;
    const int waves = tiling.shifted || base_.saved ? 2 : 1;
    const Value runs = runs_.value_or(1), run_rows = view_.dim(1) / runs;
    const Value count = runs_ ? cdiv(run_rows, tiling.rows) : tiles();
    const Value teams =
        minimum(count, maximum(waves * resident_blocks() / blocks / period / runs, 1) * period);
    const Value pitch = cdiv(view_.dim(2), 4) * 4;
    std::vector<Tensor> partials;
    for (const Tensor& sums : sums_)
      partials.push_back(workspace({runs * teams, pitch}, column_sum_type(sums)));
    launch_blocks(runs * teams * blocks, [&] {
      const Value team = block() / blocks, place = block() % blocks;
      const Value first = runs_ ? team % teams : team;
      const Value skipped = runs_ ? team / teams * run_rows : Value(0);
      const Shape chunk = {tiling.rows, tiling.columns};
      const auto state_at = [&](const Value& tile) {
        State state = state_of(tile, place, tile + teams, skipped);
        if (runs_ && (tiling.rows > 1 || tiling.ahead)) state.end_row = skipped + run_rows;
        return state;
      };
      std::deque<Totals> totals;
      for (const Tensor& partial : partials)
        totals.emplace_back(tiling.ahead ? Tensor() : new_totals(partial.dtype()),
                            zeros(chunk, partial.dtype()));
      std::vector<Tensor> buffers;
      std::vector<Var> pending;
      if (tiling.ahead) {
        for (const Tensor& input : inputs_)
          buffers.push_back(shared(chunk, input.dtype(), "the next rows"));
        for (const Value& copied : fetch(state_at(first), buffers)) pending.emplace_back(copied);
      }
      std::vector<State::Staged> staged;
      if (tiling.ahead || (tiling.shifted && sums_.size() == 1 && !base_.saved))
        staged = with_staged_vectors(state_at(first)).staged;
      for (State::Staged& vector : staged) wait(*std::exchange(vector.pending, std::nullopt));
      // These limits are never reached. They show that the counter cannot overflow, which spares a
      // register where the loop also reduces its rows.
      constexpr int most_teams = 1 << 24;
      const Value end = minimum(count, highest(index_type()) - most_teams);
      for (Value tile : base_.saved ? range(first, count, teams)
                                    : range(first, end, clamp(teams, 1, most_teams))) {
        State state = state_at(tile);
        state.staged = staged;
        for (Totals& own : totals)
          state.totals.emplace_back([&own](const Value& terms) { own.add(terms); });
        if (tiling.ahead) {
          for (const Var& copied : pending) wait(copied);
          for (auto [input, buffer] : llvm::zip(inputs_, buffers))
            state.loaded.push_back({input, 0, load(buffer)});
          const Values next = fetch(state_at(tile + teams), buffers);
          for (auto [copied, value] : llvm::zip(pending, next)) copied = Operand(value);
          state.next_row.reset();
        }
        run_body(std::move(state));
      }
      for (const Var& copied : pending) wait(copied);
      const Value origin = state_at(first).origin_of(0);
      for (auto [partial, total] : llvm::zip(partials, totals))
        store(partial.window({tiling.columns}, {team, origin}), sum(total.read(), 0));
    });
    for (const bool by_run : {false, true}) {
      std::vector<Tensor> parts, outs;
      for (auto [partial, sums] : llvm::zip(partials, sums_)) {
        if ((sums.rank() == 2) != by_run) continue;
        parts.push_back(by_run ? partial.unflatten(0, {runs, teams}) : partial.expand_dims(0));
        outs.push_back(by_run ? sums : sums.expand_dims(0));
      }
      sum_partials(parts, outs, by_run);
    }
  }

  State base_;
  Tensor view_;
  const std::function<void(Rows&)>& body_;
  std::vector<Tensor> sums_, vectors_, inputs_;
  std::optional<Value> runs_;  ///< How many runs of rows have column sums of their own.
};

}  // namespace

void for_rows(const Tensor& x, int axis, const std::function<void(Rows&)>& body,
              RowsOptions options, Location where) {
  Trace::at(where);
  const int rank = std::max(x.rank(), 1);
  if (axis < -rank || axis >= rank)
    reject("axis {} is out of range for a tensor of {} axes", axis, x.rank());
  Launches(x.rank() == 0 ? x.expand_dims(0) : x, axis < 0 ? axis + rank : axis, body, options)
      .run();
}

}  // namespace kiln
