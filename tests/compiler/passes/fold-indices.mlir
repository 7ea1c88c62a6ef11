// RUN: kiln-opt --fold-indices %s | FileCheck %s

// The first indices count up from %n, and the second count down.
// CHECK: %[[WINDOW:[0-9]+]] = kiln.window {{.*}}axes = array<i32: 0>
// CHECK: kiln.load %[[WINDOW]] of
// CHECK: kiln.load %{{[0-9]+}} at

kiln.program "test" for "sm_90a" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %p = kiln.argument address 0 {multiple = 16 : i64} : i64
  %n = kiln.argument extent 0 {multiple = 8 : i64} : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {warps = 4 : i32} {
    %x = kiln.global %p[%n : i32] [%c1 : i32] {resource = 0 : i32} : !kiln.memory<f32, 1>
    %w = kiln.window %x[%c0 : i32] from %c0 : i32 to %n : i32
        {axes = array<i32: -1>} of !kiln.memory<f32, 1> as !kiln.window<tensor<64xf32>>
    %i = kiln.iota 0 : tensor<64xi32>
    %first = kiln.splat %n : i32 to tensor<64xi32>
    %up = arith.addi %first, %i : tensor<64xi32>
    %down = arith.subi %first, %i : tensor<64xi32>
    %a = kiln.load %w at %up : tensor<64xi32> {index_axes = array<i32: 0>}
        of !kiln.window<tensor<64xf32>> to tensor<64xf32>
    %b = kiln.load %w at %down : tensor<64xi32> {index_axes = array<i32: 0>}
        of !kiln.window<tensor<64xf32>> to tensor<64xf32>
  }
}
