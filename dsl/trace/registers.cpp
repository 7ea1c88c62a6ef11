#include "dsl/trace/registers.h"

#include "dsl/core/math.h"
#include "dsl/core/shape.h"
#include "dsl/threads.h"

namespace kiln::detail {

namespace {

/// Well past what any thread has; the assembler spills what does not fit.
constexpr int64_t max_register_elements = 4096;

Value bits_of(const Element& element, DType type) {
  const Value scalar = scalar_of(element, type);
  return type == boolean ? cast(scalar, u8) : bitcast(scalar, unsigned_of_size(size_of(type)));
}

Value packed_word(llvm::ArrayRef<Element> parts, DType type) {
  if (size_of(type) >= 4) return parts[0].value;
  const auto is_in_place = [&](const auto& part) {
    return std::cmp_equal(part.value().part, part.index()) &&
           is_same(part.value().value, parts[0].value);
  };
  if (llvm::all_of(llvm::enumerate(parts), is_in_place)) return parts[0].value;
  // In this form the assembler converts both halves in one instruction.
  if (is_float(type) && parts.size() == 2 && size_of(type) == 2 &&
      parts[0].part + parts[1].part == -2)
    return inline_ptx("mov.b32 $0, {$1, $2};", {u32}, {parts[0].value, parts[1].value},
                      {.pure = true})[0];
  Value word = cast(0, u32);
  for (auto [index, part] : llvm::enumerate(parts))
    word = word | cast(bits_of(part, type), u32) << static_cast<int>(index) * 8 * size_of(type);
  return word;
}

}  // namespace

Value scalar_of(const Element& element, DType type) {
  if (element.part < 0) return element.value;
  const Value bits =
      cast(element.value >> element.part * 8 * size_of(type), unsigned_of_size(size_of(type)));
  return type == boolean ? bits != 0 : bitcast(bits, type);
}

Values scalars_of(llvm::ArrayRef<Element> elements, DType type) {
  Values scalars;
  for (const Element& element : elements) scalars.push_back(scalar_of(element, type));
  return scalars;
}

Elements as_elements(const Values& scalars) {
  Elements elements;
  for (const Value& scalar : scalars) elements.push_back({scalar});
  return elements;
}

Values packed(llvm::ArrayRef<Element> elements, DType type) {
  Values words;
  for (size_t first = 0; first < elements.size(); first += per_word(type))
    words.push_back(packed_word(elements.slice(first).take_front(per_word(type)), type));
  return words;
}

Elements unpacked(const Values& words, DType type, int64_t count) {
  Elements elements;
  for (int i = 0; i < count; ++i)
    elements.push_back({words[i / per_word(type)], size_of(type) < 4 ? i % per_word(type) : -1});
  return elements;
}

Registers::Registers(DType type, int64_t count) : type_(type), count_(count) {
  if (count > max_register_elements)
    reject("a register tensor holds at most {} elements, not {}", max_register_elements, count);
  const Value zero = cast(0, word_type(type));
  for (int64_t i = 0; i < count; i += per_word(type)) variables_.emplace_back(zero);
}

Registers::Registers(DType type, const ThreadValueLayout& layout)
    : type_(type), count_(layout.layout.mode(1).size()), layout_(layout) {
  variables_.emplace_back(zeros(layout.shape, type));
}

void Registers::check_access(llvm::ArrayRef<int64_t> offsets, DType type) const {
  if (layout_ ? type != type_ : size_of(word_type(type)) != size_of(word_type(type_)))
    reject("these registers of {} cannot be taken as {}", name_of(type_), name_of(type));
  for (const int64_t offset : offsets)
    if (offset < 0 || offset * size_of(type) >= count_ * size_of(type_))
      reject("this reaches element {} of a register tensor of {}", offset,
             count_ * size_of(type_) / size_of(type));
}

Values Registers::tile_elements() const {
  const Value tile = variables_.front();
  const Values scalars = fragment(tile, *layout_);
  // Taken apart where it is made, it can be read by some threads alone.
  mlir::Operation* parts = tracing().peek(scalars.front()).getDefiningOp();
  mlir::Value whole = parts->getOperand(0);
  if (mlir::Operation* maker = whole.getDefiningOp())
    parts->moveAfter(maker);
  else
    parts->moveBefore(whole.getParentBlock(), whole.getParentBlock()->begin());
  return scalars;
}

Elements Registers::read(llvm::ArrayRef<int64_t> offsets, DType type) const {
  check_access(offsets, type);
  const Values scalars = layout_ ? tile_elements() : Values();
  Elements elements;
  for (const int64_t offset : offsets) {
    if (layout_)
      elements.push_back({scalars[offset]});
    else
      elements.push_back({bitcast(variables_[offset / per_word(type)], word_type(type)),
                          size_of(type) < 4 ? static_cast<int>(offset % per_word(type)) : -1});
  }
  return elements;
}

void Registers::write(llvm::ArrayRef<int64_t> offsets, llvm::ArrayRef<Element> elements,
                      DType type) {
  check_access(offsets, type);
  if (layout_) {
    Values scalars = tile_elements();
    for (auto [offset, element] : llvm::zip(offsets, elements))
      scalars[offset] = scalar_of(element, type);
    variables_.front() = from_fragment(scalars, *layout_);
    return;
  }
  std::map<int64_t, Elements> words;
  for (auto [offset, element] : llvm::zip(offsets, elements)) {
    Elements& parts = words[offset / per_word(type)];
    parts.resize(per_word(type));
    parts[offset % per_word(type)] = element;
  }
  for (auto& [index, parts] : words) {
    for (auto [place, part] : llvm::enumerate(parts))
      if (!part.value.defined()) part = {bitcast(variables_[index], u32), static_cast<int>(place)};
    variables_[index] = bitcast(packed_word(parts, type), word_type(type_));
  }
}

}  // namespace kiln::detail
