#include <iostream>

#include "compiler/layout/drawing.h"
#include "runtime/error.h"
#include "tools/kiln/commands.h"
#include "tools/kiln/files.h"

#ifdef KILN_HAS_LIBRARY
#include "compiler/targets/atoms.h"
#endif

namespace kiln::cli {
namespace {

/// An operand of a tensor-core atom, such as mma.m16n8k16.bf16.a.
detail::LayoutValue atom_operand(std::string_view name) {
#ifdef KILN_HAS_LIBRARY
  for (const Target& target : targets()) {
    const std::optional<MmaAtom> atom = atom_named(target, name.substr(0, name.rfind('.')));
    if (!atom) continue;
    using Owners = detail::ThreadValueLayout;
    if (name.ends_with(".a")) return Owners{atom->a, atom->m, atom->k / (atom->sparse ? 2 : 1)};
    if (name.ends_with(".c")) return Owners{atom->c, atom->m, atom->n};
    if (name.ends_with(".b") && !atom->asynchronous) return Owners{atom->b, atom->n, atom->k};
    if (name.ends_with(".b")) throw Error(atom->name + " reads b from shared memory");
  }
#endif
  throw Error("unknown name " + std::string(name));
}

int answer_each_line() {
  int status = 0;
  while (const auto expression = read_line(detail::max_expression_bytes)) {
    try {
      std::cout << detail::format_layout_value(detail::evaluate_layout(*expression, atom_operand));
    } catch (const Error& error) {
      std::cout << "error: " << error.what();
      status = static_cast<int>(error.kind());
    }
    std::cout << '\n' << std::flush;
  }
  return status;
}

int layout(const CommandLine& line) {
  if (line.words().size() != 1) throw Error("layout takes one expression, in quotes, or -");
  const std::optional<std::string> svg = line.value("--svg");
  if (line.words()[0] == "-") {
    if (svg) throw Error("--svg draws one expression, so it does not go with -");
    return answer_each_line();
  }
  const detail::LayoutValue value = detail::evaluate_layout(line.words()[0], atom_operand);
  if (svg) write_files({{*svg, detail::draw_svg(value)}});
  if (svg != "-") std::cout << detail::format_layout_value(value) << '\n';
  return 0;
}

}  // namespace

Command layout_command() {
  return {"layout",
          "EXPR [--svg FILE]",
          "Evaluate an expression of the layout algebra, or draw it.\n"
          "With EXPR -, answer each line of standard input. For example:\n"
          "  kiln layout 'zipped_divide((12,10):(10,1), [4,5])'",
          {{"--svg"}},
          layout};
}

}  // namespace kiln::cli
