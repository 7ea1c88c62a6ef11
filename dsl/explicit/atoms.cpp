#include "dsl/atoms.h"

#include "dsl/explicit/tiled_mma.h"
#include "dsl/trace/operands.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/Regex.h"

namespace kiln {

using namespace detail;

namespace {

using Kind = CopyAtom::Kind;
using Groups = llvm::SmallVector<llvm::StringRef, 12>;

constexpr DType operand_types[] = {f16, bf16, tf32, f64, i8, u8, e4m3, e5m2};

/// The groups of `pattern`, if it matches all of `text`.
std::optional<Groups> matched(const std::string& pattern, std::string_view text) {
  Groups groups;
  if (!llvm::Regex("^" + pattern + "$").match(text, &groups)) return std::nullopt;
  return groups;
}

std::string cute_type(DType type) {
  return is_signed(type) ? fmt::format("S{}", 8 * size_of(type))
                         : llvm::StringRef(name_of(type)).upper();
}

std::string own_type(llvm::StringRef in_cute) {
  return in_cute.starts_with_insensitive("s") ? "i" + in_cute.drop_front().str() : in_cute.lower();
}

std::string tensor_memory_kind(DType input) {
  return size_of(input) == 2 ? "F16BF16" : input == tf32 ? "TF32" : is_fp8(input) ? "F8F6F4" : "S8";
}

std::string cute_name(const MmaAtom& atom) {
  const std::string a = cute_type(atom.input), b = cute_type(atom.input_b),
                    c = cute_type(atom.accumulator);
  if (is_scalar(atom)) return fmt::format("UniversalFMA<{}>", name_of(atom.input));
  if (atom.threads == 1)
    return llvm::formatv("SM100_MMA_{0}_SS<{1},{1},{2},{3},{4}>", tensor_memory_kind(atom.input),
                         llvm::StringRef(a).lower(), llvm::StringRef(c).lower(), atom.m, atom.n);
  const std::string shape = fmt::format("{}x{}x{}_{}{}{}", atom.m, atom.n, atom.k, c, a, b);
  if (atom.asynchronous)
    return fmt::format("SM90_{}_{}S{}", shape, atom.name.ends_with(".ss") ? 'S' : 'R',
                       size_of(atom.input) == 2 ? "" : "_TN");
  const int generation = is_fp8(atom.input) ? 89 : atom.input == f64 && atom.m == 16 ? 90 : 80;
  return fmt::format("SM{}_{}{}_TN", generation, shape, c);
}

/// Kiln's name for one of CuTe's MMA atoms; any other text as it is.
std::string own_name(std::string_view name) {
  if (!name.starts_with("SM") && !name.starts_with("Universal")) return std::string(name);
  const std::string type = "(BF16|TF32|F16|F32|F64|S32|S8|U8|E4M3|E5M2)";
  if (const auto g = matched("SM(80|89|90)_([0-9]+)x([0-9]+)x([0-9]+)_" + type + type + type + "(" +
                                 type + "_TN|_(SS|RS)(_TN)?(<[^>]*>)?)",
                             name)) {
    const Groups& at = *g;
    return llvm::formatv("{0}.m{1}n{2}k{3}.{4}{5}{6}{7}", at[10].empty() ? "mma" : "wgmma", at[2],
                         at[3], at[4], own_type(at[6]), at[6] == at[7] ? "" : "." + own_type(at[7]),
                         at[5] == "F16" ? ".acc16" : "", at[10] == "SS" ? ".ss" : "");
  }
  if (const auto g = matched(
          "SM100_MMA_[A-Z0-9]+_[ST]S<([a-z0-9]+), ?\\1, ?[fs]32, ?([0-9]+), ?([0-9]+)>", name)) {
    const std::optional<DType> input = dtype_named(own_type((*g)[1]));
    if (input)
      return llvm::formatv("tcgen05.m{0}n{1}k{2}.{3}", (*g)[2], (*g)[3], 32 / size_of(*input),
                           name_of(*input));
  }
  if (const auto g = matched("UniversalFMA<([a-z0-9]+)>", name))
    return "fma." + ((*g)[1] == "float" ? "f32" : (*g)[1] == "double" ? "f64" : (*g)[1].str());
  return std::string(name);
}

/// All of a matrix for each thread, as a descriptor gives it.
Layout whole_matrix(int threads, int rows, int columns) {
  return {{threads, {rows, columns}}, {0, {1, rows}}};
}

std::optional<MmaAtom> atom_on(const Target& target, const std::string& name) {
  if (name.starts_with("fma.")) {
    const std::optional<DType> type = dtype_named(name.substr(4));
    if (!type || !llvm::is_contained({f16, bf16, f32, f64, i32, i64}, *type)) return std::nullopt;
    const Layout one({1, 1}, {0, 0});
    return MmaAtom{name, "", *type, *type, *type, 1, 1, 1, 1, false, one, one, one};
  }
  MmaAtom wanted{.name = name};
  std::optional<MmaAtom> atom = atom_named(target, instruction_name(wanted));
  if (!atom) return std::nullopt;
  const bool by_block = name.starts_with("tcgen05") && atom->name != name;
  if (name.ends_with(".ss") && (!name.starts_with("wgmma") || atom->sparse)) return std::nullopt;
  if (by_block) {
    atom->threads = 1;
    atom->c = whole_matrix(1, atom->m, atom->n);
  }
  if (by_block || name.ends_with(".ss")) atom->a = whole_matrix(atom->threads, atom->m, atom->k);
  if (atom->asynchronous) atom->b = whole_matrix(atom->threads, atom->n, atom->k);
  atom->name = name;
  return atom;
}

struct CopyForm {
  AtomName names;
  Kind kind;
  Layout source, destination;  ///< In bits.
  std::vector<std::string> other_names;
};

std::vector<CopyForm> copy_forms() {
  const Layout any({1, 1}, {0, 0});
  std::vector<CopyForm> forms{
      {{"copy", "AutoVectorizingCopy"}, Kind::plain, any, any, {"DefaultCopy"}}};
  for (int bits = 8; bits <= 128; bits *= 2) {
    const Layout run({1, bits}, {0, 1});
    const std::string word = fmt::format("<uint{}_t>", bits), size = fmt::format(".b{}", bits);
    forms.push_back({{"copy" + size, "UniversalCopy" + word}, Kind::plain, run, run});
    for (const bool fills : {false, true})
      for (const bool bypasses : {false, true})
        if (bits >= (bypasses ? 128 : 32))
          forms.push_back(
              {{fmt::format("cp.async.{}{}{}", bypasses ? "cg" : "ca", size, fills ? ".zfill" : ""),
                fmt::format("SM80_CP_ASYNC_CACHE{}{}{}", bypasses ? "GLOBAL" : "ALWAYS",
                            fills ? "_ZFILL" : "", word)},
               Kind::cp_async,
               run,
               run});
  }
  for (const int count : {1, 2, 4}) {
    const Layout rows = count == 4 ? Layout({32, 128}, {128, 1})
                                   : Layout({{8 * count, 4 / count}, 128}, {{128, 0}, 1});
    for (const bool transposed : {false, true}) {
      std::vector<Layout::Leaf> values{{32, 1}};
      if (transposed) values = {{16, 1}, {2, 128}};
      if (count > 1) values.push_back({count, 1024});
      const Layout lanes = Layout::of(
          {transposed ? Layout({4, 8}, {256, 16}) : Layout(32, 32), Layout::from_leaves(values)});
      const std::string own = fmt::format("matrix.x{}{}", count, transposed ? ".trans" : "");
      const auto in_cute = [&](int generation, const char* operation) {
        return fmt::format("SM{}_U{}x{}_{}SM_{}", generation, transposed ? 16 : 32,
                           transposed ? 2 * count : count, operation, transposed ? 'T' : 'N');
      };
      forms.push_back({{"ld" + own, in_cute(75, "LD")}, Kind::ldmatrix, rows, lanes});
      forms.push_back({{"st" + own, in_cute(90, "ST")}, Kind::stmatrix, lanes, rows});
    }
  }
  forms.push_back({{"tma.load", "SM90_TMA_LOAD"}, Kind::tma_load, any, any});
  forms.push_back({{"tma.load.multicast", "SM90_TMA_LOAD_MULTICAST"}, Kind::tma_load, any, any});
  forms.push_back({{"tma.store", "SM90_TMA_STORE"}, Kind::tma_store, any, any});
  forms.push_back({{"tma.store.add", "SM90_TMA_REDUCE_ADD"}, Kind::tma_store, any, any});
  for (int count = 1; count <= 128; count *= 2) {
    const Layout row({32, 32 * count}, {32 * count, 1});
    for (const bool loads : {true, false})
      forms.push_back({{fmt::format("tcgen05.{}.32x32b.x{}", loads ? "ld" : "st", count),
                        fmt::format("SM100_TMEM_{}_32dp32b{}x", loads ? "LOAD" : "STORE", count)},
                       loads ? Kind::tensor_memory_load : Kind::tensor_memory_store,
                       row,
                       row});
  }
  return forms;
}

}  // namespace

std::string detail::instruction_name(const MmaAtom& atom) {
  std::string name = atom.name;
  if (name.ends_with(".ss")) name.resize(name.size() - 3);
  if (name.starts_with("tcgen05") && name.find(".w") == name.npos)
    name.insert(name.rfind('.') == name.npos ? 0 : name.rfind('.'), ".w4");
  return name;
}

void detail::require_atom(const MmaAtom& atom) {
  const Target& own = *tracing().options.target;
  if (atom_on(own, atom.name)) return;
  std::vector<std::string_view> others;
  for (const Target& other : targets())
    if (atom_on(other, atom.name)) others.push_back(other.name);
  reject("{} has no MMA atom '{}'; these do: {}", own.name, atom.name, fmt::join(others, ", "));
}

MmaAtom mma_atom(std::string_view name, Location where) {
  const std::string own = own_name(name);
  if (const Trace* trace = Trace::active())
    if (std::optional<MmaAtom> atom = atom_on(*trace->options.target, own)) return *atom;
  for (const Target& target : targets())
    if (std::optional<MmaAtom> atom = atom_on(target, own)) return *atom;
  throw LayoutError(
      fmt::format("there is no MMA atom '{}'; `kiln layout --atoms` lists them", name), where);
}

CopyAtom::CopyAtom(std::string_view given, DType type, Location where) : dtype(type) {
  static const std::vector<CopyForm> forms = copy_forms();
  const auto form = llvm::find_if(forms, [&](const CopyForm& f) {
    return f.names.name == given || f.names.in_cute == given ||
           llvm::is_contained(f.other_names, given);
  });
  if (form == forms.end())
    throw LayoutError(
        fmt::format("there is no copy atom '{}'; `kiln layout --atoms` lists them", given), where);
  name = form->names.name;
  kind = form->kind;
  if (form->source.size() == 1) return;
  const int bits = 8 * size_of(type);
  for (const Layout* side : {&form->source, &form->destination})
    if (side->mode(1).leaves().front().extent < bits)
      throw LayoutError(fmt::format("{} cannot move whole elements of {}", name, name_of(type)),
                        where);
  source = upcast(form->source, bits);
  destination = upcast(form->destination, bits);
}

CopyAtom CopyAtom::with(const Barrier& arrival) const {
  CopyAtom atom = *this;
  atom.barrier.emplace(arrival);
  return atom;
}

std::vector<AtomName> atom_names() {
  std::vector<std::string> candidates;
  for (const DType a : operand_types) {
    for (const DType b : operand_types) {
      for (const char* accumulator : {"", ".acc16"}) {
        const std::string types = fmt::format("{}{}{}{}", name_of(a), a == b ? "" : ".",
                                              a == b ? "" : name_of(b), accumulator);
        for (const int m : {8, 16})
          for (const int k : {4, 8, 16, 32})
            candidates.push_back(fmt::format("mma.m{}n8k{}.{}", m, k, types));
        for (const int n : {64, 128, 256}) {
          const int k = 32 / size_of(a);
          for (const char* place : {"", ".ss"})
            candidates.push_back(fmt::format("wgmma.m64n{}k{}.{}{}", n, k, types, place));
          candidates.push_back(fmt::format("tcgen05.m128n{}k{}.{}", n, k, types));
        }
      }
    }
  }
  for (const DType type : {f16, bf16, f32, f64, i32, i64})
    candidates.push_back(fmt::format("fma.{}", name_of(type)));
  std::ranges::sort(candidates);
  std::vector<AtomName> names;
  for (const std::string& name : candidates)
    if (llvm::any_of(targets(), [&](const Target& t) { return atom_on(t, name).has_value(); }))
      names.push_back({name, cute_name(mma_atom(name))});
  for (const CopyForm& form : copy_forms()) names.push_back(form.names);
  return names;
}

}  // namespace kiln
