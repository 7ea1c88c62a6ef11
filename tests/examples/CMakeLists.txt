if(NOT TARGET kiln-kernels OR NOT TARGET kiln-command)
  return()
endif()
find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

add_subdirectory(${PROJECT_SOURCE_DIR}/examples/llama llama)
# The packages' test builds this outside the tree. Here it gives the linter its generated header.
add_subdirectory(${PROJECT_SOURCE_DIR}/examples/ahead_of_time ahead_of_time)

file(GLOB scripts CONFIGURE_DEPENDS test_*.py)
foreach(script IN LISTS scripts)
  cmake_path(GET script STEM stem)
  string(REPLACE "test_" "example-" name ${stem})
  kiln_add_pytest(${name} ${script} KILN_BUILD_DIR=${PROJECT_BINARY_DIR})
endforeach()
