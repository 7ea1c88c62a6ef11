cmake_minimum_required(VERSION 3.22)
project(Tutorial CXX)

# CMake finds the Kiln whose bin/ is on PATH. Otherwise, name its folder in CMAKE_PREFIX_PATH.
find_package(Kiln REQUIRED COMPONENTS kiln sim)

add_executable(call call.cpp)
target_link_libraries(call PRIVATE Kiln::kiln Kiln::sim)
