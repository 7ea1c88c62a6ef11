find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
kiln_package(llvm)
find_program(KILN_FILECHECK FileCheck REQUIRED HINTS ${KILN_LLVM_ROOT}
  PATH_SUFFIXES libexec/llvm bin)
cmake_path(GET KILN_FILECHECK PARENT_PATH llvm_tools)

add_test(NAME passes COMMAND Python3::Interpreter -B -c "from lit.main import main; main()" -v
         --path $<TARGET_FILE_DIR:kiln-opt> --path ${llvm_tools}
         --param output=${CMAKE_CURRENT_BINARY_DIR} ${CMAKE_CURRENT_SOURCE_DIR})
kiln_add_test(pipelining-test SOURCES divisors_test.cpp epilogues_test.cpp indices_test.cpp masks_test.cpp
  pipelining_test.cpp plain_loops_test.cpp random_loops_test.cpp room_test.cpp schedules_test.cpp
  side_work_test.cpp spellings_test.cpp stream_k_test.cpp streams_test.cpp
  LIBRARIES kiln kiln-sim)
