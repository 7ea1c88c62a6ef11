// RUN: kiln-opt --order-launches %s | FileCheck %s

kiln.program "test" for "sm_90a" {
  %c1 = arith.constant 1 : i32
  %maybe = arith.constant true

  // An early release moves behind the wait.
  // CHECK: kiln.launch
  // CHECK-NEXT: kiln.grid_control {waits}
  // CHECK-NEXT: kiln.grid_control{{$}}
  // CHECK-NEXT: }
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {dependent} {
    kiln.grid_control
    kiln.grid_control {waits}
  }

  // A launch that might not wait does so before it ends.
  // CHECK: scf.if
  // CHECK-NEXT: kiln.grid_control {waits}
  // CHECK-NEXT: }
  // CHECK-NEXT: kiln.grid_control {waits}
  // CHECK-NEXT: }
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {dependent} {
    scf.if %maybe {
      kiln.grid_control {waits}
    }
  }

  // One that is not dependent has nothing to wait for.
  // CHECK: kiln.launch
  // CHECK-NEXT: kiln.grid_control{{$}}
  // CHECK-NEXT: }
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] {
    kiln.grid_control
  }
}
