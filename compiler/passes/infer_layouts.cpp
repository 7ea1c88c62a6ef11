// Tiles that must share a layout form a class. Atoms and the author's choices fix some classes, the
// largest of the others follow their memory accesses, and each choice spreads through the
// operations that only rearrange a tile. Tiles that come from indices and scalars alone belong to
// no class: they are made again in each layout that they are wanted in.
//
// Where two choices meet in one class, the first stands and the other is a wish. The weightiest
// wishes are then tried on a copy of the launch, and granted if that makes it cheaper.
//
//   %c = kiln.mma ...        =>     %c = kiln.mma ... : tensor<64x64xf32, #atom>
//   kiln.store %c, <y>              %r = kiln.convert %c to tensor<64x64xf32, #rows>
//                                   kiln.store %r, <y>

#include <fmt/ranges.h>

#include <deque>

#include "compiler/analysis/cost.h"
#include "compiler/analysis/flow.h"
#include "compiler/analysis/liveness.h"
#include "compiler/analysis/uses.h"
#include "compiler/ir/products.h"
#include "compiler/passes/coalescing.h"
#include "compiler/passes/passes.h"
#include "llvm/ADT/EquivalenceClasses.h"

namespace kiln::ir {

namespace {

/// The tile that a load, store or atomic moves.
Value data_of(Operation* op) { return Access::of(op)->data; }

Type with_layout(Type tile, ThreadsAttr layout) {
  return cast<RankedTensorType>(tile).cloneWithEncoding(layout);
}

ThreadsAttr layout_from(ArrayRef<Digit> digits, Value tile) {
  return make_layout(tile.getContext(), digits, shape_of(tile));
}

/// The source's layout with which a rearranging operation, whose result has `layout`, is free.
std::optional<ThreadsAttr> backward(Operation* op, Value source, ThreadsAttr layout) {
  if (isa<ReshapeOp>(op)) return reshaped(layout, shape_of(op->getResult(0)), shape_of(source));
  if (auto permute = dyn_cast<PermuteOp>(op)) {
    SmallVector<int> inverse(permute.getOrder().size());
    for (auto [to, from] : llvm::enumerate(permute.getOrder()))
      inverse[from] = static_cast<int>(to);
    return permuted(layout, inverse);
  }
  return restricted(layout, shape_of(source));
}

/// Whether `tile` is made of one load from `buffer` alone, element by element.
bool is_read_from(Value tile, AllocOp buffer) {
  for (Operation* op = tile.getDefiningOp(); op; op = op->getOperand(0).getDefiningOp()) {
    if (isa<LoadOp>(op)) return Access::of(op)->alloc == buffer;
    if ((!is_elementwise(op) && !isa<PermuteOp>(op)) || !llvm::all_equal(op->getOperands())) break;
  }
  return false;
}

/// A layout for a tile, which is named by its number so that it is the same in a copy of the
/// launch.
using Wish = std::pair<size_t, ThreadsAttr>;

class Inference {
 public:
  explicit Inference(LaunchOp launch) {
    launch.getBody()->walk<WalkOrder::PreOrder>([&](Operation* op) { ops_.push_back(op); });
  }

  /// Changes nothing yet. Gives the wishes that it did not grant, the weightiest first.
  SmallVector<Wish> solve(ArrayRef<Wish> granted) {
    for (Operation* op : ops_) find_free(op);
    for (Operation* op : ops_) form_classes(op);
    for (Operation* op : ops_) anchor_results(op);
    fixed_.insert_range(decided_);
    for (auto [number, layout] : granted) offer(tiles_[number], layout);
    spread();
    for (Operation* op : ops_) anchor_operands(op);
    spread();
    for (Operation* op : ops_)
      if (auto reduce = dyn_cast<ReduceOp>(op)) follow_left_operand(reduce);
    choose_the_rest();
    for (Operation* op : ops_) {
      if (isa<BroadcastOp, ConcatOp>(op) && is_held(op->getOperand(0))) offer_forward(op);
      if (isa<LoadOp, StoreOp>(op) && is_held(data_of(op)))
        offer(data_of(op), access_layout(op, layout_for(data_of(op))));
    }
    auto weighed = wishes_.takeVector();
    llvm::stable_sort(weighed, [](const auto& a, const auto& b) { return a.second > b.second; });
    return llvm::to_vector(llvm::make_first_range(weighed));
  }

