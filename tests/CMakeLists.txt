kiln_package(catch2)
find_package(Catch2 3 REQUIRED PATHS ${KILN_CATCH2_ROOT} NO_DEFAULT_PATH)

# kiln_add_test(NAME SOURCES a.cpp... LIBRARIES target...) builds one Catch2 program.
function(kiln_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} Catch2::Catch2WithMain kiln-fmt)
  target_compile_options(${name} PRIVATE -O1)
  add_test(NAME ${name} COMMAND ${name})
  # Catch2's status is 4 both when all cases skip and when four assertions fail, so read its summary.
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION
    "test cases: +[0-9]+ \\|( +0 passed \\|)? +[0-9]+ skipped")
endfunction()

set(KILN_FRAMEWORKS_PYTHON "" CACHE FILEPATH
  "A Python with PyTorch, JAX and transformers, whose tests then fail where they would skip")

# kiln_add_pytest(NAME SCRIPT VARIABLE=VALUE...) runs one file, which may need those frameworks.
function(kiln_add_pytest name script)
  set(python Python3::Interpreter)
  if(KILN_FRAMEWORKS_PYTHON)
    set(python ${KILN_FRAMEWORKS_PYTHON})
  endif()
  add_test(NAME ${name} COMMAND ${python} -B -m pytest -q -p no:cacheprovider ${script})
  set_property(TEST ${name} PROPERTY
    ENVIRONMENT ${ARGN} KILN_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache)
  # pytest exits with an error if a missing package skips a whole file. CuPy needs a GPU.
  if(NOT KILN_FRAMEWORKS_PYTHON OR name STREQUAL python-cupy)
    set_property(TEST ${name} PROPERTY SKIP_REGULAR_EXPRESSION "(^|\n)[0-9]+ skipped in ")
  endif()
endfunction()

add_subdirectory(compiler/layout)
add_subdirectory(cli)
add_subdirectory(fuzz)
add_subdirectory(runtime)
add_subdirectory(runtime/sim)
if(TARGET kiln-kernels)
  add_subdirectory(kernels)
  add_subdirectory(compiler/passes)
  add_subdirectory(dsl)
  add_subdirectory(compiler/targets)
endif()
add_subdirectory(python)
add_subdirectory(packages)
add_subdirectory(examples)
