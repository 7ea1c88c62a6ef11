include(${PROJECT_SOURCE_DIR}/third_party/mlir.cmake)
include(${PROJECT_SOURCE_DIR}/third_party/assembler.cmake)

set(generated_dir ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated_dir})
set(tablegen ${KILN_MLIR_ROOT}/bin/mlir-tblgen -I ${KILN_MLIR_ROOT}/include -I ir ir/ops.td)
set(tables ${CMAKE_CURRENT_SOURCE_DIR}/ir/ops.td ${CMAKE_CURRENT_SOURCE_DIR}/ir/types.td)
foreach(job dialect:dialect enums:enum attributes:attrdef types:typedef ops:op)
  string(REPLACE ":" ";" job ${job})
  list(GET job 0 name)
  list(GET job 1 generator)
  add_custom_command(
    OUTPUT ${generated_dir}/kiln-${name}.h.inc ${generated_dir}/kiln-${name}.cpp.inc
    COMMAND ${tablegen} -gen-${generator}-decls
            --write-if-changed -o ${generated_dir}/kiln-${name}.h.inc
    COMMAND ${tablegen} -gen-${generator}-defs
            --write-if-changed -o ${generated_dir}/kiln-${name}.cpp.inc
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} DEPENDS ${tables})
  list(APPEND generated ${generated_dir}/kiln-${name}.h.inc)
endforeach()

# The compiler and the language are one library, with LLVM's symbols hidden inside.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp ${PROJECT_SOURCE_DIR}/dsl/*.cpp)
list(FILTER sources EXCLUDE REGEX "/compiler/layout/[^/]*$")
add_library(kiln SHARED ${sources} ${generated})
target_include_directories(kiln SYSTEM PRIVATE ${generated_dir} ${KILN_PTX_COMPILER_INCLUDE})
target_compile_options(kiln PRIVATE -O1 -Wno-deprecated-declarations -ffunction-sections -fdata-sections)
# Inlining MLIR's larger templates would add a tenth to the build, and save a cold JIT about 1%.
target_compile_options(kiln PRIVATE "$<$<CXX_COMPILER_ID:Clang>:SHELL:-mllvm -inline-threshold=15>")
target_precompile_headers(kiln PRIVATE <fmt/ranges.h> <map> <numeric> <llvm/ADT/TypeSwitch.h>
  <mlir/Dialect/LLVMIR/LLVMDialect.h> <mlir/Dialect/Math/IR/Math.h> <mlir/Transforms/RegionUtils.h>
  ir/builder.h ir/facts.h)
set_target_properties(kiln PROPERTIES UNITY_BUILD ${KILN_UNITY_BUILD} UNITY_BUILD_MODE GROUP)
foreach(source ${sources})
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME folder)
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
endforeach()
set_source_files_properties(codegen/libdevice.cpp PROPERTIES
                            COMPILE_DEFINITIONS KILN_LIBDEVICE="${KILN_LIBDEVICE}")
target_link_libraries(kiln PUBLIC kiln-runtime PRIVATE
  $<BUILD_INTERFACE:kiln-layout> $<BUILD_INTERFACE:kiln-fmt>
  $<BUILD_INTERFACE:kiln-mlir> ${KILN_ASSEMBLER})
target_link_options(kiln PRIVATE LINKER:--gc-sections,--as-needed,--exclude-libs=ALL,-z,defs)
