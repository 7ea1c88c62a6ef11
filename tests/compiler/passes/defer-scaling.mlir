// RUN: kiln-opt --defer-scaling %s | FileCheck %s

// CHECK: %[[X:.*]] = arith.sitofp
// CHECK: %[[SCALED:.*]] = arith.mulf %{{.*}}, %[[X]]
// CHECK: %[[TOP:.*]] = kiln.reduce %[[X]] from
// CHECK: %[[LEVEL:.*]] = arith.mulf %[[TOP]], %{{.*}} {kiln.rounding = "nearest"}
// CHECK: kiln.broadcast %[[LEVEL]]
// CHECK: arith.subf %[[SCALED]]
// CHECK: %[[FLIPPED:.*]] = arith.mulf %[[X]]
// CHECK: kiln.reduce %[[FLIPPED]] from
// CHECK: %[[NEEDED:.*]] = arith.mulf %[[X]]
// CHECK: kiln.reduce %[[NEEDED]] from

kiln.program "test" for "sm_90a" {
  %c1 = arith.constant 1 : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {warps = 4 : i32} {
    %lowest = arith.constant 0xFF800000 : f32
    %eighth = arith.constant 0.125 : f32
    %minus_two = arith.constant -2.0 : f32
    %places = kiln.iota 1 : tensor<64x64xi32>
    %x = arith.sitofp %places : tensor<64x64xi32> to tensor<64x64xf32>
    %positive = kiln.splat %eighth : f32 to tensor<64x64xf32>
    %scaled = arith.mulf %positive, %x fastmath<contract> : tensor<64x64xf32>
    %top = kiln.reduce %scaled from %lowest {axis = 1 : i32} : tensor<64x64xf32> from f32 to tensor<64x1xf32> {
    ^bb0(%a: f32, %b: f32):
      %c = arith.maximumf %a, %b : f32
      kiln.yield %c : f32
    }
    %tops = kiln.broadcast %top : tensor<64x1xf32> to tensor<64x64xf32>
    %below = arith.subf %scaled, %tops fastmath<contract> : tensor<64x64xf32>
    // A negative factor makes the least element the greatest.
    %negative = kiln.splat %minus_two : f32 to tensor<64x64xf32>
    %flipped = arith.mulf %x, %negative fastmath<contract> : tensor<64x64xf32>
    %second = kiln.reduce %flipped from %lowest {axis = 1 : i32} : tensor<64x64xf32> from f32 to tensor<64x1xf32> {
    ^bb0(%a: f32, %b: f32):
      %c = arith.maximumf %a, %b : f32
      kiln.yield %c : f32
    }
    // Nothing is saved where the scaled elements are needed anyway.
    %needed = arith.mulf %x, %positive fastmath<contract> : tensor<64x64xf32>
    %third = kiln.reduce %needed from %lowest {axis = 1 : i32} : tensor<64x64xf32> from f32 to tensor<64x1xf32> {
    ^bb0(%a: f32, %b: f32):
      %c = arith.maximumf %a, %b : f32
      kiln.yield %c : f32
    }
    %size = math.absf %needed : tensor<64x64xf32>
  }
}
