// A library kernel's IR parses back to the same text, and compiles from there.

// RUN: kiln compile matmul 'bf16[4096,4096]' 'bf16[4096,4096]' --target sm_90a --emit ir -o %t.traced
// RUN: kiln-opt --locations %t.traced > %t.again
// RUN: diff %t.traced %t.again
// RUN: kiln-opt --all %t.traced | kiln-opt | FileCheck %s

// RUN: kiln compile softmax 'f32[8,100000]' --target sm_90a --emit ir -o %t.traced
// RUN: kiln-opt --locations %t.traced > %t.again
// RUN: diff %t.traced %t.again
// RUN: kiln-opt --all %t.traced | kiln-opt | FileCheck %s

// CHECK: llvm.func ptx_kernelcc @kiln_
// CHECK: kiln.dispatch
