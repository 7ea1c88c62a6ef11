# A program that ships compiled kernels, and no compiler.
cmake_minimum_required(VERSION 3.22)
project(AheadOfTime CXX)

if(NOT TARGET Kiln::runtime)
  find_package(Kiln REQUIRED)
endif()

kiln_add_kernels(my_kernels
  SOURCES ../python/kernels.cpp
  TARGETS sm_80 sm_90a
  KERNELS "axpy f32[4096] f32[4096]" "axpy f32[4095] f32[4095]" "library.copy bf16[4096]")

add_executable(app main.cpp)
target_link_libraries(app PRIVATE my_kernels Kiln::sim)
