# An object library, so that the compiler and a `kiln` command without it can each take a copy.
add_library(kiln-layout OBJECT algebra.cpp drawing.cpp expression.cpp integer.cpp layout.cpp
  tiling.cpp)
