// RUN: kiln-opt --choose-atoms --infer-layouts --choose-storage %s | FileCheck %s

// CHECK: kiln.alloc "a" {{.*}}#kiln.storage<"(64,64):(64,1)", swizzle 128>

kiln.program "test" for "sm_90a" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %p0 = kiln.argument address 0 {multiple = 16 : i64} : i64
  %p1 = kiln.argument address 1 {multiple = 16 : i64} : i64
  %p2 = kiln.argument address 2 {multiple = 16 : i64} : i64
  %n = kiln.argument extent 0 {multiple = 8 : i64} : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {warps = 4 : i32} {
    %a_memory = kiln.alloc "a" [64, 64] : !kiln.memory<bf16, 2>
    %a = kiln.window %a_memory[%c0, %c0 : i32, i32] {axes = array<i32: 0, 1>}
        of !kiln.memory<bf16, 2> as !kiln.window<tensor<64x64xbf16>>
    %b_memory = kiln.alloc "b" [64, 64] : !kiln.memory<bf16, 2>
    %b = kiln.window %b_memory[%c0, %c0 : i32, i32] {axes = array<i32: 0, 1>}
        of !kiln.memory<bf16, 2> as !kiln.window<tensor<64x64xbf16>>
    %zero_scalar = arith.constant 0.0 : f32
    %zero = kiln.splat %zero_scalar : f32 to tensor<64x64xf32>
    %sum = kiln.mma "bf16" %a, %b, %zero
        : !kiln.window<tensor<64x64xbf16>>, !kiln.window<tensor<64x64xbf16>>, tensor<64x64xf32>
    %g2 = kiln.global %p2[%n, %n : i32, i32] [%n, %c1 : i32, i32] {resource = 2 : i32} : !kiln.memory<f32, 2>
    %out = kiln.window %g2[%c0, %c0 : i32, i32] from %c0, %c0 : i32, i32 to %n, %n : i32, i32
        {axes = array<i32: 0, 1>} of !kiln.memory<f32, 2> as !kiln.window<tensor<64x64xf32>>
    kiln.store %sum, %out of !kiln.window<tensor<64x64xf32>> from tensor<64x64xf32>
  }
}
