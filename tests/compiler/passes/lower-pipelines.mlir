// RUN: kiln-opt --lower-pipelines %s | FileCheck %s

// The producer commits once, and each of the two consumers' four warps releases.
// CHECK: %[[FULL:.*]] = kiln.barriers "full" {arrivals = 1 : i32, count = 3 : i32}
// CHECK: %[[EMPTY:.*]] = kiln.barriers "empty" {arrivals = 8 : i32, count = 3 : i32}
// CHECK: kiln.role "consumer"
// CHECK: iter_args(%[[SLOT:.*]] = %{{.*}}, %[[PARITY:.*]] = %{{.*}})
// CHECK: kiln.await %[[FULL]][%[[SLOT]]], %[[PARITY]]
// CHECK: kiln.arrive %[[EMPTY]][%[[SLOT]]]
// CHECK: kiln.role "producer"
// CHECK: kiln.await %[[EMPTY]]
// CHECK: kiln.arrive %[[FULL]]{{.*}} {once}

kiln.program "test" for "sm_90a" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %n = kiln.argument extent 0 : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {warps = 9 : i32} {
    %ring = kiln.pipeline 3 all
    kiln.role "consumer" attributes {first_warp = 0 : i32, warps = 4 : i32, copies = 2 : i32} {
      scf.for %i = %c0 to %n step %c1 : i32 {
        %slot, %parity = kiln.acquire consumer %ring
        kiln.release %ring[%slot] warps
      }
    }
    kiln.role "producer" attributes {first_warp = 8 : i32, warps = 1 : i32} {
      scf.for %i = %c0 to %n step %c1 : i32 {
        %slot, %parity = kiln.acquire producer %ring
        kiln.commit %ring[%slot] once
      }
    }
  }
}
