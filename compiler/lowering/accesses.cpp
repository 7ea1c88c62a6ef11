#include "compiler/lowering/addresses.h"

namespace kiln::ir {

namespace {

/// One load or store of a tile, in runs of neighbouring elements.
class Transfer {
 public:
  Transfer(Lowering& at, Operation* op, Value data, Caching caching)
      : at_(at),
        access_(*Access::of(op)),
        tile_(at.distribution_of(data)),
        first_(at.first_of(tile_)),
        stores_(isa<StoreOp>(op)) {
    if (stores_) {
      values_ = at.registers_of(data);
      if (!access_.per_thread) owner_ = at.is_owner(tile_);
    } else {
      padding_ = cast<LoadOp>(op).getPadding();
      if (!padding_) padding_ = at.zero(access_.element);
      values_.assign(tile_.register_count(), padding_);
    }
    if (access_.global) {
      policy_ = at.cache_policy(caching);
      if (!stores_ && access_.global.getConstant() && !at.launch.getDependent()) modifiers_ = ".nc";
      if (caching == Caching::streaming || caching == Caching::bypass_l1)
        modifiers_ += ".L1::no_allocate";
    }
  }

  Registers run() {
    if (access_.global) {
      move_global();
    } else {
      const SharedPlan plan =
          plan_shared_access(access_, tile_, Storage(access_.alloc), !stores_ || at_.target.tma);
      if (plan.kind == SharedPlan::Kind::vector) {
        Addresses addresses(at_, access_, first_);
        for_each_run(tile_, plan.axis, plan.run, [&](const Point& offset, ArrayRef<int64_t> run) {
          move(addresses, offset, run, wanted(addresses, offset));
        });
      } else {
        move_matrices(plan);
      }
    }
    return values_;
  }

 private:
  Value wanted(Addresses& addresses, ArrayRef<int64_t> offset) {
    return at_.both(at_.both(owner_, at_.in_tile(tile_, first_, offset)), addresses.inside(offset));
  }

  Registers values_of(ArrayRef<int64_t> run) const {
    return llvm::map_to_vector<8>(run, [&](int64_t reg) { return values_[reg]; });
  }

  void assign(ArrayRef<int64_t> run, ValueRange words) {
    for (auto [reg, value] : llvm::zip(run, at_.unpack(words, access_.element, std::ssize(run))))
      values_[reg] = value;
  }

  void move(Addresses& addresses, const Point& offset, ArrayRef<int64_t> run, Value predicate) {
    const std::string opcode = (stores_ ? "st" : "ld") + addresses.space() + modifiers_;
    const Place place = addresses.place(offset);
    if (stores_) return store_elements(at_, opcode, place, values_of(run), {predicate, policy_});
    assign(run, load_words(at_, opcode, place, padding_, std::ssize(run), {predicate, policy_}));
  }

