// Kiln's own builds prefer lld, but most users' compilers link with GNU ld.
#include <mlir/IR/BuiltinTypes.h>
#include <mlir/IR/MLIRContext.h>

#include <catch2/catch_test_macros.hpp>

TEST_CASE("the pinned MLIR works when GNU ld links it") {
  mlir::MLIRContext context(mlir::MLIRContext::Threading::DISABLED);
  CHECK(mlir::IntegerType::get(&context, 8).getWidth() == 8);
}