  void apply() {
    for (Value tile : tiles_) tile.setType(with_layout(tile.getType(), layout_for(tile)));
    for (Operation* op : ops_)
      if (!is_free(op)) reconcile(op);
    for (Operation* op : llvm::reverse(ops_))
      if (is_free(op)) op->erase();
  }

 private:
  bool is_free(Operation* op) const { return free_.contains(op); }
  bool is_held(Value value) const { return is_tile(value) && !is_free(value.getDefiningOp()); }
  ThreadsAttr layout_for(Value tile) { return layouts_.lookup(classes_.getLeaderValue(tile)); }

  void find_free(Operation* op) {
    if (op->getNumResults() > 0 && is_tile(op->getResult(0)) &&
        is_free_tile(op->getResult(0), known_)) {
      free_.insert(op);
      return;
    }
    auto note = [&](ValueRange values) {
      for (Value value : values) {
        if (!is_tile(value)) continue;
        numbers_[value] = tiles_.size();
        tiles_.push_back(value);
        classes_.insert(value);
      }
    };
    note(op->getResults());
    for (Region& region : op->getRegions()) note(region.getArguments());
  }

  void unite(ValueRange values) {
    Value first;
    for (Value value : values) {
      if (!is_held(value)) continue;
      if (first) classes_.unionSets(first, value);
      first = value;
    }
  }

  void form_classes(Operation* op) {
    if (is_control(op)) {
      for (OpOperand& operand : op->getOpOperands())
        if (is_tile(operand.get()))
          for (const Value successor : successors_of(operand))
            unite({operand.get(), successors_of(operand).front(), successor});
    } else if (is_elementwise(op) || isa<WaitOp, ScanOp, PrintOp, CheckOp>(op)) {
      unite(llvm::to_vector(llvm::concat<Value>(op->getOperands(), op->getResults())));
    } else if (isa<ReduceOp>(op)) {
      unite(op->getOperands());
      unite(op->getResults());
    } else if (auto product = dyn_cast<MmaOp>(op)) {
      unite({product.getAccumulator(), product.getResult()});
    } else if (auto atomic = dyn_cast<AtomicOp>(op)) {
      for (Value value : atomic.getValues()) unite({value, atomic.getResult()});
    }
  }

  void offer(Value tile, std::optional<ThreadsAttr> layout) {
    if (!layout || !is_held(tile)) return;
    const Value leader = classes_.getLeaderValue(tile);
    const auto [known, is_new] = layouts_.try_emplace(leader, *layout);
    if (is_new) decided_.push_back(leader);
    if (known->second != *layout && !fixed_.contains(leader))
      wishes_[{numbers_.at(leader), *layout}] +=
          frequency_of(owner_of(tile)) * product(shape_of(tile));
  }

  /// A result that is small enough can stay with the threads that hold its source.
  void offer_forward(Operation* op) {
    constexpr int64_t most_registers = 16;
    const ThreadsAttr layout = layout_for(op->getOperand(0));
    const Value result = op->getResult(0);
    if (restricted(layout_for(result), shape_of(op->getOperand(0))) != layout &&
        Distribution(layout.getDigits(), shape_of(result)).register_count() <= most_registers)
      offer(result, layout);
  }

  /// The layout that an atom or the author gives an operation's result.
  static ThreadsAttr fixed_result(Operation* op) {
    if (auto product = dyn_cast<MmaOp>(op))
      return layout_from(Product(product).c_threads(), product);
    return isa<ArrangeOp, AssembleOp, TmemLoadOp>(op) ? op->getAttrOfType<ThreadsAttr>("layout")
                                                      : nullptr;
  }

