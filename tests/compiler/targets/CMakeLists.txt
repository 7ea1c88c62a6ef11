kiln_add_test(blackwell-test
  SOURCES block_scales_test.cpp paired_gemm_test.cpp tensor_memory_test.cpp
  LIBRARIES kernel-harness)
kiln_add_test(operators-test SOURCES trials.cpp operators_test.cpp references.cpp
  attention_references.cpp fused_references.cpp
  ../../kernels/attention_reference.cpp small_cards_test.cpp old_drivers_test.cpp
  LIBRARIES kernel-harness)
# Kiln's PTX is held to the assembler of the oldest driver that it supports.
kiln_package(oldest_ptxas)
set_property(SOURCE old_drivers_test.cpp PROPERTY
  COMPILE_DEFINITIONS OLDEST_PTXAS="${KILN_OLDEST_PTXAS_ROOT}/bin/ptxas")
