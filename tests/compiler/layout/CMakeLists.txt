kiln_add_test(layout-test SOURCES examples_test.cpp laws_test.cpp LIBRARIES kiln-layout)
