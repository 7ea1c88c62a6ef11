// RUN: kiln-opt --split-roles %s | FileCheck %s

// CHECK: kiln.launch{{.*}}warps = 8
// CHECK: %[[RING:.*]] = kiln.pipeline 2 all
// CHECK: kiln.role "role 0"
// CHECK: scf.for
// CHECK-NOT: arith.mulf
// CHECK: kiln.acquire consumer %[[RING]]
// CHECK: kiln.mma
// CHECK-NEXT: kiln.release %[[RING]]
// CHECK: kiln.print
// CHECK: kiln.role "role 1"
// CHECK: scf.for
// CHECK-NOT: iter_args
// CHECK: arith.mulf
// CHECK: kiln.acquire producer %[[RING]]
// CHECK: kiln.commit %[[RING]]
// CHECK-NOT: kiln.mma

kiln.program "test" for "sm_90a" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %n = kiln.argument extent 0 : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {warps = 4 : i32} {
    %half = arith.constant 0.5 : f32
    %one = arith.constant 1.0 : bf16
    %a = kiln.splat %one : bf16 to tensor<64x64xbf16>
    %start = kiln.splat %half : f32 to tensor<64x64xf32>
    %sum = scf.for %k = %c0 to %n step %c1 iter_args(%acc = %start) -> tensor<64x64xf32> : i32 {
      %b = arith.mulf %a, %a {kiln.role = 1} : tensor<64x64xbf16>
      %next = kiln.mma "bf16" %a, %b, %acc : tensor<64x64xbf16>, tensor<64x64xbf16>, tensor<64x64xf32>
      scf.yield %next : tensor<64x64xf32>
    }
    kiln.print "%f"(%sum : tensor<64x64xf32>)
  }
}