  /// Likewise for an operand.
  static ThreadsAttr fixed_operand(Operation* op, unsigned index) {
    if (auto copy = dyn_cast<CopyOp>(op))
      return restricted(cp_async_layout(copy), shape_of(op->getOperand(index)));
    auto product_op = dyn_cast<MmaOp>(op);
    if (!product_op)
      return isa<ArrangeOp, FragmentOp, TmemStoreOp>(op) ? op->getAttrOfType<ThreadsAttr>("layout")
                                                         : nullptr;
    const Product product(product_op);
    return layout_from(index == 0   ? product.a_threads()
                       : index == 1 ? product.b_threads()
                       : index == 2 ? product.c_threads()
                       : product_op.getPositions()
                           ? product.position_threads()
                           : product.scale_threads(static_cast<int>(index) - 3),
                       op->getOperand(index));
  }

  void anchor_results(Operation* op) {
    if (const ThreadsAttr layout = fixed_result(op)) offer(op->getResult(0), layout);
  }

  void anchor_operands(Operation* op) {
    for (auto [index, operand] : llvm::enumerate(op->getOperands()))
      if (is_held(operand))
        if (const ThreadsAttr layout = fixed_operand(op, index)) offer(operand, layout);
  }

  /// A product's left operand has each row in one warp. So where it is also reduced along K, as for
  /// a norm, that layout saves the reduction its barriers.
  void follow_left_operand(ReduceOp op) {
    const Value tile = op->getOperand(0);
    if (!is_held(tile) || layout_for(tile) || shape_of(tile).size() != 2) return;
    const SmallVector<int> order = op.getAxis() == 1 ? SmallVector{0, 1} : SmallVector{1, 0};
    const Point shape{shape_of(tile)[order[0]], shape_of(tile)[order[1]]};
    for (MmaOp product : op->getBlock()->getOps<MmaOp>()) {
      const Value left = product.getA();
      if (is_tile(left) || shape_of(left) != ArrayRef(shape) || !target_of(op).wgmma ||
          !is_read_from(tile, Access(left).alloc))
        continue;
      offer(tile, permuted(fixed_operand(product, 0), order));
      return spread();
    }
  }

  /// The layout in which an access happens, given that of its data.
  ThreadsAttr access_layout(Operation* op, ThreadsAttr data) {
    auto is_arranged = [](Operation* neighbour) {
      return isa_and_nonnull<ArrangeOp, FragmentOp, AssembleOp>(neighbour);
    };
    const Value tile = data_of(op);
    const bool authors =
        is_arranged(tile.getDefiningOp()) || llvm::any_of(tile.getUsers(), is_arranged);
    if (data && (authors || is_good_enough(op, data))) return data;
    return preferred_layout(op->getContext(), shape_of(tile), Team(op).threads(), op);
  }

  void spread_to_selection(Operation* op, ThreadsAttr data) {
    const ThreadsAttr layout = access_layout(op, data);
    for (Value operand : op->getOperands())
      if (is_tile(operand)) offer(operand, restricted(layout, shape_of(operand)));
  }

  /// From a tile to tiles that are no larger, or that it is a whole part of.
  void spread_from(Value tile, ThreadsAttr layout) {
    if (Operation* op = tile.getDefiningOp()) {
      if (isa<BroadcastOp, ReshapeOp, PermuteOp, ExtractOp, ConcatOp>(op)) {
        for (Value source : op->getOperands())
          if (!isa<ExtractOp>(op) ||
              !Distribution(layout.getDigits(), shape_of(tile)).has_replicas() ||
              llvm::any_of(tile.getUsers(), llvm::IsaPred<MmaOp>))
            offer(source, backward(op, source, layout));
      } else if (Access::of(op)) {
        spread_to_selection(op, layout);
      }
    }
    for (Operation* op : tile.getUsers()) {
      if (auto reshape = dyn_cast<ReshapeOp>(op)) {
        offer(reshape, reshaped(layout, shape_of(tile), shape_of(reshape)));
      } else if (auto permute = dyn_cast<PermuteOp>(op)) {
        offer(permute, permuted(layout, permute.getOrder()));
      } else if (isa<ReduceOp, ExtractOp>(op)) {
        offer(op->getResult(0), restricted(layout, shape_of(op->getResult(0))));
      } else if (isa<StoreOp>(op) && data_of(op) == tile) {
        spread_to_selection(op, layout);
      } else if (isa<ConcatOp>(op) &&
                 !Distribution(layout.getDigits(), shape_of(tile)).has_replicas()) {
        offer(op->getResult(0), layout);
      }
    }
  }

