# A Llama-family model whose kernels are compiled ahead of time; see docs/language-model.md.
cmake_minimum_required(VERSION 3.22)
project(Llama CXX)

set(LLAMA_TARGETS sm_90a CACHE STRING "The GPUs to compile for")
if(NOT TARGET Kiln::runtime)
  find_package(Kiln REQUIRED)
endif()
set(json kiln-json)
if(NOT TARGET ${json})
  find_package(nlohmann_json 3.11 REQUIRED)
  set(json nlohmann_json::nlohmann_json)
endif()

set(row "bf16[4096]")
set(rows "bf16[4096,4096]")
set(examples
  "library.embedding i64[1] ${rows}" "normalize ${rows} ${row}"
  "choose_token f32[4095] ${rows} i64[64] i32[1]"
  "library.linear ${rows} ${rows}" "library.linear ${rows} ${rows} residual=${rows}"
  "library.linear ${rows} ${rows} swiglu=true"
  "project ${row} ${rows} residual=${row}"
  "project ${row} ${rows} norm=${row} gated=true" "project ${row} bf16[4095,4096] norm=${row} to=f32")
foreach(size 64 128)
  math(EXPR half "${size} / 2")
  set(cache "bf16[8,64,${size}]")
  set(heads "bf16[1,8,4096,${size}]")
  set(pages "bf16[64,8,64,${size}]")
  list(APPEND examples
    "project_heads ${row} ${rows} ${row} f32[64,${half}] f32[64,${half}] i32[1] ${cache} ${cache}"
    "rotate_and_cache ${cache} f32[64,${half}] f32[64,${half}] i32[1] ${cache} ${cache}"
    "library.attention ${heads} ${heads} ${heads} causal=true"
    "library.attention_decode bf16[1,32,1,${size}] ${pages} ${pages} i32[1,63] i32[1]")
endforeach()
kiln_add_kernels(llama_kernels ALIGNED SOURCES kernels.cpp TARGETS ${LLAMA_TARGETS}
  KERNELS ${examples})

add_library(llama-model STATIC checkpoint.cpp config.cpp graph.cpp model.cpp)
target_link_libraries(llama-model PUBLIC llama_kernels PRIVATE ${json} ${CMAKE_DL_LIBS})

add_executable(llama main.cpp)
target_link_libraries(llama PRIVATE llama-model)

# The same program for a machine with no GPU.
add_executable(llama-simulated main.cpp)
target_compile_definitions(llama-simulated PRIVATE LLAMA_SIMULATED)
target_link_libraries(llama-simulated PRIVATE llama-model Kiln::sim)
