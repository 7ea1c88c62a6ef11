#include <fmt/format.h>

#include <iostream>

#include "compiler/layout/drawing.h"
#include "runtime/error.h"
#include "tools/kiln/commands.h"
#include "tools/kiln/files.h"

#ifdef KILN_HAS_LIBRARY
#include "dsl/atoms.h"
#endif

namespace kiln::cli {
namespace {

/// An operand of an atom, such as mma.m16n8k16.bf16.a or ldmatrix.x4.f16.src.
detail::LayoutValue atom_operand(std::string_view name) {
#ifdef KILN_HAS_LIBRARY
  const std::string_view atom = name.substr(0, name.rfind('.'));
  if (name.ends_with(".a") || name.ends_with(".b") || name.ends_with(".c")) {
    using Owners = detail::ThreadValueLayout;
    const MmaAtom mma = mma_atom(atom);
    if (name.ends_with(".a")) return Owners{mma.a, mma.m, mma.k / (mma.sparse ? 2 : 1)};
    return name.ends_with(".b") ? Owners{mma.b, mma.n, mma.k} : Owners{mma.c, mma.m, mma.n};
  }
  const size_t dot = atom.rfind('.');
  if (const std::optional<DType> type = dtype_named(atom.substr(dot + 1))) {
    if (name.ends_with(".src")) return CopyAtom(atom.substr(0, dot), *type).source;
    if (name.ends_with(".dst")) return CopyAtom(atom.substr(0, dot), *type).destination;
  }
#endif
  throw Error("unknown name " + std::string(name));
}

int list_atoms() {
#ifdef KILN_HAS_LIBRARY
  for (const auto& [name, in_cute] : atom_names())
    std::cout << fmt::format("{:38}{}\n", name, in_cute);
  return 0;
#else
  throw Error("this kiln was built without the compiler, which has the atoms");
#endif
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
  if (line.has("--atoms") && line.words().empty()) return list_atoms();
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
          "EXPR [--svg FILE] | --atoms",
          "Evaluate an expression of the layout algebra, or draw it.\n"
          "With EXPR -, answer each line of standard input. For example:\n"
          "  kiln layout 'zipped_divide((12,10):(10,1), [4,5])'\n"
          "  --atoms  list the atoms of copies and MMAs, by Kiln's names and CuTe's",
          {{"--svg"}, {"--atoms", Option::Takes::nothing}},
          layout};
}

}  // namespace kiln::cli
