// RUN: not kiln-opt --split-input-file %s 2>&1 | FileCheck %s

// CHECK: verifier.mlir:{{[0-9]+}}: {{.*}}needs three grid extents
%i = builtin.unrealized_conversion_cast to i32
kiln.launch[%i : i32] {^bb0:}

// -----
// CHECK: has more than 32 warps
%i = builtin.unrealized_conversion_cast to i32
kiln.launch[%i, %i, %i : i32, i32, i32] attributes {warps = 33 : i32} {^bb0:}

// -----
// CHECK: have same element type
%i = builtin.unrealized_conversion_cast to i32
%r = kiln.splat %i : i32 to tensor<4xf32>

// -----
// CHECK: the tile has one element
%t = builtin.unrealized_conversion_cast to tensor<4xf32>
%r = kiln.item %t : tensor<4xf32> to f32

// -----
// CHECK: can only stretch axes of extent 1
%t = builtin.unrealized_conversion_cast to tensor<4xf32>
%r = kiln.broadcast %t : tensor<4xf32> to tensor<8xf32>

// -----
// CHECK: have same element count
%t = builtin.unrealized_conversion_cast to tensor<4xf32>
%r = kiln.reshape %t : tensor<4xf32> to tensor<2x4xf32>

// -----
// CHECK: have same shape
%t = builtin.unrealized_conversion_cast to tensor<4xf32>
%r = kiln.convert %t : tensor<4xf32> to tensor<2x2xf32>

// -----
// CHECK: needs each axis once
%t = builtin.unrealized_conversion_cast to tensor<4x4xf32>
%r = kiln.permute %t {order = array<i32: 0, 0>} : tensor<4x4xf32> to tensor<4x4xf32>

// -----
// CHECK: has the wrong shape
%t = builtin.unrealized_conversion_cast to tensor<2x4xf32>
%r = kiln.permute %t {order = array<i32: 1, 0>} : tensor<2x4xf32> to tensor<2x4xf32>

// -----
// CHECK: reaches outside its source
%t = builtin.unrealized_conversion_cast to tensor<4xf32>
%r = kiln.extract %t {axis = 0 : i32, begin = 3} : tensor<4xf32> to tensor<2xf32>

// -----
// CHECK: 'kiln.iota' op has no such axis
%r = kiln.iota 1 : tensor<4xi32>

// -----
// CHECK: has sources that differ on another axis
%t = builtin.unrealized_conversion_cast to tensor<2x4xf32>
%r = kiln.concat %t {axis = 0 : i32} : (tensor<2x4xf32>) -> tensor<2x8xf32>

// -----
// CHECK: has the wrong length
%t = builtin.unrealized_conversion_cast to tensor<4xf32>
%r = kiln.concat %t {axis = 0 : i32} : (tensor<4xf32>) -> tensor<8xf32>

// -----
// CHECK: needs an identity, a result and two body arguments for each source
%t = builtin.unrealized_conversion_cast to tensor<4xf32>
%z = builtin.unrealized_conversion_cast to f32
%r = kiln.reduce %t from %z {axis = 0 : i32} : tensor<4xf32> from f32 to tensor<1xf32> {
^bb0(%a: f32):
  kiln.yield %a : f32
}

// -----
// CHECK: 'kiln.reduce' op has no such axis
%t = builtin.unrealized_conversion_cast to tensor<4xf32>
%z = builtin.unrealized_conversion_cast to f32
%r = kiln.reduce %t from %z {axis = 1 : i32} : tensor<4xf32> from f32 to tensor<1xf32> {
^bb0(%a: f32, %b: f32):
  kiln.yield %a : f32
}

// -----
// CHECK: has sources and results whose shapes disagree
%t = builtin.unrealized_conversion_cast to tensor<4xf32>
%z = builtin.unrealized_conversion_cast to f32
%r = kiln.reduce %t from %z {axis = 0 : i32} : tensor<4xf32> from f32 to tensor<2xf32> {
^bb0(%a: f32, %b: f32):
  kiln.yield %a : f32
}

// -----
// CHECK: needs an extent and a stride for each axis
%p = builtin.unrealized_conversion_cast to i64
%g = kiln.global %p {resource = 0 : i32} : !kiln.memory<f32, 1>

// -----
// CHECK: needs an extent for each axis
%m = kiln.alloc "m" [4, 4] : !kiln.memory<f32, 1>

// -----
// CHECK: needs a tensor that is made in place
%i = builtin.unrealized_conversion_cast to i32
%m = builtin.unrealized_conversion_cast to !kiln.memory<f32, 1>
%w = kiln.window %m[%i : i32] {axes = array<i32: 0>}
    of !kiln.memory<f32, 1> as !kiln.window<tensor<4xf32>>

// -----
// CHECK: needs a coordinate, and both edges or none, for each axis of the tensor
%m = kiln.alloc "m" [4] : !kiln.memory<f32, 1>
%w = kiln.window %m {axes = array<i32: 0>}
    of !kiln.memory<f32, 1> as !kiln.window<tensor<4xf32>>

