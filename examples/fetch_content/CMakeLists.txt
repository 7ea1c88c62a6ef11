# A C program that runs a bundle, with Kiln built from its git repository:
#   cmake -S . -B build -DKILN_URL=<the repository>
cmake_minimum_required(VERSION 3.22)
project(FromGit C CXX)

set(KILN_URL "" CACHE STRING "Kiln's git repository")
set(KILN_REVISION main CACHE STRING "A tag or commit of it")
option(KILN_BUILD_COMPILER "Running bundles needs no compiler, and so no LLVM" OFF)
option(KILN_BUILD_COMMAND "Build the kiln command" OFF)

include(FetchContent)
FetchContent_Declare(Kiln GIT_REPOSITORY ${KILN_URL} GIT_TAG ${KILN_REVISION})
FetchContent_MakeAvailable(Kiln)

add_executable(app main.c)
target_link_libraries(app PRIVATE Kiln::runtime Kiln::sim)
