// RUN: kiln-opt --split-resources --pipeline-loops %s | FileCheck %s
// RUN: kiln-opt --all %s | FileCheck %s --check-prefix=ALL

// CHECK: %[[RING:.*]] = kiln.pipeline 4 all
// CHECK: kiln.role "consumer"
// CHECK: kiln.acquire consumer %[[RING]]
// CHECK: kiln.mma {{.*}}async
// CHECK: kiln.after
// CHECK-NEXT: kiln.release %[[RING]]
// CHECK: kiln.wait
// CHECK: kiln.role "producer"
// CHECK: kiln.acquire producer %[[RING]]
// CHECK-COUNT-2: kiln.copy
// ALL: wgmma.mma_async
// ALL: cp.async.bulk.tensor.2d

kiln.program "test" for "sm_90a" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c64 = arith.constant 64 : i32
  %p0 = kiln.argument address 0 {multiple = 16 : i64} : i64
  %p1 = kiln.argument address 1 {multiple = 16 : i64} : i64
  %p2 = kiln.argument address 2 {multiple = 16 : i64} : i64
  %n = kiln.argument extent 0 {multiple = 8 : i64} : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {stages = 4 : i32, warps = 4 : i32} {
    %g0 = kiln.global %p0[%n, %n : i32, i32] [%n, %c1 : i32, i32] {resource = 0 : i32} : !kiln.memory<bf16, 2>
    %g1 = kiln.global %p1[%n, %n : i32, i32] [%n, %c1 : i32, i32] {resource = 1 : i32} : !kiln.memory<bf16, 2>
    %zero_scalar = arith.constant 0.0 : f32
    %zero = kiln.splat %zero_scalar : f32 to tensor<64x64xf32>
    %sum = scf.for %k = %c0 to %n step %c64 iter_args(%acc = %zero) -> tensor<64x64xf32> : i32 {
      %wa = kiln.window %g0[%c0, %k : i32, i32] from %c0, %c0 : i32, i32 to %n, %n : i32, i32
          {axes = array<i32: 0, 1>} of !kiln.memory<bf16, 2> as !kiln.window<tensor<64x64xbf16>>
      %wb = kiln.window %g1[%k, %c0 : i32, i32] from %c0, %c0 : i32, i32 to %n, %n : i32, i32
          {axes = array<i32: 0, 1>} of !kiln.memory<bf16, 2> as !kiln.window<tensor<64x64xbf16>>
      %a = kiln.load %wa of !kiln.window<tensor<64x64xbf16>> to tensor<64x64xbf16>
      %b = kiln.load %wb of !kiln.window<tensor<64x64xbf16>> to tensor<64x64xbf16>
      %next = kiln.mma "bf16" %a, %b, %acc
          : tensor<64x64xbf16>, tensor<64x64xbf16>, tensor<64x64xf32>
      scf.yield %next : tensor<64x64xf32>
    }
    %g2 = kiln.global %p2[%n, %n : i32, i32] [%n, %c1 : i32, i32] {resource = 2 : i32} : !kiln.memory<f32, 2>
    %out = kiln.window %g2[%c0, %c0 : i32, i32] from %c0, %c0 : i32, i32 to %n, %n : i32, i32
        {axes = array<i32: 0, 1>} of !kiln.memory<f32, 2> as !kiln.window<tensor<64x64xf32>>
    kiln.store %sum, %out of !kiln.window<tensor<64x64xf32>> from tensor<64x64xf32>
  }
}
