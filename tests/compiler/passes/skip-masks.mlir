// RUN: kiln-opt --skip-masks %s | FileCheck %s

// CHECK: scf.for
// CHECK: %[[SCORES:.*]] = kiln.mma
// CHECK: scf.if
// CHECK: arith.cmpi sle, {{.*}} : tensor<64x64xi32>
// CHECK: arith.select
// CHECK: } else {
// CHECK-NEXT: scf.yield %[[SCORES]]
// CHECK: scf.for
// CHECK-NOT: scf.if

kiln.program "test" for "sm_90a" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %n = kiln.argument extent 0 : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {warps = 4 : i32} {
    %low = arith.constant -1.0e30 : f32
    %one = arith.constant 1.0 : bf16
    %a = kiln.splat %one : bf16 to tensor<64x64xbf16>
    %hidden = kiln.splat %low : f32 to tensor<64x64xf32>
    %row = kiln.iota 0 : tensor<64x64xi32>
    %column = kiln.iota 1 : tensor<64x64xi32>
    %first = scf.for %k = %c0 to %n step %c1 iter_args(%acc = %hidden) -> tensor<64x64xf32> : i32 {
      %scores = kiln.mma "bf16" %a, %a, %acc : tensor<64x64xbf16>, tensor<64x64xbf16>, tensor<64x64xf32>
      %start = kiln.splat %k : i32 to tensor<64x64xi32>
      %key = arith.addi %start, %column : tensor<64x64xi32>
      %seen = arith.cmpi sle, %key, %row : tensor<64x64xi32>
      %next = arith.select %seen, %scores, %hidden : tensor<64x64xi1>, tensor<64x64xf32>
      scf.yield %next : tensor<64x64xf32>
    }
    // No corner tells where the sides are equal.
    %second = scf.for %k = %c0 to %n step %c1 iter_args(%acc = %first) -> tensor<64x64xf32> : i32 {
      %scores = kiln.mma "bf16" %a, %a, %acc : tensor<64x64xbf16>, tensor<64x64xbf16>, tensor<64x64xf32>
      %seen = arith.cmpi ne, %column, %row : tensor<64x64xi32>
      %next = arith.select %seen, %scores, %hidden : tensor<64x64xi1>, tensor<64x64xf32>
      scf.yield %next : tensor<64x64xf32>
    }
  }
}
