// A warp-specialised bf16 GEMM for Hopper, of which only the time to compile is measured.
#include <cutlass/cutlass.h>
#include <cutlass/device_kernel.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

namespace epilogues = cutlass::epilogue::collective;
namespace loops = cutlass::gemm::collective;

using Hopper = cutlass::arch::Sm90;
using TensorCores = cutlass::arch::OpClassTensorOp;
using Element = cutlass::bfloat16_t;
using Rows = cutlass::layout::RowMajor;
using Tile = cute::Shape<cute::_128, cute::_128, cute::_64>;
using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;
constexpr int run = 8;

using Epilogue =
    epilogues::CollectiveBuilder<Hopper, TensorCores, Tile, Cluster, epilogues::EpilogueTileAuto,
                                 float, float, void, Rows, run, Element, Rows, run,
                                 cutlass::epilogue::TmaWarpSpecializedCooperative>::CollectiveOp;
using Stages = loops::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>;
using Loop =
    loops::CollectiveBuilder<Hopper, TensorCores, Element, Rows, run, Element, Rows, run, float,
                             Tile, Cluster, Stages,
                             cutlass::gemm::KernelTmaWarpSpecializedCooperative>::CollectiveOp;
using Gemm = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int>, Loop, Epilogue>;

const void* entry() { return reinterpret_cast<const void*>(cutlass::device_kernel<Gemm>); }