  void move_global() {
    const int axis = access_.contiguous_axis();
    int64_t run =
        axis >= 0 && access_.is_regular_along(axis) ? tile_.run(axis, 16 / access_.bytes) : 1;
    const int64_t alignment = run > 1 ? access_.run_alignment(axis) : 16;
    // Reading around a run needs edges to keep it in the tensor, and nobody writing next to it.
    // Wider elements are cheaper to load one by one.
    const bool realign = alignment < 16 && access_.bytes < 4 && run * access_.bytes == 16 &&
                         modifiers_.starts_with(".nc") && !access_.global.getPart() &&
                         !access_.window.getEnd().empty();
    if (!realign) run = std::min(run, alignment / access_.bytes);
    const bool cut = realign || (run > 1 && access_.edge_multiple(axis) % run != 0);
    if (!cut || realign || access_.mask || !access_.indices.empty() ||
        tile_.register_count() < 4 * run)
      return move_runs(axis, run, cut, realign);

    // Finding the cut runs takes many instructions, which a tile that crosses no edge is spared.
    const SmallVector<Value> corner(access_.rank(), at_.i32(0));
    Addresses whole(at_, access_, corner);
    Point last(access_.shape);
    for (int64_t& coordinate : last) --coordinate;
    const Value interior = at_.both(whole.inside(Point(access_.rank(), 0)), whole.inside(last));
    const Registers before = values_, none = stores_ ? Registers() : packed_runs(axis, run);
    auto branch = at_.emit<scf::IfOp>(ValueRange(none).getTypes(), interior, true, true);
    for (Block* block : {branch.thenBlock(), branch.elseBlock()}) {
      const OpBuilder::InsertionGuard guard(at_);
      at_.setInsertionPointToStart(block);
      values_ = before;
      if (block == branch.elseBlock()) {
        move_runs(axis, run, true, false);
      } else {
        Addresses addresses(at_, access_, first_);
        for_each_run(tile_, axis, run, [&](const Point& offset, ArrayRef<int64_t> registers) {
          move(addresses, offset, registers, at_.both(owner_, at_.in_tile(tile_, first_, offset)));
        });
      }
      at_.emit<scf::YieldOp>(stores_ ? none : packed_runs(axis, run));
    }
    if (!stores_) assign_runs(axis, run, branch.getResults());
  }

  Registers packed_runs(int axis, int64_t run) {
    Registers words;
    for_each_run(tile_, axis, run, [&](const Point&, ArrayRef<int64_t> registers) {
      words.append(at_.pack(values_of(registers)));
    });
    return words;
  }

  void assign_runs(int axis, int64_t run, ValueRange words) {
    const size_t per_run = words.size() * run / tile_.register_count();
    for_each_run(tile_, axis, run, [&](const Point&, ArrayRef<int64_t> registers) {
      assign(registers, words.take_front(per_run));
      words = words.drop_front(per_run);
    });
  }

  void move_runs(int axis, int64_t run, bool cut, bool realign) {
    Addresses addresses(at_, access_, first_);
    SmallVector<std::function<void()>> shifts;
    SmallVector<Value> is_cut;
    Value none_cut;
    for_each_run(tile_, axis, run, [&](const Point& offset, ArrayRef<int64_t> registers) {
      Value whole = wanted(addresses, offset);
      if (!cut) return move(addresses, offset, registers, whole);
      if (realign) {
        whole = load_around(addresses, offset, registers, whole, shifts);
      } else {
        whole = at_.both(whole, addresses.inside_along(axis, offset, at_.i32(run - 1)));
        move(addresses, offset, registers, whole);
      }
      is_cut.push_back(at_.both(at_.negate(whole), reaches_inside(addresses, axis, offset, run)));
      none_cut = at_.both(none_cut, at_.negate(is_cut.back()));
    });
    for (const auto& shift : shifts) shift();
    if (cut) move_cut_runs(axis, run, is_cut, at_.negate(none_cut));
  }

  /// Whether some element of a run may be inside the edges.
  Value reaches_inside(Addresses& addresses, int axis, const Point& offset, int64_t run) {
    const int root_axis = access_.axes[axis];
    const Value begin = access_.window.getBegin()[root_axis],
                end = access_.window.getEnd()[root_axis];
    const Value last = at_.add(at_.add(at_.sub(access_.origin[root_axis], begin), first_[axis]),
                               offset[axis] + run - 1);
    return at_.both(at_.both(owner_, addresses.inside(offset, root_axis)),
                    at_.below(last, at_.add(at_.sub(end, begin), run - 1)));
  }

