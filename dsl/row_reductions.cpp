// The passes of `Rows` that reduce.

#include "dsl/core/control.h"
#include "dsl/core/host.h"
#include "dsl/core/shape.h"
#include "dsl/trace/operands.h"
#include "dsl/trace/row_tiling.h"

namespace kiln {

using namespace detail;

namespace {

Values add_each(const Values& a, const Values& b) {
  Values totals;
  for (auto [x, y] : llvm::zip(a, b)) totals.push_back(x + y);
  return totals;
}

Values sum_rows(const Values& tiles) {
  return kiln::reduce(tiles, 1, Values(tiles.size(), 0), add_each, keep_dims);
}

/// The results of one of two functions, which have the shapes and types of `like`.
Values either(const Value& condition, const std::function<Values()>& yes,
              const std::function<Values()>& no, const Values& like) {
  std::vector<Var> results(like.begin(), like.end());
  const auto assign = [&](const Values& values) {
    for (auto [result, value] : llvm::zip(results, values)) result = Operand(value);
  };
  for (auto _ : when(condition)) assign(yes());
  for (auto _ : otherwise()) assign(no());
  return {results.begin(), results.end()};
}

Values reduce_chunks(Rows::State& state, const std::function<Values()>& chunks,
                     const Values& identity, const Combiner& combine, Location where) {
  std::vector<Var> totals;
  const auto start = [&] {
    for (const Value& first : chunks()) totals.emplace_back(first, where);
  };
  const auto read = [&] { return Values(totals.begin(), totals.end()); };
  const auto merge = [&] {
    const Values merged = combine(read(), chunks());
    for (auto [total, value] : llvm::zip(totals, merged)) total = Operand(value, where);
  };
  state.visit(0, start, where);
  if (!state.tiling.held)
    for (Value round : range(1, state.rounds())) state.visit(round, merge, where);
  const bool cluster = state.tiling.cluster > 1;
  return kiln::reduce(read(), 1, identity, combine, {.keep_dims = true, .cluster = cluster}, where);
}

/// Moments about zero take one reduction, and cancel little while the mean is within two standard
/// deviations of it. Any other row is summed again, about its mean.
Moments moments_of_held_row(Rows& rows, const Value& length, const Rows::Chunk& chunk,
                            const Rows::Chunk& other, Location where) {
  const auto means_of = [&](const Rows::Chunk& terms) {
    const auto products = [&] {
      const Value x = terms();
      if (!other) return Values{x, x * x};
      const Value y = cast(other(), x.dtype());
      return Values{x, x * x, y, x * y};
    };
    Values means;
    for (const Value& total : rows.sums(products, where))
      means.push_back(total * (1 / cast(length, total.dtype())));
    return means;
  };
  const Values raw = means_of(chunk);
  const Value& mean = raw[0];
  Var variance = raw[1] - mean * mean, covariance = other ? raw[3] - mean * raw[2] : mean;
  const Value is_exact = mean * mean <= 4 * variance && variance < infinity;
  for (auto _ : when(!all(is_exact))) {
    const Values centred = means_of([&] { return kiln::where(rows.inside(), chunk() - mean, 0); });
    // A row's result must not depend on its neighbours.
    const Value keeps = mean.dim(0) > 1 ? is_exact : Value(false);
    variance = kiln::where(keeps, variance, centred[1]);
    if (other) covariance = kiln::where(keeps, covariance, centred[3]);
  }
  return other ? Moments{mean, variance, raw[2], covariance} : Moments{mean, variance};
}

}  // namespace

Values Rows::reduce(const std::function<Values()>& chunks, const Values& identity,
                    const Combiner& combine, Location where) {
  State& s = state_;
  Values results;
  if (s.phase == State::Phase::storing) {
    for (const Tensor& saved : (*s.saved)[s.next_saved++])
      results.push_back(kiln::load(each(saved)));
    return results;
  }
  results = reduce_chunks(s, chunks, identity, combine, where);
  if (s.phase == State::Phase::all) return results;
  const Tensor rows = as_rows(s.x, s.axis);
  std::vector<Tensor>& saved = s.saved->emplace_back();
  for (const Value& result : results) {
    saved.push_back(
        tracing().call.add_workspace({rows.dim(0) * rows.dim(1)}, result.dtype(), false));
    store_each(saved.back(), result);
  }
  return results;
}

Values Rows::sums(const std::function<Values()>& chunks, Location where) {
  Values zeros;  // Their number is known only once the first chunk is traced.
  const auto widened = [&] {
    Values terms;
    for (const Value& chunk : chunks())
      terms.push_back(cast(chunk, chunk.dtype() == boolean ? i32 : working_type(chunk.dtype())));
    while (zeros.size() < terms.size()) zeros.emplace_back(0);
    return terms;
  };
  return reduce(widened, zeros, add_each, where);
}

Value Rows::sum(const Chunk& chunk, Location where) {
  return sums([&] { return Values{chunk()}; }, where)[0];
}

Value Rows::max(const Chunk& chunk, Location where) {
  Values identity;  // Its type is the chunk's, which is known only once the first is traced.
  const auto chunks = [&] {
    const Value terms = chunk();
    if (identity.empty()) identity.push_back(lowest(terms.dtype(), where));
    return Values{terms};
  };
  const auto greater = [](const Values& a, const Values& b) { return Values{maximum(a[0], b[0])}; };
  return reduce(chunks, identity, greater, where)[0];
}

Normalizer Rows::normalizer(const Chunk& chunk, MathOptions math, Location where) {
  return normalizer_and_sums(chunk, math, [] { return Values(); }, where).first;
}

std::pair<Normalizer, Values> Rows::normalizer_and_sums(const Chunk& chunk, MathOptions math,
                                                        const std::function<Values()>& terms,
                                                        Location where) {
  Values zeros;  // Their number is known only once the first chunk is traced.
  const auto of_chunk = [&] {
    const Value x = chunk();
    // A NaN still reaches the total. A chunk that is all -infinity must count for nothing, but
    // -infinity - -infinity is NaN.
    const Value greatest = kiln::max(x, 1, {.keep_dims = true, .nan = Nan::skip});
    const Value top = kiln::where(greatest == -infinity, 0, greatest);
    Values all = terms();
    all.insert(all.begin(), exp(x - top, math));
    Values parts{top};
    llvm::append_range(parts, sum_rows(all));
    while (zeros.size() < parts.size()) zeros.emplace_back(0);
    return parts;
  };
  const auto merge = [&](const Values& a, const Values& b) {
    const Value top =
        kiln::where(a[1] == 0, b[0], kiln::where(b[1] == 0, a[0], maximum(a[0], b[0])));
    const auto rescaled = [&](const Values& part) {
      return kiln::where(part[1] == 0, 0, part[1] * exp(part[0] - top, math));
    };
    Values merged{top, rescaled(a) + rescaled(b)};
    for (size_t i = 2; i < a.size(); ++i) merged.push_back(a[i] + b[i]);
    return merged;
  };
  const Values row = reduce(of_chunk, zeros, merge, where);
  return {{row[0], row[1]}, {row.begin() + 2, row.end()}};
}

// Each chunk is centred on its own mean, and chunks merge by the formula of Chan, Golub and
// LeVeque.
Moments Rows::moments(const Chunk& chunk, const Chunk& other, Location where) {
  const RowTiling& tiling = state_.tiling;
  // A block sums again if any of its rows needs that, so they must be few. Several rows gain
  // only with narrow elements, which leave less time for each instruction.
  const int64_t few = size_of(state_.x.dtype()) <= 2 ? tiling.warps : 1;
  const bool pays = other ? tiling.rows <= few : tiling.rows == 1 && tiling.cluster > 1;
  if (tiling.held && !state_.saved && pays)
    return moments_of_held_row(*this, state_.x.dim(state_.axis), chunk, other, where);
  enum Place : uint8_t { size, mean, squares, other_mean, products };
  const auto of_chunk = [&] {
    const Value x = chunk(), number = cast(count(), x.dtype());
    const Value centre = kiln::sum(x, 1, keep_dims) / maximum(number, 1);
    const Value y = other ? cast(other(), x.dtype()) : Value();
    const auto sums_of = [&](const Value& centred) {
      const Value square = centred * centred;
      return sum_rows(other ? Values{square, y, centred * y} : Values{square});
    };
    const auto whole = [&] { return sums_of(x - centre); };
    const auto masked = [&] { return sums_of(kiln::where(inside(), x - centre, 0)); };
    // Only sums leave the branch. A centred chunk would double the registers.
    const Values sums =
        state_.is_exact() ? whole()
        : tiling.held ? masked()
                      : either(count() < x.dim(1), masked, whole, Values(other ? 3 : 1, centre));
    Values parts = {broadcast_to(number, centre.shape()), centre, sums[0]};
    if (other) parts.insert(parts.end(), {sums[1] * (1 / maximum(number, 1)), sums[2]});
    return parts;
  };
  const auto merge = [&](const Values& a, const Values& b) {
    const Value number = a[size] + b[size], share = divide(b[size], maximum(number, 1), fast);
    const Value gap = b[mean] - a[mean], weighed = gap * (share * a[size]);
    Values merged = {number, a[mean] + gap * share, a[squares] + b[squares] + gap * weighed};
    if (!other) return merged;
    const Value other_gap = b[other_mean] - a[other_mean];
    merged.push_back(a[other_mean] + other_gap * share);
    merged.push_back(a[products] + b[products] + other_gap * weighed);
    return merged;
  };
  const Values row = reduce(of_chunk, Values(other ? 5 : 3, 0), merge, where);
  const Value share = 1 / cast(state_.x.dim(state_.axis), row[squares].dtype());
  if (!other) return {row[mean], row[squares] * share};
  return {row[mean], row[squares] * share, row[other_mean], row[products] * share};
}

}  // namespace kiln
