// RUN: kiln-opt --split-resources --infer-layouts --lower-tiles %s | FileCheck %s

// CHECK-NOT: tensor<
// CHECK: ld.global.nc.v4.b32
// CHECK-NOT: ld.global
// CHECK: st.global.v4.b32

kiln.program "test" for "sm_90a" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %p0 = kiln.argument address 0 {multiple = 16 : i64} : i64
  %p1 = kiln.argument address 1 {multiple = 16 : i64} : i64
  %n = kiln.argument extent 0 {multiple = 8 : i64} : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {warps = 4 : i32} {
    %g0 = kiln.global %p0[%n, %n : i32, i32] [%n, %c1 : i32, i32] {resource = 0 : i32} : !kiln.memory<bf16, 2>
    %g1 = kiln.global %p1[%n, %n : i32, i32] [%n, %c1 : i32, i32] {resource = 1 : i32} : !kiln.memory<bf16, 2>
    %in = kiln.window %g0[%c0, %c0 : i32, i32] from %c0, %c0 : i32, i32 to %n, %n : i32, i32
        {axes = array<i32: 0, 1>} of !kiln.memory<bf16, 2> as !kiln.window<tensor<16x64xbf16>>
    %out = kiln.window %g1[%c0, %c0 : i32, i32] from %c0, %c0 : i32, i32 to %n, %n : i32, i32
        {axes = array<i32: 0, 1>} of !kiln.memory<bf16, 2> as !kiln.window<tensor<16x64xbf16>>
    %x = kiln.load %in of !kiln.window<tensor<16x64xbf16>> to tensor<16x64xbf16>
    kiln.store %x, %out of !kiln.window<tensor<16x64xbf16>> from tensor<16x64xbf16>
  }
}
