add_library(kernel-harness STATIC harness.cpp)
target_link_libraries(kernel-harness PUBLIC kiln-kernels kiln-sim kiln-reference Catch2::Catch2
  kiln-fmt)
target_compile_options(kernel-harness PRIVATE -O1)

kiln_add_test(kernels-test
  SOURCES elementwise_test.cpp indexing_test.cpp memory_test.cpp norms_test.cpp
          softmax_test.cpp sums_test.cpp
  LIBRARIES kernel-harness)
kiln_add_test(attention-test
  SOURCES attention_reference.cpp attention_test.cpp attention_decode_test.cpp
  LIBRARIES kernel-harness)
kiln_add_test(matmul-test SOURCES invariance_test.cpp matmul_test.cpp scheduler_test.cpp
  LIBRARIES kernel-harness)
kiln_add_test(products-test
  SOURCES conv_test.cpp empty_test.cpp grouped_test.cpp quantized_test.cpp sparse_test.cpp
  LIBRARIES kernel-harness)
