// RUN: kiln-opt --choose-copies %s | FileCheck %s

// CHECK: kiln.copy {{.*}}engine = 2 
// CHECK-LABEL: "sm_80"
// CHECK: kiln.copy {{.*}}engine = 3 
// A base that is not aligned leaves only loads and stores.
// CHECK-LABEL: multiple = 2 
// CHECK: kiln.load
// CHECK-NEXT: kiln.store
// CHECK-NEXT: kiln.arrive {{.*}}once

kiln.program "test" for "sm_90a" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %p0 = kiln.argument address 0 {multiple = 16 : i64} : i64
  %n = kiln.argument extent 0 {multiple = 8 : i64} : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {warps = 4 : i32} {
    %g0 = kiln.global %p0[%n, %n : i32, i32] [%n, %c1 : i32, i32] {resource = 0 : i32} : !kiln.memory<bf16, 2>
    %from = kiln.window %g0[%c0, %c0 : i32, i32] from %c0, %c0 : i32, i32 to %n, %n : i32, i32
        {axes = array<i32: 0, 1>} of !kiln.memory<bf16, 2> as !kiln.window<tensor<64x64xbf16>>
    %to_memory = kiln.alloc "to" [64, 64] : !kiln.memory<bf16, 2>
    %to = kiln.window %to_memory[%c0, %c0 : i32, i32] {axes = array<i32: 0, 1>}
        of !kiln.memory<bf16, 2> as !kiln.window<tensor<64x64xbf16>>
    %full = kiln.barriers "full" {arrivals = 1 : i32, count = 1 : i32}
    %token = kiln.copy %from, %to on %full[%c0]
        : !kiln.window<tensor<64x64xbf16>>, !kiln.window<tensor<64x64xbf16>>
  }
}

kiln.program "test" for "sm_80" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %p0 = kiln.argument address 0 {multiple = 16 : i64} : i64
  %n = kiln.argument extent 0 {multiple = 8 : i64} : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {warps = 4 : i32} {
    %g0 = kiln.global %p0[%n, %n : i32, i32] [%n, %c1 : i32, i32] {resource = 0 : i32} : !kiln.memory<bf16, 2>
    %from = kiln.window %g0[%c0, %c0 : i32, i32] from %c0, %c0 : i32, i32 to %n, %n : i32, i32
        {axes = array<i32: 0, 1>} of !kiln.memory<bf16, 2> as !kiln.window<tensor<64x64xbf16>>
    %to_memory = kiln.alloc "to" [64, 64] : !kiln.memory<bf16, 2>
    %to = kiln.window %to_memory[%c0, %c0 : i32, i32] {axes = array<i32: 0, 1>}
        of !kiln.memory<bf16, 2> as !kiln.window<tensor<64x64xbf16>>
    %full = kiln.barriers "full" {arrivals = 1 : i32, count = 1 : i32}
    %token = kiln.copy %from, %to on %full[%c0]
        : !kiln.window<tensor<64x64xbf16>>, !kiln.window<tensor<64x64xbf16>>
  }
}

kiln.program "test" for "sm_90a" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %p0 = kiln.argument address 0 {multiple = 2 : i64} : i64
  %n = kiln.argument extent 0 {multiple = 8 : i64} : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {warps = 4 : i32} {
    %g0 = kiln.global %p0[%n, %n : i32, i32] [%n, %c1 : i32, i32] {resource = 0 : i32} : !kiln.memory<bf16, 2>
    %from = kiln.window %g0[%c0, %c0 : i32, i32] from %c0, %c0 : i32, i32 to %n, %n : i32, i32
        {axes = array<i32: 0, 1>} of !kiln.memory<bf16, 2> as !kiln.window<tensor<64x64xbf16>>
    %to_memory = kiln.alloc "to" [64, 64] : !kiln.memory<bf16, 2>
    %to = kiln.window %to_memory[%c0, %c0 : i32, i32] {axes = array<i32: 0, 1>}
        of !kiln.memory<bf16, 2> as !kiln.window<tensor<64x64xbf16>>
    %full = kiln.barriers "full" {arrivals = 1 : i32, count = 1 : i32}
    %token = kiln.copy %from, %to on %full[%c0]
        : !kiln.window<tensor<64x64xbf16>>, !kiln.window<tensor<64x64xbf16>>
  }
}
