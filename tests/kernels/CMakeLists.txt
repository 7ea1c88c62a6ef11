kiln_add_test(kernels-test
  SOURCES harness.cpp elementwise_test.cpp indexing_test.cpp norms_test.cpp softmax_test.cpp
          sums_test.cpp
  LIBRARIES kiln-kernels kiln-sim kiln-reference)