  /// Loads the two aligned chunks that an unaligned run lies across. Returns whether it did.
  Value load_around(Addresses& addresses, const Point& offset, ArrayRef<int64_t> run,
                    Value predicate, SmallVector<std::function<void()>>& shifts) {
    const int axis = access_.contiguous_axis();
    const Place place = addresses.place(offset);
    const Value shift = at_.bit_and(at_.resize(place.base, at_.getI32Type()), 15);
    const Value back = at_.mul(at_.div(shift, access_.bytes), -1);
    predicate = at_.both(
        predicate,
        at_.both(addresses.inside_along(axis, offset, back),
                 addresses.inside_along(axis, offset, at_.add(back, 2 * std::ssize(run) - 1))));
    const Value base = at_.bit_and(place.base, -16);
    const Value fill = at_.bitcast(at_.pack(Registers(run.size(), padding_)).front(),
                                   at_.getIntegerType(std::max(32, 8 * access_.bytes)));
    Registers words;
    for (int64_t chunk : {0, 16})
      words.append(load_words(at_, "ld.global.nc", {base, place.offset + chunk}, fill,
                              16 / bytes_of(fill.getType()), {predicate, policy_}));
    // Left until all loads are under way.
    shifts.push_back([this, words, shift, run = Point(run)]() mutable {
      const int word_bytes = bytes_of(words.front().getType());
      for (int bytes = 8; bytes >= word_bytes; bytes /= 2) {
        const Value stays = at_.equal(at_.bit_and(shift, bytes), 0);
        const size_t distance = bytes / word_bytes;
        for (size_t i = 0; i + distance < words.size(); ++i)
          words[i] = at_.select(stays, words[i], words[i + distance]);
      }
      for (size_t i = 0; access_.bytes < 4 && i < 4; ++i)
        words[i] = at_.ptx("shf.r.wrap.b32 $0, $1, $2, $3;", at_.getI32Type(),
                           {words[i], words[i + 1], at_.mul(shift, 8)}, {.pure = true})
                       .front();
      assign(run, ArrayRef(words).take_front(16 / word_bytes));
    });
    return predicate;
  }

  /// Runs that an edge cuts go element by element, in a branch that few warps take.
  void move_cut_runs(int axis, int64_t run, ArrayRef<Value> is_cut, Value any_cut) {
    auto move_one = [&](Point offset, ArrayRef<int64_t> registers) {
      // Hidden from LLVM, which would hoist every element's coordinate and keep it in a register.
      SmallVector<Value> first = first_;
      first[axis] = at_.ptx("mov.b32 $0, $1;", at_.getI32Type(), first[axis]).front();
      Addresses addresses(at_, access_, first);
      for (int64_t reg : registers) {
        move(addresses, offset, reg, wanted(addresses, offset));
        ++offset[axis];
      }
    };
    auto move_all = [&] {
      const Value* next = is_cut.begin();
      for_each_run(tile_, axis, run, [&](const Point& offset, ArrayRef<int64_t> registers) {
        if (stores_) return at_.when(*next++, [&] { move_one(offset, registers); });
        assign(registers, at_.when(*next++, at_.pack(values_of(registers)), [&] {
          move_one(offset, registers);
          return at_.pack(values_of(registers));
        }));
      });
    };
    if (stores_) return at_.when(any_cut, move_all);
    assign_runs(axis, run, at_.when(any_cut, packed_runs(axis, run), [&] {
      move_all();
      return packed_runs(axis, run);
    }));
  }

