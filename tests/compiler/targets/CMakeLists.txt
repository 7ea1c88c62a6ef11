kiln_add_test(blackwell-test
  SOURCES block_scales_test.cpp paired_gemm_test.cpp tensor_memory_test.cpp
  LIBRARIES kernel-harness)
kiln_add_test(operators-test SOURCES trials.cpp operators_test.cpp references.cpp
  fused_references.cpp
  ../../kernels/attention_reference.cpp small_cards_test.cpp old_drivers_test.cpp
  LIBRARIES kernel-harness)
target_compile_definitions(operators-test PRIVATE OLDEST_PTXAS="${KILN_DEPS_DIR}/cuda-12.0/ptxas")
