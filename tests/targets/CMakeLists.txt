kiln_add_test(blackwell-test
  SOURCES ../kernels/harness.cpp block_scales_test.cpp paired_gemm_test.cpp tensor_memory_test.cpp
  LIBRARIES kiln-kernels kiln-sim kiln-reference)
kiln_add_test(operators-test SOURCES ../kernels/harness.cpp trials.cpp operators_test.cpp
  LIBRARIES kiln-kernels kiln-sim kiln-reference)
