// Only a compiled variant has guards, which say what else it serves. So a range is covered in
// rounds: trace a sample of the calls that nothing serves yet, which is quick, compile one call for
// each distinct trace, and see what is left.

#include "runtime/internal/call_range.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "runtime/internal/parallel.h"
#include "runtime/internal/text.h"

namespace kiln::detail {
namespace {

constexpr int64_t most_calls = 1 << 20;
constexpr size_t most_variants = 256, calls_in_a_job = 256;
constexpr int samples = 96;

/// Axes that were packed outside `axis` stay so.
void resize(TensorView& tensor, int axis, int64_t extent) {
  const TensorView before = tensor;
  tensor.shape[axis] = extent;
  std::array<bool, max_rank> moved{};
  for (int inner = axis; inner >= 0;) {
    moved[inner] = true;
    int outer = tensor.rank - 1;
    while (outer >= 0 && (moved[outer] || before.strides[inner] == 0 ||
                          before.strides[outer] != before.strides[inner] * before.shape[inner]))
      --outer;
    if (outer >= 0)
      tensor.strides[outer] = tensor.strides[inner] * std::max<int64_t>(tensor.shape[inner], 1);
    inner = outer;
  }
}

}  // namespace

CallRange::CallRange(const Interface& interface, const Call& largest,
                     std::span<const SizeRange> ranges)
    : largest_(largest), bound_(interface, largest) {
  if (bound_.size() > bound_.parameter_count())
    refuse(interface.name, ": the example of a range of sizes takes no outputs");
  for (const auto& [name, axis, least] : ranges) {
    const auto argument =
        static_cast<int>(std::ranges::find(interface.parameters, name, &Parameter::name) -
                         interface.parameters.begin());
    if (argument == bound_.parameter_count() || !bound_.is_tensor(argument) || axis < 0 ||
        axis >= bound_.tensor(argument).rank)
      refuse(interface.name, ": the example has no tensor '", name, "' with an axis ", axis);
    const int64_t most = bound_.tensor(argument).shape[axis];
    if (least < 0 || least > most)
      refuse(interface.name, ": the range from ", least, " to ", most, " on axis ", axis, " of '",
             name, "' holds no size");
    const auto twin = std::ranges::find_if(
        extents_, [&](const Extent& other) { return other.least == least && other.most == most; });
    const bool is_tied = twin != extents_.end();
    if (!is_tied && most - least >= most_calls / count_)
      refuse(interface.name, ": these ranges span more than ", most_calls, " calls");
    extents_.push_back({argument, axis, least, most, is_tied ? twin->period : count_});
    if (!is_tied) count_ *= most - least + 1;
  }
}

void CallRange::visit(int64_t number, const std::function<void(const BoundCall&)>& use) const {
  std::vector<Argument> positional(largest_.positional.begin(), largest_.positional.end());
  std::vector<Named> named(largest_.named.begin(), largest_.named.end());
  for (const Extent& e : extents_) {
    const int64_t extent = e.most - number / e.period % (e.most - e.least + 1);
    for (size_t i = 0; i < positional.size(); ++i)
      if (bound_.source(e.argument) == &largest_.positional[i])
        resize(positional[i].tensor, e.axis, extent);
    for (size_t i = 0; i < named.size(); ++i)
      if (bound_.source(e.argument) == &largest_.named[i].value)
        resize(named[i].value.tensor, e.axis, extent);
  }
  use(BoundCall(bound_.interface(), {positional, named}));
}

std::vector<int64_t> CallRange::find_distinct(const VariantTable& table, const Place& place,
                                              const std::vector<int64_t>& numbers) const {
  // Small sizes come last, and differ most.
  std::vector<int64_t> sample;
  for (int i = 0; i < samples; ++i) {
    const double from_end = std::pow(static_cast<double>(numbers.size()), i / (samples - 1.0));
    sample.push_back(numbers[numbers.size() - static_cast<size_t>(std::lround(from_end))]);
  }
  sample.erase(std::unique(sample.begin(), sample.end()), sample.end());
  std::vector<std::string> traces(sample.size());
  in_parallel(sample.size(), [&](size_t i) {
    visit(sample[i], [&](const BoundCall& call) {
      traces[i] = table.ir(place, call);
      for (const ArgumentKey& key : call.keys()) traces[i] += concat(" ", key.type);
    });
  });
  std::set<std::string_view> seen;
  std::vector<int64_t> distinct;
  for (size_t i = 0; i < sample.size(); ++i)
    if (seen.insert(traces[i]).second) distinct.push_back(sample[i]);
  return distinct;
}

std::vector<const Executable*> CallRange::cover(VariantTable& table, const Place& place) const {
  std::vector<const Executable*> serving(count_);
  std::vector<int64_t> left(count_);
  std::iota(left.begin(), left.end(), 0);
  for (size_t compiled = 0;;) {
    in_parallel((left.size() + calls_in_a_job - 1) / calls_in_a_job, [&](size_t job) {
      const auto values = std::make_unique<Values>();
      const size_t first = job * calls_in_a_job;
      for (size_t i = first; i < std::min(first + calls_in_a_job, left.size()); ++i)
        visit(left[i],
              [&](const BoundCall& call) { serving[left[i]] = table.find(place, call, *values); });
    });
    std::erase_if(left, [&](int64_t number) { return serving[number] != nullptr; });
    if (left.empty()) break;
    if (table.source() == nullptr)
      visit(left[0], [&](const BoundCall& call) { table.explain_miss(place, call); });
    const std::vector<int64_t> distinct = find_distinct(table, place, left);
    compiled += distinct.size();
    if (compiled > most_variants)
      refuse(bound_.interface().name, ": these ranges need more than ", most_variants, " variants");
    in_parallel(distinct.size(), [&](size_t i) {
      visit(distinct[i], [&](const BoundCall& call) { table.add_variant(place, call); });
    });
  }
  // Smaller calls may break a requirement, and are then refused when they are made.
  table.select(place, bound_, *std::make_unique<Values>());
  std::set<const Executable*> seen;
  std::erase_if(serving, [&](const Executable* one) { return !seen.insert(one).second; });
  return serving;
}

std::shared_ptr<const Variant> CallRange::confine(const Variant& variant) const {
  auto confined = std::make_shared<Variant>(variant);
  Plan& plan = confined->plan;
  for (const Extent& e : extents_) {
    const Interface& interface = bound_.interface();
    plan.requirements.push_back(
        {guard_extent(plan, e.argument, e.axis, e.least, e.most),
         concat(interface.name, ": its bundle serves sizes from ", e.least, " to ", e.most,
                " on axis ", e.axis, " of ", interface.label(e.argument))});
  }
  return confined;
}

}  // namespace kiln::detail