  void spread() {
    for (; !decided_.empty(); decided_.pop_front())
      for (Value tile : classes_.members(decided_.front()))
        spread_from(tile, layouts_.lookup(decided_.front()));
  }

  /// Whether a tile in `layout`, or its transpose, must change threads to be stored.
  bool is_stored_across(Value tile, ThreadsAttr layout, bool follows = true) {
    return llvm::any_of(classes_.members(tile), [&](Value member) {
      return llvm::any_of(member.getUsers(), [&](Operation* op) {
        if (auto permute = dyn_cast<PermuteOp>(op))
          return follows && is_stored_across(permute, permuted(layout, permute.getOrder()), false);
        return isa<StoreOp>(op) && data_of(op) == member && !is_good_enough(op, layout);
      });
    });
  }

  void choose_the_rest() {
    // Global loads first, then global stores, then shared memory.
    DenseMap<Value, SmallVector<Operation*>> accesses;
    auto priority = [](Operation* op) {
      return !Access::of(op)->global ? 0 : isa<LoadOp>(op) ? 2 : 1;
    };
    for (Operation* op : ops_)
      if (Access::of(op) && is_held(data_of(op)))
        accesses[classes_.getLeaderValue(data_of(op))].push_back(op);
    for (auto& [leader, list] : accesses)
      llvm::stable_sort(list,
                        [&](Operation* a, Operation* b) { return priority(a) > priority(b); });
    auto weight = [&](Value tile) {
      const auto found = accesses.find(classes_.getLeaderValue(tile));
      return std::pair(product(shape_of(tile)),
                       found == accesses.end() ? -1 : priority(found->second.front()));
    };
    SmallVector<Value> order = tiles_;
    llvm::stable_sort(order, [&](Value a, Value b) { return weight(a) > weight(b); });
    for (Value tile : order) {
      if (layout_for(tile)) continue;
      const SmallVector<Operation*> own = accesses.lookup(classes_.getLeaderValue(tile));
      ThreadsAttr layout =
          preferred_layout(tile.getContext(), shape_of(tile), Team(owner_of(tile)).threads(), own);
      if (!own.empty() && priority(own.front()) == 2 && is_stored_across(tile, layout))
        layout = for_transposing(layout, own.front());
      offer(tile, layout);
      spread();
    }
  }

  ThreadsAttr own_or_default(ValueRange tiles, Operation* user) {
    for (Value tile : tiles)
      if (is_held(tile)) return layout_of(tile);
    return preferred_layout(user->getContext(), shape_of(*llvm::find_if(tiles, is_tile)),
                            Team(user).threads(), {});
  }

  /// `tile` in `layout`: itself, a conversion, or for a free tile its operations over again.
  Value in_layout(Value tile, ThreadsAttr layout, Operation* user) {
    if (is_held(tile) && layout_of(tile) == layout) return tile;
    if (const Value made = made_.lookup({tile, layout})) return made;
    OpBuilder builder(user);
    builder.setInsertionPointAfterValue(tile);
    if (is_held(tile))
      return made_[{tile, layout}] = ConvertOp::create(builder, user->getLoc(),
                                                       with_layout(tile.getType(), layout), tile);
    Operation* original = tile.getDefiningOp();
    Operation* copy = builder.clone(*original);
    for (OpOperand& operand : copy->getOpOperands()) {
      if (!is_tile(operand.get())) continue;
      const std::optional<ThreadsAttr> wanted = backward(original, operand.get(), layout);
      operand.set(
          in_layout(operand.get(), wanted ? *wanted : own_or_default(operand.get(), user), user));
    }
    for (auto [old_result, result] : llvm::zip(original->getResults(), copy->getResults())) {
      result.setType(with_layout(result.getType(), layout));
      made_[{old_result, layout}] = result;
    }
    return made_.lookup({tile, layout});
  }

  /// The layout that an operation works in, from which those of its operands follow.
  ThreadsAttr working_layout(Operation* op) {
    if (Access::of(op))
      return access_layout(op, is_held(data_of(op)) ? layout_of(data_of(op)) : nullptr);
    if (const ThreadsAttr fixed = fixed_result(op)) return fixed;
    if (isa<ReduceOp>(op) || llvm::none_of(op->getResults(), is_tile))
      return own_or_default(op->getOperands(), op);
    return layout_of(op->getResult(0));
  }

