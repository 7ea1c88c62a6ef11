// RUN: kiln-opt --lower-math %s | FileCheck %s

// CHECK: kiln.map "ex2.approx.ftz.f32 $0, $1;"
// CHECK: kiln.map "__nv_erff"
// CHECK: math.floor
// CHECK: kiln.map "add.rm.f32 $0, $1, $2;"
// CHECK: kiln.map "cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;" {{.*}} -> tensor<64xi8>

kiln.program "test" for "sm_90a" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  kiln.launch[%c1, %c1, %c1 : i32, i32, i32] attributes {warps = 4 : i32} {
    %zero = arith.constant 0.0 : f32
    %x = kiln.splat %zero : f32 to tensor<64xf32>
    %a = math.exp2 %x {kiln.rounding = "approximate", kiln.flush_to_zero} : tensor<64xf32>
    %b = math.erf %a : tensor<64xf32>
    %c = math.floor %b : tensor<64xf32>
    %d = arith.addf %b, %c {kiln.rounding = "down"} : tensor<64xf32>
    %e = arith.truncf %d {kiln.saturate} : tensor<64xf32> to tensor<64xf8E4M3FN>
  }
}
