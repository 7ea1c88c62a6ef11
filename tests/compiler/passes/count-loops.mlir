// RUN: kiln-opt --split-resources --count-loops %s | FileCheck %s

// CHECK: scf.for %[[I:[a-z0-9]+]] = %c0
// CHECK: %[[AT:.*]] = arith.muli %[[I]], %c64
// CHECK: kiln.window %{{.*}}[%[[AT]] : i32]

kiln.program "test" for "sm_90a" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c64 = arith.constant 64 : i32
  %p = kiln.argument address 0 {multiple = 16 : i64} : i64
  %n = kiln.argument extent 0 {multiple = 8 : i64} : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {warps = 4 : i32} {
    %x = kiln.global %p[%n : i32] [%c1 : i32] {resource = 0 : i32} : !kiln.memory<f32, 1>
    %last = scf.for %i = %c0 to %n step %c1 iter_args(%at = %c0) -> i32 : i32 {
      %w = kiln.window %x[%at : i32] from %c0 : i32 to %n : i32
          {axes = array<i32: 0>} of !kiln.memory<f32, 1> as !kiln.window<tensor<64xf32>>
      %v = kiln.load %w of !kiln.window<tensor<64xf32>> to tensor<64xf32>
      kiln.print "%f" (%v : tensor<64xf32>)
      %next = arith.addi %at, %c64 : i32
      scf.yield %next : i32
    }
  }
}
