#pragma once

#include "atoms.h"
#include "core/tensor_layouts.h"
#include "fragments.h"

// CuTe's tiled copies and MMAs: an atom, repeated over threads and values. `get_slice(thread())`
// cuts tensors into each thread's share, on which `copy` and `gemm` work. The author synchronises.
//
// A partition has the modes (values of one tile, tiles along mode 0, tiles along mode 1, ...).
// Each function that cuts a tensor also cuts a `Layout`.
namespace kiln {

class ThrCopy;
class ThrMma;

class KILN_API TiledCopy : public CopyAtom {
 public:
  /// `threads` maps a coordinate to a thread, and each thread has a block of elements that `values`
  /// numbers. The pattern repeats to cover a larger tile.
  TiledCopy(const CopyAtom& atom, const Layout& threads, const Layout& values = Layout(1, 0),
            Location where = Location::current());
  TiledCopy(const Layout& threads, const Layout& values, Location where = Location::current())
      : TiledCopy(CopyAtom(), threads, values, where) {}
  /// `layout` maps (thread, value) to a column-major index into one tile of `tiler`.
  static TiledCopy of(const CopyAtom& atom, const Layout& layout, const Tiler& tiler);

  ThrCopy get_slice(const Int& thread) const;
  const Tiler& tiler() const { return tiler_; }
  int64_t thread_count() const { return layout_.mode(0).size(); }
  /// From (thread, value) to a column-major index into one tile.
  Layout get_layoutS_TV() const;
  Layout get_layoutD_TV() const;
  /// Who holds what of a tile, in registers.
  ThreadValueLayout over(const Shape& tile, Location where = Location::current()) const;

 private:
  friend class ThrCopy;
  TiledCopy(const CopyAtom& atom, std::pair<Layout, Tiler> pattern, Location where);
  const Layout& reference() const;
  Layout by_thread(const Layout& tensor, const Layout& side) const;
  Layout retiled(const Layout& fragment) const;

  Layout layout_;
  Tiler tiler_;
};

class KILN_API ThrCopy {
 public:
  ThrCopy(TiledCopy tiled, Int thread) : tiled_(std::move(tiled)), thread_(std::move(thread)) {}

  Tensor partition_S(const Tensor& source, Location where = Location::current()) const;
  Tensor partition_D(const Tensor& destination, Location where = Location::current()) const;
  OffsetLayout partition_S(const Layout& source) const;
  OffsetLayout partition_D(const Layout& destination) const;
  /// The same registers, grouped as this copy's partitions are.
  Tensor retile_S(const Tensor& fragment, Location where = Location::current()) const;
  Tensor retile_D(const Tensor& fragment, Location where = Location::current()) const {
    return retile_S(fragment, where);
  }

 private:
  Tensor partition(const Tensor& tensor, const Layout& side, Location where) const;

  TiledCopy tiled_;
  Int thread_;
};

/// As in CuTe, A is (M,K), B is (N,K) and C is (M,N).
class KILN_API TiledMma : public by_argument::Found {
 public:
  TiledMma(std::string_view atom, int along_m = 1, int along_n = 1,
           Location where = Location::current());
  /// `atom_layout` numbers the atoms over (M,N,K). Each mode of `permutation` is the extent of one
  /// tile, a layout that reorders it, or `_`.
  TiledMma(std::string_view atom, const Layout& atom_layout, const Tiler& permutation = _,
           Location where = Location::current());

  ThrMma get_slice(const Int& thread) const;
  const MmaAtom& atom() const { return atom_; }
  const Layout& atom_layout() const { return atom_layout_; }
  int64_t thread_count() const { return atom_.threads * atom_layout_.size(); }
  /// The extent of one tile along M, N or K.
  int64_t tile_size(int mode, Location where = Location::current()) const;
  /// Whether its warps are a plain column-major grid over M and N.
  bool is_grid() const;

  /// From (thread, value) to a column-major index into one tile.
  Layout get_layoutA_TV() const { return one_tile(Part::a); }
  Layout get_layoutB_TV() const { return one_tile(Part::b); }
  Layout get_layoutC_TV() const { return one_tile(Part::c); }
  /// Who holds what of the tiles of `mma`, whose second operand is [K,N].
  ThreadValueLayout a(const Shape& tile, Location where = Location::current()) const {
    return held(tile, Part::a, where);
  }
  ThreadValueLayout b(const Shape& tile, Location where = Location::current()) const {
    return held(tile, Part::b, where);
  }
  ThreadValueLayout c(const Shape& tile, Location where = Location::current()) const {
    return held(tile, Part::c, where);
  }

  /// Registers for a partition. An operand that the atom reads from memory is returned as it is,
  /// and the accumulator of a tcgen05 atom is in tensor memory.
  Tensor make_fragment_A(const Tensor& partition, Location where = Location::current()) const;
  Tensor make_fragment_B(const Tensor& partition, Location where = Location::current()) const;
  Tensor make_fragment_C(const Tensor& partition, Location where = Location::current()) const;

 protected:
  enum class Part : uint8_t { a, b, c };
  Layout by_thread(const Layout& tensor, Part part) const;

 private:
  Layout one_tile(Part part) const;
  ThreadValueLayout held(const Shape& tile, Part part, Location where) const;

  MmaAtom atom_;
  Layout atom_layout_;
  std::vector<Layout> permutation_;
};

class KILN_API ThrMma : public TiledMma {
 public:
  ThrMma(const TiledMma& tiled, Int thread) : TiledMma(tiled), thread_(std::move(thread)) {}

