#include "compiler/layout/expression.h"

#include <algorithm>
#include <charconv>

namespace kiln::detail {
namespace {

Tiler as_tiler(const LayoutValue& value) {
  if (const auto* tuple = std::get_if<IntTuple>(&value)) return *tuple;
  if (const auto* layout = std::get_if<Layout>(&value)) return *layout;
  if (const auto* tiler = std::get_if<Tiler>(&value)) return *tiler;
  throw Error("expected a layout, an integer or a tiler, not " + format_layout_value(value));
}

/// The arguments of one call, each read as the type that the function needs.
struct Call {
  std::string_view function;
  std::vector<LayoutValue> values;

  template <class T>
  const T* as(size_t i) const {
    return std::get_if<T>(&values[i]);
  }

  [[noreturn]] void refuse(size_t i, const std::string& expected) const {
    throw Error(std::string(function) + ": argument " + std::to_string(i + 1) + " must be " +
                expected + ", not " + format_layout_value(values[i]));
  }

  const IntTuple& tuple(size_t i) const {
    if (!as<IntTuple>(i)) refuse(i, "an integer or a tuple");
    return *as<IntTuple>(i);
  }

  Int integer(size_t i) const {
    if (!as<IntTuple>(i) || tuple(i).is_tuple()) refuse(i, "an integer");
    return tuple(i).value();
  }

  int mode(size_t i) const {
    return static_cast<int>(std::clamp<int64_t>(integer(i), -1, IntTuple::max_leaves + 1));
  }

  const Layout& layout(size_t i) const {
    if (const auto* owners = as<ThreadValueLayout>(i)) return owners->layout;
    if (!as<Layout>(i)) refuse(i, "a layout");
    return *as<Layout>(i);
  }

