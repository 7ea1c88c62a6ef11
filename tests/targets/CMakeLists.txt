kiln_add_test(blackwell-test SOURCES block_scales_test.cpp tensor_memory_test.cpp
  LIBRARIES kiln-kernels kiln-sim)
kiln_add_test(operators-test SOURCES ../kernels/harness.cpp operators_test.cpp
  LIBRARIES kiln-kernels kiln-sim kiln-reference)
