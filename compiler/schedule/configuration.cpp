#include "compiler/schedule/configuration.h"

#include "compiler/passes/passes.h"
#include "compiler/schedule/schedule.h"
#include "runtime/internal/knobs.h"

namespace kiln::ir {

namespace {

std::string prefix_for(size_t launch) {
  return launch == 0 ? "schedule_" : fmt::format("schedule{}_", launch + 1);
}

}  // namespace

void settle_schedules(ModuleOp module) {
  ProgramOp program = *module.getOps<ProgramOp>().begin();
  size_t index = 0;
  for (LaunchOp launch : program.getOps<LaunchOp>()) {
    NamedAttrList fields;
    for (const Choice& choice : kiln::detail::Knobs::take_all(prefix_for(index++)))
      if (!choice.name.empty())
        fields.set(choice.name, Builder(module).getI64IntegerAttr(choice.value));
    if (!fields.empty())
      launch->setAttr(schedule_attribute, fields.getDictionary(module.getContext()));
  }
}

std::vector<Configuration> runners_up_of(ModuleOp module, bool may_split_sums) {
  const SmallVector<LaunchOp> launches = collect<LaunchOp>(module);
  std::vector<Configuration> all;
  if (llvm::any_of(launches, [](LaunchOp op) { return op->hasAttr(schedule_attribute); }))
    return all;
  for (auto [index, launch] : llvm::enumerate(launches)) {
    for (const NamedPass* pass = all_passes().begin(); pass->run != pipeline_loops; ++pass)
      pass->run(launch);
    const auto list = launch->getAttrOfType<ArrayAttr>(runners_up_attribute);
    for (const Attribute schedule : list ? list.getValue() : ArrayRef<Attribute>()) {
      if (!may_split_sums && Schedule::of(launch, cast<DictionaryAttr>(schedule)).splits_sums())
        continue;
      Configuration& choices = all.emplace_back();
      for (const NamedAttribute field : cast<DictionaryAttr>(schedule))
        choices.push_back({prefix_for(index) + field.getName().str(),
                           cast<IntegerAttr>(field.getValue()).getInt()});
    }
  }
  return all;
}

}  // namespace kiln::ir
