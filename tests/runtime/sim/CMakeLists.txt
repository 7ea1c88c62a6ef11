find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

file(GLOB scripts CONFIGURE_DEPENDS test_*.py)
foreach(script IN LISTS scripts)
  cmake_path(GET script STEM stem)
  string(REPLACE "test_" "sim-" name ${stem})
  add_test(NAME ${name} COMMAND Python3::Interpreter -B -m pytest -q -p no:cacheprovider ${script})
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT KILN_COMMAND=$<TARGET_FILE:kiln-command>
    SKIP_REGULAR_EXPRESSION "\n[0-9]+ skipped in ")
endforeach()

if(TARGET kiln-kernels)
  kiln_add_test(sim-dsl-test SOURCES debugging_test.cpp dsl_twins_test.cpp scheduler_test.cpp
            threads_test.cpp
    LIBRARIES kiln kiln-sim)
  kiln_add_test(sim-library-test
    SOURCES ../../compiler/targets/trials.cpp cost_test.cpp mutants.cpp mutation_test.cpp
    LIBRARIES kernel-harness)
  target_compile_definitions(sim-dsl-test PRIVATE SOURCE_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
endif()
