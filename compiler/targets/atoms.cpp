#include "compiler/targets/atoms.h"

#include <fmt/format.h>

#include <charconv>

namespace kiln {

namespace {

std::optional<DType> accumulator_for(DType input) {
  switch (input) {
    case f16:
    case bf16:
    case tf32:
    case e4m3:
    case e5m2: return f32;
    case i8:
    case u8: return i32;
    case f64: return f64;
    default: return std::nullopt;
  }
}

std::string_view ptx_type(DType type) {
  return type == i8 ? "s8" : type == i32 ? "s32" : name_of(type);
}

/// Lane 4g + t of each warp holds, of a 16-row band, `run` neighbours from (g, run t), and those 8
/// rows further down; then that again `repeats` times, further right.
Layout banded(int rows, int run, int repeats) {
  return {{{4, 8, rows / 16}, {run, 2, repeats}}, {{run * rows, 1, 16}, {rows, 8, 4 * run * rows}}};
}

/// Likewise for the 128 lanes of tensor memory, of which warp w reaches only 32 (w % 4) and the
/// next
/// 31. Of 8 warps, each takes half of those.
Layout quartered(int warps, int run, int repeats) {
  return {{{4, 8, 4, warps / 4}, {run, 2, 8 / warps, repeats}},
          {{run * 128, 1, 32, 16}, {128, 8, 16, 4 * run * 128}}};
}

}  // namespace

std::optional<MmaAtom> warp_atom(const Target& target, DType input) {
  const std::optional<DType> accumulator = accumulator_for(input);
  if (!accumulator || ((input == e4m3 || input == e5m2) && !target.fp8)) return std::nullopt;
  MmaAtom atom{.input = input, .accumulator = *accumulator, .m = 16, .n = 8};
  if (input == f64 && !target.tma) {
    atom.m = 8;
    atom.k = 4;
    atom.a = atom.b = Layout({{4, 8}, 1}, {{8, 1}, 0});
    atom.c = Layout({{4, 8}, 2}, {{16, 1}, 8});
  } else {
    const int run = std::max(1, 4 / size_of(input));
    atom.k = 8 * run;
    atom.a = banded(16, run, 2);
    atom.b = Layout({{4, 8}, {run, 2}}, {{8 * run, 1}, {8, 32 * run}});
    atom.c = banded(16, 2, 1);
  }
  const std::string shape = fmt::format("m{}n8k{}", atom.m, atom.k);
  atom.name = fmt::format("mma.{}.{}", shape, name_of(input));
  atom.instruction = fmt::format("mma.sync.aligned.{0}.row.col.{1}.{2}.{2}.{1}", shape,
                                 ptx_type(*accumulator), ptx_type(input));
  return atom;
}

std::optional<MmaAtom> warpgroup_atom(const Target& target, DType input, int n) {
  const std::optional<DType> accumulator = accumulator_for(input);
  if (!target.wgmma || !accumulator || input == f64 || n < 8 || n > 256 ||
      n % (is_integer(input) && n > 32 ? 16 : 8) != 0)
    return std::nullopt;
  const int run = 4 / size_of(input);
  const std::string shape = fmt::format("m64n{}k{}", n, 8 * run);
  return MmaAtom{.name = fmt::format("wgmma.{}.{}", shape, name_of(input)),
                 .instruction = fmt::format("wgmma.mma_async.sync.aligned.{0}.{1}.{2}.{2}", shape,
                                            ptx_type(*accumulator), ptx_type(input)),
                 .input = input,
                 .accumulator = *accumulator,
                 .m = 64,
                 .n = n,
                 .k = 8 * run,
                 .threads = 128,
                 .asynchronous = true,
                 .a = banded(64, run, 2),
                 .c = banded(64, 2, n / 8)};
}

std::optional<MmaAtom> sparse_atom(const Target& target, std::optional<MmaAtom> atom) {
  if (!atom || size_of(atom->input) != 2 || atom->instruction == "tcgen05.mma") return std::nullopt;
  atom->sparse = true;
  atom->k = 32;
  if (!atom->asynchronous) atom->b = Layout({{4, 8}, {2, 4}}, {{16, 1}, {8, 64}});
  for (std::string* text : {&atom->name, &atom->instruction})
    text->replace(text->find("k16"), 3, "k32");
  atom->name += ".sparse";
  atom->instruction.insert(
      atom->instruction.find(".sync"),
      atom->asynchronous || target.ptx_version < 85 ? ".sp" : ".sp::ordered_metadata");
  return atom;
}

std::optional<MmaAtom> tensor_memory_atom(const Target& target, DType input, int m, int n,
                                          int warps) {
  const std::optional<DType> accumulator = accumulator_for(input);
  const bool has_type = is_integer(input) ? target.tensor_memory_integers : target.tensor_memory;
  if (!has_type || !accumulator || input == f64 || n < 8 || n > 256 ||
      n % (is_integer(input) && n > 32 ? 16 : 8) != 0 ||
      !(m == 128 ? warps == 4 || warps == 8 : m == 64 && warps == 4))
    return std::nullopt;
  const int run = 4 / size_of(input);
  return MmaAtom{
      .name = fmt::format("tcgen05.m{}n{}k{}.w{}.{}", m, n, 8 * run, warps, name_of(input)),
      .instruction = "tcgen05.mma",
      .input = input,
      .accumulator = *accumulator,
      .m = m,
      .n = n,
      .k = 8 * run,
      .threads = 32 * warps,
      .asynchronous = true,
      .a = m == 64 ? banded(64, run, 2) : quartered(warps, run, 2),
      .c = m == 64 ? banded(64, 2, n / 8) : quartered(warps, 2, n / 8)};
}

std::optional<MmaAtom> atom_named(const Target& target, std::string_view name) {
  if (name.ends_with(".sparse")) {
    name.remove_suffix(std::string_view(".sparse").size());
    std::string dense(name);
    const size_t depth = dense.find("k32");
    if (depth == std::string::npos) return std::nullopt;
    return sparse_atom(target, atom_named(target, dense.replace(depth, 3, "k16")));
  }
  const std::optional<DType> input = dtype_named(name.substr(name.rfind('.') + 1));
  if (!input) return std::nullopt;
  const auto number_after = [&](std::string_view mark, size_t from) {
    const size_t at = name.find(mark, from);
    int number = 0;
    if (at != name.npos)
      std::from_chars(name.data() + at + mark.size(), name.data() + name.size(), number);
    return number;
  };
  const int m = number_after(".m", 0), n = number_after("n", name.find('.'));
  std::optional<MmaAtom> atom =
      name.starts_with("wgmma") ? warpgroup_atom(target, *input, n)
      : name.starts_with("tcgen05")
          ? tensor_memory_atom(target, *input, m, n, number_after(".w", 0))
          : warp_atom(target, *input);
  return atom && atom->name == name ? atom : std::nullopt;
}

}  // namespace kiln
