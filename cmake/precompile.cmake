# kiln_precompile(TARGET <header>...) precompiles other projects' headers for a target.
#
# With Clang, build trees can still share objects through ccache and its pch_external_checksum,
# since neither the command nor the checksum holds the tree's own path.
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  set(CMAKE_CXX_COMPILE_OPTIONS_USE_PCH -Xclang -include-pch -Xclang <PCH_FILE>)
endif()

function(kiln_precompile target)
  target_precompile_headers(${target} PRIVATE ${ARGN})
  if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    file(CONFIGURE OUTPUT CMakeFiles/${target}.dir/cmake_pch.hxx.pch.sum
         CONTENT "${LLVM_PACKAGE_VERSION} ${fmt_VERSION} ${ARGN}")
    target_compile_options(${target} PRIVATE "SHELL:-Xclang -fno-pch-timestamp")
  endif()
endfunction()
