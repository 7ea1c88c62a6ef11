// RUN: kiln-opt --infer-layouts --choose-storage --allocate-shared %s | FileCheck %s

// The first is dead before the second is written, so they share their bytes.
// CHECK: shared_bytes = 16384
// CHECK: kiln.alloc "first" {{.*}}offset = 0 
// CHECK: kiln.alloc "second" {{.*}}offset = 0 

kiln.program "test" for "sm_90a" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %p0 = kiln.argument address 0 {multiple = 16 : i64} : i64
  %n = kiln.argument extent 0 {multiple = 8 : i64} : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {warps = 4 : i32} {
    %g0 = kiln.global %p0[%n, %n : i32, i32] [%n, %c1 : i32, i32] {resource = 0 : i32} : !kiln.memory<bf16, 2>
    %out = kiln.window %g0[%c0, %c0 : i32, i32] from %c0, %c0 : i32, i32 to %n, %n : i32, i32
        {axes = array<i32: 0, 1>} of !kiln.memory<bf16, 2> as !kiln.window<tensor<64x128xbf16>>
    %zero_scalar = arith.constant 0.0 : bf16
    %zero = kiln.splat %zero_scalar : bf16 to tensor<64x128xbf16>
    %first_memory = kiln.alloc "first" [64, 128] : !kiln.memory<bf16, 2>
    %first = kiln.window %first_memory[%c0, %c0 : i32, i32] {axes = array<i32: 0, 1>}
        of !kiln.memory<bf16, 2> as !kiln.window<tensor<64x128xbf16>>
    kiln.store %zero, %first of !kiln.window<tensor<64x128xbf16>> from tensor<64x128xbf16>
    %x = kiln.load %first of !kiln.window<tensor<64x128xbf16>> to tensor<64x128xbf16>
    %second_memory = kiln.alloc "second" [64, 128] : !kiln.memory<bf16, 2>
    %second = kiln.window %second_memory[%c0, %c0 : i32, i32] {axes = array<i32: 0, 1>}
        of !kiln.memory<bf16, 2> as !kiln.window<tensor<64x128xbf16>>
    kiln.store %x, %second of !kiln.window<tensor<64x128xbf16>> from tensor<64x128xbf16>
    %y = kiln.load %second of !kiln.window<tensor<64x128xbf16>> to tensor<64x128xbf16>
    kiln.store %y, %out of !kiln.window<tensor<64x128xbf16>> from tensor<64x128xbf16>
  }
}
