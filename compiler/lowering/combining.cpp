// Reductions and scans go through a tile's digits on one axis: registers, then lanes, then warps.

#include "compiler/analysis/uses.h"
#include "compiler/lowering/addresses.h"

namespace kiln::ir {

namespace {

/// One scalar for each of the operation's operands.
using Tuple = SmallVector<Value, 2>;
using Tuples = SmallVector<Tuple>;

template <class Op>
class Combiner {
 public:
  Combiner(Lowering& at, Op op)
      : at_(at),
        op_(op),
        tile_(op.getSources().front().getType()),
        axis_(op.getAxis()),
        identity_(op.getIdentities()),
        steps_(shared_steps(tile_, axis_, isa<ScanOp>(*op))) {
    at.lower_block(*op.getBody());
    at.where = op.getLoc();
    // The body is copied for each use, so what lowering has replaced in it must go now.
    erase_finished_within(at, op);
  }

  void reduce() {
    Tuples totals;
    for (Tuples& line : lines()) {
      // A tree, whose steps do not wait for each other. One instruction can take three integers.
      const size_t ways = line[0].size() == 1 && line[0][0].getType().isInteger(32) ? 3 : 2;
      for (size_t count = line.size(); count > 1; count = (count + ways - 1) / ways)
        for (size_t i = 0; i < count; ++i)
          line[i / ways] = i % ways == 0 ? line[i] : combine(line[i / ways], line[i]);
      totals.push_back(line.front());
    }
    if (!reduce_whole_warps(totals))
      for (const PlacedDigit& digit : tile_.digits_on(axis_))
        for (int64_t distance = 1; digit.within_warp() && distance < digit.extent; distance *= 2)
          for (Tuple& total : totals)
            total = combine(total, shuffle("bfly", total, at_.i32(distance * digit.place)));
    for (const SharedStep& step : steps_) {
      for (auto [total, parts] : llvm::zip(totals, exchange(step, totals))) {
        total = parts.front();
        for (const Tuple& part : llvm::drop_begin(parts)) total = combine(total, part);
      }
    }
    set_results(totals);
  }

  void scan(bool reverse) {
    reverse_ = reverse;
    Tuples items;
    SmallVector<Tuples> all = lines();
    for (Tuples& line : all) {
      if (reverse) std::reverse(line.begin(), line.end());
      items.append(line);
    }
    // A thread's offsets on the axis, in the order of the scan, say which items share a block.
    Point offsets(tile_.offsets(axis_));
    if (reverse) std::reverse(offsets.begin(), offsets.end());
    const Tuples scanned = scan_from(items, offsets, tile_.digits_on(axis_), true);
    Tuples results(tile_.register_count());
    const int64_t length = std::ssize(offsets);
    for (auto [index, tuple] : llvm::enumerate(scanned))
      results[register_of(index / length, reverse ? length - 1 - index % length : index % length)] =
          tuple;
    set_results(results);
  }

 private:
  /// One instruction stands for five rounds of shuffles, if there is one for the combiner.
  bool reduce_whole_warps(Tuples& totals) {
    int64_t lanes = 1;
    for (const PlacedDigit& digit : tile_.digits_on(axis_))
      if (digit.within_warp()) lanes *= digit.extent;
    Block& body = *op_.getBody();
    Operation* combiner = body.getTerminator()->getOperand(0).getDefiningOp();
    if (lanes != 32 || identity_.size() != 1 || !combiner ||
        !llvm::equal(combiner->getOperands(), body.getArguments()))
      return false;
    return llvm::all_of(totals, [&](Tuple& total) {
      const Value reduced = at_.reduce_in_warp(combiner, total.front());
      if (reduced) total.front() = reduced;
      return static_cast<bool>(reduced);
    });
  }

  int64_t register_of(int64_t line, int64_t position) const {
    const int64_t stride = tile_.register_stride(axis_);
    return (line / stride * std::ssize(tile_.offsets(axis_)) + position) * stride + line % stride;
  }

