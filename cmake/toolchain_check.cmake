# An old compiler would otherwise fail minutes later, with pages of errors.
if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux)
  kiln_fail("Kiln needs Linux, not ${CMAKE_SYSTEM_NAME}")
endif()
if(KILN_BUILD_COMPILER AND NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64 AND NOT KILN_LLVM_ROOT)
  kiln_fail("the compiler's dependencies are pinned for x86-64: set KILN_BUILD_COMPILER=OFF")
endif()
set(oldest_GNU 11)
set(oldest_Clang 16)
if(CMAKE_CXX_COMPILER_VERSION VERSION_LESS "${oldest_${CMAKE_CXX_COMPILER_ID}}")
  kiln_fail("${CMAKE_CXX_COMPILER} is version ${CMAKE_CXX_COMPILER_VERSION}: set CXX to g++ "
            "${oldest_GNU} or clang++ ${oldest_Clang}, or later, and try again in a new build folder")
endif()
