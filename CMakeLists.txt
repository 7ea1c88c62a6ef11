cmake_minimum_required(VERSION 3.25)
project(Kiln VERSION 0.1.0 LANGUAGES C CXX)

option(KILN_BUILD_COMPILER "Build the compiler, which needs LLVM and MLIR 22" ON)
option(KILN_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)

# Headers sit beside their sources and are included as "kiln/<folder>/...", as when installed.
set(KILN_INCLUDE_DIR ${PROJECT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${KILN_INCLUDE_DIR}/kiln)
foreach(folder compiler dsl kernels runtime tests tools)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${KILN_INCLUDE_DIR}/kiln/${folder} SYMBOLIC)
endforeach()
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/dsl/kiln.h ${KILN_INCLUDE_DIR}/kiln/kiln.h SYMBOLIC)

include(third_party/common.cmake)
add_subdirectory(runtime)
add_subdirectory(compiler/layout)
if(KILN_BUILD_COMPILER)
  add_subdirectory(compiler)
  add_subdirectory(kernels)
endif()
add_subdirectory(tools/kiln)  # After every library: it links those that exist.

if(KILN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
