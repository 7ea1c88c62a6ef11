add_library(kiln-sim SHARED simulator.cpp)
target_link_libraries(kiln-sim PUBLIC kiln-runtime
  PRIVATE $<BUILD_INTERFACE:fmt::fmt-header-only> Threads::Threads)
