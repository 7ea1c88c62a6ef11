#include "compiler/schedule/schedule.h"

namespace kiln::ir {

namespace {

constexpr size_t most_products = 64;

struct FieldOfSchedule {
  llvm::StringLiteral name;
  int Schedule::* member;
  int most = 1;
};

constexpr FieldOfSchedule fields[] = {
    {"persistent", &Schedule::persistent}, {"pairs", &Schedule::pairs},
    {"alternate", &Schedule::alternate},   {"occupancy", &Schedule::occupancy, 2},
    {"split", &Schedule::split},           {"hold", &Schedule::hold},
    {"overlap", &Schedule::overlap},       {"turns", &Schedule::turns},
    {"stages", &Schedule::stages, 32},     {"parts", &Schedule::parts, 8},
    {"stream_k", &Schedule::stream_k},     {"epilogue", &Schedule::epilogue}};

SmallVector<std::pair<std::string, int>> entries_of(const Schedule& schedule) {
  SmallVector<std::pair<std::string, int>> entries;
  for (const auto& field : fields) entries.emplace_back(field.name, schedule.*field.member);
  for (auto [index, lag] : llvm::enumerate(schedule.lags))
    entries.emplace_back(fmt::format("lag{}", index + 1), lag);
  return entries;
}

}  // namespace

Schedule Schedule::of(LaunchOp launch, DictionaryAttr settled) {
  Schedule schedule;
  for (const NamedAttribute entry : settled ? settled.getValue() : ArrayRef<NamedAttribute>()) {
    StringRef name = entry.getName();
    const auto value_up_to = [&](int most) {
      const auto value = dyn_cast<IntegerAttr>(entry.getValue());
      if (!value || value.getInt() < 0 || value.getInt() > most)
        fail(launch, "a schedule's '{}' is from 0 to {}", entry.getName().str(), most);
      return static_cast<int>(value.getInt());
    };
    const auto* field = llvm::find_if(fields, [&](const auto& f) { return f.name == name; });
    size_t number = 0;
    if (field != std::end(fields)) {
      schedule.*field->member = value_up_to(field->most);
    } else if (name.consume_front("lag") && !name.getAsInteger(10, number) &&
               number - 1 < most_products) {
      schedule.lags.resize(std::max(schedule.lags.size(), number));
      schedule.lags[number - 1] = value_up_to(most_lag);
    } else {
      fail(launch, "a schedule has no '{}'; it has {}, lag1, lag2 and so on", entry.getName().str(),
           llvm::join(llvm::map_to_vector(fields, [](const auto& f) { return f.name; }), ", "));
    }
  }
  return schedule;
}

DictionaryAttr Schedule::to_attribute(MLIRContext* context) const {
  NamedAttrList list;
  for (const auto& [name, value] : entries_of(*this))
    list.append(name, Builder(context).getI64IntegerAttr(value));
  return list.getDictionary(context);
}

std::string Schedule::to_string() const {
  SmallVector<std::string> words;
  for (const auto& [name, value] : entries_of(*this))
    if (value != 0) words.push_back(fmt::format("{}={}", name, value));
  return words.empty() ? "as written" : llvm::join(words, " ");
}

bool Schedule::agrees_with(DictionaryAttr settled) const {
  if (!settled) return true;
  const DictionaryAttr own = to_attribute(settled.getContext());
  return llvm::all_of(
      settled, [&](NamedAttribute entry) { return own.get(entry.getName()) == entry.getValue(); });
}

}  // namespace kiln::ir
