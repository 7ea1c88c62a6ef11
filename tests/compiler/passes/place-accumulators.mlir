// RUN: kiln-opt --choose-atoms --infer-layouts --count-waits --place-accumulators %s | FileCheck %s

// CHECK: %[[ACC:.*]] = kiln.tmem_alloc "accumulator" {columns = 64 : i32, rows = 64
// CHECK-NOT: kiln.tmem_store
// CHECK: kiln.tmem_mma {{.*}} to %[[ACC]]
// CHECK: kiln.tmem_commit %[[FULL:[0-9]+]]
// CHECK: kiln.await %[[FULL]]
// CHECK: kiln.tmem_load %[[ACC]]

kiln.program "test" for "sm_100a" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {warps = 4 : i32} {
    %memory = kiln.alloc "a" [64, 64] : !kiln.memory<bf16, 2>
    %a = kiln.window %memory[%c0, %c0 : i32, i32] {axes = array<i32: 0, 1>}
        of !kiln.memory<bf16, 2> as !kiln.window<tensor<64x64xbf16>>
    %scalar = arith.constant 0.0 : f32
    %zero = kiln.splat %scalar : f32 to tensor<64x64xf32>
    %acc = kiln.mma "bf16" %a, %a, %zero
        : !kiln.window<tensor<64x64xbf16>>, !kiln.window<tensor<64x64xbf16>>, tensor<64x64xf32>
    kiln.print "%f" (%acc : tensor<64x64xf32>)
  }
}
