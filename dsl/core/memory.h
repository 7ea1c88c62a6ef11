#pragma once

#include <string_view>

#include "tensor.h"

// An access whose operands are the same in all threads belongs to the role: it happens once, and
// the compiler synchronises it. A scalar access that depends on the thread, or sits under a
// condition that does, happens in each thread, and the author synchronises.
namespace kiln {

enum class Order : uint8_t { weak, relaxed, acquire, release, acq_rel };
enum class Scope : uint8_t { block, cluster, device, system };
enum class Cache : uint8_t {
  standard,
  streaming,  ///< Used once: evict it first.
  keep,       ///< Evict it last.
  bypass_l1,
};

struct AccessOptions {
  Value padding = 0;  ///< What a load gives past an edge or under a false mask.
  Value mask;         ///< Broadcasts to the tile.
  bool check_bounds = true;
  Cache cache = Cache::standard;
  bool allow_tma = true;
  Order order = Order::weak;
  Scope scope = Scope::device;
};

/// `source` must have constant extents, as a tile, a window or one element has. Of a register
/// tensor or a view that depends on the thread, each thread loads its own elements, and the result
/// is the tile that they make together: that of a partition, or else [warps, 32, elements].
KILN_API Value load(const Tensor& source, const AccessOptions& options = {},
                    Location where = Location::current());
/// `value` has the tensor's type and broadcasts to its shape. Stores past an edge are dropped.
KILN_API void store(const Tensor& destination, const Operand& value,
                    const AccessOptions& options = {});
/// Which elements of a tile or window are inside the edges.
KILN_API Value valid(const Tensor& tile, Location where = Location::current());
/// Each element's index on `axis` in the tensor that was tiled. The other extents are 1.
KILN_API Value coords(const Tensor& tile, int axis, Location where = Location::current());

/// The elements at `indices`: one integer tile or scalar for each axis, broadcast together. The
/// result can be loaded, stored to, or updated atomically.
KILN_API Tensor elements(const Tensor& tensor, const Values& indices,
                         Location where = Location::current());
KILN_API Value gather(const Tensor& source, const Values& indices,
                      const AccessOptions& options = {}, Location where = Location::current());
KILN_API void scatter(const Tensor& destination, const Values& indices, const Operand& value,
                      const AccessOptions& options = {});

struct AtomicOptions {
  Value mask;
  Order order = Order::acq_rel;
  Scope scope = Scope::device;
};

// Each gives the old values, and 0 past an edge. On 32 and 64-bit types; add also on f16 and bf16.
KILN_API Value atomic_add(const Tensor& at, const Operand& value, const AtomicOptions& = {});
KILN_API Value atomic_max(const Tensor& at, const Operand& value, const AtomicOptions& = {});
KILN_API Value atomic_min(const Tensor& at, const Operand& value, const AtomicOptions& = {});
KILN_API Value atomic_and(const Tensor& at, const Operand& value, const AtomicOptions& = {});
KILN_API Value atomic_or(const Tensor& at, const Operand& value, const AtomicOptions& = {});
KILN_API Value atomic_xor(const Tensor& at, const Operand& value, const AtomicOptions& = {});
KILN_API Value atomic_exchange(const Tensor& at, const Operand& value, const AtomicOptions& = {});
KILN_API Value atomic_cas(const Tensor& at, const Operand& expected, const Operand& value,
                          const AtomicOptions& = {});

/// Shared memory, whose order and swizzle the compiler chooses from its uses. Accesses to it are
/// not checked against its edges. Inside a role that has copies, each copy gets its own.
KILN_API Tensor shared(const Shape& shape, DType type, std::string_view name = "shared",
                       Location where = Location::current());
/// With the author's layout, of one mode for each axis. `swizzle_bytes` is 0, or the width of the
/// hardware's swizzle: 32, 64 or 128.
KILN_API Tensor shared(const Layout& layout, int swizzle_bytes, DType type,
                       std::string_view name = "shared", Location where = Location::current());
namespace detail {
KILN_API Tensor shared_with(const Layout& layout, DType type, std::string_view name,
                            Location where);
}
/// Likewise, where the layout brings any swizzle. TMA and tensor cores take only the hardware's.
Tensor shared(const std::same_as<Layout> auto& layout, DType type, std::string_view name = "shared",
              Location where = Location::current()) {
  return detail::shared_with(layout, type, name, where);
}

KILN_RUN_TIME_EXTENT(Tensor shared(const Values&, DType, std::string_view = {}));

}  // namespace kiln
