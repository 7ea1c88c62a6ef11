#pragma once

#include "runtime/array.h"
#include "runtime/ranges.h"
#include "tools/kiln/npy.h"

namespace kiln::cli {

/// One argument as the command line gave it.
struct Input {
  std::string_view name;  ///< Its parameter's.
  bool named = false;
  /// A number, or a tensor with no address yet.
  Argument value;
  /// A file's elements. A tensor that was only described has none.
  std::optional<HostTensor> contents;

  bool is_tensor() const { return value.kind == Argument::Kind::tensor; }
};

/// Reads INPUT and KEY=VALUE words. A tensor is a file or a description: `bf16[64,128]`, or
/// `bf16[64,128]T` for one stored with its last two axes swapped. Floating tensors become `dtype`.
/// Given `ranges`, an extent may be such as `1..4096`. The tensor then has the last of those.
std::vector<Input> parse_inputs(const Kernel& kernel, std::span<const std::string> words,
                                std::optional<DType> dtype,
                                std::vector<SizeRange>* ranges = nullptr);

/// Moves the inputs that came from files to `device`. The result owns their memory.
std::vector<Array> upload_files(std::vector<Input>& inputs, Device& device);

/// Keeps alive what a `Call` points at.
struct OwnedCall {
  explicit OwnedCall(const std::vector<Input>& inputs);
  operator Call() const { return {positional, named, workspace}; }

  std::vector<Argument> positional;
  std::vector<Named> named;
  WorkspaceView workspace;
};

std::vector<int64_t> shape_of(const TensorView& tensor);
size_t bytes_of(const TensorView& tensor);

/// Such as "rms_norm(x, weight, eps=1e-05)".
std::string signature(const Kernel& kernel);

}  // namespace kiln::cli
