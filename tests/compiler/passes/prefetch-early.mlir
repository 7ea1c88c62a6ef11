// RUN: kiln-opt --prefetch-early %s | FileCheck %s

// Only the streamed tile is prefetched, at the places of the first iterations.
// CHECK: scf.if
// CHECK: scf.for %[[AHEAD:[a-z0-9]+]] =
// CHECK-NEXT: %[[TILE:.*]] = kiln.window %{{.*}}[%[[AHEAD]],
// CHECK-NEXT: kiln.copy %[[TILE]], {{.*}} prefetch}
// CHECK-NEXT: }
// CHECK-NEXT: kiln.grid_control {waits}

kiln.program "test" for "sm_90a" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c64 = arith.constant 64 : i32
  %p = kiln.argument address 0 {multiple = 16 : i64} : i64
  %n = kiln.argument extent 0 {multiple = 8 : i64} : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {dependent} {
    %full = kiln.barriers "full" {arrivals = 2 : i32, count = 1 : i32}
    %memory = kiln.alloc "stage" [64, 64] : !kiln.memory<bf16, 2>
    %stage = kiln.window %memory[%c0, %c0 : i32, i32] {axes = array<i32: 0, 1>}
        of !kiln.memory<bf16, 2> as !kiln.window<tensor<64x64xbf16>>
    %g = kiln.global %p[%n, %n : i32, i32] [%n, %c1 : i32, i32] {resource = 0 : i32} : !kiln.memory<bf16, 2>
    scf.for %k = %c0 to %n step %c64 : i32 {
      %first = arith.cmpi eq, %k, %c0 : i32
      scf.if %first {
        kiln.grid_control {waits}
      }
      %once = kiln.window %g[%k, %c0 : i32, i32] from %c0, %c0 : i32, i32 to %n, %n : i32, i32
          {axes = array<i32: 0, 1>} of !kiln.memory<bf16, 2> as !kiln.window<tensor<64x64xbf16>>
      %often = kiln.window %g[%c0, %k : i32, i32] from %c0, %c0 : i32, i32 to %n, %n : i32, i32
          {axes = array<i32: 0, 1>} of !kiln.memory<bf16, 2> as !kiln.window<tensor<64x64xbf16>>
      %a = kiln.copy %once, %stage on %full[%c0] {caching = 1 : i32, engine = 2 : i32}
          : !kiln.window<tensor<64x64xbf16>>, !kiln.window<tensor<64x64xbf16>>
      %b = kiln.copy %often, %stage on %full[%c0] {engine = 2 : i32}
          : !kiln.window<tensor<64x64xbf16>>, !kiln.window<tensor<64x64xbf16>>
    }
  }
}
