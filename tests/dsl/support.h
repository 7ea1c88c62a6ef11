#pragma once

#include <catch2/catch_test_macros.hpp>
#include <limits>

#include "dsl/kiln.h"
#include "runtime/array.h"
#include "tests/dsl/host_tile.h"

namespace kiln::test {

inline constexpr Number inf = std::numeric_limits<Number>::infinity();
inline constexpr Number nan = std::numeric_limits<Number>::quiet_NaN();

/// The simulator, and the GPU if there is one.
std::vector<Device*> devices();
Device& simulator_for(const std::string& target);

Array upload(Device& device, const HostTile& tile);
HostTile download(const Array& array);
HostTile list(DType dtype, const Numbers& values);
/// Whole numbers from `low` to `high`, the same in each run.
HostTile random_tile(DType dtype, const Index& shape, int64_t low, int64_t high, int seed = 0);

/// Empty if the numbers agree to within `tolerance` times their size. NaN agrees with NaN, and
/// unless the tolerance is positive, -0.0 differs from 0.0.
std::string difference(const Numbers& actual, const Numbers& expected, Number tolerance = 0);

/// One result of a kernel and what it should be.
struct Claim {
  Claim(const Operand& actual, HostTile wanted, Number within = 0);
  /// In row-major order, whatever the shape and type.
  Claim(const Operand& actual, const Numbers& wanted, Number within = 0);

  Operand value;
  HostTile expected;
  Number tolerance;
};
using Claims = std::vector<Claim>;

/// On each device, loads each input as one tile in one block, and checks what `body` claims.
void check_tiles(const std::vector<HostTile>& inputs,
                 const std::function<Claims(const Values&)>& body, LaunchOptions options = {});

using Tensors = std::vector<Tensor>;
/// A kernel of `count` tensors, any of which it may write.
Kernel kernel_of(size_t count, const std::function<void(const Tensors&)>& program);
void launch_on(Device& device, const Kernel& kernel, const std::vector<Array>& tensors);
/// On each device, runs the host program, and checks the last tensor.
void check_program(const std::vector<HostTile>& tensors,
                   const std::function<void(const Tensors&)>& program, const Numbers& expected);
/// Likewise for the body of one block.
void check_block(const std::vector<HostTile>& tensors,
                 const std::function<void(const Tensors&)>& body, const Numbers& expected,
                 LaunchOptions options = {});

/// `body`, in a launch and given f32[8,8], must be refused at a line of this call's, which is
/// `lines_down` from its first, with `cause` in the message.
void check_mistake(const std::string& cause, int lines_down,
                   const std::function<void(const Tensor&)>& body,
                   Location where = Location::current());

}  // namespace kiln::test
