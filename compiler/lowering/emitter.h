#pragma once

#include "compiler/ir/builder.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

namespace kiln::ir {

/// Builds the instructions of one thread.
class Emitter : public IrBuilder {
 public:
  using IrBuilder::IrBuilder;

  Value bitcast(Value value, Type type);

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
  void commit_group(Queue queue);

  /// Elements that are neighbours in memory, as the registers of a load or store, and back.
  Registers pack(ValueRange elements);
  Registers unpack(ValueRange words, Type element, int64_t count);
};

void register_nvvm(MLIRContext& context);

/// "$first, $first+1, ...", in braces.
std::string operand_list(size_t first, size_t count);

}  // namespace kiln::ir
