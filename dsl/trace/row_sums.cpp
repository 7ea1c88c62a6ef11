#include "dsl/trace/row_sums.h"

#include <algorithm>

namespace kiln::detail {

using Kind = RowGraph::Kind;

int RowSums::append(RowGraph::Node node) {
  const bool reduces = RowGraph::reduces(node.kind);
  for (const int operand : node.operands) {
    node.varies |= at(operand).varies && !reduces;
    node.level = std::max(node.level, at(operand).level);
  }
  if (reduces && node.kind != Kind::pick) ++node.level;
  graph_.nodes.push_back(std::move(node));
  return static_cast<int>(graph_.nodes.size()) - 1;
}

int RowSums::arithmetic(Kind kind, std::vector<int> operands) {
  if (kind == Kind::add || kind == Kind::multiply) std::ranges::sort(operands);
  // In a gradient, a * r + (b * s + k) is two multiply-adds, where (a * r + b * s) + k is three.
  for (const int side : {0, 1}) {
    if (kind != Kind::add) break;
    const int pair = operands[side], constant = operands[1 - side];
    if (pair < first_derived_ || at(pair).kind != Kind::add || at(constant).varies) continue;
    const int first = at(pair).operands[0], second = at(pair).operands[1];
    if (at(first).varies && at(second).varies)
      return arithmetic(kind, {first, arithmetic(kind, {second, constant})});
  }
  const int node = statistic(kind, operands);
  graph_.nodes[node].apply = [kind](const Values& v) {
    return kind == Kind::add        ? v[0] + v[1]
           : kind == Kind::subtract ? v[0] - v[1]
           : kind == Kind::multiply ? v[0] * v[1]
                                    : -v[0];
  };
  return node;
}

int RowSums::statistic(Kind kind, const std::vector<int>& operands, MathOptions math) {
  const auto [place, is_new] =
      known_.try_emplace({kind, operands, math.rounding, math.flush_to_zero});
  if (is_new) place->second = append({.kind = kind, .operands = operands, .math = math});
  return place->second;
}

int RowSums::mean(int x) {
  if (!at(x).varies) return x;
  const int found = at(x).kind == Kind::multiply ? moment(at(x).operands) : -1;
  return found >= 0 ? found : statistic(Kind::mean, {x});
}

int RowSums::sum(int x) {
  if (!at(x).varies) return times_length(x);
  int total = -1;
  for (Term term : expand(x, 0)) {
    if (term.factors.size() == 1 && centred(term.factors[0]) >= 0) continue;  // It sums to zero.
    const int average = moment(term.factors);
    term.scales.push_back(average >= 0 ? times_length(average)
                                       : statistic(Kind::sum, {product(term.factors)}));
    int part = product(term.scales);
    if (term.negative) part = arithmetic(Kind::negate, {part});
    total = total < 0 ? part : arithmetic(Kind::add, {total, part});
  }
  const int plain = statistic(Kind::sum, {x});
  return total >= 0 && at(total).level < at(plain).level ? total : plain;
}

int RowSums::centred(int node) const {
  if (at(node).kind != Kind::subtract) return -1;
  const int x = at(node).operands[0];
  const RowGraph::Node& centre = at(at(node).operands[1]);
  return centre.kind == Kind::mean && centre.operands[0] == x ? x : -1;
}

std::vector<RowSums::Term> RowSums::expand(int node, int depth) const {
  constexpr int deepest = 10;
  const RowGraph::Node& own = at(node);
  if (!own.varies) return {{.scales = {node}}};
  std::vector<Term> whole{{.factors = {node}}};
  const auto varies = [&](int operand) { return at(operand).varies; };
  if (own.kind == Kind::multiply && node < first_derived_ && depth == 0 &&
      std::ranges::all_of(own.operands, varies))
    return {{.factors = own.operands}};
  if (node < first_derived_ || depth == deepest || own.kind < Kind::add ||
      (own.kind != Kind::multiply && !std::ranges::all_of(own.operands, varies)))
    return whole;

  std::vector<Term> terms = expand(own.operands[0], depth + 1);
  if (own.kind == Kind::negate) {
    for (Term& term : terms) term.negative ^= true;
    return terms;
  }
  std::vector<Term> others = expand(own.operands[1], depth + 1);
  if (own.kind != Kind::multiply) {
    for (Term& term : others) term.negative ^= own.kind == Kind::subtract;
    terms.insert(terms.end(), others.begin(), others.end());
    constexpr size_t most_terms = 8;
    return terms.size() <= most_terms ? terms : whole;
  }
  if (terms.size() > 1 && others.size() > 1) return whole;
  if (others.size() > 1) std::swap(terms, others);
  const Term& common = others[0];
  for (Term& term : terms) {
    term.negative ^= common.negative;
    term.scales.insert(term.scales.end(), common.scales.begin(), common.scales.end());
    term.factors.insert(term.factors.end(), common.factors.begin(), common.factors.end());
  }
  return terms;
}

int RowSums::product(const std::vector<int>& factors) {
  int result = factors[0];
  for (size_t i = 1; i < factors.size(); ++i)
    result = arithmetic(Kind::multiply, {result, factors[i]});
  return result;
}

int RowSums::times_length(int node) {
  const auto apply = [length = length_](const Values& v) {
    return v[0] * cast(length, v[0].dtype());
  };
  return append({.operands = {node}, .apply = apply});
}

int RowSums::moment(std::vector<int> factors) {
  const auto found = std::ranges::find_if(factors, [&](int node) { return centred(node) >= 0; });
  if (found == factors.end() || factors.size() < 2) return -1;
  const int deviation = *found, x = centred(deviation);
  factors.erase(found);
  const int other = product(factors);
  if (other == deviation) return statistic(Kind::variance, {x});
  return at(other).varies && at(other).level <= at(x).level
             ? statistic(Kind::covariance, {x, other})
             : -1;
}

}  // namespace kiln::detail
