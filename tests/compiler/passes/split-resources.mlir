// RUN: kiln-opt --split-resources --clean %s | FileCheck %s

// The load is of x[0:64] and the store of x[64:128], so what is loaded stays constant.
// CHECK: kiln.global {{.*}}{constant, part, resource = 0
// CHECK: kiln.load
// CHECK: kiln.global {{.*}}{part, resource = 1
// CHECK: kiln.store

kiln.program "test" for "sm_90a" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c64 = arith.constant 64 : i32
  %p = kiln.argument address 0 {multiple = 16 : i64} : i64
  %n = kiln.argument extent 0 {multiple = 8 : i64} : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {warps = 4 : i32} {
    %x = kiln.global %p[%n : i32] [%c1 : i32] {resource = 0 : i32} : !kiln.memory<f32, 1>
    %in = kiln.window %x[%c0 : i32] from %c0 : i32 to %n : i32
        {axes = array<i32: 0>} of !kiln.memory<f32, 1> as !kiln.window<tensor<64xf32>>
    %out = kiln.window %x[%c64 : i32] from %c0 : i32 to %n : i32
        {axes = array<i32: 0>} of !kiln.memory<f32, 1> as !kiln.window<tensor<64xf32>>
    %v = kiln.load %in of !kiln.window<tensor<64xf32>> to tensor<64xf32>
    kiln.store %v, %out of !kiln.window<tensor<64xf32>> from tensor<64xf32>
  }
}
