find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

file(GLOB scripts CONFIGURE_DEPENDS test_*.py)
foreach(script IN LISTS scripts)
  cmake_path(GET script STEM stem)
  string(REPLACE "test_" "cli-" name ${stem})
  add_test(NAME ${name} COMMAND Python3::Interpreter -B -m pytest -q -p no:cacheprovider ${script})
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT KILN_COMMAND=$<TARGET_FILE:kiln-command>
    SKIP_REGULAR_EXPRESSION "\n[0-9]+ skipped in ")
endforeach()

add_test(NAME figures-are-current
  COMMAND Python3::Interpreter -B ${PROJECT_SOURCE_DIR}/tools/bench report --check)
