#include "compiler/targets/atoms.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <utility>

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

/// Without the leaves of extent 1, as CuTe spells an atom's modes.
Layout mode_of(std::vector<Layout::Leaf> leaves) {
  std::erase_if(leaves, [](const Layout::Leaf& leaf) { return leaf.extent == 1; });
  return Layout::from_leaves(leaves);
}

/// Lane 4g + t of each warp holds, of a band of up to 16 rows, `run` neighbours from (g, run t),
/// and those 8 rows further down; then that again `repeats` times, further right.
Layout banded(int rows, int run, int repeats) {
  return Layout::of({mode_of({{4, run * rows}, {8, 1}, {std::max(rows / 16, 1), 16}}),
                     mode_of({{run, rows}, {rows > 8 ? 2 : 1, 8}, {repeats, 4 * run * rows}})});
}

/// Likewise for the 128 lanes of tensor memory, of which warp w reaches only 32 (w % 4) and the
/// next 31. Of 8 warps, each takes half of those.
Layout quartered(int warps, int run, int repeats) {
  return {{{4, 8, 4, warps / 4}, {run, 2, 8 / warps, repeats}},
          {{run * 128, 1, 32, 16}, {128, 8, 16, 4 * run * 128}}};
}

/// The types of an atom. Only 8-bit operands may differ, and only floats accumulate in f16.
struct Types {
  DType a, b = a;
  bool half_accumulator = false;

  std::optional<MmaAtom> atom(const Target& target, int m, int n, int k) const {
    const std::optional<DType> accumulator = accumulator_for(a);
    const bool fp8 = a == e4m3 || a == e5m2;
    if (!accumulator || accumulator != accumulator_for(b) || (fp8 && !target.fp8) ||
        (a != b && size_of(a) + size_of(b) > 2) || (half_accumulator && a != f16 && !fp8))
      return std::nullopt;
    return MmaAtom{.name = fmt::format("m{}n{}k{}.{}{}{}{}", m, n, k, name_of(a), a == b ? "" : ".",
                                       a == b ? "" : name_of(b), half_accumulator ? ".acc16" : ""),
                   .input = a,
                   .input_b = b,
                   .accumulator = half_accumulator ? f16 : *accumulator,
                   .m = m,
                   .n = n,
                   .k = k};
  }
};

int run_of(DType input) { return std::max(1, 4 / size_of(input)); }

bool is_wide_enough(DType input, int n) {
  return input != f64 && n >= 8 && n <= 256 && n % (is_integer(input) && n > 32 ? 16 : 8) == 0;
}

std::optional<MmaAtom> warp_atom(const Target& target, Types types, int m, int k) {
  const DType input = types.a;
  const int run = run_of(input), repeats = k / (4 * run);
  const bool fp8 = size_of(input) == 1 && !is_integer(input);
  const bool exists = m == 8         ? repeats == 1 && (input == f64 || is_integer(input))
                      : input == f64 ? target.tma && (repeats == 1 || repeats == 2 || repeats == 4)
                                     : repeats == 2 || (repeats == 1 && !fp8);
  std::optional<MmaAtom> atom = types.atom(target, m, 8, k);
  if (!atom || !exists || (m != 8 && m != 16) || k % (4 * run) != 0 ||
      (fp8 && types.half_accumulator))
    return std::nullopt;
  atom->name.insert(0, "mma.");
  atom->instruction = fmt::format("mma.sync.aligned.m{0}n8k{1}.row.col.{2}.{3}.{4}.{2}", m, k,
                                  ptx_type(atom->accumulator), ptx_type(input), ptx_type(types.b));
  atom->a = banded(m, run, repeats);
  atom->b = banded(8, run, repeats);
  atom->c = banded(m, 2, 1);
  return atom;
}

std::optional<MmaAtom> warpgroup_atom(const Target& target, Types types, int n) {
  const int run = run_of(types.a);
  std::optional<MmaAtom> atom = types.atom(target, 64, n, 8 * run);
  if (!target.wgmma || !atom || !is_wide_enough(types.a, n)) return std::nullopt;
  atom->name.insert(0, "wgmma.");
  atom->instruction =
      fmt::format("wgmma.mma_async.sync.aligned.m64n{}k{}.{}.{}.{}", n, atom->k,
                  ptx_type(atom->accumulator), ptx_type(types.a), ptx_type(types.b));
  atom->threads = 128;
  atom->asynchronous = true;
  atom->a = banded(64, run, 2);
  atom->c = {{{4, 8, 4}, {2, 2, n / 8}}, {{128, 1, 16}, {64, 8, 512}}};
  return atom;
}

}  // namespace

std::optional<MmaAtom> warp_atom(const Target& target, DType input) {
  const bool small = input == f64 && !target.tma;
  return warp_atom(target, Types{input}, small ? 8 : 16, small ? 4 : 8 * run_of(input));
}

std::optional<MmaAtom> warpgroup_atom(const Target& target, DType input, int n) {
  return warpgroup_atom(target, Types{input}, n);
}

std::optional<MmaAtom> sparse_atom(const Target& target, std::optional<MmaAtom> atom) {
  if (!atom || size_of(atom->input) != 2 || atom->k != 16 || atom->accumulator != f32 ||
      atom->instruction == "tcgen05.mma")
    return std::nullopt;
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
  if (!has_type || !accumulator || !is_wide_enough(input, n) ||
      !(m == 128 ? warps == 4 || warps == 8 : m == 64 && warps == 4))
    return std::nullopt;
  const int run = 4 / size_of(input);
  return MmaAtom{
      .name = fmt::format("tcgen05.m{}n{}k{}.w{}.{}", m, n, 8 * run, warps, name_of(input)),
      .instruction = "tcgen05.mma",
      .input = input,
      .input_b = input,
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
  const bool half_accumulator = name.ends_with(".acc16");
  std::string_view rest = name.substr(0, half_accumulator ? name.rfind('.') : name.size());
  const auto last_type = [&] {
    const size_t dot = rest.rfind('.');
    return dtype_named(std::exchange(rest, rest.substr(0, dot)).substr(dot + 1));
  };
  const std::optional<DType> b = last_type(), a = last_type();
  if (!b) return std::nullopt;
  const Types types{a.value_or(*b), *b, half_accumulator};
  const auto number_after = [&](std::string_view mark, size_t from) {
    const size_t at = name.find(mark, from);
    int number = 0;
    if (at != name.npos)
      std::from_chars(name.data() + at + mark.size(), name.data() + name.size(), number);
    return number;
  };
  const int m = number_after(".m", 0), n = number_after("n", name.find('.'));
  std::optional<MmaAtom> atom = name.starts_with("wgmma") ? warpgroup_atom(target, types, n)
                                : name.starts_with("tcgen05")
                                    ? tensor_memory_atom(target, *b, m, n, number_after(".w", 0))
                                    : warp_atom(target, types, m, number_after("k", 0));
  return atom && atom->name == name ? atom : std::nullopt;
}

}  // namespace kiln
