#pragma once

#include <atomic>
#include <cstring>
#include <functional>
#include <string>
#include <vector>

#include "runtime/array.h"
#include "runtime/error.h"
#include "runtime/plan.h"

// Plans are made by hand here, so that the runtime is tested without the compiler.
namespace kiln::test {

using detail::ExprId;
using Op = detail::Expr::Op;

/// Stands in for the tracer: it starts a variant with the request's signature.
class Builder {
 public:
  Builder(const detail::Request& request, const std::vector<Parameter>& parameters);

  ExprId op(Op op, int a = 0, int b = 0, int c = 0);
  ExprId constant(int64_t value);
  int64_t value(ExprId id) const;
  /// As in the DSL.
  bool choose(ExprId condition);
  /// Returns the output's number as an argument.
  int output(DType dtype, const std::vector<ExprId>& shape);
  /// Returns the workspace's address.
  ExprId workspace(const std::string& name, ExprId bytes, bool zeroed);
  detail::Launch& launch(const std::string& entry, ExprId blocks, int threads,
                         const std::vector<ExprId>& arguments = {});

  int max_cluster;  ///< The request's.
  detail::Variant variant;
  detail::Plan& plan = variant.plan;

 private:
  const std::vector<Parameter>& parameters_;
  std::vector<Argument> arguments_;
};

/// `compilations`, if given, counts the calls of `trace`.
Kernel hand_made(const std::string& name, const std::vector<Parameter>& parameters,
                 const std::function<void(Builder&)>& trace,
                 std::atomic<int>* compilations = nullptr);

/// `scale(x, factor = 2)`, for a dense f32 vector, with PTX that runs.
Kernel scale_kernel(std::atomic<int>* compilations = nullptr);
/// `total(x)`: atomics into a zeroed workspace, and a second launch that copies it out.
Kernel total_kernel();
/// Launches nothing but "k", whose output is like its input `x`; `more` adds to the plan.
Kernel like_input(const std::function<void(Builder&)>& more = {},
                  std::atomic<int>* compilations = nullptr);

/// A view at a made-up address, for devices that touch no memory.
TensorView view_at(uintptr_t address, DType dtype, const std::vector<int64_t>& shape,
                   const std::vector<int64_t>& strides = {});

/// The message of the `Error` that `action` throws, or "no error".
std::string error_of(const std::function<void()>& action);

/// A GPU that does nothing.
class IdleDevice : public Device {
 public:
  std::string name() const override { return "idle"; }
  std::string_view target() const override { return "sm_90a"; }
  int sm_count() const override { return 6; }
  bool is_simulator() const override { return false; }
  int ordinal() const override { return 0; }
  void* allocate(size_t) override { return reinterpret_cast<void*>(0x70000000); }
  void release(void*) noexcept override {}
  void upload(void*, const void*, size_t) override {}
  void download(void*, const void*, size_t) override {}
  void fill(void*, uint8_t, size_t, void*) override {}
  void synchronize(void*) override {}
  detail::Function load(std::string_view, std::span<const char>, std::string_view,
                        uint32_t) override {
    return this;
  }
  int resident_blocks(detail::Function, const detail::LaunchConfig&) override { return 12; }
  void encode_tensor_map(const detail::TensorMapSpec&, void* map) override {
    std::memset(map, 1, 128);
  }
  void launch(detail::Function, const detail::LaunchConfig&, void**, void*) override { ++launches; }

  std::atomic<int> launches = 0;
};

/// A fresh directory that is removed with its contents.
class TemporaryDirectory {
 public:
  TemporaryDirectory();
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory();

  std::string path;
};

}  // namespace kiln::test