// -----
// CHECK: needs an axis of the tensor, or -1, for each axis of the tile
%i = builtin.unrealized_conversion_cast to i32
%m = kiln.alloc "m" [4] : !kiln.memory<f32, 1>
%w = kiln.window %m[%i : i32] {axes = array<i32: 1>}
    of !kiln.memory<f32, 1> as !kiln.window<tensor<4xf32>>

// -----
// CHECK: needs a window that is made in place
%w = builtin.unrealized_conversion_cast to !kiln.window<tensor<4xf32>>
%r = kiln.load %w of !kiln.window<tensor<4xf32>> to tensor<4xf32>

// -----
// CHECK: moves data whose type is not the window's
%i = builtin.unrealized_conversion_cast to i32
%m = kiln.alloc "m" [4] : !kiln.memory<f32, 1>
%w = kiln.window %m[%i : i32] {axes = array<i32: 0>}
    of !kiln.memory<f32, 1> as !kiln.window<tensor<4xf32>>
%r = kiln.load %w of !kiln.window<tensor<4xf32>> to tensor<4xi32>

// -----
// CHECK: needs an axis for each index tile
%i = builtin.unrealized_conversion_cast to i32
%m = kiln.alloc "m" [4] : !kiln.memory<f32, 1>
%w = kiln.window %m[%i : i32] {axes = array<i32: 0>}
    of !kiln.memory<f32, 1> as !kiln.window<tensor<4xf32>>
%t = builtin.unrealized_conversion_cast to tensor<4xi32>
%r = kiln.load %w at %t : tensor<4xi32> of !kiln.window<tensor<4xf32>> to tensor<4xf32>

// -----
// CHECK: has indices or a mask that do not broadcast to the window
%i = builtin.unrealized_conversion_cast to i32
%m = kiln.alloc "m" [4] : !kiln.memory<f32, 1>
%w = kiln.window %m[%i : i32] {axes = array<i32: 0>}
    of !kiln.memory<f32, 1> as !kiln.window<tensor<4xf32>>
%t = builtin.unrealized_conversion_cast to tensor<2xi1>
%r = kiln.load %w if %t : tensor<2xi1> of !kiln.window<tensor<4xf32>> to tensor<4xf32>

// -----
// CHECK: has the wrong number of values
%i = builtin.unrealized_conversion_cast to i32
%m = kiln.alloc "m" [4] : !kiln.memory<f32, 1>
%w = kiln.window %m[%i : i32] {axes = array<i32: 0>}
    of !kiln.memory<f32, 1> as !kiln.window<tensor<4xf32>>
%r = kiln.atomic add relaxed gpu %w of !kiln.window<tensor<4xf32>> to tensor<4xf32>

// -----
// CHECK: needs shapes [M,K], [K,N] and [M,N]
%t = builtin.unrealized_conversion_cast to tensor<2x4xf32>
%r = kiln.mma "f32" %t, %t, %t : tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x4xf32>

// -----
// CHECK: needs positions of [M,K/16], and K a multiple of 64
%t = builtin.unrealized_conversion_cast to tensor<4x4xf32>
%a = builtin.unrealized_conversion_cast to tensor<4x2xf32>
%r = kiln.mma "f32" %a, %t, %t at (%t : tensor<4x4xf32>)
    : tensor<4x2xf32>, tensor<4x4xf32>, tensor<4x4xf32>

// -----
// CHECK: needs an axis for each index{{$}}
%i = builtin.unrealized_conversion_cast to i32
%m = kiln.alloc "m" [4] : !kiln.memory<f32, 1>
%w = kiln.window %m[%i : i32] {axes = array<i32: 0>}
    of !kiln.memory<f32, 1> as !kiln.window<tensor<4xf32>>
%r = kiln.copy %w, %w at (%i : i32) : !kiln.window<tensor<4xf32>>, !kiln.window<tensor<4xf32>>

// -----
// CHECK: needs windows of one type
%i = builtin.unrealized_conversion_cast to i32
%m = kiln.alloc "m" [4] : !kiln.memory<f32, 1>
%w = kiln.window %m[%i : i32] {axes = array<i32: 0>}
    of !kiln.memory<f32, 1> as !kiln.window<tensor<4xf32>>
%v = builtin.unrealized_conversion_cast to !kiln.window<tensor<8xf32>>
%r = kiln.copy %w, %v : !kiln.window<tensor<4xf32>>, !kiln.window<tensor<8xf32>>

// -----
// CHECK: a stride is 0, or else positive and along an axis
%t = builtin.unrealized_conversion_cast to tensor<4xf32, #kiln.threads<"(4):(2)">>

// -----
// CHECK: threads overlap or leave uneven gaps on axis 0
%t = builtin.unrealized_conversion_cast to tensor<8xf32, #kiln.threads<"(4,2):(1@0,2@0)">>

// -----
// CHECK: expected a layout: the shape and stride of (4,2):(1@0) do not nest alike
%t = builtin.unrealized_conversion_cast to tensor<4xf32, #kiln.threads<"(4,2):(1@0)">>
