#pragma once

#include "dsl/fragments.h"
#include "dsl/trace/operands.h"

// A thread's elements as they sit in registers. Narrow ones stay packed in 32-bit words unless
// they are computed with, so a copy or an MMA passes the words on untouched.
namespace kiln::detail {

struct Element {
  Value value;    ///< The scalar, or else a u32.
  int part = -1;  ///< Which element of that word it is.
};
using Elements = std::vector<Element>;

Value scalar_of(const Element& element, DType type);
Values scalars_of(llvm::ArrayRef<Element> elements, DType type);
Elements as_elements(const Values& scalars);
/// The type of the registers that an instruction takes elements in: their own, or u32.
constexpr DType word_type(DType type) { return size_of(type) < 4 ? u32 : type; }
constexpr int per_word(DType type) { return size_of(type) < 4 ? 4 / size_of(type) : 1; }
Values packed(llvm::ArrayRef<Element> elements, DType type);
Elements unpacked(const Values& words, DType type, int64_t count);

/// The storage of a register tensor. Offsets count elements of the type that is asked for.
class Registers {
 public:
  /// Zeros.
  Registers(DType type, int64_t count);
  /// The accumulator of asynchronous products, which the compiler follows as one tile.
  Registers(DType type, const ThreadValueLayout& layout);

  Elements read(llvm::ArrayRef<int64_t> offsets, DType type) const;
  void write(llvm::ArrayRef<int64_t> offsets, llvm::ArrayRef<Element> elements, DType type);
  /// Null unless it is such an accumulator.
  Var* tile() { return layout_ ? &variables_.front() : nullptr; }

 private:
  Values tile_elements() const;
  void check_access(llvm::ArrayRef<int64_t> offsets, DType type) const;

  DType type_;
  int64_t count_;
  std::vector<Var> variables_;
  std::optional<ThreadValueLayout> layout_;
};

}  // namespace kiln::detail