  /// The thread's elements, line by line along the axis, with the identity in place of padding.
  SmallVector<Tuples> lines() {
    const ArrayRef<int64_t> offsets = tile_.offsets(axis_);
    const SmallVector<Value> first = at_.first_of(tile_);
    const auto sources =
        llvm::map_to_vector(op_.getSources(), [&](Value v) { return at_.registers_of(v); });
    SmallVector<Tuples> all(tile_.register_count() / std::ssize(offsets));
    for (auto [position, along] : llvm::enumerate(offsets)) {
      const Value real = tile_.last_first(axis_) + along < tile_.shape()[axis_]
                             ? Value()
                             : at_.below(first[axis_], tile_.shape()[axis_] - along);
      for (auto [index, line] : llvm::enumerate(all)) {
        Tuple element;
        for (const Registers& source : sources)
          element.push_back(source[register_of(index, position)]);
        line.push_back(select(real, element, identity_));
      }
    }
    return all;
  }

  void set_results(const Tuples& tuples) {
    for (auto [index, result] : llvm::enumerate(op_.getOutputs()))
      at_.set(result,
              llvm::map_to_vector<8>(tuples, [&, i = index](const Tuple& t) { return t[i]; }));
  }

  /// An empty tuple stands for the identity.
  Tuple combine(const Tuple& a, const Tuple& b) {
    if (a.empty() || b.empty()) return a.empty() ? b : a;
    Block& body = *op_.getBody();
    IRMapping values;
    values.map(body.getArguments(), llvm::concat<const Value>(a, b));
    for (Operation& op : body.without_terminator()) at_.clone(op, values);
    return llvm::map_to_vector<2>(body.getTerminator()->getOperands(),
                                  [&](Value v) { return values.lookupOrDefault(v); });
  }

  Tuple select(Value condition, const Tuple& a, const Tuple& b) {
    Tuple chosen;
    for (auto [x, y] : llvm::zip(a, b)) chosen.push_back(at_.select(condition, x, y));
    return chosen;
  }

  Tuple shuffle(StringRef mode, const Tuple& tuple, Value lane) {
    return llvm::map_to_vector<2>(tuple, [&](Value v) { return at_.shuffle(mode, v, lane); });
  }

  /// For each item, what each of the digit's threads has for it.
  SmallVector<Tuples> exchange(const SharedStep& step, const Tuples& items) {
    const int64_t parts = step.digit.extent, groups = step.slots() / step.items / parts;
    Value group = at_.i32(0), writer;
    for (const PlacedDigit& digit : llvm::reverse(step.kept))
      group = at_.add(at_.mul(group, digit.extent), at_.digit_of(digit));
    for (const PlacedDigit& digit : tile_.digits())
      if (digit.place != step.digit.place && llvm::none_of(step.kept, [&](const PlacedDigit& kept) {
            return kept.place == digit.place;
          }))
        writer = at_.both(writer, at_.equal(at_.digit_of(digit), 0));
    // Parts are neighbours, for wide loads, unless lanes would then fight over banks.
    const bool side_by_side =
        llvm::none_of(step.kept, [](const PlacedDigit& d) { return d.place < 32 && d.extent > 4; });
    const int64_t part_stride = side_by_side ? 1 : groups;

    SmallVector<Value> starts;
    const Value scratch = at_.shared_address(op_.getScratch().getDefiningOp());
    for (auto [index, operand] : llvm::enumerate(identity_)) {
      const int bytes = bytes_of(operand.getType());
      starts.push_back(
          at_.add(at_.add(scratch, used_), at_.mul(group, (side_by_side ? parts : 1) * bytes)));
      used_ += round_up(step.slots() * bytes, 16);
      const Value own =
          at_.add(starts.back(), at_.mul(at_.digit_of(step.digit), part_stride * bytes));
      for (auto [item, tuple] : llvm::enumerate(items))
        store_elements(at_, "st.shared", {own, static_cast<int64_t>(item) * groups * parts * bytes},
                       to_memory(tuple[index]), {writer});
    }
    at_.sync_team();
    SmallVector<Tuples> all(items.size(), Tuples(parts));
    for (auto [start, operand] : llvm::zip(starts, identity_)) {
      const Value fill = to_memory(operand);
      const int bytes = bytes_of(operand.getType());
      const int64_t run = side_by_side ? std::gcd<int64_t>(parts, 16 / bytes) : 1;
      for (auto [item, tuples] : llvm::enumerate(all)) {
        for (int64_t part = 0; part < parts; part += run) {
          const Place place{
              start, (static_cast<int64_t>(item) * groups * parts + part * part_stride) * bytes};
          const Registers loaded =
              at_.unpack(load_words(at_, "ld.shared", place, fill, run), fill.getType(), run);
          for (int64_t i = 0; i < run; ++i)
            tuples[part + i].push_back(fill == operand ? loaded[i]
                                                       : at_.resize(loaded[i], operand.getType()));
        }
      }
    }
    return all;
  }

