// RUN: kiln-opt --choose-warps %s | FileCheck %s

// CHECK: kiln.launch{{.*}}warps = 8 
// Three warpgroups cannot share 128 rows by 128 columns, and two can.
// CHECK: kiln.launch{{.*}}warps = 8 

kiln.program "test" for "sm_90a" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %p0 = kiln.argument address 0 {multiple = 16 : i64} : i64
  %n = kiln.argument extent 0 {multiple = 8 : i64} : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] {
    %g0 = kiln.global %p0[%n, %n : i32, i32] [%n, %c1 : i32, i32] {resource = 0 : i32} : !kiln.memory<bf16, 2>
    %in = kiln.window %g0[%c0, %c0 : i32, i32] from %c0, %c0 : i32, i32 to %n, %n : i32, i32
        {axes = array<i32: 0, 1>} of !kiln.memory<bf16, 2> as !kiln.window<tensor<128x256xbf16>>
    %x = kiln.load %in of !kiln.window<tensor<128x256xbf16>> to tensor<128x256xbf16>
  }
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {warps = 12 : i32} {
    %a = builtin.unrealized_conversion_cast to tensor<128x128xbf16>
    %c = builtin.unrealized_conversion_cast to tensor<128x128xf32>
    %r = kiln.mma "bf16" %a, %a, %c
        : tensor<128x128xbf16>, tensor<128x128xbf16>, tensor<128x128xf32>
  }
}
