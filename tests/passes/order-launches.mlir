// RUN: kiln-opt --order-launches %s | FileCheck %s

kiln.program "test" for "sm_90a" {
  %c1 = arith.constant 1 : i32
  %maybe = arith.constant true

  // An early release moves behind the wait.
  // CHECK: kiln.launch
  // CHECK-NEXT: griddepcontrol.wait
  // CHECK-NEXT: griddepcontrol.launch_dependents
  // CHECK-NEXT: }
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {dependent} {
    kiln.ptx "griddepcontrol.launch_dependents;" : () -> ()
    kiln.ptx "griddepcontrol.wait;" : () -> ()
  }

  // A launch that might not wait does so before it ends.
  // CHECK: scf.if
  // CHECK-NEXT: griddepcontrol.wait
  // CHECK-NEXT: }
  // CHECK-NEXT: griddepcontrol.wait
  // CHECK-NEXT: }
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {dependent} {
    scf.if %maybe {
      kiln.ptx "griddepcontrol.wait;" : () -> ()
    }
  }

  // One that is not dependent has nothing to wait for.
  // CHECK: kiln.launch
  // CHECK-NEXT: griddepcontrol.launch_dependents
  // CHECK-NEXT: }
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] {
    kiln.ptx "griddepcontrol.launch_dependents;" : () -> ()
  }
}
