// RUN: kiln-opt --count-waits %s | FileCheck %s

// CHECK: kiln.wait_group mma 1
// CHECK-NEXT: kiln.wait
// CHECK-NEXT: kiln.wait_group mma 0

kiln.program "test" for "sm_90a" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {warps = 4 : i32} {
    %a_memory = kiln.alloc "a" [64, 64] : !kiln.memory<bf16, 2>
    %a = kiln.window %a_memory[%c0, %c0 : i32, i32] {axes = array<i32: 0, 1>}
        of !kiln.memory<bf16, 2> as !kiln.window<tensor<64x64xbf16>>
    %zero_scalar = arith.constant 0.0 : f32
    %zero = kiln.splat %zero_scalar : f32 to tensor<64x64xf32>
    %first = kiln.mma "bf16" %a, %a, %zero {async, atom = "wgmma.m64n64k16.bf16"}
        : !kiln.window<tensor<64x64xbf16>>, !kiln.window<tensor<64x64xbf16>>, tensor<64x64xf32>
    %second = kiln.mma "bf16" %a, %a, %zero {async, atom = "wgmma.m64n64k16.bf16"}
        : !kiln.window<tensor<64x64xbf16>>, !kiln.window<tensor<64x64xbf16>>, tensor<64x64xf32>
    %x = kiln.wait %first : tensor<64x64xf32>
    %y = kiln.wait %second : tensor<64x64xf32>
  }
}
