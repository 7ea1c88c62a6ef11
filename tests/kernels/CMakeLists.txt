kiln_add_test(kernels-test
  SOURCES harness.cpp elementwise_test.cpp indexing_test.cpp memory_test.cpp norms_test.cpp
          softmax_test.cpp sums_test.cpp
  LIBRARIES kiln-kernels kiln-sim kiln-reference)
kiln_add_test(attention-test
  SOURCES harness.cpp attention_reference.cpp attention_test.cpp attention_decode_test.cpp
  LIBRARIES kiln-kernels kiln-sim kiln-reference)
kiln_add_test(matmul-test SOURCES harness.cpp matmul_test.cpp LIBRARIES kiln-kernels kiln-sim kiln-reference)
kiln_add_test(products-test
  SOURCES harness.cpp conv_test.cpp empty_test.cpp grouped_test.cpp quantized_test.cpp sparse_test.cpp
  LIBRARIES kiln-kernels kiln-sim kiln-reference)
