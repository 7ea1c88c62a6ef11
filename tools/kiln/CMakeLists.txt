kiln_headers(cli11)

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
  new_command.cpp
  profile_command.cpp
  run_command.cpp unwritten.cpp
  sim_command.cpp
  tune_command.cpp
  bench/buffers.cpp bench/cases.cpp bench/check.cpp bench/cublas.cpp bench/measure.cpp
  bench/rig.cpp bench/worker.cpp)
set_target_properties(kiln-command PROPERTIES OUTPUT_NAME kiln)
# CLI11 is large, and reads a few words once.
set_property(SOURCE command_line.cpp PROPERTY COMPILE_OPTIONS -O0)
target_link_libraries(kiln-command PRIVATE kiln-runtime kiln-sim kiln-reference
  kiln-fmt kiln-cli11 kiln-json Threads::Threads ${CMAKE_DL_LIBS})

if(TARGET kiln-kernels)
  target_link_libraries(kiln-command PRIVATE kiln-kernels)
  set_property(SOURCE bench/measure.cpp compile_command.cpp environment.cpp layout_command.cpp
    PROPERTY COMPILE_DEFINITIONS KILN_HAS_LIBRARY)
else()
  target_link_libraries(kiln-command PRIVATE kiln-layout)
endif()
