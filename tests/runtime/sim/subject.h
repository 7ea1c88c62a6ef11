#pragma once

#include "kernels/library.h"
#include "runtime/plan.h"
#include "tests/compiler/targets/trials.h"
#include "tests/runtime/sim/support.h"

namespace kiln::test {

/// A library kernel's variant for a trial, with its arguments.
class Subject {
 public:
  explicit Subject(const Trial& trial, int sms, bool checks = true)
      : kernel_(trial.own != nullptr ? *trial.own : library_kernel(trial.kernel)),
        device_(
            make_simulator({.target = trial.target, .sms = sms, .checks = checks, .threads = 1})),
        settings_(trial.settings) {
    for (const Data& input : trial.inputs)
      arguments_.emplace_back(
          arrays_.emplace_back(*device_, input.dtype, input.shape, input.values));
    variant_ = kernel_.variant(trial.target, {arguments_, settings_});
  }

  const std::string& ptx() const { return variant_->ptx; }

  void run_with(const std::string& ptx) {
    const auto changed = std::make_shared<detail::Variant>(*variant_);
    changed->ptx = ptx;
    const std::shared_ptr<const detail::Variant> variants[] = {changed};
    run_call(Kernel(kernel_.name(), {kernel_.parameters().begin(), kernel_.parameters().end()},
                    variants),
             *device_, {arguments_, settings_});
  }

  std::optional<Error> error_with(const std::string& ptx) {
    try {
      run_with(ptx);
      return std::nullopt;
    } catch (const Error& error) {
      return error;
    }
  }

 private:
  Kernel kernel_;
  std::unique_ptr<Device> device_;
  std::vector<Array> arrays_;
  std::vector<Argument> arguments_;
  std::vector<Named> settings_;
  std::shared_ptr<const detail::Variant> variant_;
};

inline Trial on(const char* target, Trial trial) {
  trial.target = target;
  return trial;
}

}  // namespace kiln::test
