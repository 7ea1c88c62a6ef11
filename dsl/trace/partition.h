#pragma once

#include "dsl/trace/thread_view.h"

// Between a thread's view and the role's tile.
namespace kiln::detail {

/// `divide` regroups a layout as (thread, value). The result is the values of `thread`.
Tensor partitioned(const Tensor& tensor, const LayoutChange& divide, const Int& thread,
                   int tiled_modes);
/// Likewise for a layout, given its (thread, value) form.
OffsetLayout values_of(const Layout& layout, const Layout& divided, const Int& thread);
/// Refuses a shape whose leading modes a pattern of `extents` does not cover exactly.
void check_fit(const IntTuple& shape, const IntTuple& extents, const std::string& pattern);

/// Whether `load` and `store` take this view element by element, and not as a window.
bool is_threads_own(const Tensor& view);
/// The tile that the threads' views make together. Of a partition that is what was partitioned,
/// less the parts that were sliced away. Of any other view it is [warps, 32, elements].
ThreadValueLayout tile_layout_of(const Tensor& view);
/// The part of the tensor that the threads' views of a partition cover together.
Tensor whole_of(const Tensor& view, std::string_view what);

/// These two also reach tensor memory, which whole warps do together.
Elements read_elements(const Tensor& view, const ThreadAccess& access, std::string_view what);
void write_elements(const Tensor& view, llvm::ArrayRef<Element> elements,
                    const ThreadAccess& access, std::string_view what);

/// A scalar for each of the thread's elements, from a scalar or from the view's tile.
Values spread(const Value& value, const Tensor& view);
/// The reverse.
Value gathered(const Values& scalars, const Tensor& view);
Value load_own(const Tensor& view, const AccessOptions& options);
void store_own(const Tensor& view, const Value& value, const AccessOptions& options);
Value valid_own(const Tensor& view);

/// The columns of tensor memory that a view of all its rows is.
TensorMemory columns_of(const Tensor& view);
/// Like `load` and `store`, for the threads of `layout` if one instruction serves them.
Value load_columns(const TensorMemory& source, const ThreadValueLayout* layout);
void store_columns(const TensorMemory& destination, const Value& value,
                   const ThreadValueLayout* layout);

}  // namespace kiln::detail