  Tensor partition_A(const Tensor& a, Location where = Location::current()) const {
    return partition(a, Part::a, where);
  }
  Tensor partition_B(const Tensor& b, Location where = Location::current()) const {
    return partition(b, Part::b, where);
  }
  Tensor partition_C(const Tensor& c, Location where = Location::current()) const {
    return partition(c, Part::c, where);
  }
  OffsetLayout partition_A(const Layout& a) const { return partition(a, Part::a); }
  OffsetLayout partition_B(const Layout& b) const { return partition(b, Part::b); }
  OffsetLayout partition_C(const Layout& c) const { return partition(c, Part::c); }

  Tensor partition_fragment_A(const Tensor& a, Location where = Location::current()) const {
    return make_fragment_A(partition_A(a, where), where);
  }
  Tensor partition_fragment_B(const Tensor& b, Location where = Location::current()) const {
    return make_fragment_B(partition_B(b, where), where);
  }
  Tensor partition_fragment_C(const Tensor& c, Location where = Location::current()) const {
    return make_fragment_C(partition_C(c, where), where);
  }

 private:
  Tensor partition(const Tensor& tensor, Part part, Location where) const;
  OffsetLayout partition(const Layout& layout, Part part) const;

  Int thread_;
};

inline TiledCopy make_tiled_copy(const CopyAtom& atom, const Layout& threads,
                                 const Layout& values = Layout(1, 0),
                                 Location where = Location::current()) {
  return {atom, threads, values, where};
}
inline TiledMma make_tiled_mma(std::string_view atom, const Layout& atom_layout = Layout(1, 0),
                               const Tiler& permutation = _, Location where = Location::current()) {
  return {atom, atom_layout, permutation, where};
}

/// A copy that gives each thread the elements that `mma` does.
KILN_API TiledCopy make_tiled_copy_A(const CopyAtom& atom, const TiledMma& mma,
                                     Location where = Location::current());
KILN_API TiledCopy make_tiled_copy_B(const CopyAtom& atom, const TiledMma& mma,
                                     Location where = Location::current());
KILN_API TiledCopy make_tiled_copy_C(const CopyAtom& atom, const TiledMma& mma,
                                     Location where = Location::current());
/// For an accumulator in tensor memory: thread t of a warpgroup has row t, on both sides.
KILN_API TiledCopy make_tmem_copy(const CopyAtom& atom, const Tensor& accumulator,
                                  Location where = Location::current());
/// The accumulator for a tile of this shape.
KILN_API Tensor partition_fragment_C(const TiledMma& mma, const IntTuple& shape,
                                     Location where = Location::current());
/// One of CuTe's `GMMA::Layout_K_SW128_Atom` and its kin, for `tile_to_shape`: eight rows of
/// `swizzle_bytes` (0, 32, 64 or 128), which run along K, or else along M or N.
KILN_API Layout swizzle_atom(int swizzle_bytes, DType type, bool k_major = true,
                             Location where = Location::current());

struct ThreadCopyOptions {
  /// Bools, one for each element, instruction, or any other equal group of elements in order.
  /// Where one is false the destination stays as it is, or with a `.zfill` atom becomes zero.
  std::optional<Tensor> predicate;
  bool check_bounds = true;
  Cache cache = Cache::standard;
};

/// Copies a thread's elements with the atom. Past the source's edge they are zeros, and past the
/// destination's they are dropped. Where a global tensor's alignment or strides rule out the
/// atom's width, narrower accesses do. A TMA atom copies a tile for the role, and is pending.
KILN_API Value copy(const CopyAtom& atom, const Tensor& source, const Tensor& destination,
                    const ThreadCopyOptions& options = {}, Location where = Location::current());

struct GemmOptions {
  Value accumulate = true;  ///< If false, `c` counts as zero.
};

namespace by_argument {

inline IntTuple shape_of(const TiledCopy& tiled) { return tiled.thread_count(); }
inline IntTuple shape_of(const TiledMma& tiled) { return tiled.thread_count(); }

inline void copy_if(const CopyAtom& atom, const Tensor& predicate, const Tensor& source,
                    const Tensor& destination, Location where = Location::current()) {
  copy(atom, source, destination, {.predicate = predicate}, where);
}
inline void copy_if(const Tensor& predicate, const Tensor& source, const Tensor& destination,
                    Location where = Location::current()) {
  copy_if(CopyAtom(), predicate, source, destination, where);
}

/// `c += a b`, for partitions (V,M), (V,N) and (V,M,N), or with a further mode K on the first two.
/// An asynchronous atom only starts it: `wait(c)` for wgmma, or `arrive_after_products` for
/// tcgen05.
KILN_API void gemm(const TiledMma& mma, const Tensor& a, const Tensor& b, const Tensor& c,
                   const GemmOptions& options = {}, Location where = Location::current());
/// By plain multiply-adds, for a thread's (M,K), (N,K) and (M,N).
KILN_API void gemm(const Tensor& a, const Tensor& b, const Tensor& c,
                   Location where = Location::current());
/// `y = alpha x + beta y` for a thread's elements. If `beta` is the constant 0, `y` is not read.
KILN_API void axpby(const Operand& alpha, const Tensor& x, const Operand& beta, const Tensor& y);

}  // namespace by_argument

}  // namespace kiln
