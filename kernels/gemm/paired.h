#pragma once

#include "dsl/kiln.h"

// Persistent products for targets with tensor memory. Each pair of blocks sums tiles of 256 rows,
// and takes over those of pairs that have not started.
namespace kiln::kernels {

/// Bytes with a row for each row of A, and for each column of B.
struct OperandScales {
  BlockFormat format;
  Tensor a, b;
};

/// Whether the target has paired products for this type, and the result has rows for a pair. A
/// product with few tiles and a great `depth` is better cut along K.
bool suits_paired_products(DType input, const Value& rows, const Value& columns = 0,
                           const Value& depth = 0);

/// a[batches, M, K] by b[batches, K, N]. Unless their elements have 16 bits, K has stride 1. With
/// `scales` they are bytes, and there is one batch.
void paired_gemm(const Tensor& a, const Tensor& b, const Epilogue& epilogue,
                 const std::optional<OperandScales>& scales = {});

/// c[M,N] gets rows `ends[g - 1]` to `ends[g]` of a[M,K] times b[g], and zeros after those.
void paired_grouped_gemm(const Tensor& a, const Tensor& b, const Tensor& ends, const Tensor& c);

}  // namespace kiln::kernels
