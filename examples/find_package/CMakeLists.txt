# A program that compiles kernels as it runs, with an installed Kiln.
cmake_minimum_required(VERSION 3.25)
project(JustInTime CXX)

find_package(Kiln REQUIRED)

add_executable(app main.cpp)
target_link_libraries(app PRIVATE Kiln::kernels Kiln::sim)
