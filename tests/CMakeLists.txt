find_package(Catch2 3 REQUIRED)

# kiln_add_test(NAME SOURCES a.cpp... LIBRARIES target...) builds one Catch2 program.
function(kiln_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_include_directories(${name} PRIVATE ${KILN_INCLUDE_DIR})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} Catch2::Catch2WithMain fmt::fmt-header-only)
  target_compile_options(${name} PRIVATE -O1)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 4)
endfunction()

add_subdirectory(layout)
add_subdirectory(cli)
add_subdirectory(fuzz)
add_subdirectory(runtime)
