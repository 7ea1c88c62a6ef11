// Gives each `mma` an atom and a grid of them, and puts its operands where that atom reads them:
//
//   kiln.mma %a, %b, %c   =>   kiln.store %b, %shared
//                              %p = kiln.mma async %a, %shared, %c {atom = "wgmma.m64n64k16.bf16"}
//                              kiln.wait %p

#include "compiler/analysis/uses.h"
#include "compiler/ir/tensor_memory.h"
#include "compiler/passes/passes.h"
#include "compiler/targets/budget.h"

namespace kiln::ir {

namespace {

/// Whether each warpgroup can have an equal share of the product, in whole atoms.
bool divides_among_warpgroups(MmaOp op, int warps) {
  const int64_t m = shape_of(op.getA())[0], n = shape_of(op)[1];
  return warps % 4 == 0 && m % 64 == 0 && m / 64 * (n / 8) % (warps / 4) == 0;
}

std::optional<Product> warpgroup_product(MmaOp op, DType input, int warps) {
  const int64_t m = shape_of(op.getA())[0], k = shape_of(op.getB())[0], n = shape_of(op)[1];
  const int groups = warps / 4;
  if (!divides_among_warpgroups(op, warps)) return std::nullopt;
  if (target_of(op).tensor_memory && !op.getPositions())
    return tensor_memory_product(target_of(op), input, warps, m, n, k);
  // However narrow, a wgmma takes as long as one of 64 columns: twice as long as warps would here.
  if (n <= 16 && !comes_from_memory(op.getA()) && !op.getAsync()) return std::nullopt;
  const int along_m = static_cast<int>(std::gcd(groups, m / 64)), along_n = groups / along_m;
  // ptxas wants 26 registers beside an instruction's own, among those that a thread starts with.
  auto launch = op->getParentOfType<LaunchOp>();
  const int start = registers_at_start(std::max<int>(warps, launch.getWarps()),
                                       static_cast<int>(launch.getOccupancy()));
  const int room = start - 26 - (comes_from_memory(op.getA()) ? 0 : 4);
  for (int width = std::min(256, 2 * room / 8 * 8); width >= 8; width -= 8) {
    if (n % (width * along_n) != 0) continue;
    std::optional<MmaAtom> atom = warpgroup_atom(target_of(op), input, width);
    if (op.getPositions()) atom = sparse_atom(target_of(op), atom);
    if (atom && k % atom->k == 0) return Product(*atom, along_m, along_n, m, n, k);
  }
  return std::nullopt;
}

/// Of those that give every thread elements of its own. Larger ones load less for each product.
MmaAtom largest_scalar_atom(int64_t m, int64_t n, int warps) {
  for (const int side : {4, 2}) {
    MmaAtom atom = scalar_atom(side);
    if (m >= atom.m && n >= atom.n && ceil_div(m, atom.m) * ceil_div(n, atom.n) >= warps)
      return atom;
  }
  return scalar_atom(1);
}

/// With `by_rows`, each warp keeps whole rows, so that a result can be the next product's operand.
Product warp_product(MmaOp op, DType input, bool by_rows) {
  const int warps = Team(op).warps;
  const int64_t m = shape_of(op.getA())[0], k = shape_of(op.getB())[0], n = shape_of(op)[1];
  std::optional<MmaAtom> atom = warp_atom(target_of(op), input);
  if (op.getPositions()) atom = sparse_atom(target_of(op), atom);
  if (!atom || k % atom->k != 0) atom = largest_scalar_atom(m, n, warps);
  if (by_rows && m % (atom->m * warps) == 0) return {*atom, warps, 1, m, n, k};
  // The least work in a warp, then the least to load for it.
  auto cost = [&](int along_m) {
    const int64_t rows = round_up(ceil_div(m, along_m), atom->m);
    const int64_t columns = round_up(ceil_div(n, warps / along_m), atom->n);
    return std::pair(rows * columns, rows + columns);
  };
  int best = warps;
  for (int along_m = warps; along_m >= 1; --along_m)
    if (warps % along_m == 0 && cost(along_m) < cost(best)) best = along_m;
  return {*atom, best, warps / best, m, n, k};
}

Product checked_choice(MmaOp op) {
  Product product(op);
  const MmaAtom& atom = product.atom;
  if (atom.sparse != static_cast<bool>(op.getPositions()))
    fail(op, "mma: the atom {} is {}sparse", atom.name, atom.sparse ? "" : "not ");
  if (name_of(atom.input) != std::string_view(op.getDtype()) && !product.is_scalar())
    fail(op, "mma: the atom {} does not take {}", atom.name, op.getDtype().str());
  if (atom.threads * product.along_m * product.along_n != Team(op).threads())
    fail(op, "mma: {}x{} atoms of {} threads do not make the role's {} threads", product.along_m,
         product.along_n, atom.threads, Team(op).threads());
  if (accumulates_in_tmem(atom) &&
      (atom.m != instruction_rows(product.m) || Team(op).first_warp % 4 != 0))
    fail(op, "mma: tensor memory needs whole warpgroups, and atoms of 128 rows wherever they fit");
  if (product.k % atom.k != 0 ||
      (atom.asynchronous && (product.m % (atom.m * product.along_m) != 0 ||
                             product.n % (atom.n * product.along_n) != 0)))
    fail(op, "mma: {}x{} atoms {} do not tile [{},{}] by [{},{}]", product.along_m, product.along_n,
         atom.name, product.m, product.k, product.k, product.n);
  return product;
}

/// Stores a tile to shared memory where it is made, so that an operand that a loop does not change
/// is stored once.
Value in_shared(Value tile, MmaOp user) {
  IrBuilder at(user);
  at.setInsertionPointAfterValue(tile);
  const Value window = new_shared(at, "operand", shape_of(tile), getElementTypeOrSelf(tile));
  store_window(at, window, tile);
  return window;
}

void prepare_warpgroup(MmaOp op, const Product& product) {
  IrBuilder at(op);
  // The author cannot know when a buffer or registers that are added here fall free.
  bool must_finish = !op.getAsync();
  const bool may_run_on = may_read_local_buffer(op);
  for (int side : {0, 1}) {
    Value operand = op->getOperand(side);
    const bool needs_shared =
        side == 1 || (accumulates_in_tmem(product.atom) && !suits_a_in_tmem(product.m, product.n));
    bool to_shared = needs_shared || comes_from_memory(operand);
    if (!is_tile(operand)) {
      // Only 16-bit operands can have M or N innermost; others are transposed through registers.
      const Access access(operand);
      const int depth = access.axes[1 - side];
      if (size_of(product.atom.input) == 2 ||
          fixed_inner_axis(access.alloc).value_or(depth) == depth)
        continue;
      operand = load_window(at, operand);
      to_shared = needs_shared;
      must_finish = true;
    }
    must_finish |= to_shared && !may_run_on && op->getParentOfType<LoopLikeOpInterface>() &&
                   !op->getParentOfType<LoopLikeOpInterface>().isDefinedOutsideOfLoop(operand);
    op->setOperand(side, to_shared ? in_shared(operand, op) : operand);
  }
  if (is_zero(op.getAccumulator())) op.getKeepMutable().assign(at.flag(false));
  if (!must_finish) return;
  op.setAsync(true);
  auto wait = IrBuilder::after(op).emit<WaitOp>(op.getResult());
  op.getResult().replaceAllUsesExcept(wait, wait);
}

/// Splits a product along K, so that only a slice of each operand is in registers at a time.
void prepare_warp(MmaOp op, const Product& product, bool authors) {
  op.setAsync(false);
  for (int side : {0, 1}) {
    const Value operand = op->getOperand(side);
    if (is_tile(operand) && !authors &&
        (side == 1 || product.is_scalar() || comes_from_memory(operand)))
      op->setOperand(side, in_shared(operand, op));
  }
  IrBuilder at(op);
  Value accumulator = op.getAccumulator();
  const int64_t step = product.is_scalar() ? 4 : product.atom.sparse ? 64 : product.atom.k;
  for (int64_t begin = 0; begin < product.k; begin += step) {
    auto part = [&](Value operand, int axis) -> Value {
      Point shape(shape_of(operand)), offset(2, 0);
      const int64_t packing = product.k / shape[axis];
      shape[axis] = std::min(step, product.k - begin) / packing;
      offset[axis] = begin / packing;
      if (!is_tile(operand)) return load_window(at, sub_window(at, operand, offset, shape));
      return at.emit<ExtractOp>(RankedTensorType::get(shape, getElementTypeOrSelf(operand)),
                                operand, axis, offset[axis]);
    };
    const Value a = part(op.getA(), 1), b = part(op.getB(), 0);
    SmallVector<Value> operands{a, b, accumulator};
    if (product.atom.sparse) operands.push_back(part(op.getPositions(), 1));
    for (auto [side, scales] : llvm::enumerate(op.getScales()))
      operands.push_back(part(scales, side == 0 ? 1 : 0));
    Operation* piece = at.clone(*op);
    piece->setOperands(0, operands.size(), operands);
    accumulator = piece->getResult(0);
  }
  op.getResult().replaceAllUsesWith(accumulator);
  op.erase();
}

}  // namespace

bool suits_warpgroups(MmaOp op, int warps) {
  const std::optional<DType> input = dtype_named(op.getDtype());
  return input && warpgroup_product(op, *input, warps);
}

void choose_atoms(LaunchOp launch) {
  const SmallVector<MmaOp> products = collect<MmaOp>(launch);
  const bool chained = products.size() > 1 && llvm::any_of(products, [](MmaOp op) {
                         return !comes_from_memory(op.getA());
                       });
  for (MmaOp op : products) {
    const bool authors = op.getAtom().has_value();
    const std::optional<DType> input = dtype_named(op.getDtype());
    if (!input) fail(op, "mma: unknown type '{}'", op.getDtype().str());
    const Team team(op);
    std::optional<Product> product;
    if (authors)
      product = checked_choice(op);
    else if (team.first_warp % 4 == 0 && divides_among_warpgroups(op, team.warps))
      product = warpgroup_product(op, *input, team.warps);
    else if (target_of(op).wgmma || target_of(op).tensor_memory)
      explain(op, "no mma by warpgroups: each needs four warps, and an equal share of 64 rows");
    if (!product) product = warp_product(op, *input, chained);
    if (op.getGroup() > 0 && target_of(op).tensor_memory && !product->atom.asynchronous)
      fail(op, "block-scaled products need a role of 4 or 8 warps, from a multiple of 4");
    op.setAtom(product->atom.name);
    op.setAlongM(product->along_m);
    op.setAlongN(product->along_n);
    explain(op, fmt::format("mma by {}, {}x{} times", product->atom.name, product->along_m,
                            product->along_n));
    if (product->atom.asynchronous) {
      prepare_warpgroup(op, *product);
    } else {
      prepare_warp(op, *product, authors);
    }
  }
}

}  // namespace kiln::ir
