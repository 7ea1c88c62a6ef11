# kiln_add_fuzzer(NAME SOURCES a.cpp... [LIBRARIES target...]) builds build/bin/fuzz-NAME, which
# `tools/dev fuzz` runs on the seeds in seeds/NAME/. Only SOURCES are instrumented, so list the
# code under test there.
add_custom_target(fuzzers)
function(kiln_add_fuzzer name)
  if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    return()
  endif()
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=undefined)
  add_executable(fuzz-${name} EXCLUDE_FROM_ALL ${arg_SOURCES})
  target_compile_options(fuzz-${name} PRIVATE -O1 -gline-tables-only ${sanitizers})
  target_link_options(fuzz-${name} PRIVATE ${sanitizers})
  target_link_libraries(fuzz-${name} PRIVATE ${arg_LIBRARIES} kiln-fmt)
  add_dependencies(fuzzers fuzz-${name})
endfunction()

file(GLOB layout_sources ${PROJECT_SOURCE_DIR}/compiler/layout/*.cpp)
kiln_add_fuzzer(layout SOURCES layout_fuzzer.cpp ${layout_sources})
kiln_add_fuzzer(npy SOURCES npy_fuzzer.cpp ${PROJECT_SOURCE_DIR}/tools/kiln/npy.cpp
  LIBRARIES kiln-runtime)
kiln_add_fuzzer(safetensors SOURCES safetensors_fuzzer.cpp
  ${PROJECT_SOURCE_DIR}/runtime/safetensors.cpp LIBRARIES kiln-runtime runtime-dependencies)
kiln_add_fuzzer(bundle SOURCES bundle_fuzzer.cpp ../runtime/support.cpp
  $<TARGET_PROPERTY:kiln-runtime,KILN_SOURCE_PATHS> LIBRARIES runtime-dependencies)

file(GLOB_RECURSE simulator_sources ${PROJECT_SOURCE_DIR}/runtime/sim/*.cpp)
kiln_add_fuzzer(ptx SOURCES ptx_fuzzer.cpp ${simulator_sources} LIBRARIES kiln-runtime)
