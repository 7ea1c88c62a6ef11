// Copying with an atom.

#include "dsl/core/debug.h"
#include "dsl/core/math.h"
#include "dsl/threads.h"
#include "dsl/tiled.h"
#include "dsl/trace/partition.h"

namespace kiln {

using namespace detail;

namespace {

using Kind = CopyAtom::Kind;

void check_places(const CopyAtom& atom, const Tensor& source, const Tensor& destination) {
  using enum Memory;
  constexpr std::pair<Memory, Memory> places[] = {
      {none, none},     {global, shared}, {shared, registers},        {registers, shared},
      {global, shared}, {shared, global}, {tensor_memory, registers}, {registers, tensor_memory}};
  if (atom.kind != Kind::plain && places[static_cast<int>(atom.kind)] !=
                                      std::pair(source.state().memory, destination.state().memory))
    reject("copy: {} does not go from {} to {}", atom.name, describe(source),
           describe(destination));
  if (source.dtype() != destination.dtype() ||
      size_of(atom.dtype.value_or(source.dtype())) != size_of(source.dtype()))
    reject(
        "copy: {} and {} must have one type, of the atom's size\n  to convert, `store` a `cast` of "
        "the `load`",
        describe(source), describe(destination));
  if (atom.barrier && atom.kind != Kind::tma_load) reject("copy: {} takes no barrier", atom.name);
}

/// Both sides must come to the same instructions, and mode by mode if they have the same modes.
void check_shapes(const CopyAtom& atom, const Tensor& source, const Tensor& destination) {
  const Shape from = tile_shape(source, "copy"), to = tile_shape(destination, "copy");
  const int64_t taken = atom.source.mode(1).size(), given = atom.destination.mode(1).size();
  if (ir::product(from) % taken != 0 || ir::product(from) * given != ir::product(to) * taken ||
      (from.size() == to.size() && from.size() > 1 &&
       !std::equal(from.begin() + 1, from.end(), to.begin() + 1)))
    reject("copy: {} cannot move {} to {}", atom.name, to_string(source.layout()),
           to_string(destination.layout()));
}

/// A tile without its grouping, so that each mode is an axis of its memory.
Tensor as_box(const Tensor& tile) {
  TensorState view = tile.state();
  view.layout = coalesce(view.layout);
  view.offsets.reset();
  return make_view(view);
}

Value copy_by_tma(const CopyAtom& atom, const Tensor& source, const Tensor& destination,
                  const ThreadCopyOptions& options) {
  if (is_threads_own(source) || is_threads_own(destination) || options.predicate)
    reject("copy: {} takes whole tiles, and no predicate", atom.name);
  const CopyOptions how{.multicast = atom.name.ends_with(".multicast"),
                        .add = atom.name.ends_with(".add"),
                        .cache = options.cache};
  if (!atom.barrier) return copy(as_box(source), as_box(destination), how);
  copy(as_box(source), as_box(destination), *atom.barrier, how);
  return nothing_pending();
}

Values mask_for(const std::optional<Tensor>& predicate, int64_t count) {
  if (!predicate) return {};
  const Values flags = scalars_of(read_elements(*predicate, {}, "copy"), predicate->dtype());
  if (flags.empty() || count % std::ssize(flags) != 0)
    reject("copy: {} predicates do not divide {} elements", flags.size(), count);
  Values mask;
  for (const Value& flag : flags)
    mask.insert(mask.end(), count / flags.size(), cast(flag, boolean));
  return mask;
}

/// A shared tensor's layout is the author's own, so an atom that it does not suit is a mistake.
void check_runs(const CopyAtom& atom, const Tensor& tensor, int64_t length) {
  if (!tensor.state().is_shared() || length == 1) return;
  const ThreadView view(tensor, "copy");
  for (int64_t first = 0; first < view.count(); first += length)
    if (!view.is_run(llvm::to_vector<16>(llvm::seq(first, first + length))))
      reject("copy: {} takes {} aligned neighbours at a time, which {} does not give", atom.name,
             length, to_string(tensor.layout()));
}

void move_matrices(const CopyAtom& atom, const Tensor& source, const Tensor& destination) {
  const bool loads = atom.kind == Kind::ldmatrix;
  if (!loads) require_feature(&Target::tma, "stmatrix");
  const DType type = source.dtype();
  const ThreadView rows(loads ? source : destination, "copy"),
      lanes(loads ? destination : source, "copy");
  const int64_t row = 16 / size_of(type),
                values = (loads ? atom.destination : atom.source).mode(1).size(),
                words = values * size_of(type) / 4;
  if ((loads ? source : destination).state().peer.defined())
    reject("copy: {} takes this block's shared memory", atom.name);
  const std::string form = fmt::format("sync.aligned.m8n8.x{}{}.shared.b16", words,
                                       atom.name.ends_with(".trans") ? ".trans" : ""),
                    list = fmt::format("{{${}}}", fmt::join(llvm::seq(words), ", $"));
  Elements elements = loads ? Elements() : lanes.read();
  for (int64_t i = 0; i < rows.count() / row; ++i) {
    const auto [base, offset] = rows.address(i * row);
    if (loads) {
      Values loaded =
          inline_ptx(fmt::format("ldmatrix.{} {}, [${} + {}];", form, list, words, offset),
                     std::vector(words, word_type(type)), {base});
      llvm::append_range(elements, unpacked(loaded, type, values));
      continue;
    }
    Values operands = packed(llvm::ArrayRef(elements).slice(i * values, values), type);
    operands.push_back(base);
    inline_ptx(fmt::format("stmatrix.{} [${} + {}], {};", form, words, offset, list), {}, operands);
  }
  if (loads) lanes.write(elements);
}

}  // namespace

Value copy(const CopyAtom& atom, const Tensor& source, const Tensor& destination,
           const ThreadCopyOptions& options, Location where) {
  Trace::in_launch(where, "copy");
  check_places(atom, source, destination);
  if (atom.kind == Kind::tma_load || atom.kind == Kind::tma_store)
    return copy_by_tma(atom, source, destination, options);
  check_shapes(atom, source, destination);
  const int64_t width = atom.source.mode(1).size();
  if (atom.kind != Kind::stmatrix) check_runs(atom, source, width);
  if (atom.kind != Kind::ldmatrix) check_runs(atom, destination, atom.destination.mode(1).size());
  if (atom.kind == Kind::ldmatrix || atom.kind == Kind::stmatrix) {
    if (options.predicate) reject("copy: {} takes no predicate", atom.name);
    move_matrices(atom, source, destination);
    return nothing_pending();
  }

  const int64_t count = ir::product(tile_shape(source, "copy"));
  const bool fills = atom.name.ends_with(".zfill");
  const int bytes = atom.name == "copy" ? 16 : static_cast<int>(width) * size_of(source.dtype());
  ThreadAccess access{bytes, mask_for(options.predicate, count), options.check_bounds,
                      atom.name.starts_with("cp.async.cg") ? Cache::bypass_l1 : options.cache};
  if (atom.kind == Kind::cp_async &&
      ThreadView(source, "copy").start_copy(ThreadView(destination, "copy"), access, fills))
    return nothing_pending();
  const Elements elements = read_elements(source, access, "copy");
  if (fills) access.mask.clear();
  write_elements(destination, elements, access, "copy");
  return nothing_pending();
}

void by_argument::axpby(const Operand& alpha, const Tensor& x, const Operand& beta,
                        const Tensor& y) {
  Trace::in_launch(alpha.where, "axpby");
  check_shapes({}, x, y);
  const auto is_number = [](const Value& value, double number) {
    const std::optional<Literal> literal = Trace::literal(value);
    return literal && literal->real == number;
  };
  const DType type = working_type(x.dtype());
  Values sums = scalars_of(read_elements(x, {}, "axpby"), x.dtype());
  if (!is_number(alpha, 1))
    for (Value& sum : sums) sum = alpha * cast(sum, type);
  if (!is_number(beta, 0))
    for (auto [sum, old] : llvm::zip(sums, scalars_of(read_elements(y, {}, "axpby"), y.dtype())))
      sum = kiln::where(beta == 0, cast(sum, type), cast(sum, type) + beta * cast(old, type));
  for (Value& sum : sums) sum = cast(sum, y.dtype());
  write_elements(y, as_elements(sums), {}, "axpby");
}

}  // namespace kiln
