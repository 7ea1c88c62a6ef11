// RUN: kiln-opt --split-resources --choose-schedule %s | FileCheck %s
// RUN: kiln-opt --split-resources --choose-schedule --pipeline-loops %s | FileCheck %s --check-prefix=APPLIED

// CHECK: kiln.schedule = {
// CHECK-SAME: lag1 = 0 : i64, lag2 = 1 : i64
// CHECK-SAME: overlap = 1 : i64, pairs = 0 : i64, parts = 0 : i64, persistent = 1 : i64, split = 1 : i64
// CHECK-NOT: kiln.role

// APPLIED: kiln.query resident_blocks
// APPLIED: kiln.role "consumer" attributes {copies = 2
// APPLIED: scf.for
// APPLIED: scf.if
// APPLIED: kiln.mma {{.*}} tensor<64x64xf32>
// APPLIED: scf.for
// APPLIED: %[[SCORES:.*]] = kiln.mma {{.*}}async
// APPLIED: %[[SUM:.*]] = kiln.mma {{.*}}async
// APPLIED: kiln.wait %[[SCORES]]
// APPLIED: math.exp2
// APPLIED: kiln.wait %[[SUM]]
// APPLIED: arith.truncf
// APPLIED: scf.yield
// APPLIED: kiln.mma

kiln.program "test" for "sm_90a" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c64 = arith.constant 64 : i32
  %p0 = kiln.argument address 0 {multiple = 16 : i64} : i64
  %p1 = kiln.argument address 1 {multiple = 16 : i64} : i64
  %p2 = kiln.argument address 2 {multiple = 16 : i64} : i64
  %n = kiln.argument extent 0 {multiple = 8 : i64} : i32
  kiln.launch[%n, %c1, %c1 : i32, i32, i32] attributes {warps = 8 : i32} {
    %i = kiln.id block_x
    %c128 = arith.constant 128 : i32
    %row = arith.muli %i, %c128 : i32
    %g0 = kiln.global %p0[%n, %n : i32, i32] [%n, %c1 : i32, i32] {resource = 0 : i32} : !kiln.memory<bf16, 2>
    %g1 = kiln.global %p1[%n, %n : i32, i32] [%n, %c1 : i32, i32] {resource = 1 : i32} : !kiln.memory<bf16, 2>
    %zero_scalar = arith.constant 0.0 : f32
    %zero = kiln.splat %zero_scalar : f32 to tensor<128x64xf32>
    %wq = kiln.window %g0[%row, %c0 : i32, i32] from %c0, %c0 : i32, i32 to %n, %n : i32, i32
        {axes = array<i32: 0, 1>} of !kiln.memory<bf16, 2> as !kiln.window<tensor<128x64xbf16>>
    %q = kiln.load %wq of !kiln.window<tensor<128x64xbf16>> to tensor<128x64xbf16>
    %sum = scf.for %k = %c0 to %n step %c64 iter_args(%acc = %zero) -> tensor<128x64xf32> : i32 {
      %wk = kiln.window %g1[%c0, %k : i32, i32] from %c0, %c0 : i32, i32 to %n, %n : i32, i32
          {axes = array<i32: 0, 1>} of !kiln.memory<bf16, 2> as !kiln.window<tensor<64x64xbf16>>
      %keys = kiln.load %wk of !kiln.window<tensor<64x64xbf16>> to tensor<64x64xbf16>
      %s = kiln.mma "bf16" %q, %keys, %zero : tensor<128x64xbf16>, tensor<64x64xbf16>, tensor<128x64xf32>
      %e = math.exp2 %s {kiln.rounding = "approximate"} : tensor<128x64xf32>
      %p = arith.truncf %e : tensor<128x64xf32> to tensor<128x64xbf16>
      %wv = kiln.window %g1[%k, %c64 : i32, i32] from %c0, %c0 : i32, i32 to %n, %n : i32, i32
          {axes = array<i32: 0, 1>} of !kiln.memory<bf16, 2> as !kiln.window<tensor<64x64xbf16>>
      %values = kiln.load %wv of !kiln.window<tensor<64x64xbf16>> to tensor<64x64xbf16>
      %next = kiln.mma "bf16" %p, %values, %acc : tensor<128x64xbf16>, tensor<64x64xbf16>, tensor<128x64xf32>
      scf.yield %next : tensor<128x64xf32>
    }
    %g2 = kiln.global %p2[%n, %n : i32, i32] [%n, %c1 : i32, i32] {resource = 2 : i32} : !kiln.memory<f32, 2>
    %out = kiln.window %g2[%row, %c0 : i32, i32] from %c0, %c0 : i32, i32 to %n, %n : i32, i32
        {axes = array<i32: 0, 1>} of !kiln.memory<f32, 2> as !kiln.window<tensor<128x64xf32>>
    kiln.store %sum, %out of !kiln.window<tensor<128x64xf32>> from tensor<128x64xf32>
  }
}