  Tiler tiler(size_t i) const { return as_tiler(values[i]); }
};

template <Layout (*operation)(const Layout&, const Tiler&)>
LayoutValue with_tiler(const Call& call) {
  return operation(call.layout(0), call.tiler(1));
}

template <Layout (*operation)(const Layout&, const Layout&)>
LayoutValue with_layout(const Call& call) {
  return operation(call.layout(0), call.layout(1));
}

LayoutValue call_eval(const Call& call) {
  if (const auto* swizzle = call.as<Swizzle>(0)) return IntTuple((*swizzle)(call.integer(1)));
  if (const auto* part = call.as<OffsetLayout>(0))
    return IntTuple(part->offset + part->layout(call.tuple(1)));
  if (call.layout(0).axis_count() == 0) return IntTuple(call.layout(0)(call.tuple(1)));
  const std::vector<Int> position = call.layout(0).position(call.tuple(1));
  return IntTuple::of(std::vector<IntTuple>(position.begin(), position.end()));
}

LayoutValue call_composition(const Call& call) {
  if (const auto* swizzle = call.as<Swizzle>(0)) return composition(*swizzle, call.layout(1));
  return with_tiler<composition>(call);
}

LayoutValue call_thread_values(const Call& call) {
  const Layout& layout = call.layout(0);
  if (layout.rank() != 2 || layout.is_swizzled() || layout.axis_count() > 0)
    call.refuse(0, "a layout of two modes, (thread, value)");
  if (call.tuple(1).rank() != 2) call.refuse(1, "a shape, (rows, columns)");
  const Layout matrix = Layout::column_major(call.tuple(1));
  if (layout.cosize() > matrix.size())
    call.refuse(1, "a shape of at least " + std::to_string(layout.cosize()) + " elements");
  return ThreadValueLayout{layout, matrix.mode(0).size(), matrix.mode(1).size()};
}

struct Function {
  std::string_view name;
  size_t fewest, most;
  LayoutValue (*apply)(const Call&);
};

using V = LayoutValue;
constexpr Function functions[] = {
    {"size", 1, 1, [](const Call& c) -> V { return IntTuple(c.layout(0).shape().product()); }},
    {"cosize", 1, 1, [](const Call& c) -> V { return IntTuple(c.layout(0).span()); }},
    {"rank", 1, 1, [](const Call& c) -> V { return IntTuple(c.layout(0).rank()); }},
    {"depth", 1, 1, [](const Call& c) -> V { return IntTuple(c.layout(0).depth()); }},
    {"eval", 2, 2, call_eval},
    {"coalesce", 1, 2,
     [](const Call& c) -> V {
       return coalesce(c.layout(0), c.values.size() > 1 ? c.tuple(1) : 1);
     }},
    {"filter", 1, 1, [](const Call& c) -> V { return filter(c.layout(0)); }},
    {"complement", 1, 2,
     [](const Call& c) -> V {
       return c.values.size() > 1 ? complement(c.layout(0), c.tuple(1)) : complement(c.layout(0));
     }},
    {"composition", 2, 2, call_composition},
    {"logical_divide", 2, 2, with_tiler<logical_divide>},
    {"zipped_divide", 2, 2, with_tiler<zipped_divide>},
    {"tiled_divide", 2, 2, with_tiler<tiled_divide>},
    {"flat_divide", 2, 2, with_tiler<flat_divide>},
    {"logical_product", 2, 2, with_tiler<logical_product>},
    {"zipped_product", 2, 2, with_tiler<zipped_product>},
    {"tiled_product", 2, 2, with_tiler<tiled_product>},
    {"flat_product", 2, 2, with_tiler<flat_product>},
    {"blocked_product", 2, 2, with_layout<blocked_product>},
    {"raked_product", 2, 2, with_layout<raked_product>},
    {"right_inverse", 1, 1, [](const Call& c) -> V { return right_inverse(c.layout(0)); }},
    {"left_inverse", 1, 1, [](const Call& c) -> V { return left_inverse(c.layout(0)); }},
    {"tile_to_shape", 2, 3,
     [](const Call& c) -> V {
       const IntTuple order = c.values.size() > 2 ? c.tuple(2) : IntTuple();
       return tile_to_shape(c.layout(0), c.tuple(1), order);
     }},
    {"slice", 2, 2, [](const Call& c) -> V { return slice(c.layout(0), c.tuple(1)); }},
    {"local_tile", 3, 3,
     [](const Call& c) -> V { return local_tile(c.layout(0), c.tiler(1), c.tuple(2)); }},
    {"local_partition", 3, 3,
     [](const Call& c) -> V { return local_partition(c.layout(0), c.layout(1), c.integer(2)); }},
    {"swizzle", 3, 3,
     [](const Call& c) -> V { return Swizzle(c.integer(0), c.integer(1), c.integer(2)); }},
    {"group_modes", 3, 3,
     [](const Call& c) -> V { return group_modes(c.layout(0), c.mode(1), c.mode(2)); }},
    {"upcast", 2, 2, [](const Call& c) -> V { return upcast(c.layout(0), c.integer(1)); }},
    {"downcast", 2, 2, [](const Call& c) -> V { return downcast(c.layout(0), c.integer(1)); }},
    {"make_identity_layout", 1, 1,
     [](const Call& c) -> V { return make_identity_layout(c.tuple(0)); }},
    {"make_ordered_layout", 2, 2,
     [](const Call& c) -> V { return make_ordered_layout(c.tuple(0), c.tuple(1)); }},
    {"thread_values", 2, 2, call_thread_values},
};

LayoutValue apply(const Call& call) {
  const std::string name(call.function);
  const auto* function = std::ranges::find(functions, call.function, &Function::name);
  if (function == std::end(functions)) throw Error("unknown function " + name);
  if (call.values.size() < function->fewest || call.values.size() > function->most) {
    std::string count = std::to_string(function->fewest);
    if (function->most != function->fewest) count += " or " + std::to_string(function->most);
    throw Error(name + " takes " + count + (function->most == 1 ? " argument" : " arguments") +
                ", not " + std::to_string(call.values.size()));
  }
  return function->apply(call);
}

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

/// Recursive descent that evaluates as it goes.
class Evaluator {
 public:
  Evaluator(std::string_view text, const LayoutNames& names) : text_(text), names_(names) {}

  LayoutValue whole() {
    // A tensor or tile prints its type first, as in `global f32[?,64] o LAYOUT`.
    if (const size_t type_end = text_.find("] o "); is_letter(peek()) && type_end != text_.npos)
      at_ = type_end + 4;
    LayoutValue value = expression(0);
    peek();
    if (at_ != text_.size()) expected("the end");
    return value;
  }

 private:
  char current() const { return at_ < text_.size() ? text_[at_] : '\0'; }

  char peek() {
    while (current() == ' ' || (current() >= '\t' && current() <= '\r')) ++at_;
    return current();
  }

  bool accept(char c) {
    if (peek() != c) return false;
    ++at_;
    return true;
  }

  [[noreturn]] void expected(const std::string& what) const {
    throw Error("expected " + what + " at column " + std::to_string(at_ + 1));
  }

  /// One or more items between commas, and then `close`.
  template <class Item>
  auto list(char close, int depth, Item item) {
    if (depth >= max_expression_depth)
      throw Error("the expression nests more than " + std::to_string(max_expression_depth) +
                  " deep");
    std::vector<decltype(item())> items;
    do items.push_back(item());
    while (accept(','));
    if (!accept(close)) expected(std::string("',' or '") + close + "'");
    return items;
  }

