add_executable(launch-latency suites/latency.cpp)
target_link_libraries(launch-latency PRIVATE kiln-kernels kiln-runtime ${CMAKE_DL_LIBS})
