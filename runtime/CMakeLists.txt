add_library(kiln-runtime SHARED
  array.cpp
  cuda/driver.cpp
  cuda/gpu.cpp
  cuda/side_streams.cpp
  device.cpp
  dtype.cpp
  internal/bound_call.cpp
  internal/evaluator.cpp
  internal/executable.cpp
  internal/geometry.cpp
  internal/launcher.cpp
  internal/variant_table.cpp
  kernel.cpp
  plan.cpp
  tensor_view.cpp)
target_include_directories(kiln-runtime PUBLIC $<BUILD_INTERFACE:${KILN_INCLUDE_DIR}>)
target_include_directories(kiln-runtime SYSTEM PRIVATE ${KILN_DLPACK_INCLUDE_DIR})
target_link_libraries(kiln-runtime PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
add_subdirectory(sim)
