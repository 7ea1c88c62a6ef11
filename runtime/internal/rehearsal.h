#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/internal/bound_call.h"

namespace kiln::detail {

/// A call on private copies of its tensors, so that it can be repeated and leave no mark. A tensor
/// with no address is made up: an input of random numbers, an output of zeros.
class Rehearsal {
 public:
  /// The tensors that a run wrote, in stretches.
  struct Results {
    struct Stretch {
      int argument;
      size_t offset;
      std::string bytes;
    };
    std::vector<Stretch> stretches;
  };

  Rehearsal(const Kernel& kernel, Device& device, const Call& call);

  /// The call's parameters and outputs, at the first copy's addresses.
  std::span<const Argument> arguments() const { return copies_[0]; }
  /// Runs `kernel` once from the call's own values, and keeps what a comparison needs.
  Results run(const Kernel& kernel);
  /// Runs `kernel` once more, with the caller's workspace.
  void launch(const Kernel& kernel, WorkspaceView workspace);
  /// Says where the two first differ by more than another order of sums explains, or is empty.
  std::string difference(const Results& results, const Results& expected) const;
  /// Each kernel's median seconds a call, over alternating rounds that last about `seconds`. The
  /// copies are used in turn, which keeps them out of L2.
  std::vector<double> race(std::span<const Kernel* const> kernels, double seconds);

 private:
  void* allocate(size_t bytes);
  TensorView copy_of(const TensorView& tensor);
  void make_up(TensorView& tensor, bool is_output);
  void reserve_workspace(const Kernel& kernel);
  template <class Action>
  auto with_call(size_t copy, const Action& action) const;

  Device& device_;
  Interface interface_;
  std::vector<std::shared_ptr<void>> memory_;
  std::vector<Argument> originals_;
  std::vector<std::vector<Argument>> copies_;
  std::vector<int> written_;
  WorkspaceView workspace_;
  size_t turn_ = 0;
};

}  // namespace kiln::detail
