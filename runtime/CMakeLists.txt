add_library(kiln-runtime SHARED dtype.cpp)
target_include_directories(kiln-runtime PUBLIC $<BUILD_INTERFACE:${KILN_INCLUDE_DIR}>)
target_link_libraries(kiln-runtime PRIVATE $<BUILD_INTERFACE:fmt::fmt-header-only>)
add_subdirectory(sim)
