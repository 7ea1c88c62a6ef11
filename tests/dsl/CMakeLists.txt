file(GLOB sources CONFIGURE_DEPENDS *.cpp)
kiln_add_test(language-test SOURCES ${sources} LIBRARIES kiln kiln-sim)
target_compile_options(language-test PRIVATE -O0 -Wno-deprecated-declarations)
target_precompile_headers(language-test PRIVATE <catch2/catch_test_macros.hpp> <algorithm> <cmath>
                          <functional> <memory> <random> <span> <string> <vector>)
