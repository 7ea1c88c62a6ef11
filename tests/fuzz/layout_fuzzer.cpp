#include <cstdlib>

#include "compiler/layout/drawing.h"
#include "runtime/error.h"

// Any text is evaluated or refused, and a layout that comes out reads back as itself.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace kiln;
  detail::LayoutValue value;
  try {
    value = detail::evaluate_layout({reinterpret_cast<const char*>(data), size});
    if (size % 8 == 0) detail::draw_svg(value);  // Drawing is slow, so only some inputs get it.
  } catch (const Error&) {
    return 0;
  }
  const auto* layout = std::get_if<Layout>(&value);
  if (layout && to_string(parse_layout(to_string(*layout))) != to_string(*layout)) std::abort();
  return 0;
}
