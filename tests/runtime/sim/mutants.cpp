#include "tests/runtime/sim/mutants.h"

#include <algorithm>
#include <map>
#include <memory>
#include <regex>
#include <set>
#include <sstream>
#include <utility>

namespace kiln::test {
namespace {

/// Statements whose mnemonics start with a match of `pattern`.
Matcher is(const std::string& pattern) {
  auto verdicts = std::make_shared<std::map<std::string, bool>>();
  return [verdicts, expression = std::regex(pattern)](const Statement& statement) {
    const auto [verdict, is_new] = verdicts->try_emplace(statement.mnemonic);
    if (is_new)
      verdict->second =
          std::regex_search(statement.mnemonic, expression, std::regex_constants::match_continuous);
    return verdict->second;
  };
}

std::set<std::string> registers_in(const std::string& operands) {
  static const std::regex name(R"(%\w+)");
  return {std::sregex_token_iterator(operands.begin(), operands.end(), name), {}};
}

/// A use of the accumulators or the first factor of the products from `first` to the next `end`.
Matcher touches_products(const Statement& first, const Matcher& end) {
  std::set<std::string> guarded;
  for (const Statement* next = &first; !end(*next); ++next)
    if (next->mnemonic.starts_with("wgmma.mma"))
      guarded.merge(registers_in(next->operands.substr(0, next->operands.rfind('}'))));
  return [guarded](const Statement& other) {
    return other.mnemonic == ".entry" ||
           (!other.mnemonic.starts_with("wgmma") &&
            std::ranges::any_of(registers_in(other.operands),
                                [&](const std::string& name) { return guarded.contains(name); }));
  };
}

}  // namespace

Listing::Listing(const std::string& ptx) {
  static const std::regex instruction(R"((@!?%?\w+\s+)?([a-z][\w.:]*)\s*([^;]*);)");
  static const std::regex lead(R"([\s{}]*(\w+:\s+)?)");
  std::istringstream lines(ptx);
  bool has_begun = true;
  int number = 1;
  for (std::string line; std::getline(lines, line); ++number) {
    if (line.find(".entry") != std::string::npos) has_begun = false;
    if (line == "{" && !std::exchange(has_begun, true)) {
      statements_.push_back({number, "{\n", "", ".entry"});
      continue;
    }
    for (std::smatch parts; line.find(';') < line.find("//");) {
      std::regex_search(line, parts, lead);
      statements_.push_back({number, parts.str()});
      const size_t start = parts.length(), end = line.find(';') + 1;
      Statement statement{number, line.substr(start, end - start)};
      if (std::regex_match(statement.text, parts, instruction))
        statement = {number, parts[0], parts[1], parts[2], parts[3]};
      statements_.push_back(statement);
      line.erase(0, end);
    }
    statements_.push_back({number, line + '\n'});
  }
}

std::vector<const Statement*> Listing::synchronisation() const {
  std::vector<const Statement*> found;
  for (const Statement& statement : statements_)
    if (!family_of(statement).empty()) found.push_back(&statement);
  return found;
}

std::string Listing::rewritten(const std::function<std::string(const Statement&)>& text_for) const {
  std::string ptx;
  for (const Statement& statement : statements_) ptx += text_for(statement);
  return ptx;
}

std::string Listing::without(const Statement& mutant) const {
  const std::string result = mutant.operands.substr(0, mutant.operands.find(','));
  const std::string stand_in =
      family_of(mutant) == "mbarrier waits" ? "mov.pred " + result + ", 1;" : "";
  return rewritten([&](const Statement& some) { return &some == &mutant ? stand_in : some.text; });
}

std::string Listing::trapping_at(const Statement& mutant) const {
  return rewritten(
      [&](const Statement& some) { return &some == &mutant ? some.guard + "trap;" : some.text; });
}

// `before` and `after` count even where their guards fail, since another thread's may hold.
std::string Listing::watching(const Statement& mutant, const Hazard& hazard) const {
  return rewritten([&](const Statement& some) {
    if (some.mnemonic.empty()) return some.text;
    const std::string clear = some.guard + "mov.pred open, 0;" + some.guard + "mov.pred armed, 0;";
    const std::string opening = hazard.before(some) ? "mov.pred open, 1;" : "";
    if (some.mnemonic == ".entry") return some.text + ".reg .pred open, armed;" + clear + opening;
    if (&some == &mutant) return "or.pred armed, armed, open;" + some.text;
    return (hazard.after(some) ? "@armed trap;" : "") + (hazard.cover(some) ? clear : "") +
           opening + some.text;
  });
}

std::string_view family_of(const Statement& statement) {
  static const std::pair<std::string_view, Matcher> families[] = {
      {"bar.warp.sync", is(R"(bar\.warp)")},
      {"block and cluster barriers", is(R"(bar\.|barrier\.)")},
      {"mbarrier arrivals", is(R"(mbarrier\.arrive|tcgen05\.commit|cp\.async\.mbarrier)")},
      {"mbarrier waits", is(R"(mbarrier\.(try|test)_wait)")},
      {"fence.proxy", is(R"(fence\.proxy)")},
      {"other fences", is(R"(fence\.|membar\.)")},
      {"wgmma.fence", is(R"(wgmma\.fence)")},
      {"groups", is(R"((wgmma|cp\.async(\.bulk)?)\.(commit|wait))")},
      {"tcgen05 waits and fences", is(R"(tcgen05\.(wait|fence))")},
      {"griddepcontrol.wait", is(R"(griddepcontrol\.wait)")}};
  for (const auto& [name, matches] : families)
    if (matches(statement)) return name;
  return {};
}

std::vector<Hazard> hazards_without(const Statement& mutant) {
  // Nothing writes what `ld.global.nc` reads, or tensor memory's address, which is the only u32.
  const std::string in_shared =
      R"((ld|st|atom|red)\.shared(?!\.u32)|ldmatrix|stmatrix|cp\.async\.c[ag])";
  const std::string access = in_shared + R"(|(ld|st|atom|red)\.(?!param|shared|global\.nc))";
  const std::string asynchronous =
      R"(wgmma\.mma|cp\.(reduce\.)?async\.bulk\.(?!commit|wait|prefetch))";
  const std::string transfer = R"(tcgen05\.(ld|st|mma|cp)\.)";
  const std::string wait = R"(mbarrier\.(try|test)_wait)", arrival = R"(mbarrier\.arrive)";
  const std::string barrier = R"(bar\.sync|barrier\.(sync|cluster\.arrive$))";
  const std::string any_use = access + "|" + asynchronous + R"(|mbarrier|tcgen05\.(?!fence)|ret)";
  const std::string& name = mutant.mnemonic;
  const Matcher twin = [name](const Statement& other) { return other.mnemonic == name; };

  if (name == "bar.warp.sync")  // One lane goes on to speak for the others' accesses and waits.
    return {{is(in_shared), is(R"(bar\.warp|)" + barrier), is(any_use)},
            {is(wait), is(R"(.*\.sync)"), is(any_use)}};
  // A barrier with a count of threads is one role's, and tells other roles nothing of the set-up.
  const Matcher of_block = [is_barrier = is(barrier)](const Statement& other) {
    return is_barrier(other) && other.operands.find(',') == std::string::npos;
  };
  if (name == "bar.sync" || name == "barrier.sync")
    return {{is(any_use + R"(|.*\.wait_group)"), is(barrier), is(any_use)},
            {is(R"(mbarrier\.init)"), of_block, is(any_use)}};
  if (name.starts_with("fence.proxy"))
    return {
        {is(access), is(R"(fence\.proxy)"), is(asynchronous + "|" + arrival)},
        {is(wait), is(R"(fence\.proxy)"), is(asynchronous)}};  // After others' copies and loads.
  if (name.starts_with("fence.mbarrier_init"))  // An arrival that is not relaxed releases all.
    return {{is(R"(mbarrier\.init)"), is(R"(barrier\.cluster\.arrive$)"), is(any_use)}};
  if (name.starts_with("wgmma.fence"))
    return {{touches_products(mutant, is("wgmma.commit")), twin, is(R"(wgmma\.mma)")}};
  if (name == "griddepcontrol.wait")  // What a producer has fetched tells of its own wait.
    return {{is(R"(\.entry)"), is(R"(griddepcontrol\.wait|wgmma\.mma|ldmatrix)"),
             is(R"((ld|st|atom|red)\.global|cp\.|ret)")}};
  if (name.starts_with("tcgen05.fence::after"))
    return {{is(wait + R"(|bar\.sync|barrier\.)"), twin, is(transfer)}};
  if (name.starts_with("tcgen05.fence::before"))
    return {{is(transfer), twin, is(arrival + R"(|barrier\.)")}};
  // A load's registers are waited for wherever they are used.
  if (name.starts_with("tcgen05.wait::ld"))
    return {{is(R"(tcgen05\.ld)"), twin, is(arrival + R"(|barrier\.|tcgen05\.st)")}};
  if (name.starts_with("tcgen05.wait::st"))
    return {{is(R"(tcgen05\.st)"), twin, is(arrival + R"(|barrier\.|tcgen05\.ld)")}};
  if (family_of(mutant) != "groups") return {};

  const std::string queue = name.substr(0, std::min(name.find("commit"), name.find("wait")));
  const Matcher commits = is(queue + "commit"), waits = is(queue + "wait");
  const Matcher drains = [waits](const Statement& s) { return waits(s) && s.operands == "0"; };
  const Matcher counts = [waits](const Statement& s) { return waits(s) && s.operands != "0"; };
  if (waits(mutant) && queue == "wgmma.") {
    // It guards the products since the last wait, or if it leaves some running, the oldest group.
    const Statement* first = &mutant;
    while (!waits(first[-1]) && first->mnemonic != ".entry") --first;
    return {{commits, drains, is(any_use)},
            {commits, drains,
             touches_products(*first, drains(mutant) ? waits : is("wgmma.(commit|wait)"))}};
  }
  if (waits(mutant)) return {{commits, drains, is(any_use)}};
  // The next commit takes the operations over, but a wait that counts groups is then misled.
  const Matcher starts = is(asynchronous + R"(|cp\.async\.c[ag])");
  return {{starts, commits, is(queue + "wait|ret")}, {starts, drains, counts}};
}

}  // namespace kiln::test
