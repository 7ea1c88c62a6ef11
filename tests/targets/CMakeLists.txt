kiln_add_test(blackwell-test
  SOURCES ../kernels/harness.cpp block_scales_test.cpp paired_gemm_test.cpp tensor_memory_test.cpp
  LIBRARIES kiln-kernels kiln-sim kiln-reference)
kiln_add_test(operators-test SOURCES ../kernels/harness.cpp trials.cpp operators_test.cpp
  small_cards_test.cpp old_drivers_test.cpp LIBRARIES kiln-kernels kiln-sim kiln-reference)
target_compile_definitions(operators-test PRIVATE OLDEST_PTXAS="${KILN_DEPS_DIR}/cuda-12.0/ptxas")
