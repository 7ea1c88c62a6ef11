# A program that compiles kernels as it runs, with an installed Kiln.
cmake_minimum_required(VERSION 3.22)
project(JustInTime CXX)

find_package(Kiln REQUIRED COMPONENTS kernels sim)

add_executable(app main.cpp)
target_link_libraries(app PRIVATE Kiln::kernels Kiln::sim)
