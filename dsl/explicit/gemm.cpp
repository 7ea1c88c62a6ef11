// Multiplying with an atom.

#include "dsl/core/debug.h"
#include "dsl/core/math.h"
#include "dsl/core/shape.h"
#include "dsl/explicit/tiled_mma.h"
#include "dsl/mma.h"
#include "dsl/tensor_memory.h"
#include "dsl/threads.h"
#include "dsl/trace/partition.h"

namespace kiln {

using namespace detail;

namespace {

/// One instruction: `c += a b`.
void issue(const MmaAtom& atom, llvm::ArrayRef<Element> a, llvm::ArrayRef<Element> b,
           llvm::MutableArrayRef<Element> c) {
  const DType type = atom.accumulator;
  if (is_scalar(atom)) {
    const Value x = cast(scalar_of(a[0], atom.input), type),
                y = cast(scalar_of(b[0], atom.input_b), type), sum = scalar_of(c[0], type);
    c[0] = {is_float(type) ? fma(x, y, sum) : x * y + sum};
    return;
  }
  const Values sums = packed(c, type);
  Values operands;
  const auto list = [](size_t first, size_t count) {
    return fmt::format("{{${}}}", fmt::join(llvm::seq(first, first + count), ", $"));
  };
  std::string text = atom.instruction + " " + list(0, sums.size());
  for (const Values& words : {packed(a, atom.input), packed(b, atom.input_b), sums}) {
    text += ", " + list(sums.size() + operands.size(), words.size());
    llvm::append_range(operands, words);
  }
  const Values results =
      inline_ptx(text + ";", std::vector(sums.size(), word_type(type)), operands);
  llvm::copy(unpacked(results, type, std::ssize(c)), c.begin());
}

/// The elements are in the order (V,M,K), (V,N,K) and (V,M,N), and K has `steps` atoms.
void product(const MmaAtom& atom, llvm::ArrayRef<Element> a, llvm::ArrayRef<Element> b,
             llvm::MutableArrayRef<Element> c, int64_t steps) {
  const int64_t per_a = atom.a.mode(1).size(), per_b = atom.b.mode(1).size(),
                per_c = atom.c.mode(1).size();
  const int64_t rows = std::ssize(a) / per_a / steps, columns = std::ssize(b) / per_b / steps;
  for (int64_t k = 0; k < steps; ++k) {
    // Going back and forth, each instruction shares an operand with the one before it.
    for (int64_t i = 0; i < rows * columns; ++i) {
      const int64_t n = i / rows, m = n % 2 == 0 ? i % rows : rows - 1 - i % rows;
      issue(atom, a.slice((k * rows + m) * per_a, per_a), b.slice((k * columns + n) * per_b, per_b),
            c.slice((n * rows + m) * per_c, per_c));
    }
  }
}

/// `a`, `b` and `c` are (V,M,K), (V,N,K) and (V,M,N).
void accumulate(const MmaAtom& atom, const Tensor& a, const Tensor& b, const Tensor& c,
                const Value& keep) {
  Elements sums = read_elements(c, {}, "gemm");
  if (constant_of(keep) != 1)
    for (Element& sum : sums) sum = {where(keep, scalar_of(sum, c.dtype()), 0)};
  // All at once, so that neighbours along K are loaded together.
  const Elements left = read_elements(a, {}, "gemm"), right = read_elements(b, {}, "gemm");
  product(atom, left, right, sums, a.rank() == 3 ? size<2>(a).value() : 1);
  write_elements(c, sums, {}, "gemm");
}

void check_shapes(const MmaAtom& atom, const Tensor& a, const Tensor& b, const Tensor& c) {
  const Shape x = tile_shape(a, "gemm"), y = tile_shape(b, "gemm"), z = tile_shape(c, "gemm");
  if ((x.size() != 2 && x.size() != 3) || y.size() != x.size() || x[0] != atom.a.mode(1).size() ||
      y[0] != atom.b.mode(1).size() || z != Shape{atom.c.mode(1).size(), x[1], y[1]} ||
      (x.size() == 3 && x[2] != y[2]))
    reject("gemm: {} takes ({},M,K), ({},N,K) and ({},M,N), not {}, {} and {}", atom.name,
           atom.a.mode(1).size(), atom.b.mode(1).size(), atom.c.mode(1).size(), to_string(shape(a)),
           to_string(shape(b)), to_string(shape(c)));
}

void start_warpgroups(const TiledMma& mma, const Tensor& a, const Tensor& b, const Tensor& c,
                      const Value& keep) {
  const std::shared_ptr<Registers>& registers = c.state().registers;
  Var* tile = registers ? registers->tile() : nullptr;
  if (!tile || size(c) != capacity_of(c.state()) || !b.state().is_shared())
    reject("gemm: {} reads b from shared memory, and adds to all of what `make_fragment_C` gave",
           mma.atom().name);
  const MmaOperand left =
      a.state().is_shared() ? MmaOperand(whole_of(a, "gemm")) : MmaOperand(load(a));
  const Value result = mma_async(left, whole_of(b, "gemm").transpose(), *tile, mma);
  if (constant_of(keep) != 1)
    tracing().peek(result).getDefiningOp<ir::MmaOp>().getKeepMutable().assign(tracing().get(keep));
  *tile = result;
}

void start_in_tensor_memory(const Tensor& a, const Tensor& b, const Tensor& c, const Value& keep) {
  if (!c.state().matrix) reject("gemm: the accumulator must come from `make_fragment_C`");
  const TensorMemory sums = columns_of(whole_of(c, "gemm"));
  const Tensor left = whole_of(a, "gemm"), right = whole_of(b, "gemm").transpose();
  if (left.state().matrix)
    start_mma(columns_of(left), right, sums, {.keep = keep});
  else
    start_mma(left, right, sums, {.keep = keep});
}

}  // namespace

void detail::check_operand_types(const MmaAtom& atom, DType a, DType b) {
  require_atom(atom);
  if (a != atom.input || b != atom.input_b)
    reject("the atom {} does not take {} and {}", atom.name, name_of(a), name_of(b));
}

Value detail::multiply_by_threads(const TiledMma& tiled, const Value& a, const Value& b,
                                  const Value& c) {
  const MmaAtom& atom = tiled.atom();
  if (atom.asynchronous || atom.sparse)
    reject(
        "the atoms {} must be a column-major grid of warpgroups over M and N, with no permutation",
        atom.name);
  if (tiled.atom_layout().mode(2).size() > 1)
    reject("mma: atoms along K would each hold a part of the sum; use `gemm`, and add the parts");
  const ThreadValueLayout held = tiled.c(c.shape());
  const Elements left = as_elements(fragment(a, tiled.a(a.shape()))),
                 right = as_elements(fragment(b, tiled.b(b.shape())));
  Elements sums = as_elements(fragment(c, held));
  product(atom, left, right, sums, a.dim(1) / atom.k);
  return from_fragment(scalars_of(sums, atom.accumulator), held);
}

void by_argument::gemm(const TiledMma& mma, const Tensor& a, const Tensor& b, const Tensor& c,
                       const GemmOptions& options, Location where) {
  Trace::in_launch(where, "gemm");
  const MmaAtom& atom = mma.atom();
  check_operand_types(atom, a.dtype(), b.dtype());
  if (c.dtype() != atom.accumulator || atom.sparse)
    reject("gemm: {} is not a dense atom that adds to {}", atom.name, name_of(c.dtype()));
  check_shapes(atom, a, b, c);
  const Value keep = as_condition(options.accumulate, "accumulate");
  if (!atom.asynchronous)
    accumulate(atom, a, b, c, keep);
  else if (atom.threads > 1)
    start_warpgroups(mma, a, b, c, keep);
  else
    start_in_tensor_memory(a, b, c, keep);
}

void by_argument::gemm(const Tensor& a, const Tensor& b, const Tensor& c, Location where) {
  Trace::in_launch(where, "gemm");
  MmaAtom atom = mma_atom(fmt::format("fma.{}", name_of(c.dtype())), where);
  atom.input = a.dtype();
  atom.input_b = b.dtype();
  const auto with_values = [](const Tensor& tensor) {
    return make_view(transformed(tensor.state(), [](const Layout& layout) {
      std::vector<Layout> modes = layout.modes();
      modes.emplace(modes.begin());
      return Layout::of(modes);
    }));
  };
  const Tensor left = with_values(a), right = with_values(b), sums = with_values(c);
  check_shapes(atom, left, right, sums);
  accumulate(atom, left, right, sums, true);
}

void wait(const Tensor& accumulator, Location where) {
  Trace::in_launch(where, "wait");
  const std::shared_ptr<Registers>& registers = accumulator.state().registers;
  if (!registers) reject("wait needs an accumulator in registers, not {}", describe(accumulator));
  if (Var* tile = registers->tile()) *tile = wait(Value(*tile));
}

}  // namespace kiln