  bool accept(std::string_view word) {
    peek();
    if (!text_.substr(at_).starts_with(word)) return false;
    at_ += word.size();
    return true;
  }

  void expect(std::string_view word) {
    if (!accept(word)) expected("'" + std::string(word) + "'");
  }

  int64_t number() {
    peek();
    int64_t value = 0;
    const auto [end, status] =
        std::from_chars(text_.data() + at_, text_.data() + text_.size(), value);
    if (status == std::errc::result_out_of_range) expected("an integer that fits in 64 bits");
    if (status != std::errc()) expected("an integer, '_' or '('");
    at_ = end - text_.data();
    return value;
  }

  Int run_time_integer() {
    int64_t divisor = 1;
    if (accept("{div=")) {
      divisor = number();
      if (divisor < 1) expected("a positive divisor");
      expect("}");
    }
    return Int(std::make_shared<RunTimeInt>(), divisor);
  }

  IntTuple tuple(int depth) {
    if (accept("()")) return {};
    if (accept('(')) return IntTuple::of(list(')', depth, [&] { return tuple(depth + 1); }));
    // CuTe prints a static integer as _8, so that is read too.
    if (accept('_') && !is_digit(current()) && current() != '-') return IntTuple::wildcard();
    const Int value = accept('?') ? run_time_integer() : Int(number());
    if (!accept('@')) return value;
    const int64_t axis = number();
    if (axis < 0 || axis > Int::max_axis)
      expected("an axis from 0 to " + std::to_string(Int::max_axis));
    return value.along(static_cast<int>(axis));
  }

  Layout plain_layout(IntTuple shape, int depth) {
    expect(":");
    return {std::move(shape), tuple(depth)};
  }

  /// What follows `Sw<`.
  LayoutValue swizzled(int depth) {
    const std::vector<int64_t> fields = list('>', depth, [&] { return number(); });
    if (fields.size() != 3) expected("a swizzle of three integers");
    const Swizzle swizzle(fields[0], fields[1], fields[2]);
    if (!accept('o')) return swizzle;
    const IntTuple offset = tuple(depth);
    expect("o");
    return plain_layout(tuple(depth), depth).swizzled(swizzle, offset.value());
  }

  LayoutValue expression(int depth) {
    LayoutValue value = term(depth);
    const auto* layout = std::get_if<Layout>(&value);
    if (!layout || !accept('+')) return value;
    return OffsetLayout{*layout, tuple(depth).value()};
  }

  LayoutValue term(int depth) {
    if (accept('['))
      return Tiler::by_mode(list(']', depth, [&] { return as_tiler(expression(depth + 1)); }));
    if (accept("Sw<")) return swizzled(depth);
    if (!is_letter(peek())) {
      IntTuple shape = tuple(depth);
      if (peek() != ':') return shape;
      return plain_layout(std::move(shape), depth);
    }
    // An atom's name in CuTe may have arguments, as in UniversalFMA<f32>.c.
    const size_t start = at_;
    for (bool inside = false;
         is_letter(current()) || is_digit(current()) ||
         std::string_view(inside ? "_:, >" : "_.<").find(current()) != text_.npos;
         ++at_)
      inside = current() == '<' || (inside && current() != '>');
    const std::string_view name = text_.substr(start, at_ - start);
    if (accept('(')) return apply({name, list(')', depth, [&] { return expression(depth + 1); })});
    if (!names_) throw Error("unknown name " + std::string(name));
    return names_(name);
  }

  std::string_view text_;
  const LayoutNames& names_;
  size_t at_ = 0;
};

}  // namespace

static std::string to_string(const ThreadValueLayout& owners) {
  return kiln::to_string(owners.layout);
}

LayoutValue evaluate_layout(std::string_view expression, const LayoutNames& names) {
  if (expression.size() > max_expression_bytes)
    throw Error("the expression is longer than " + std::to_string(max_expression_bytes) + " bytes");
  return Evaluator(expression, names).whole();
}

std::string format_layout_value(const LayoutValue& value) {
  return std::visit([](const auto& held) { return to_string(held); }, value);
}

}  // namespace kiln::detail

kiln::Layout kiln::parse_layout(std::string_view text) {
  const detail::LayoutValue value = detail::evaluate_layout(text);
  if (const auto* layout = std::get_if<Layout>(&value)) return *layout;
  throw Error("expected a layout, not " + detail::format_layout_value(value));
}
