add_library(runtime-dependencies INTERFACE)
target_link_libraries(runtime-dependencies INTERFACE kiln-dlpack kiln-json kiln-nvtx kiln-xxhash
  Threads::Threads ${CMAKE_DL_LIBS})

add_library(kiln-runtime SHARED
  array.cpp
  bundle.cpp
  c_api.cpp
  cuda/context.cpp
  cuda/driver.cpp
  cuda/gpu.cpp
  cuda/nvtx.cpp
  cuda/ptx_version.cpp
  cuda/side_streams.cpp
  cuda/tensor_maps.cpp
  cuda/timer.cpp
  cuda/workspace_pool.cpp
  device.cpp
  dtype.cpp
  internal/anchors.cpp
  internal/bound_call.cpp
  internal/call_range.cpp
  internal/clusters.cpp
  internal/disk_cache.cpp
  internal/evaluator.cpp
  internal/executable.cpp
  internal/files.cpp
  internal/geometry.cpp
  internal/host_compiler.cpp
  internal/knobs.cpp
  internal/launcher.cpp
  internal/parallel.cpp
  internal/progress.cpp
  internal/race.cpp
  internal/rehearsal.cpp
  internal/replay.cpp
  internal/shared_library.cpp
  internal/text.cpp
  internal/variant_table.cpp
  internal/winners.cpp
  internal/wire.cpp
  kernel.cpp
  module.cpp
  pairing.cpp
  plan.cpp
  profile.cpp
  ranges.cpp
  safetensors.cpp
  tensor_view.cpp
  timeline.cpp
  timeline_formats.cpp
  tune.cpp)
target_include_directories(kiln-runtime PUBLIC $<BUILD_INTERFACE:${KILN_INCLUDE_DIR}>)
target_compile_features(kiln-runtime PUBLIC cxx_std_20)
target_link_libraries(kiln-runtime PRIVATE $<BUILD_INTERFACE:runtime-dependencies>)
target_precompile_headers(kiln-runtime PRIVATE <algorithm> <condition_variable> <filesystem>
  <functional> <map> <memory> <mutex> <optional> <span> <string> <vector>)

# For the tests that build the runtime again under a sanitizer.
get_target_property(sources kiln-runtime SOURCES)
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set_target_properties(kiln-runtime PROPERTIES KILN_SOURCE_PATHS "${sources}")

add_subdirectory(sim)
target_sources(kiln-sim PRIVATE c_simulator.cpp)
