// RUN: kiln-opt --choose-atoms %s | FileCheck %s

// CHECK-LABEL: "sm_90a"
// CHECK: kiln.mma {{.*}} if %false {async, atom = "wgmma.m64n64k16.bf16"}
// CHECK-NEXT: kiln.wait
// CHECK-LABEL: "sm_80"
// CHECK-COUNT-4: kiln.mma {{.*}}atom = "mma.m16n8k16.bf16"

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

kiln.program "test" for "sm_80" {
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

// A product of plain multiply-adds gives every thread elements of its own.
// CHECK-LABEL: "sm_89"
kiln.program "test" for "sm_89" {
  %c1 = arith.constant 1 : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {warps = 4 : i32} {
    %one = arith.constant 1.0 : f32
    // CHECK: kiln.mma {{.*}}atom = "fma.m16n32"{{.*}}tensor<64x64xf32>
    %x64 = kiln.splat %one : f32 to tensor<64x64xf32>
    %y64 = kiln.mma "f32" %x64, %x64, %x64 : tensor<64x64xf32>, tensor<64x64xf32>, tensor<64x64xf32>
    // CHECK: kiln.mma {{.*}}atom = "fma.m8n16"{{.*}}tensor<32x32xf32>
    %x32 = kiln.splat %one : f32 to tensor<32x32xf32>
    %y32 = kiln.mma "f32" %x32, %x32, %x32 : tensor<32x32xf32>, tensor<32x32xf32>, tensor<32x32xf32>
    // CHECK: kiln.mma {{.*}}atom = "fma.m4n8"{{.*}}tensor<16x16xf32>
    %x16 = kiln.splat %one : f32 to tensor<16x16xf32>
    %y16 = kiln.mma "f32" %x16, %x16, %x16 : tensor<16x16xf32>, tensor<16x16xf32>, tensor<16x16xf32>
  }
}
