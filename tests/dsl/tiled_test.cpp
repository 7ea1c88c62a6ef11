// Tiled copies and MMAs.
#include <fmt/format.h>

#include <numeric>

#include "compiler/layout/expression.h"
#include "tests/dsl/cute_answers.h"
#include "tests/dsl/support.h"

namespace kiln::test {
namespace {

/// The stride of an extent of 1 means nothing.
std::string canonical(const OffsetLayout& part) {
  const auto tidy = [](const Layout::Leaf& l) {
    return Layout(l.extent, l.extent == 1 ? Int(0) : l.stride);
  };
  return to_string(OffsetLayout{part.layout.map(tidy), part.offset});
}

std::string canonical(const std::string& text) {
  return canonical(std::get<OffsetLayout>(detail::evaluate_layout(text)));
}

TiledMma tiled_mma(const MmaAnswer& answer) {
  const detail::LayoutValue permutation = detail::evaluate_layout(answer.permutation);
  const auto* tiler = std::get_if<Tiler>(&permutation);
  return make_tiled_mma(answer.atom, parse_layout(answer.atom_layout), tiler ? *tiler : _);
}

TiledCopy copy_like(const TiledMma& mma, size_t operand, const std::string& name) {
  const CopyAtom atom(name, f16);
  return operand == 0   ? make_tiled_copy_A(atom, mma)
         : operand == 1 ? make_tiled_copy_B(atom, mma)
                        : make_tiled_copy_C(atom, mma);
}

/// The simulator of `target`, and a GPU that runs its code.
std::vector<Device*> devices_for(const std::string& target) {
  std::vector<Device*> found{&simulator_for(target)};
  for (Device* device : devices())
    if (device != found[0] && device->target() == target) found.push_back(device);
  return found;
}

/// `body` takes a[m,k] and b[n,k], and fills c[m,n] with their product.
void check_product(const TiledMma& mma, const Index& sizes, const std::string& target,
                   const std::function<void(const Tensor&, const Tensor&, const Tensor&)>& body) {
  const MmaAtom& atom = mma.atom();
  const auto [m, n, k] = std::tuple(sizes[0], sizes[1], sizes[2]);
  const auto operand = [&](DType type, int64_t rows, int seed) {
    return random_tile(type == tf32 ? f32 : type, {rows, k}, is_unsigned(type) ? 0 : -2, 3, seed);
  };
  const HostTile a = operand(atom.input, m, 1), b = operand(atom.input_b, n, 2);
  Numbers expected(m * n);
  for (int64_t i = 0; i < m * n; ++i)
    for (int64_t j = 0; j < k; ++j)
      expected[i] += a.values[i / n * k + j] * b.values[i % n * k + j];
  const Kernel kernel = kernel_of(3, [&](const Tensors& t) {
    const int warps =
        static_cast<int>(std::max<int64_t>(mma.thread_count() / 32, atom.asynchronous ? 4 : 1));
    launch({.warps = warps}, [&] {
      body(t[0].view(atom.input).tile({m, k}, {0, 0}), t[1].view(atom.input_b).tile({n, k}, {0, 0}),
           t[2].tile({m, n}, {0, 0}));
    });
  });
  for (Device* device : devices_for(target)) {
    const Array c = upload(*device, random_tile(atom.accumulator, {m, n}, 0, 0));
    launch_on(*device, kernel, {upload(*device, a), upload(*device, b), c});
    CHECK(difference(download(c).values, expected, 1e-12) == "");
  }
}

Tensor staged(const Tensor& matrix, int swizzle_bytes = 32, bool k_major = true) {
  const Tensor copied =
      shared(tile_to_shape(swizzle_atom(swizzle_bytes, matrix.dtype(), k_major), shape(matrix)),
             matrix.dtype());
  wait(copy(matrix, copied));
  sync_threads();
  return copied;
}

/// By CuTe's usual steps, whatever the atom.
void multiply(const TiledMma& mma, const Tensor& a, const Tensor& b, const Tensor& c) {
  const bool by_block = mma.thread_count() == 1;
  const ThrMma mine = mma.get_slice(by_block ? Value(0) : thread());
  const bool in_shared = mma.atom().asynchronous;
  const Tensor tCsA = mine.partition_A(in_shared ? staged(a) : a),
               tCsB = mine.partition_B(in_shared ? staged(b) : b);
  const Tensor tCrA = mine.make_fragment_A(tCsA), tCrB = mine.make_fragment_B(tCsB);
  const Tensor tCgC = mine.partition_C(c), tCrC = mine.make_fragment_C(tCgC);
  if (to_string(tCrA).starts_with("register")) copy(tCsA, tCrA);
  if (!in_shared) copy(tCsB, tCrB);
  if (!by_block) fill(tCrC, 5);
  for (int k = 0; k < size<2>(tCrA); ++k)
    gemm(mma, tCrA(_, _, k), tCrB(_, _, k), tCrC, {.accumulate = k > 0});
  if (by_block) {
    const Barriers done(1, 1);
    arrive_after_products(done[0]);
    done[0].wait(0);
    return store(c, load(tCrC));
  }
  wait(tCrC);
  copy(tCrC, tCgC);
}

TEST_CASE("partitions are those that CuTe prints") {
  for (const CopyAnswer& answer : copy_answers) {
    INFO(answer.atom << " " << answer.threads);
    const ThrCopy mine = make_tiled_copy(CopyAtom(answer.atom, answer.dtype),
                                         parse_layout(answer.threads), parse_layout(answer.values))
                             .get_slice(answer.thread);
    CHECK(canonical(mine.partition_S(parse_layout(answer.tensor))) == canonical(answer.source));
    CHECK(canonical(mine.partition_D(parse_layout(answer.tensor))) ==
          canonical(answer.destination));
  }
  for (const MmaAnswer& answer : mma_answers) {
    INFO(answer.atom << " " << answer.atom_layout);
    const ThrMma mine = tiled_mma(answer).get_slice(answer.thread);
    const OffsetLayout parts[] = {mine.partition_A(parse_layout(mma_operands[0])),
                                  mine.partition_B(parse_layout(mma_operands[1])),
                                  mine.partition_C(parse_layout(mma_operands[2]))};
    for (size_t i = 0; i < 3; ++i) CHECK(canonical(parts[i]) == canonical(answer.partitions[i]));
    if (answer.copies.empty()) continue;
    // The same of tensors, which registers need anyway.
    const auto body = [&](const Tensors&) {
      for (size_t i = 0; i < answer.copies.size(); ++i) {
        const MmaAnswer::Copy& wanted = answer.copies[i];
        const ThrCopy copier = copy_like(mine, i, wanted.atom).get_slice(answer.thread);
        const Layout operand = parse_layout(mma_operands[i]);
        const OffsetLayout source = copier.partition_S(operand);
        CHECK(canonical(source) == canonical(wanted.source));
        CHECK(copier.partition_S(shared(operand, f16)).layout() == source.layout);
        CHECK(canonical(copier.partition_D(operand)) == canonical(wanted.destination));
        CHECK(canonical(OffsetLayout{
                  copier.retile_D(make_tensor(f16, shape(parts[i].layout))).layout()}) ==
              canonical(wanted.retiled + " + 0"));
      }
    };
    check_block({list(i32, {0})}, body, {0});
  }
}

TEST_CASE("every MMA atom multiplies, under either name") {
  int count = 0;
  for (const auto& [name, in_cute] : atom_names()) {
    const bool narrow = name.starts_with("wgmma.m64n64") || name.starts_with("tcgen05.m128n64");
    if (!narrow && !name.starts_with("mma") && !name.starts_with("fma")) continue;
    INFO(name);
    CHECK(mma_atom(in_cute).name == name);
    const MmaAtom atom = mma_atom(name);
    const TiledMma mma = name.starts_with("fma") ? TiledMma(name, 4, 8) : TiledMma(name);
    check_product(
        mma, {mma.tile_size(0), 2 * mma.tile_size(1), int64_t{2} * atom.k},
        name.starts_with("tcgen05") ? "sm_100a" : "sm_90a",
        [&](const Tensor& a, const Tensor& b, const Tensor& c) { multiply(mma, a, b, c); });
    ++count;
  }
  CHECK(count > 70);
}

TEST_CASE("atoms in any arrangement multiply, as fragments and as tiles") {
  for (const MmaAnswer& answer : mma_answers) {
    INFO(answer.atom << " " << answer.atom_layout);
    const TiledMma tiled = tiled_mma(answer);
    if (tiled.atom_layout().mode(2).size() > 1) continue;
    const Index sizes{tiled.tile_size(0), 2 * tiled.tile_size(1), 2 * tiled.tile_size(2)};
    check_product(tiled, sizes, "sm_90a", [&](const Tensor& a, const Tensor& b, const Tensor& c) {
      multiply(tiled, a, b, c);
    });
    check_product(tiled, sizes, "sm_90a", [&](const Tensor& a, const Tensor& b, const Tensor& c) {
      const Value product = mma(load(a), transpose(load(b)), 0, tiled);
      const Tensor mine = tiled.get_slice(thread()).partition_C(c);
      for (int i = 0; const Value& element : fragment(product)) store(mine(i++), element);
    });
  }
}

TEST_CASE("atoms along K each hold a part of the sum") {
  const TiledMma mma("SM80_16x8x8_F32F16F16F32_TN", make_layout({1, 2, 2}));
  check_product(mma, {16, 16, 32}, "sm_80", [&](const Tensor& a, const Tensor& b, const Tensor& c) {
    const ThrMma mine = mma.get_slice(thread());
    const Tensor tCgC = mine.partition_C(c), tCrC = mine.make_fragment_C(tCgC);
    gemm(mma, mine.partition_A(a), mine.partition_B(b), tCrC);
    for (int i = 0; i < size(tCrC); ++i) atomic_add(tCgC(i), load(tCrC(i)) + 1);
    atomic_add(tCgC, -1);
  });
}

TEST_CASE("gemm without an atom multiplies what local_partition gave") {
  const Layout threads = make_layout({4, 8});
  check_product(TiledMma("fma.f32"), {8, 24, 3}, "sm_80",
                [&](const Tensor& a, const Tensor& b, const Tensor& c) {
                  const Tensor tCgC = local_partition(c, threads, thread()),
                               tCrC = make_tensor_like(tCgC);
                  gemm(local_partition(a, threads, thread(), {1, _}),
                       local_partition(b, threads, thread(), {_, 1}), tCrC);
                  axpby(0.25, tCrC, 0, tCgC);
                  axpby(0.5, tCrC, 2, tCgC);
                });
}

TEST_CASE("TMA and wgmma take each of CuTe's shared layouts") {
  const TiledMma mma("SM90_64x128x16_F32BF16BF16_SS");
  for (const int bytes : {0, 32, 64, 128}) {
    for (const bool k_major : {true, false}) {
      INFO(bytes << " bytes, k-major " << k_major);
      check_product(mma, {64, 128, 128}, "sm_90a",
                    [&](const Tensor& a, const Tensor& b, const Tensor& c) {
                      const auto by_tma = [&](const Tensor& matrix) {
                        if (k_major) return staged(matrix, bytes);
                        const Tensor turned =
                            make_tensor(recast(c, bf16).data(), product_each(shape(matrix)));
                        store(turned, load(matrix));
                        return staged(turned, bytes, false);
                      };
                      const ThrMma mine = mma.get_slice(thread());
                      const Tensor sums = partition_fragment_C(mma, {64, 128});
                      gemm(mma, mine.partition_A(by_tma(a)), mine.partition_B(by_tma(b)), sums);
                      wait(sums);
                      store(c, load(sums));
                    });
    }
  }
}

TEST_CASE("a fragment is a tile to the rest of the language") {
  const HostTile x = random_tile(f16, {32, 32}, -9, 9);
  Numbers expected;
  for (int i = 0; i < 1024; ++i)
    expected.push_back(x.values[i % 32 * 32 + i / 32] -
                       std::reduce(&x.values[i % 32 * 32], &x.values[i % 32 * 32] + 32));
  const auto body = [](const Tensors& t) {
    const TiledMma mma("mma.m16n8k16.f16", make_layout({2, 2}), {32, 32, 16});
    const Tensor square = shared(Layout::row_major({32, 32}), f16);
    const Tensor source = mma.get_slice(thread()).partition_C(t[0].tile({32, 32}, {0, 0}));
    const Tensor own = make_fragment_like(source);
    copy(source, own);
    store(own, load(own) - cast(expand_dims(sum(load(own), 1), 1), f16));
    const TiledCopy turn = make_tiled_copy_C(CopyAtom("stmatrix.x4.trans", f16), mma);
    const ThrCopy mine = turn.get_slice(thread());
    copy(turn, mine.retile_S(own), mine.partition_D(square.transpose()));
    fence_async_proxy();
    sync_threads();
    wait(copy(CopyAtom("tma.store", f16), square, t[1].tile({32, 32}, {0, 0})));
  };
  check_block({x, x}, body, expected, {.warps = 4});
}

TEST_CASE("a thread's copy stops at the edges, and where its predicate is false") {
  for (const std::string name : {"copy", "copy.b32", "cp.async.ca.b64", "cp.async.cg.b128.zfill"}) {
    // Rows that are whole runs, that end within a run, and that start unaligned.
    for (const auto [pitch, columns] : {std::pair(24, 24), std::pair(24, 19), std::pair(21, 21)}) {
      for (const int group : {0, 1, 8}) {
        INFO(name << ", " << columns << " of " << pitch << " columns, predicates for " << group);
        const HostTile x = random_tile(f16, {7, pitch}, 1, 99);
        const auto holds = [&](auto row, auto column) { return (row + column / group) % 3 != 0; };
        Numbers expected;
        for (int i = 0; i < 256; ++i) {
          const int row = i / 32, column = i % 32;
          const Number read = row < 7 && column < columns ? x.values[row * pitch + column] : 0;
          expected.push_back(group == 0 || holds(row, column) ? read
                             : name.ends_with("zfill")        ? 0
                                                              : -1);
        }
        const auto body = [&](const Tensors& t) {
          const TiledCopy tiled(CopyAtom(name, f16), Layout::row_major({8, 4}),
                                make_layout({1, 8}));
          const ThrCopy mine = tiled.get_slice(thread());
          const Tensor staging = shared(Layout::row_major({8, 32}), f16),
                       to = mine.partition_D(staging);
          const Tensor places = mine.partition_S(make_identity_tensor({8, 32}));
          std::optional<Tensor> predicate;
          if (group > 0) predicate = make_tensor(boolean, make_shape(8 / group));
          for (int i = 0; group > 0 && i < 8; i += group)
            store((*predicate)(i / group), holds(get<0>(places(i)), get<1>(places(i))));
          fill(to, -1);
          copy(tiled, mine.partition_S(t[0].slice(1, 0, columns).tile({8, 32}, {0, 0})), to,
               {predicate});
          cp_async_commit();
          cp_async_wait(0);
          copy(to, mine.partition_D(t[1].tile({8, 32}, {0, 0})));
        };
        check_block({x, random_tile(f16, {8, 32}, 0, 0)}, body, expected, {.warps = 1});
      }
    }
  }
}

TEST_CASE("cp_async gives zeros past a tensor's edge") {
  const HostTile x = random_tile(f16, {3, 16}, 1, 99);
  Numbers expected;
  for (int i = 0; i < 256; ++i) expected.push_back(i / 16 < 3 && i % 16 < 11 ? x.values[i] : 0);
  const auto body = [](const Tensors& t) {
    const Tensor staging = shared({16, 16}, f16);
    const Value row = thread() / 2, column = thread() % 2 * 8;
    cp_async(t[0].slice(1, 0, 11)[row][column], staging[row][column], 16);
    cp_async_commit();
    cp_async_wait(0);
    sync_threads();
    store(t[1].tile({16, 16}, {0, 0}), load(staging));
  };
  check_block({x, random_tile(f16, {16, 16}, 0, 0)}, body, expected, {.warps = 1});
}

TEST_CASE("an operand stored to tensor memory by rows is multiplied from there") {
  const TiledMma mma("SM100_MMA_F16BF16_TS<bf16,bf16,f32,128,32>");
  check_product(
      mma, {128, 32, 32}, "sm_100a", [&](const Tensor& a, const Tensor& b, const Tensor& c) {
        const Tensor tA = make_tensor(tensor_memory({128, 32}, bf16));
        const TiledCopy put = make_tmem_copy(CopyAtom("SM100_TMEM_STORE_32dp32b8x", bf16), tA);
        const ThrCopy mine = put.get_slice(thread());
        const Tensor own = make_fragment_like(mine.partition_S(a));
        copy(mine.partition_S(a), own);
        copy(put, own, mine.partition_D(tA));
        const ThrMma ours = mma.get_slice(0);
        const Tensor sums = ours.partition_fragment_C(c);
        gemm(mma, ours.partition_A(tA), ours.partition_B(staged(b)), sums, {.accumulate = false});
        const Barriers done(1, 1);
        arrive_after_products(done[0]);
        done[0].wait(0);
        store(c, load(sums));
      });
}

TEST_CASE("a partition or an atom that does not fit is refused at its line") {
  const TiledCopy rows(Layout::row_major({4, 32}), make_layout({4, 4}));
  const TiledMma mma("mma.m16n8k16.f16", 2, 2);
  // clang-format off
  check_mistake("is for a tile of [16,128]", 1, [&](const Tensor& x) {
    partition(x.tile({32, 128}, {0, 0}), rows.over({16, 128})); });
  check_mistake("covers (16,128), which does not divide the shape (8,128)", 1, [&](const Tensor& x) {
    rows.get_slice(thread()).partition_S(x.tile({8, 128}, {0, 0})); });
  check_mistake("covers (32,16), which does not divide the shape (48,16)", 1, [&](const Tensor& x) {
    mma.get_slice(thread()).partition_C(x.tile({48, 16}, {0, 0})); });
  check_mistake("takes 4 aligned neighbours at a time, which (4):(8)", 1, [](const Tensor&) {
    copy(CopyAtom("copy.b128", f32), shared(make_layout({8, 4}), f32)(0, _), make_tensor(f32, make_shape(4))); });
  check_mistake("does not go from global f32[4,4] to register", 1, [](const Tensor& x) {
    copy(CopyAtom("cp.async.ca.b32", f32), x.tile({4, 4}, {0, 0}), make_tensor(f32, {4, 4})); });
  check_mistake("cannot move (4,2):(1,4) to (2,4):(1,2)", 1, [](const Tensor&) {
    copy(make_tensor(f32, {4, 2}), make_tensor(f32, {2, 4})); });
  check_mistake("ldmatrix.x4 takes (threads, values) of (32,8)", 1, [&](const Tensor&) {
    make_tiled_copy_B(CopyAtom("ldmatrix.x4", f16), mma); });
  check_mistake("takes (8,M,K), (4,N,K) and (4,M,N)", 1, [&](const Tensor&) {
    gemm(mma, make_tensor(f16, {8, 2}), make_tensor(f16, {4, 3}), make_tensor(f32, {4, 3, 2})); });
  check_mistake("has modes 0, 1 and 2", 1, [&](const Tensor&) {
    mma.tile_size(7); });
  check_mistake("there is no MMA atom 'SM80_16x8x9_F32F16F16F32_TN'", 1, [](const Tensor&) {
    make_tiled_mma("SM80_16x8x9_F32F16F16F32_TN"); });
  check_mistake("has no MMA atom 'tcgen05.m128n64k16.f16'; these do: sm_100a", 1, [](const Tensor&) {
    partition_fragment_C(TiledMma("tcgen05.m128n64k16.f16"), {128, 64}); });
  // clang-format on
}

}  // namespace
}  // namespace kiln::test
