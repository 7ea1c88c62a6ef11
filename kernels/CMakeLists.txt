file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(kiln-kernels SHARED ${sources})
target_link_libraries(kiln-kernels PUBLIC kiln)
# This code only traces, which takes little time, so a quick build is worth more.
target_compile_options(kiln-kernels PRIVATE -O0)
target_precompile_headers(kiln-kernels PRIVATE <algorithm> <cmath> ../dsl/kiln.h)
