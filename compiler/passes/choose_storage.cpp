// Gives each shared tensor the order, padding and swizzle that its copies and products need, and
// that leave its other accesses the fewest bank conflicts:
//
//   kiln.alloc [64, 64]   =>   kiln.alloc [64, 64] {storage = <"(64,64):(64,1)", swizzle 128>}

#include "compiler/analysis/storage.h"
#include "compiler/analysis/uses.h"
#include "compiler/ir/tensor_memory.h"
#include "compiler/passes/passes.h"

namespace kiln::ir {

namespace {

/// Rows of `width` elements of `inner`, followed by `padding`. A longer axis is cut into boxes.
struct Candidate {
  int inner = 0;
  int64_t width = 1;
  int64_t padding = 0;
  int swizzle = 0;
  int64_t group = 1;  ///< So many rows share one padding.
};

class Chooser {
 public:
  explicit Chooser(AllocOp alloc)
      : alloc_(alloc),
        touches_(touches_on(alloc)),
        shape_(alloc.getShape()),
        bytes_(bytes_of(alloc.getType().getElement())) {
    for (const Touch& touch : touches_) {
      if (touch.window)
        for (auto [axis, extent] : llvm::zip(Access(touch.window).axes, shape_of(touch.window)))
          if (axis >= 0 && extent > 1) spanned_.insert(axis);
      for_wgmma_ |= isa<MmaOp, TmemMmaOp>(touch.op);
      for_tma_ |= isa<CopyOp>(touch.op) && touch.async_proxy;
      for_copies_ |= isa<CopyOp>(touch.op);
    }
  }

  StorageAttr choose() {
    const int last = static_cast<int>(shape_.size()) - 1;
    if (last < 0) return StorageAttr::get(alloc_.getContext(), {}, 0);
    if (spanned_.empty() ||
        llvm::any_of(touches_, [](const Touch& t) { return isa<AddressOp>(t.op); })) {
      spanned_.clear();
      return build({last, shape_[last]});
    }
    StorageAttr best;
    int64_t least = 0;
    for (int inner = last; inner >= 0; --inner) {
      if (!may_be_inner(inner)) continue;
      for (const Candidate& candidate : candidates(inner)) {
        const StorageAttr storage = build(candidate);
        const int64_t cost = cost_of(Storage(storage, bytes_));
        if (best && cost >= least) continue;
        best = storage;
        least = cost;
      }
    }
    if (!best)
      fail(alloc_, "no order of '{}' suits both its copies and its products",
           alloc_.getName().str());
    return best;
  }

 private:
  bool may_be_inner(int axis) const {
    if (!spanned_.contains(axis)) return false;
    return llvm::all_of(touches_, [&](const Touch& touch) {
      if (isa<CopyOp>(touch.op)) return fixed_inner_axis(alloc_) == axis;
      if (!isa<MmaOp, TmemMmaOp>(touch.op)) return true;
      const int along = Access(touch.window).axis_along(axis);
      return bytes_ == 2 ? along >= 0 : along == (touch.window == touch.op->getOperand(0) ? 1 : 0);
    });
  }

  /// The largest number of elements that divides every box of TMA's and wgmma's along `inner`.
  int64_t box_multiple(int inner) const {
    int64_t multiple = shape_[inner];
    for (const Touch& touch : touches_) {
      if (!touch.async_proxy) continue;
      const Access access(touch.window);
      const int along = access.axis_along(inner);
      int64_t piece = access.shape[along];
      if (isa<MmaOp, TmemMmaOp>(touch.op)) {
        const bool is_a = touch.window == touch.op->getOperand(0);
        if (along == (is_a ? 1 : 0)) continue;  // Steps along K may start inside a box.
        if (auto op = dyn_cast<MmaOp>(touch.op))
          piece = is_a ? Product(op).atom.m : Product(op).atom.n;
        else
          piece = is_a ? instruction_rows(piece) : instruction_columns(cast<TmemMmaOp>(touch.op));
      }
      multiple = std::gcd(multiple, piece);
      if (!is_multiple_of(access.origin[inner], multiple))
        multiple = std::gcd(multiple, known_multiple(access.origin[inner]));
    }
    return multiple;
  }

