// RUN: kiln-opt --allocate-tensor-memory %s | FileCheck %s

// The larger comes first, and the block asks for a power of two.
// CHECK: kiln.tensor_columns = 256
// CHECK: kiln.tmem_alloc "small" {columns = 32 : i32, offset = 128
// CHECK: kiln.tmem_alloc "tall" {columns = 64 : i32, offset = 0

kiln.program "test" for "sm_100a" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {warps = 4 : i32} {
    %small = kiln.tmem_alloc "small" {rows = 128 : i32, columns = 32 : i32}
    %tall = kiln.tmem_alloc "tall" {rows = 256 : i32, columns = 64 : i32}
  }
}
