# kiln_add_kernels(NAME [ONLY_EXAMPLES] [ALIGNED] [BACKWARD] [SOURCES a.cpp...] TARGETS sm_90a...
#                  KERNELS "kernel INPUT... [KEY=VALUE...]"...)
#
# Compiles kernels ahead of time, with no GPU, into the static library NAME. Its header NAME.h has a
# typed function for each kernel, in the namespace NAME, and it needs only Kiln::runtime. KERNELS
# are example calls as `kiln compile` takes them. With SOURCES, the library's are library.NAME.
# SOURCES are built as the target NAME-sources, which can be given include directories and so on.
# ONLY_EXAMPLES leaves out the variants for other sizes, and ALIGNED those for rows that are less
# aligned than an example's. BACKWARD adds the backward kernels.
function(kiln_add_kernels name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "ONLY_EXAMPLES;ALIGNED;BACKWARD" "" "SOURCES;TARGETS;KERNELS")
  if(arg_UNPARSED_ARGUMENTS OR NOT arg_TARGETS OR NOT arg_KERNELS)
    message(FATAL_ERROR "usage: kiln_add_kernels(NAME [SOURCES ...] TARGETS ... KERNELS ...)")
  endif()
  if(NOT TARGET Kiln::command OR NOT TARGET Kiln::kernels)
    message(FATAL_ERROR "kiln_add_kernels needs a Kiln that has its compiler and its command")
  endif()

  set(words "")
  foreach(example IN LISTS arg_KERNELS)
    separate_arguments(example UNIX_COMMAND "${example}")
    list(APPEND words + ${example})
  endforeach()
  list(POP_FRONT words)
  if(arg_ONLY_EXAMPLES)
    list(APPEND words --only-examples)
  endif()
  if(arg_ALIGNED)
    list(APPEND words --aligned)
  endif()
  if(arg_BACKWARD)
    list(APPEND words --backward)
  endif()
  list(JOIN arg_TARGETS "," targets)
  set(depends Kiln::command Kiln::kiln Kiln::kernels)
  if(arg_SOURCES)
    add_library(${name}-sources MODULE ${arg_SOURCES})
    target_link_libraries(${name}-sources PRIVATE Kiln::kernels)
    list(APPEND words --load $<TARGET_FILE:${name}-sources>)
    list(APPEND depends ${name}-sources)
  endif()

  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${name}-generated)
  file(MAKE_DIRECTORY ${folder})
  add_custom_command(
    OUTPUT ${folder}/${name}.kiln ${folder}/${name}.h ${folder}/${name}.cpp
    COMMAND Kiln::command compile ${words} --target ${targets} --emit bundle
            -o ${folder}/${name}.kiln --embed ${folder}/${name}
    DEPENDS ${depends}
    COMMENT "Compiling the kernels of ${name} for ${targets}"
    VERBATIM)
  add_library(${name} STATIC ${folder}/${name}.cpp ${folder}/${name}.h)
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_include_directories(${name} PUBLIC ${folder})
  target_link_libraries(${name} PUBLIC Kiln::runtime)
endfunction()
