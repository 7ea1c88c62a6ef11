#include "dsl/trace/thread_view.h"

#include <numeric>

#include "dsl/core/math.h"
#include "dsl/threads.h"
#include "dsl/trace/integer.h"

namespace kiln::detail {

namespace {

/// Each element is traced, so this keeps a view that was never partitioned from taking minutes.
constexpr int64_t max_thread_elements = 4096;

std::string register_list(size_t first, size_t count) {
  const std::string list = fmt::format("${}", fmt::join(llvm::seq(first, first + count), ", $"));
  return count == 1 ? list : "{" + list + "}";
}

/// Adds `predicate` to an instruction's operands, and gives the prefix that tests it.
std::string guard(const Value& predicate, Values& operands, size_t results = 0) {
  if (constant_of(predicate) == 1) return "";
  operands.push_back(predicate);
  return fmt::format("@${} ", results + operands.size() - 1);
}

Value both(const Value& a, const Value& b) {
  return constant_of(a) == 1 ? b : constant_of(b) == 1 ? a : a && b;
}

/// The address of the memory that the offsets count from. Taking it also tells the passes that the
/// tensor is reached by address.
Value base_address(TensorState view) {
  Trace& trace = tracing();
  llvm::erase_if(view.axes, [](const Axis& axis) { return axis.order == Axis::not_memory; });
  if (view.is_shared()) {
    auto alloc = trace.peek(view.allocation).getDefiningOp<ir::AllocOp>();
    view.dtype = unsigned_of_size(ir::bytes_of(alloc.getType().getElement()));
    view.axes.clear();
    for (auto [order, extent] : llvm::enumerate(alloc.getShape()))
      view.axes.push_back(Axis::whole(extent, {}, static_cast<int>(order)));
  }
  for (Axis& axis : view.axes) axis.origin = axis.own = 0;
  view.layout = Layout::of({});
  view.by_address = view.overhangs = false;
  return address_of(make_view(view));
}

}  // namespace

ThreadView::ThreadView(const Tensor& tensor, std::string_view what)
    : tensor_(tensor), state_(tensor_.state()), bytes_(size_of(state_.dtype)) {
  if (state_.memory > Memory::registers || state_.is_indexed())
    reject("{} cannot take the elements of {} one by one", what, describe(tensor));
  for (const int64_t extent : tile_shape(tensor, what)) count_ *= extent;
  if (count_ > max_thread_elements)
    reject("{}: {} has {} elements for each thread, past the limit of {}; partition it first", what,
           describe(tensor), count_, max_thread_elements);
  if (count_ > 0) offsets_ = offsets_of(state_);
  if (!offsets_) return;
  const auto part = [&](bool constant) {
    return coalesce(offsets_->layout.map([&](const Layout::Leaf& leaf) {
      return Layout(leaf.extent, leaf.stride.is_constant() == constant ? leaf.stride : Int(0));
    }));
  };
  constant_part_ = part(true);
  run_time_part_ = part(false);
}

bool ThreadView::is_run(const Run& run) const {
  if (!offsets_) return false;
  const Int variable = run_time_part_(run[0]);
  const int64_t first = constant_part_(run[0]), length = std::ssize(run);
  for (auto [step, element] : llvm::enumerate(run))
    if (constant_part_(element) != first + step ||
        !is_known_equal(run_time_part_(element), variable))
      return false;
  if (state_.swizzle.bits() > 0 && (int64_t{1} << state_.swizzle.base()) % length != 0)
    return false;
  if (state_.aligned) return first % length == 0;
  const int64_t alignment =
      state_.is_global() ? ir::known_multiple(tracing().peek(state_.address)) : 16;
  return alignment % (length * bytes_) == 0 &&
         llvm::all_of(std::array<Int, 4>{offsets_->start, offsets_->periods, variable,
                                         offsets_->constant + first},
                      [&](const Int& term) { return term.divisor() % length == 0; });
}

std::vector<ThreadView::Run> ThreadView::runs(int max_bytes) const {
  const Layout neighbours = right_inverse(constant_part_);
  for (int64_t length = std::gcd<int64_t>(max_bytes / bytes_, neighbours.size()); length > 1;
       length /= 2) {
    std::vector<Run> found;
    try {
      const Layout within = composition(neighbours, length), starts = complement(within, count_);
      for (int64_t start = 0; start < starts.size(); ++start) {
        Run& run = found.emplace_back();
        for (int64_t step = 0; step < length; ++step) run.push_back(starts(start) + within(step));
      }
    } catch (const LayoutError&) {
      continue;
    }
    if (std::ssize(found) * length == count_ &&
        llvm::all_of(found, [&](const Run& run) { return is_run(run); }))
      return found;
  }
  std::vector<Run> singles;
  for (int64_t element = 0; element < count_; ++element) singles.push_back({element});
  return singles;
}

ThreadView::Address ThreadView::address(int64_t element) const {
  if (!offsets_) return {address_of(tensor_(element))};
  if (!base_) base_.emplace(base_address(state_));
  const int64_t constant = offsets_->constant + constant_part_(element);
  const Int variable = run_time_part_(element);
  if (state_.is_global()) {
    const auto moved = [&](const Value& from, const Int& by) {
      return by.is(0) ? from : from + cast(cast(by, i64) * bytes_, u64);
    };
    // An instruction has 24 bits for its offset.
    const int64_t near = constant % (1 << 19);
    return {moved(moved(*base_, offsets_->start), variable + (constant - near)), near * bytes_};
  }
  // Elements that are whole periods of the swizzle apart share a register.
  const int64_t within = constant % state_.swizzle.period();
  const Int offset = state_.swizzle(offsets_->start + variable + within);
  return {*base_ + cast(offset * bytes_, u32) + cast(offsets_->periods * bytes_, u32),
          (constant - within) * bytes_};
}

Value ThreadView::inside(int64_t element) const {
  if (!has_edges()) return true;
  TensorState one = state_;
  one.offsets.reset();
  one.partition.reset();
  const Resolved view = resolve(sliced(one, element), {});
  Value all = view.mask;
  for (const Axis& axis : view.axes) {
    const Value place = axis.origin - axis.begin, length = axis.end - axis.begin;
    const DType type = unsigned_of_size(std::max(size_of(place.dtype()), size_of(length.dtype())));
    all = both(all, cast(place, type) < cast(length, type));
  }
  return all;
}

ThreadView::Cut ThreadView::cut_of(const Run& run, Value* remaining) const {
  if (!has_edges() || run.size() == 1) return Cut::nowhere;
  const int64_t length = std::ssize(run);
  const std::vector<Int> first = state_.layout.position(run[0]);
  int along = -1;
  for (int64_t step = 1; step < length; ++step) {
    for (auto [axis, position] : llvm::enumerate(state_.layout.position(run[step]))) {
      if (is_known_equal(position, first[axis])) continue;
      if (along < 0) along = static_cast<int>(axis);
      if (std::cmp_not_equal(along, axis) || !is_known_equal(position, first[axis] + step))
        return Cut::anywhere;
    }
  }
  if (along < 0 || state_.axes[along].inner) return Cut::anywhere;
  const Axis& axis = state_.axes[along];
  const Int start = Int(axis.origin) + Int(axis.own) + first[along];
  if (start.divisor() % length != 0 || Int(axis.begin).divisor() % length != 0)
    return Cut::anywhere;
  if (remaining) *remaining = axis.end - start;
  return Int(axis.end).divisor() % length == 0 ? Cut::nowhere : Cut::at_end;
}

Value ThreadView::wanted(int64_t element, const ThreadAccess& access) const {
  return both(access.mask.empty() ? true : access.mask[element],
              access.check_bounds ? inside(element) : true);
}

bool ThreadView::is_all_or_nothing(const Run& run, const ThreadAccess& access) const {
  const auto same_mask = [&](int64_t i) { return is_same(access.mask[i], access.mask[run[0]]); };
  return (access.mask.empty() || llvm::all_of(run, same_mask)) &&
         (!access.check_bounds || cut_of(run) == Cut::nowhere);
}

std::string ThreadView::opcode(const char* operation, int64_t count, Cache cache) const {
  constexpr const char* hints[] = {"", ".L1::evict_first", ".L1::evict_last", ".L1::no_allocate"};
  const int64_t total = count * bytes_, unit = std::min<int64_t>(total, std::max(bytes_, 4));
  return fmt::format("{}.{}{}{}.{}{}", operation,
                     state_.is_global()      ? "global"
                     : state_.peer.defined() ? "shared::cluster"
                                             : "shared",
                     state_.is_global() ? hints[static_cast<int>(cache)] : "",
                     total > unit ? fmt::format(".v{}", total / unit) : "", unit < 4 ? 'u' : 'b',
                     8 * unit);
}

Values ThreadView::load_run(const Run& run, const Value& predicate, Cache cache) const {
  const DType type = word_type(state_.dtype);
  const size_t words = ir::ceil_div(std::ssize(run), per_word(state_.dtype));
  const Address from = address(run[0]);
  Values operands{from.base};
  const std::string prefix = guard(predicate, operands, words);
  std::string text;
  for (size_t word = 0; word < words && !prefix.empty(); ++word)
    text += fmt::format("mov.b{} ${}, 0; ", 8 * size_of(type), word);
  text += fmt::format("{}{} {}, [${} + {}];", prefix, opcode("ld", std::ssize(run), cache),
                      register_list(0, words), words, from.offset);
  return inline_ptx(text, std::vector(words, type), operands);
}

void ThreadView::store_run(const Run& run, Values words, const Value& predicate,
                           Cache cache) const {
  const size_t count = words.size();
  const Address to = address(run[0]);
  words.push_back(to.base);
  const std::string prefix = guard(predicate, words);
  inline_ptx(fmt::format("{}{} [${} + {}], {};", prefix, opcode("st", std::ssize(run), cache),
                         count, to.offset, register_list(0, count)),
             {}, words);
}

/// A run that is only partly wanted goes element by element, in a branch that few threads take.
Values ThreadView::load_cut_run(const Run& run, const ThreadAccess& access) const {
  Values each;
  Value whole = true;
  for (const int64_t element : run) whole = both(whole, each.emplace_back(wanted(element, access)));
  std::vector<Var> words;
  for (const Value& word : load_run(run, whole, access.cache)) words.emplace_back(word);
  for (auto _ : when(!whole)) {
    Elements parts;
    for (auto [element, predicate] : llvm::zip(run, each))
      parts.push_back(unpacked(load_run({element}, predicate, access.cache), state_.dtype, 1)[0]);
    for (auto [word, value] : llvm::zip(words, packed(parts, state_.dtype))) word = value;
  }
  return {words.begin(), words.end()};
}

llvm::SmallVector<int64_t> ThreadView::register_offsets() const {
  if (!offsets_ || !offsets_->first().is_constant() || run_time_part_.stride() != IntTuple(0))
    reject("registers cannot be indexed by a run-time value; use a C++ loop, or `where`");
  return llvm::map_to_vector(llvm::seq(count_), [&](int64_t element) {
    return state_.swizzle(offsets_->first() + constant_part_(element)).value();
  });
}

Elements ThreadView::read(const ThreadAccess& access) const {
  if (state_.registers) return state_.registers->read(register_offsets(), state_.dtype);
  Elements elements(count_);
  for (const Run& run : runs(access.max_bytes)) {
    const Values words = is_all_or_nothing(run, access)
                             ? load_run(run, wanted(run[0], access), access.cache)
                             : load_cut_run(run, access);
    for (auto [number, element] : llvm::zip(run, unpacked(words, state_.dtype, std::ssize(run))))
      elements[number] = element;
  }
  return elements;
}

void ThreadView::write(llvm::ArrayRef<Element> elements, const ThreadAccess& access) const {
  const DType type = state_.dtype;
  if (state_.registers) {
    Elements kept = access.mask.empty() ? Elements(elements) : read();
    for (auto [old, element, mask] : llvm::zip(kept, elements, access.mask))
      old = {where(mask, scalar_of(element, type), scalar_of(old, type))};
    return state_.registers->write(register_offsets(), kept, type);
  }
  if (state_.is_global()) tracing().call.note_written(state_.resource);
  for (const Run& run : runs(access.max_bytes)) {
    const Values words =
        packed(llvm::map_to_vector(run, [&](int64_t number) { return elements[number]; }), type);
    if (is_all_or_nothing(run, access)) {
      store_run(run, words, wanted(run[0], access), access.cache);
      continue;
    }
    Values each;
    Value whole = true;
    for (const int64_t number : run) whole = both(whole, each.emplace_back(wanted(number, access)));
    store_run(run, words, whole, access.cache);
    for (auto _ : when(!whole))
      for (auto [number, predicate] : llvm::zip(run, each))
        store_run({number}, packed(elements[number], type), predicate, access.cache);
  }
}

bool ThreadView::start_copy(const ThreadView& to, const ThreadAccess& access, bool fills) const {
  const std::vector<Run> all = runs(access.max_bytes);
  const ThreadAccess masked{.mask = access.mask, .check_bounds = false};
  if (!llvm::all_of(all, [&](const Run& run) {
        return std::ssize(run) * bytes_ >= 4 && to.is_run(run) && is_all_or_nothing(run, masked) &&
               (!access.check_bounds ||
                (cut_of(run) != Cut::anywhere && to.cut_of(run) == Cut::nowhere));
      }))
    return false;
  for (const Run& run : all) {
    const int64_t bytes = std::ssize(run) * bytes_;
    const Address source = address(run[0]), destination = to.address(run[0]);
    const Value mask = wanted(run[0], masked),
                exists = wanted(run[0], {.check_bounds = access.check_bounds});
    const Value reads = fills ? both(mask, exists) : exists;
    Values operands{destination.base, source.base};
    if (Value remaining; access.check_bounds && cut_of(run, &remaining) == Cut::at_end)
      operands.push_back(cast(where(reads, minimum(remaining, run.size()) * bytes_, 0), u32));
    else if (constant_of(reads) != 1)
      operands.push_back(!reads);
    const char* limit = operands.size() > 2 ? ", $2" : "";
    const std::string prefix =
        guard(both(fills ? true : mask, to.wanted(run[0], {.check_bounds = access.check_bounds})),
              operands);
    inline_ptx(fmt::format("{}cp.async.{}.shared.global [$0 + {}], [$1 + {}], {}{};", prefix,
                           bytes == 16 && access.cache == Cache::bypass_l1 ? "cg" : "ca",
                           destination.offset, source.offset, bytes, limit),
               {}, operands);
  }
  return true;
}

}  // namespace kiln::detail
