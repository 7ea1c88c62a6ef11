// RUN: not kiln-opt %s 2>&1 | FileCheck %s

// CHECK: verifier.mlir:{{[0-9]+}}: 'kiln.reshape' op cannot change the number of elements

kiln.program "test" for "sm_90a" {
  %c1 = arith.constant 1 : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {warps = 4 : i32} {
    %x_scalar = arith.constant 0.0 : f32
    %x = kiln.splat %x_scalar : f32 to tensor<64x64xf32>
    %y = kiln.reshape %x : tensor<64x64xf32> to tensor<64x32xf32>
  }
}
