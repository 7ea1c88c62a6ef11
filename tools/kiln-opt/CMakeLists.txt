add_executable(kiln-opt main.cpp)
target_link_libraries(kiln-opt PRIVATE kiln)