  /// ldmatrix and stmatrix. Lane 8q + r names row r of the matrix that goes with register q.
  void move_matrices(const SharedPlan& plan) {
    const bool transposed = plan.kind == SharedPlan::Kind::transposed_matrix;
    SmallVector<std::pair<Point, Point>> runs;
    for_each_run(tile_, plan.axis, plan.run, [&](const Point& offset, ArrayRef<int64_t> registers) {
      runs.emplace_back(offset, registers);
    });
    // Tensor cores take an operand's registers in a row, paired along axis 0. In another order,
    // each one that is loaded would have to be moved.
    const auto is_first_row = [&](const auto& run) { return run.first[0] == runs[0].first[0]; };
    const size_t width = llvm::count_if(runs, is_first_row);
    if (!stores_ && runs.size() % (2 * width) == 0) {
      const auto by_rows = runs;
      for (size_t i = 0; i < runs.size(); ++i)
        runs[i] = by_rows[i - i % (2 * width) + i % 2 * width + i / 2 % width];
    }
    auto distance = [&](size_t from, size_t to) {
      Point delta = runs[to].first;
      for (auto [d, start] : llvm::zip(delta, runs[from].first)) d -= start;
      return delta;
    };
    std::map<SmallVector<Point>, Addresses> by_pattern;
    for (size_t next = 0, count = 0; next < runs.size(); next += count) {
      const size_t left = runs.size() - next;
      count = left >= 4 && distance(next, next + 1) == distance(next + 2, next + 3)
                  ? 4
                  : std::min<size_t>(left, 2);
      SmallVector<Point> pattern;
      for (size_t bit = 1; bit < count; bit *= 2) pattern.push_back(distance(next, next + bit));
      if (!by_pattern.contains(pattern))
        by_pattern.try_emplace(pattern, at_, access_, row_of_lane(plan, pattern));
      const Place place = by_pattern.at(pattern).place(runs[next].first);

      const std::string form =
          fmt::format("sync.aligned.m8n8.x{}{}.shared.b16", count, transposed ? ".trans" : "");
      const auto group = ArrayRef(runs).slice(next, count);
      if (stores_) {
        Registers operands{place.base};
        for (const auto& run : group)
          operands.push_back(
              at_.bitcast(at_.pack(values_of(run.second)).front(), at_.getI32Type()));
        at_.ptx(
            fmt::format("stmatrix.{} [$0 + {}], {};", form, place.offset, operand_list(1, count)),
            {}, operands, {owning_warp()});
        continue;
      }
      const Registers words = at_.ptx(fmt::format("ldmatrix.{} {}, [${} + {}];", form,
                                                  operand_list(0, count), count, place.offset),
                                      SmallVector<Type>(count, at_.getI32Type()), place.base);
      for (auto [run, word] : llvm::zip(group, words)) assign(run.second, word);
    }
  }

  /// Where this lane's row starts. `pattern` has the offset that each bit of q adds.
  SmallVector<Value> row_of_lane(const SharedPlan& plan, ArrayRef<Point> pattern) {
    const Value row = at_.bit_and(at_.lane(), 7), warp_start = at_.bit_and(at_.thread(), -32);
    const bool transposed = plan.kind == SharedPlan::Kind::transposed_matrix;
    SmallVector<Value> start =
        at_.first_of(tile_, transposed ? warp_start : at_.add(warp_start, at_.mul(row, 4)));
    if (transposed) start[plan.axis] = at_.add(start[plan.axis], row);
    for (auto [bit, delta] : llvm::enumerate(pattern))
      for (auto [coordinate, step] : llvm::zip(start, delta))
        coordinate =
            at_.add(coordinate, at_.mul(at_.bit_and(at_.div(at_.lane(), 8 << bit), 1), step));
    return start;
  }

  Value owning_warp() {
    Value owner;
    for (const PlacedDigit& digit : tile_.digits_on(Digit::nowhere))
      if (digit.place >= 32) owner = at_.both(owner, at_.equal(at_.digit_of(digit), 0));
    return owner;
  }

  Lowering& at_;
  Access access_;
  Distribution tile_;
  SmallVector<Value> first_;
  bool stores_;
  Registers values_;
  Value padding_, owner_, policy_;
  std::string modifiers_;
};

}  // namespace

void lower(Lowering& at, LoadOp op) {
  at.set(op, Transfer(at, op, op.getResult(), op.getCaching()).run());
}

void lower(Lowering& at, StoreOp op) { Transfer(at, op, op.getValue(), op.getCaching()).run(); }

void lower(Lowering& at, AddressOp op) {
  const Access access(op.getWindow());
  const SmallVector<Value> first(access.rank(), at.i32(0));
  const Place place = Addresses(at, access, first).place(Point(access.rank(), 0));
  at.set(op, {at.add(place.base, place.offset)});
}

}  // namespace kiln::ir
