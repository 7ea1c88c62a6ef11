// RUN: kiln-opt --look-ahead %s | FileCheck %s

// The copy takes the indices that the loop carries, and the next ones are loaded before it.
// CHECK: scf.if
// CHECK: %[[FIRST:.*]] = kiln.load
// CHECK: scf.for {{.*}} iter_args(%[[ROWS:.*]] = %[[FIRST]])
// CHECK: %[[NEXT:.*]] = kiln.load
// CHECK: kiln.copy {{.*}}%[[ROWS]]
// CHECK: scf.yield %[[NEXT]]

kiln.program "test" for "sm_90a" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c64 = arith.constant 64 : i32
  %p = kiln.argument address 0 {multiple = 16 : i64} : i64
  %q = kiln.argument address 1 {multiple = 16 : i64} : i64
  %n = kiln.argument extent 0 {multiple = 8 : i64} : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {warps = 4 : i32} {
    %memory = kiln.alloc "stage" [64, 64] : !kiln.memory<bf16, 2>
    %stage = kiln.window %memory[%c0, %c0 : i32, i32] {axes = array<i32: 0, 1>}
        of !kiln.memory<bf16, 2> as !kiln.window<tensor<64x64xbf16>>
    %x = kiln.global %p[%n, %n : i32, i32] [%n, %c1 : i32, i32] {constant, resource = 0 : i32} : !kiln.memory<bf16, 2>
    %table = kiln.global %q[%n, %c1 : i32, i32] [%c1, %c1 : i32, i32] {constant, resource = 1 : i32} : !kiln.memory<i32, 2>
    %all = kiln.window %x[%c0, %c0 : i32, i32] {axes = array<i32: -1, 1>}
        of !kiln.memory<bf16, 2> as !kiln.window<tensor<64x64xbf16>>
    scf.for %j = %c0 to %n step %c64 : i32 {
      %part = kiln.window %table[%j, %c0 : i32, i32] {axes = array<i32: 0, 1>}
          of !kiln.memory<i32, 2> as !kiln.window<tensor<64x1xi32>>
      %rows = kiln.load %part of !kiln.window<tensor<64x1xi32>> to tensor<64x1xi32>
      %done = kiln.copy %all, %stage at(%rows : tensor<64x1xi32>) {engine = 3 : i32, index_axes = array<i32: 0>}
          : !kiln.window<tensor<64x64xbf16>>, !kiln.window<tensor<64x64xbf16>>
    }
  }
}