  Value to_memory(Value value) {
    return value.getType().isInteger(1) ? at_.resize(value, at_.getI8Type()) : value;
  }

  /// Scans blocks of the axis. `items` holds, line by line, the totals of this thread's blocks at
  /// `offsets`; `digits` are those not yet crossed. Gives for each item what comes before it, and
  /// with `inclusive`, the item too.
  Tuples scan_from(const Tuples& items, ArrayRef<int64_t> offsets, ArrayRef<PlacedDigit> digits,
                   bool inclusive) {
    const int64_t block =
        digits.empty() ? std::numeric_limits<int64_t>::max() : digits.front().step;
    Tuples local, totals;
    SmallVector<size_t> block_of;
    Point block_offsets;
    for (auto [index, item] : llvm::enumerate(items)) {
      const size_t position = index % offsets.size();
      if (position == 0 || offsets[position] / block != offsets[position - 1] / block) {
        totals.emplace_back();
        if (index < offsets.size()) block_offsets.push_back(offsets[position] / block * block);
      }
      const Tuple before = std::exchange(totals.back(), combine(totals.back(), item));
      local.push_back(inclusive ? totals.back() : before);
      block_of.push_back(totals.size() - 1);
    }
    if (digits.empty()) return local;

    const Tuples among_threads = digits.front().within_warp() ? scan_lanes(totals, digits.front())
                                                              : scan_warps(totals, digits.front());
    Tuples before = scan_from(totals, block_offsets, digits.drop_front(), false);
    for (auto [outer, inner] : llvm::zip(before, among_threads)) outer = combine(outer, inner);
    for (auto [tuple, owner] : llvm::zip(local, block_of)) tuple = combine(before[owner], tuple);
    return local;
  }

  /// This thread's place among the digit's, in the order of the scan.
  Value turn_in(const PlacedDigit& digit) {
    const Value position = at_.digit_of(digit);
    return reverse_ ? at_.sub(at_.i32(digit.extent - 1), position) : position;
  }

  /// These two give what the digit's earlier threads hold, and replace each total by all of theirs.
  Tuples scan_lanes(Tuples& totals, const PlacedDigit& digit) {
    const Value turn = turn_in(digit);
    const StringRef earlier = reverse_ ? "down" : "up";
    const Value last = at_.add(at_.lane(), at_.mul(at_.add(turn, 1 - digit.extent),
                                                   reverse_ ? digit.place : -digit.place));
    for (int64_t distance = 1; distance < digit.extent; distance *= 2)
      for (Tuple& total : totals)
        total = select(at_.below(turn, distance), total,
                       combine(shuffle(earlier, total, at_.i32(distance * digit.place)), total));
    Tuples before;
    for (Tuple& total : totals) {
      before.push_back(
          select(at_.equal(turn, 0), identity_, shuffle(earlier, total, at_.i32(digit.place))));
      total = shuffle("idx", total, last);
    }
    return before;
  }

  Tuples scan_warps(Tuples& totals, const PlacedDigit& digit) {
    const Value turn = turn_in(digit);
    Tuples before;
    for (auto [total, parts] : llvm::zip(totals, exchange(steps_[next_step_++], totals))) {
      if (reverse_) std::reverse(parts.begin(), parts.end());
      before.push_back(identity_);
      total.clear();
      for (auto [index, part] : llvm::enumerate(parts)) {
        if (index > 0) before.back() = select(at_.equal(turn, index), total, before.back());
        total = combine(total, part);
      }
    }
    return before;
  }

  static void erase_finished_within(Lowering& at, Operation* parent) {
    while (at.finished.back() != parent) {
      Operation* op = at.finished.pop_back_val();
      if (auto assume = dyn_cast<AssumeOp>(op)) assume.replaceAllUsesWith(assume.getValue());
      op->erase();
    }
  }

  Lowering& at_;
  Op op_;
  Distribution tile_;
  int axis_;
  Tuple identity_;
  SmallVector<SharedStep> steps_;
  size_t next_step_ = 0;
  int64_t used_ = 0;  // Bytes of scratch.
  bool reverse_ = false;
};

}  // namespace

void lower(Lowering& at, ReduceOp op) { Combiner(at, op).reduce(); }

void lower(Lowering& at, ScanOp op) { Combiner(at, op).scan(op.getReverse()); }

}  // namespace kiln::ir
