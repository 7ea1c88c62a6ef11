add_library(kiln-sim SHARED
  # From text to a program.
  lexer.cpp constants.cpp term_parser.cpp parser.cpp vector_registers.cpp module_data.cpp
  decoder.cpp operands.cpp specials.cpp
  # Instructions.
  atomic_ops.cpp barrier_ops.cpp collective_ops.cpp compare_ops.cpp control.cpp convert_ops.cpp
  copy_ops.cpp float_ops.cpp integer_ops.cpp launch_control.cpp matrix_ops.cpp mbarrier.cpp
  memory_ops.cpp numbers.cpp system_calls.cpp tensor_map.cpp video_ops.cpp
  # Tensor cores.
  mma.cpp product.cpp shared_matrix.cpp tensor_memory.cpp tensor_product.cpp wgmma.cpp wmma.cpp
  # The machine.
  cluster.cpp global_memory.cpp memory.cpp scheduler.cpp simulator.cpp warp.cpp
  # The checks and counts.
  clock.cpp poison.cpp report.cpp shadow.cpp traffic.cpp)
target_link_libraries(kiln-sim PUBLIC kiln-runtime PRIVATE Threads::Threads fmt::fmt-header-only)
# Each PTX operation rounds by itself, so the host compiler must not fuse any.
target_compile_options(kiln-sim PRIVATE -ffp-contract=off -fno-math-errno)
kiln_precompile(kiln-sim <algorithm> <atomic> <cmath> <deque> <functional> <map>
  <memory> <mutex> <optional> <span> <string> <unordered_map> <utility> <vector>)

# Lanes are vectorised and MMAs need FMA, so use AVX2 where the building machine has it.
include(CheckCXXSourceRuns)
if(NOT CMAKE_CROSSCOMPILING)
  check_cxx_source_runs(
    "int main() { return !(__builtin_cpu_supports(\"avx2\") && __builtin_cpu_supports(\"fma\")); }"
    KILN_SIM_AVX2)
endif()
if(KILN_SIM_AVX2)
  target_compile_options(kiln-sim PRIVATE -march=x86-64-v3)
endif()
