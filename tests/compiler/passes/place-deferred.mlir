// RUN: kiln-opt --place-deferred %s | FileCheck %s

// Each iteration releases the one before it, and the last is released after the loop.
// CHECK: scf.for
// CHECK: kiln.mma
// CHECK: scf.if
// CHECK-NEXT: kiln.arrive
// CHECK: scf.yield
// CHECK: scf.if
// CHECK-NEXT: kiln.arrive

kiln.program "test" for "sm_90a" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c4 = arith.constant 4 : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {warps = 4 : i32} {
    %a_memory = kiln.alloc "a" [64, 64] : !kiln.memory<bf16, 2>
    %a = kiln.window %a_memory[%c0, %c0 : i32, i32] {axes = array<i32: 0, 1>}
        of !kiln.memory<bf16, 2> as !kiln.window<tensor<64x64xbf16>>
    %zero_scalar = arith.constant 0.0 : f32
    %zero = kiln.splat %zero_scalar : f32 to tensor<64x64xf32>
    %empty = kiln.barriers "empty" {arrivals = 4 : i32, count = 4 : i32}
    %sum = scf.for %k = %c0 to %c4 step %c1 iter_args(%acc = %zero) -> tensor<64x64xf32> : i32 {
      %next = kiln.mma "bf16" %a, %a, %acc {async, atom = "wgmma.m64n64k16.bf16"}
        : !kiln.window<tensor<64x64xbf16>>, !kiln.window<tensor<64x64xbf16>>, tensor<64x64xf32>
      kiln.after %next : tensor<64x64xf32> {
        kiln.arrive %empty[%k]
      }
      scf.yield %next : tensor<64x64xf32>
    }
    %done = kiln.wait %sum : tensor<64x64xf32>
  }
}
