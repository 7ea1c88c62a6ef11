find_package(nlohmann_json 3.11 REQUIRED)

# The host's references serve `kiln bench` and the library's tests alike.
add_library(kiln-reference STATIC bench/attention.cpp bench/reference.cpp bench/dense_reference.cpp)
target_link_libraries(kiln-reference PUBLIC kiln-runtime Threads::Threads)

add_executable(kiln-command
  main.cpp command_line.cpp environment.cpp files.cpp inputs.cpp npy.cpp safetensors.cpp
  bench_command.cpp
  cache_command.cpp
  compile_command.cpp description.cpp embedding.cpp
  gradcheck_command.cpp backward.cpp
  layout_command.cpp
  list_command.cpp
  profile_command.cpp
  run_command.cpp unwritten.cpp
  sim_command.cpp
  tune_command.cpp
  bench/buffers.cpp bench/cases.cpp bench/check.cpp bench/cublas.cpp bench/measure.cpp
  bench/rig.cpp bench/worker.cpp)
set_target_properties(kiln-command PROPERTIES OUTPUT_NAME kiln)
set_property(SOURCE main.cpp PROPERTY COMPILE_DEFINITIONS KILN_VERSION="${PROJECT_VERSION}")
target_link_libraries(kiln-command PRIVATE kiln-runtime kiln-sim kiln-reference
  fmt::fmt-header-only nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})

if(TARGET kiln-kernels)
  target_link_libraries(kiln-command PRIVATE kiln-kernels)
  set_property(SOURCE bench/measure.cpp compile_command.cpp environment.cpp layout_command.cpp
    PROPERTY COMPILE_DEFINITIONS KILN_HAS_LIBRARY)
else()
  target_link_libraries(kiln-command PRIVATE kiln-layout)
endif()
