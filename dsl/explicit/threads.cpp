#include "dsl/threads.h"

#include "compiler/ir/math.h"
#include "dsl/core/debug.h"
#include "dsl/core/host.h"
#include "dsl/core/math.h"
#include "dsl/core/shape.h"
#include "dsl/trace/thread_view.h"
#include "llvm/Support/Regex.h"

namespace kiln {

using namespace detail;

namespace {

/// The block's thread or warp index, counted within this copy of the role.
Value index_in_role(ir::Id id, int per_warp, Location where) {
  Trace& trace = Trace::in_launch(where, "a thread's index");
  const int warps = current_role().warps;
  trace.launch->has_thread_values = true;
  const Value index = trace.wrap(trace.emit<ir::IdOp>(trace.type_of(i32), id), u32);
  ir::RoleOp role = trace.scopes.role();
  return cast(role ? (index - role.getFirstWarp() * per_warp) % (warps * per_warp) : index, i32);
}

Value one(const std::string& text, DType result, const Values& operands, Location where) {
  return inline_ptx(text, {result}, operands, {}, where)[0];
}

Value shuffle_by(const char* mode, const Operand& x, const Value& lane) {
  Trace::in_launch(x.where, "a shuffle");
  if (x.rank() > 0) reject("a shuffle moves a scalar, not {}", to_string(x));
  const DType type = x.dtype(), bits = unsigned_of_size(size_of(type));
  const auto move = [&](const Value& word) {
    return one(fmt::format("shfl.sync.{}.b32 $0, $1, $2, {}, -1;", mode,
                           mode == std::string_view("up") ? 0 : 31),
               u32, {cast(word, u32), cast(as_index(lane, "a lane"), i32)}, x.where);
  };
  if (type == boolean) return move(x) != 0;
  const Value whole = bitcast(x, bits), low = cast(move(whole), bits);
  return bitcast(bits == u64 ? low | cast(move(whole >> 32), u64) << 32 : low, type);
}

Value vote(const char* mode, DType result, const Operand& condition) {
  Trace::in_launch(condition.where, "a vote");
  return one(fmt::format("vote.sync.{} $0, $1, -1;", mode), result,
             {as_condition(condition, "a vote")}, condition.where);
}

void named_barrier(const char* action, int id, int threads, Location where) {
  if (id < 1 || id > 7) refuse_at(where, "named barriers are 1 to 7, not {}", id);
  if (threads < 32 || threads > 1024 || threads % 32 != 0)
    refuse_at(where, "a barrier is for whole warps, not {} threads", threads);
  inline_ptx(fmt::format("bar.{} {}, {};", action, id, threads), {}, {}, {}, where);
}

std::string matrix_form(const Tensor& row, size_t count, bool transposed, Location where) {
  if (!row.state().is_shared() || (count != 1 && count != 2 && count != 4))
    refuse_at(where, "ldmatrix and stmatrix move 1, 2 or 4 matrices of a shared tensor");
  return fmt::format("sync.aligned.m8n8.x{}{}.shared.b16", count, transposed ? ".trans" : "");
}

std::string operand_list(size_t first, size_t count) {
  return fmt::format("{{${}}}", fmt::join(llvm::seq(first, first + count), ", $"));
}

/// LLVM gives `$` other meanings, and stops the process at an operand that does not exist.
std::string escaped(std::string_view text, size_t operands) {
  std::string result;
  for (llvm::StringRef rest = text; !rest.empty();) {
    const char next = rest.front();
    rest = rest.drop_front();
    if (next == '\0') reject("inline_ptx: the text holds a zero byte");
    result += next;
    if (next != '$') continue;
    const llvm::StringRef digits = rest.take_while(llvm::isDigit);
    size_t number = 0;
    if (digits.empty())
      result += '$';
    else if (digits.getAsInteger(10, number) || number >= operands)
      reject("inline_ptx: there is no ${}; the results and operands come to {}", digits.str(),
             operands);
  }
  return result;
}

/// The passes may add warps to a block and move its loads, unless its PTX has one of these words.
ir::PtxEffect effect_of(llvm::StringRef text) {
  static const llvm::Regex of_block(
      "bar(rier)?\\.(sync|arrive|red|cta|cluster)|mbarrier|membar|fence|\\.(acquire|acq_rel|"
      "volatile)|"
      "griddepcontrol|setmaxnreg|wgmma|tcgen05|%ntid|(^|[^[:alnum:]_.%])(exit|ret)[ ;]");
  static const llvm::Regex of_place("%(tid|warpid|n?ctaid|n?clusterid|cluster_)");
  return text.contains("shared::cluster") ? ir::PtxEffect::cluster
         : of_block.match(text)           ? ir::PtxEffect::block
         : of_place.match(text)           ? ir::PtxEffect::index
                                          : ir::PtxEffect::thread;
}

}  // namespace

Value thread(Location where) {
  const Value index = index_in_role(ir::Id::thread, 32, where);
  tracing().launch->thread_indices.insert(tracing().peek(index));
  return index;
}

Value warp(Location where) { return index_in_role(ir::Id::warp, 1, where); }
Value lane(Location where) { return thread(where) & 31; }

Value elect(Location where) {
  return Trace::at(where).options.target->tma ? one("elect.sync _|$0, -1;", boolean, {}, where)
                                              : lane() == 0;
}

Value per_thread(const Operand& scalar) {
  Trace& trace = Trace::in_launch(scalar.where, "per_thread");
  if (scalar.rank() > 0) reject("per_thread needs a scalar, not {}", to_string(scalar));
  const mlir::Value value = trace.get(scalar);
  return trace.wrap(trace.emit<arith::SelectOp>(trace.get(thread() == 0), value, value),
                    scalar.dtype());
}

Value shuffle(const Operand& x, const Operand& from_lane) {
  return shuffle_by("idx", x, from_lane);
}
Value shuffle_xor(const Operand& x, const Operand& mask) { return shuffle_by("bfly", x, mask); }
Value shuffle_up(const Operand& x, const Operand& distance) {
  return shuffle_by("up", x, distance);
}
Value shuffle_down(const Operand& x, const Operand& distance) {
  return shuffle_by("down", x, distance);
}
Value vote_any(const Operand& condition) { return vote("any.pred", boolean, condition); }
Value vote_all(const Operand& condition) { return vote("all.pred", boolean, condition); }
Value ballot(const Operand& condition) { return vote("ballot.b32", u32, condition); }

void sync_warp(Location where) { inline_ptx("bar.warp.sync -1;", {}, {}, {}, where); }
void barrier_sync(int id, int threads, Location where) {
  named_barrier("sync", id, threads, where);
}
void barrier_arrive(int id, int threads, Location where) {
  named_barrier("arrive", id, threads, where);
}

void fence(Scope scope, Location where) {
  if (scope == Scope::cluster && Trace::at(where).options.target->max_cluster == 1)
    scope = Scope::block;
  inline_ptx(
      fmt::format("fence.acq_rel.{};", ir::stringifyReach(static_cast<ir::Reach>(scope)).str()), {},
      {}, {}, where);
}

void fence_async_proxy(Location where) {
  Trace::in_launch(where, "a fence").emit<ir::FenceOp>(false);
}

Value address_of(const Tensor& tensor, Location where) {
  Trace& trace = Trace::in_launch(where, "address_of");
  if (tensor.state().is_indexed()) reject("address_of needs scalar indices");
  if (tensor.state().by_address) {
    const auto [base, offset] = ThreadView(tensor(0), "address_of").address(0);
    return base + offset;
  }
  const Selection first =
      select(elements(tensor, Values(tensor.rank(), 0)), "address_of", {}, false);
  const DType type = tensor.state().is_global() ? u64 : u32;
  return trace.wrap(trace.emit<ir::AddressOp>(trace.type_of(type), first.window), type);
}

void cp_async(const Tensor& global, const Tensor& shared, int bytes, Location where) {
  Trace::in_launch(where, "cp_async");
  const int size = size_of(global.dtype());
  if (!global.state().is_global() || !shared.state().is_shared() || global.state().is_indexed() ||
      !llvm::is_contained({4, 8, 16}, bytes) || bytes < size)
    reject("cp_async copies 4, 8 or 16 bytes from global to shared memory");
  const Tensor first = elements(global, Values(global.rank(), 0));
  // The bytes run along the axis of stride 1, and stop at its end.
  Value count = bytes;
  for (const Axis& axis : resolve(first.state(), {}).axes)
    if (constant_of(axis.stride) == 1) count = minimum(axis.end - axis.origin, bytes / size) * size;
  inline_ptx(
      fmt::format("cp.async.{}.shared.global [$0], [$1], {}, $2;", bytes == 16 ? "cg" : "ca",
                  bytes),
      {}, {address_of(shared), address_of(first), cast(kiln::where(valid(first), count, 0), u32)});
}

void cp_async_commit(Location where) { inline_ptx("cp.async.commit_group;", {}, {}, {}, where); }

void cp_async_wait(int pending, Location where) {
  if (pending < 0) refuse_at(where, "cp_async_wait: the count cannot be negative");
  inline_ptx(fmt::format("cp.async.wait_group {};", pending), {}, {}, {}, where);
}

Values ldmatrix(const Tensor& row, int count, bool transposed, Location where) {
  const std::string form = matrix_form(row, count, transposed, where);
  return inline_ptx(fmt::format("ldmatrix.{} {}, [${}];", form, operand_list(0, count), count),
                    std::vector(count, u32), {address_of(row, where)}, {}, where);
}

void stmatrix(const Tensor& row, const Values& registers, bool transposed, Location where) {
  const std::string form = matrix_form(row, registers.size(), transposed, where);
  Values operands{address_of(row, where)};
  require_feature(&Target::tma, "stmatrix");
  for (const Value& word : registers) operands.push_back(converted_safely(word, u32, "stmatrix"));
  inline_ptx(fmt::format("stmatrix.{} [$0], {};", form, operand_list(1, registers.size())), {},
             operands);
}

Values inline_ptx(std::string_view text, const std::vector<DType>& results, const Values& operands,
                  PtxOptions options, Location where) {
  Trace& trace = Trace::in_launch(where, "inline PTX");
  const std::string code = "{ " + escaped(text, results.size() + operands.size()) + "\n}";
  const Shape shape = common_shape(operands, "inline_ptx");
  const bool pure = options.pure && !results.empty() && !operands.empty();
  if (!shape.empty() && !pure) reject("inline_ptx takes tiles only if it is pure and has results");
  trace.launch->has_thread_values |= !pure && !results.empty();
  const auto types =
      llvm::map_to_vector(results, [&](DType type) { return trace.type_of(type, shape); });
  const auto inputs = llvm::map_to_vector(
      operands, [&](const Value& v) { return trace.get(broadcast_to(cast(v, v.dtype()), shape)); });
  mlir::Operation* op = pure ? trace.emit<ir::MapOp>(types, code, inputs).getOperation()
                             : trace.emit<ir::PtxOp>(types, code, inputs, false, effect_of(text));
  if (pure && effect_of(text) != ir::PtxEffect::thread)
    op->setAttr(ir::reads_place_attribute, trace.builder.getUnitAttr());
  Values values;
  for (auto [result, type] : llvm::zip(op->getResults(), results))
    values.push_back(trace.wrap(result, type));
  return values;
}

}  // namespace kiln
