// RUN: kiln-opt --skip-rescaling %s | FileCheck %s

// CHECK: iter_args(%[[ACC:[a-z0-9]+]] =
// CHECK: arith.mulf %[[ACC]], %{{.*}} {kiln.mostly_one}
// CHECK: iter_args
// CHECK-NOT: kiln.mostly_one

kiln.program "test" for "sm_90a" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %n = kiln.argument extent 0 : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {warps = 4 : i32} {
    %half = arith.constant 0.5 : f32
    %one = arith.constant 1.0 : bf16
    %a = kiln.splat %one : bf16 to tensor<64x64xbf16>
    %start = kiln.splat %half : f32 to tensor<64x64xf32>
    %column = kiln.splat %half : f32 to tensor<64x1xf32>
    %by_rows = kiln.broadcast %column : tensor<64x1xf32> to tensor<64x64xf32>
    %running:2 = scf.for %k = %c0 to %n step %c1 iter_args(%acc = %start, %level = %column) -> (tensor<64x64xf32>, tensor<64x1xf32>) : i32 {
      %factors = kiln.broadcast %level : tensor<64x1xf32> to tensor<64x64xf32>
      %scaled = arith.mulf %factors, %acc : tensor<64x64xf32>
      %next = kiln.mma "bf16" %a, %a, %scaled : tensor<64x64xbf16>, tensor<64x64xbf16>, tensor<64x64xf32>
      %lower = arith.mulf %level, %column : tensor<64x1xf32>
      scf.yield %next, %lower : tensor<64x64xf32>, tensor<64x1xf32>
    }
    // A decay is hardly ever 1.
    %first = scf.for %k = %c0 to %n step %c1 iter_args(%acc = %start) -> tensor<64x64xf32> : i32 {
      %scaled = arith.mulf %by_rows, %acc : tensor<64x64xf32>
      %next = kiln.mma "bf16" %a, %a, %scaled : tensor<64x64xbf16>, tensor<64x64xbf16>, tensor<64x64xf32>
      scf.yield %next : tensor<64x64xf32>
    }
    // With a factor for each element, the test would cost as much as the scaling.
    %second = scf.for %k = %c0 to %n step %c1 iter_args(%acc = %start) -> tensor<64x64xf32> : i32 {
      %scaled = arith.mulf %acc, %first : tensor<64x64xf32>
      %next = kiln.mma "bf16" %a, %a, %scaled : tensor<64x64xbf16>, tensor<64x64xbf16>, tensor<64x64xf32>
      scf.yield %next : tensor<64x64xf32>
    }
  }
}
