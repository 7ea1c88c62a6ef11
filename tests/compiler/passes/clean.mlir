// RUN: kiln-opt --clean %s | FileCheck %s

// CHECK: kiln.launch
// CHECK-NEXT: %[[ID:.*]] = kiln.id block_x
// CHECK-NEXT: kiln.print "%lld %lld"(%[[ID]], %[[ID]]

kiln.program "test" for "sm_90a" {
  %c1 = arith.constant 1 : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {warps = 4 : i32} {
    %a = kiln.id block_x
    %b = kiln.id block_x
    %unused = kiln.id block_y
    kiln.print "%lld %lld" (%a, %b : i32, i32)
  }
}
