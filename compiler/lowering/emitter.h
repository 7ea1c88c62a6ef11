#pragma once

#include "compiler/ir/facts.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

namespace kiln::ir {

using Registers = SmallVector<Value, 8>;

/// Builds the scalar code of one thread. Its arithmetic folds, so callers need no special cases.
class Emitter : public OpBuilder {
 public:
  explicit Emitter(Operation* before) : OpBuilder(before), where(before->getLoc()) {}

  template <class Op, class... Arguments>
  Value make(Arguments&&... arguments) {
    return createOrFold<Op>(where, std::forward<Arguments>(arguments)...);
  }

  Value constant(Type type, int64_t value);
  Value i32(int64_t value) { return constant(getI32Type(), value); }
  Value zero(Type type);
  /// Sign-extends or truncates.
  Value resize(Value integer, Type type);
  Value wide(Value integer) { return resize(integer, getI64Type()); }
  Value bitcast(Value value, Type type);

  /// In the wider of the two types.
  Value add(Value a, Value b);
  Value sub(Value a, Value b);
  Value add(Value a, int64_t b) { return add(a, constant(a.getType(), b)); }
  Value mul(Value a, int64_t b) { return make<arith::MulIOp>(a, constant(a.getType(), b)); }
  /// These four take their operands as unsigned.
  Value div(Value a, int64_t b) { return make<arith::DivUIOp>(a, constant(a.getType(), b)); }
  Value rem(Value a, int64_t b) { return make<arith::RemUIOp>(a, constant(a.getType(), b)); }
  Value below(Value a, Value b);
  Value below(Value a, int64_t b) { return below(a, constant(a.getType(), b)); }
  Value equal(Value a, int64_t b);
  Value bit_and(Value a, int64_t b) { return make<arith::AndIOp>(a, constant(a.getType(), b)); }

  /// A null condition stands for true.
  Value both(Value a, Value b);
  Value negate(Value condition);
  Value select(Value condition, Value a, Value b);
  void when(Value condition, function_ref<void()> body);
  /// What `body` gives if `condition` holds, and else `otherwise`.
  Registers when(Value condition, ValueRange otherwise, function_ref<Registers()> body);

  struct PtxOptions {
    Value predicate;  ///< Guards the text, which is then one instruction.
    ValueRange tied;  ///< The results' values beforehand.
    bool pure = false;
  };
  /// `$0`, `$1`, ... in `text` name the results, then the operands.
  Registers ptx(const std::string& text, TypeRange results, ValueRange operands,
                const PtxOptions& options);
  Registers ptx(const std::string& text, TypeRange results = {}, ValueRange operands = {}) {
    return ptx(text, results, operands, {});
  }
  /// Calls a function that is declared in the module if it is not yet.
  Value call(StringRef name, Type result, ValueRange operands);
  /// `mode` is "bfly", "up", "down" or "idx". Any scalar type.
  Value shuffle(StringRef mode, Value value, Value lane);

  // These are NVVM's operations; see nvvm.cpp.
  /// Any but `warp`.
  Value special_register(Id id);
  Value shuffle_word(StringRef mode, Value word, Value lane);
  /// What `combiner` makes of all lanes' words; null if no instruction does that.
  Value reduce_in_warp(Operation* combiner, Value word);
  /// True in one lane of the warp.
  Value elect();
  void sync_warp();
  void sync_block();
  void sync_threads(Value barrier, int threads);
  void arrive_in_cluster(bool relaxed);
  void wait_for_cluster();
  void fence_barrier_setup();
  void fence_async_proxy(bool global);
  void control_grids(bool waits);
  void change_registers(int from, int to);
  void commit_group(Queue queue);
  void wait_group(Queue queue, uint32_t pending);

  /// Elements that are neighbours in memory, as the registers of a load or store, and back.
  Registers pack(ValueRange elements);
  Registers unpack(ValueRange words, Type element, int64_t count);

  Location where;
};

void register_nvvm(MLIRContext& context);

/// "$first, $first+1, ...", in braces.
std::string operand_list(size_t first, size_t count);

}  // namespace kiln::ir