  void reconcile(Operation* op) {
    if (llvm::none_of(op->getOperands(), is_tile) && llvm::none_of(op->getResults(), is_tile))
      return;
    if (is_control(op)) {
      for (OpOperand& operand : op->getOpOperands())
        if (is_tile(operand.get()))
          operand.set(in_layout(operand.get(), layout_of(successors_of(operand).front()), op));
      return;
    }
    const ThreadsAttr layout = working_layout(op);
    for (OpOperand& operand : op->getOpOperands()) {
      const Value tile = operand.get();
      // These move their data themselves if they must.
      if (!is_tile(tile) || (isa<ReshapeOp, ExtractOp, ConcatOp, ConvertOp>(op) && is_held(tile)))
        continue;
      const ThreadsAttr fixed = fixed_operand(op, operand.getOperandNumber());
      operand.set(in_layout(
          tile, fixed ? fixed : backward(op, tile, layout).value_or(own_or_default(tile, op)), op));
    }
    OpBuilder builder(op);
    builder.setInsertionPointAfter(op);
    for (Value result : op->getResults()) {
      if (!is_tile(result)) continue;
      const Type wanted = result.getType();
      result.setType(with_layout(wanted, restricted(layout, shape_of(result))));
      if (result.getType() == wanted) continue;
      auto convert = ConvertOp::create(builder, op->getLoc(), wanted, result);
      result.replaceAllUsesExcept(convert, convert);
    }
  }

  SmallVector<Operation*> ops_;
  SmallVector<Value> tiles_;
  DenseSet<Operation*> free_;
  DenseMap<Value, bool> known_;
  llvm::EquivalenceClasses<Value> classes_;
  DenseMap<Value, ThreadsAttr> layouts_;
  std::deque<Value> decided_;
  DenseSet<Value> fixed_;
  DenseMap<Value, size_t> numbers_;
  llvm::MapVector<Wish, int64_t> wishes_;
  DenseMap<std::pair<Value, ThreadsAttr>, Value> made_;
};

LayoutCost cost_with(LaunchOp launch, ArrayRef<Wish> granted) {
  const OwningOpRef<LaunchOp> copy = cast<LaunchOp>(OpBuilder(launch).clone(*launch));
  Inference inference(*copy);
  inference.solve(granted);
  inference.apply();
  return LayoutCost(*copy);
}

SmallVector<Wish> grant_wishes(LaunchOp launch) {
  constexpr size_t most_tries = 6;
  const SmallVector<Wish> wishes = Inference(launch).solve({});
  SmallVector<Wish> granted;
  if (wishes.empty()) return granted;
  LayoutCost best = cost_with(launch, {});
  // The model is rough, so a wish must save a twentieth to be believed.
  for (const Wish& wish : ArrayRef(wishes).take_front(most_tries)) {
    if (best.exchanges * 20 < best.total) break;
    granted.push_back(wish);
    if (const LayoutCost cost = cost_with(launch, granted); cost.total * 20 < best.total * 19)
      best = cost;
    else
      granted.pop_back();
  }
  return granted;
}

}  // namespace

void infer_layouts(LaunchOp launch) {
  const SmallVector<Wish> granted = grant_wishes(launch);
  Inference inference(launch);
  inference.solve(granted);
  inference.apply();
  launch.walk([](ArrangeOp arrange) {
    arrange.replaceAllUsesWith(arrange.getSource());
    arrange.erase();
  });
  // ptxas would keep such a tile in local memory, slowly, and take minutes to say so.
  launch.walk([](Operation* op) {
    for (Value tile : llvm::make_filter_range(op->getResults(), is_tile)) {
      const int64_t words = ceil_div(
          Distribution(tile.getType()).register_count() * bytes_of(getElementTypeOrSelf(tile)), 4);
      if (words > 255)
        fail(op,
             "a tile of [{}] needs {} registers in each of {} threads, which have at most 255\n"
             "  use a smaller tile or more warps",
             fmt::join(shape_of(tile), ","), words, Team(op).threads());
    }
  });
}

}  // namespace kiln::ir
