// RUN: kiln-opt --prepare-divisors %s | FileCheck %s

// The host divides once for both uses. A divisor that only the device knows stays as it is.
// CHECK: arith.divsi {{.*}} : i64
// CHECK-NOT: arith.divsi
// CHECK: kiln.launch
// CHECK-COUNT-2: arith.mului_extended
// CHECK-NOT: arith.remsi
// CHECK: arith.divsi {{.*}} : i32

kiln.program "test" for "sm_90a" {
  %c1 = arith.constant 1 : i32
  %n = kiln.argument extent 0 : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {warps = 4 : i32} {
    %block = kiln.id block_x
    %row = arith.divsi %block, %n : i32
    %column = arith.remsi %block, %n : i32
    %ratio = arith.divsi %row, %column : i32
    kiln.print "%d" (%ratio : i32)
  }
}
