find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
add_test(NAME dependencies COMMAND Python3::Interpreter -B -m pytest -q -p no:cacheprovider
  ${CMAKE_CURRENT_SOURCE_DIR}/test_dependencies.py)
set_tests_properties(dependencies PROPERTIES ENVIRONMENT KILN_DEPS_DIR=${KILN_DEPS_DIR})

if(TARGET kiln-mlir)
  kiln_add_test(gnu-ld-test SOURCES gnu_ld_test.cpp LIBRARIES kiln-mlir)
  target_link_options(gnu-ld-test PRIVATE -fuse-ld=bfd)
endif()

if(NOT TARGET kiln-python OR NOT TARGET kiln-kernels OR NOT TARGET kiln-command)
  return()
endif()

add_test(NAME packages COMMAND Python3::Interpreter -B -m pytest -q -p no:cacheprovider
  ${CMAKE_CURRENT_SOURCE_DIR}/test_packages.py)
set_tests_properties(packages PROPERTIES
  ENVIRONMENT "KILN_BUILD_DIR=${PROJECT_BINARY_DIR};KILN_DEPS_DIR=${KILN_DEPS_DIR}")
