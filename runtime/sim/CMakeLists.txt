file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(kiln-sim SHARED ${sources})
target_link_libraries(kiln-sim PUBLIC kiln-runtime PRIVATE Threads::Threads kiln-fmt)
# Each PTX operation rounds by itself, so the host compiler must not fuse any.
target_compile_options(kiln-sim PRIVATE -ffp-contract=off -fno-math-errno)
target_precompile_headers(kiln-sim PRIVATE <algorithm> <atomic> <cmath> <deque> <functional> <map>
  <memory> <mutex> <optional> <span> <string> <unordered_map> <utility> <vector>)

# Lanes are vectorised and MMAs need FMA, so use AVX2 where the building machine has it. A build for
# other machines sets KILN_SIM_AVX2 itself.
include(CheckCXXSourceRuns)
if(NOT CMAKE_CROSSCOMPILING)
  check_cxx_source_runs(
    "int main() { return !(__builtin_cpu_supports(\"avx2\") && __builtin_cpu_supports(\"fma\")); }"
    KILN_SIM_AVX2)
endif()
if(KILN_SIM_AVX2)
  target_compile_options(kiln-sim PRIVATE -march=x86-64-v3)
endif()
