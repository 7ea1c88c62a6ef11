add_library(runtime-test-support OBJECT support.cpp)
target_link_libraries(runtime-test-support PUBLIC runtime-dependencies)
target_compile_options(runtime-test-support PRIVATE -O0)

# The later -O0 wins, and halves the time that these take to build.
function(kiln_add_runtime_test name)
  kiln_add_test(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE runtime-test-support)
  target_compile_options(${name} PRIVATE -O0)
endfunction()

kiln_add_runtime_test(runtime-test
  SOURCES bundle_test.cpp c_api_test.cpp device_test.cpp disk_cache_test.cpp kernel_test.cpp
    tune_test.cpp values_test.cpp
  LIBRARIES kiln-sim)

if(TARGET kiln)
  kiln_add_runtime_test(cuda-test SOURCES cuda_test.cpp LIBRARIES kiln kiln-sim)
endif()

kiln_headers(cudart)
# In a folder of its own, where no other program can take it for the driver.
add_library(stand-in-driver SHARED stand_in_driver.cpp)
set_target_properties(stand-in-driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/stand-in)
target_link_libraries(stand-in-driver PRIVATE kiln-cudart)
kiln_add_runtime_test(driver-test SOURCES driver_test.cpp LIBRARIES kiln-runtime stand-in-driver)
# An RPATH, unlike a RUNPATH, comes before a real driver on LD_LIBRARY_PATH.
target_link_options(driver-test PRIVATE LINKER:--disable-new-dtags)
foreach(machine cuda-11 cuda-12 no-pools blackwell-13-3 blackwell-13-4)
  add_test(NAME driver-test-${machine} COMMAND driver-test [${machine}])
endforeach()

add_library(nvtx-tool MODULE nvtx_tool.cpp)
target_link_libraries(nvtx-tool PRIVATE kiln-nvtx)
add_test(NAME nvtx-ranges COMMAND runtime-test "zeroed workspace is zero at every call")
set_tests_properties(nvtx-ranges PROPERTIES PASS_REGULAR_EXPRESSION "<total></><total></>"
  ENVIRONMENT NVTX_INJECTION64_PATH=$<TARGET_FILE:nvtx-tool>)

include(CheckCXXSourceRuns)
set(CMAKE_REQUIRED_FLAGS -fsanitize=thread)
check_cxx_source_runs("int main() {}" KILN_HAVE_TSAN)
unset(CMAKE_REQUIRED_FLAGS)

# It has its own copy of the runtime, built with ThreadSanitizer.
kiln_add_runtime_test(threads-test
  SOURCES threads_test.cpp $<TARGET_PROPERTY:kiln-runtime,KILN_SOURCE_PATHS>)
if(KILN_HAVE_TSAN)
  target_compile_options(threads-test PRIVATE -fsanitize=thread)
  target_link_options(threads-test PRIVATE -fsanitize=thread)
else()
  message(STATUS "No ThreadSanitizer: the runtime's threaded tests run without it")
endif()
