// RUN: kiln-opt --mark-threads %s | FileCheck %s

// CHECK: kiln.store %c1_i32
// CHECK-NOT: per_thread
// CHECK: kiln.id thread
// CHECK: kiln.store {{.*}} {per_thread}

kiln.program "test" for "sm_90a" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %p0 = kiln.argument address 0 {multiple = 16 : i64} : i64
  %n = kiln.argument extent 0 {multiple = 8 : i64} : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {warps = 4 : i32} {
    %g0 = kiln.global %p0[%n, %n : i32, i32] [%n, %c1 : i32, i32] {resource = 0 : i32} : !kiln.memory<i32, 2>
    %cell = kiln.window %g0[%c0, %c0 : i32, i32] {axes = array<i32>}
        of !kiln.memory<i32, 2> as !kiln.window<tensor<i32>>
    kiln.store %c1, %cell of !kiln.window<tensor<i32>> from i32
    %thread = kiln.id thread
    kiln.store %thread, %cell of !kiln.window<tensor<i32>> from i32
  }
}