  /// In order of preference among equals.
  SmallVector<Candidate> candidates(int inner) const {
    SmallVector<Candidate> list;
    const int64_t multiple = box_multiple(inner);
    if (!for_wgmma_) {
      int64_t width = multiple;
      while (for_tma_ && (width > 256 || multiple % width != 0 || width * bytes_ % 16 != 0))
        --width;
      list.push_back({inner, width});
    }
    // A swizzle's boxes have eight rows, so a flatter tile would take more room than was planned.
    const bool flat = for_tma_ && !for_wgmma_ && llvm::none_of(spanned_, [&](int axis) {
                        return axis != inner && shape_[axis] >= 8;
                      });
    for (int swizzle : {128, 64, 32}) {
      if (multiple * bytes_ % swizzle != 0 || spanned_.size() < 2 || flat) continue;
      list.push_back({inner, swizzle / bytes_, 0, swizzle});
      if (for_wgmma_) return list;
    }
    if (for_wgmma_) return {{inner, 16 / bytes_}};
    if (!for_tma_) list.push_back({inner, shape_[inner], 16 / bytes_});
    if (for_copies_) return list;
    list.push_back({inner, shape_[inner], std::max(1, 4 / bytes_)});
    // In a transposition, neighbouring lanes are a whole 16-byte run of rows apart.
    const int64_t run = 16 / bytes_;
    if (spanned_.size() == 2 && llvm::all_of(spanned_, [&](int a) { return shape_[a] % run == 0; }))
      list.push_back({inner, shape_[inner], run, 0, run});
    return list;
  }

  StorageAttr build(const Candidate& candidate) {
    Digits digits{{candidate.width, candidate.inner, 1}};
    int64_t stride = candidate.group * candidate.width + candidate.padding;
    auto add_axes = [&](bool spanned) {
      for (int axis = static_cast<int>(shape_.size()) - 1; axis >= 0; --axis) {
        if (axis == candidate.inner || spanned_.contains(axis) != spanned) continue;
        const int64_t group = spanned ? candidate.group : 1;
        if (group > 1) digits.push_back({group, axis, candidate.width});
        digits.push_back({shape_[axis] / group, axis, stride});
        stride *= shape_[axis] / group;
      }
    };
    add_axes(true);
    // Each box and each stage starts where the swizzle's pattern does, or where TMA can write.
    const int64_t alignment = candidate.swizzle ? 8 * candidate.swizzle : for_tma_ ? 128 : bytes_;
    stride = round_up(stride, alignment / bytes_);
    if (const int64_t boxes = shape_[candidate.inner] / candidate.width; boxes > 1) {
      digits.push_back({boxes, candidate.inner, stride});
      stride *= boxes;
    }
    add_axes(false);
    return StorageAttr::get(alloc_.getContext(), digits, candidate.swizzle);
  }

  int64_t cost_of(const Storage& storage) const {
    int64_t cost = 0;
    for (const Touch& touch : touches_) {
      if (!isa<LoadOp, StoreOp>(touch.op)) continue;
      const Access access = *Access::of(touch.op);
      if (!is_tile(access.data)) continue;
      const Distribution tile(access.data.getType());
      cost += bank_cost(
          access, tile, storage,
          plan_shared_access(access, tile, storage, !touch.writes || target_of(alloc_).tma));
    }
    return cost;
  }

  AllocOp alloc_;
  SmallVector<Touch> touches_;
  ArrayRef<int64_t> shape_;
  int bytes_;
  llvm::SmallSetVector<int, 4> spanned_;  // The axes that some window runs along.
  bool for_wgmma_ = false, for_tma_ = false, for_copies_ = false;
};

}  // namespace

void choose_storage(LaunchOp launch) {
  for (AllocOp alloc : collect<AllocOp>(launch))
    if (!alloc.getStorage()) alloc.setStorageAttr(Chooser(alloc).choose());
}

}  // namespace kiln::ir
