// tcgen05.mma: dense, plain or block-scaled, on one block or a pair.
#include <cstring>

#include "runtime/sim/checks/report.h"
#include "runtime/sim/instructions/numbers.h"
#include "runtime/sim/tensor_cores/shared_matrix.h"
#include "runtime/sim/tensor_cores/tensor_memory.h"

namespace kiln::sim {
namespace {

enum Kind : uint8_t { kind_f16, kind_tf32, kind_i8, f8f6f4, mxf8f6f4, mxf4, mxf4nvf4 };

// `mode` is the kind, `count` the scales in a row, and `flags` 1 if A is in tensor memory. An
// unscaled form has the power of two that divides D as `target`, and its masks of lanes to leave
// alone in place of the scales.
enum Input : uint8_t { d_cells, a_operand, b_operand, idesc, accumulates, a_scales, b_scales };

Type operand_type(int kind, uint32_t code) {
  constexpr Type none = Type::none;
  constexpr Type types[][8] = {{Type::f16, Type::bf16},
                               {none, none, Type::tf32},
                               {Type::u8, Type::s8},
                               {Type::e4m3, Type::e5m2, none, Type::e2m3, Type::e3m2, Type::e2m1},
                               {none, Type::e2m1}};
  return types[kind <= f8f6f4 ? kind : kind == mxf8f6f4 ? f8f6f4 : f8f6f4 + 1][code];
}

/// One thread's MMA, as its instruction descriptor gives it.
class Product {
 public:
  Product(Warp& warp, const Instruction& in, int thread)
      : warp_(warp),
        in_(in),
        thread_(thread),
        blocks_(blocks_of_group(warp)),
        read_(tensor_core_access(warp, in, thread, false)),
        write_(tensor_core_access(warp, in, thread, true)),
        a_type_(operand_type(in.mode, field(7, 3))),
        b_type_(operand_type(in.mode, field(10, 3))),
        d_type_(scaled() ? Type::f32
                         : std::array{Type::f16, Type::f32, Type::s32, Type::none}[field(4, 2)]),
        rows_(field(24, 5) * 16 / blocks_.size()),
        columns_(field(17, 6) * 8),
        depth_(in.mode == kind_f16    ? 16
               : in.mode == kind_tf32 ? 8
               : in.mode >= mxf4      ? 64
                                      : 32) {
    const auto require = [&](bool condition, const char* reason) {
      if (!condition)
        refuse_step(warp, in, thread,
                    cat("instruction descriptor ", hex(field(0, 32)), ": ", reason));
    };
    require(a_type_ != Type::none && b_type_ != Type::none && d_type_ != Type::none &&
                (d_type_ == Type::s32) == (in.mode == kind_i8),
            "its types do not suit the instruction's kind");
    require(rows_ == 128 || (rows_ == 64 && (!scaled() || blocks_.size() == 2)),
            "there is no such M");
    require(columns_ > 0 && columns_ <= max_product_columns && columns_ % column_step() == 0,
            "there is no such N");
    require(
        d_type_ != Type::f16 || in.mode == f8f6f4 || (a_type_ == Type::f16 && b_type_ == Type::f16),
        "only f16, and floats of up to 8 bits, can be summed in f16");
    require(in.mode != kind_i8 || field(13, 2) == 0, "integers cannot be negated");
    require(!scaled() || field(23, 1) != 0 || in.count == 4,
            "ue4m3 scales go only with kind::mxf4nvf4 and blocks of 16");
    require(field(2, 1) == 0 && !(scaled() && field(31, 1) != 0),
            "the simulator has no sparse form, and none with K = 96");
    require(field(15, 2) == 0 || (in.mode != kind_tf32 && in.mode < mxf4),
            "its operands must be K-major");
    require(!(in.flags != 0 && field(15, 1) != 0), "an A in tensor memory must be K-major");
  }

  void run() {
    MatrixB b;
    ProductPoison b_poison;
    const int share = columns_ / blocks_.size();
    for (size_t i = 0; i < blocks_.size(); ++i)
      matrix(blocks_[i], b_operand, b_type_, field(16, 1))
          .read_b(in_, read_, i * share, share, columns_, depth_, b, b_poison);
    for (int n = 0; n < columns_ && scaled(); ++n) {
      // Where a pair splits N between halves of the lanes, each half has its own columns' scales.
      const int half = splits_columns() ? n / share : 0, own = splits_columns() ? n % share : n;
      scale(blocks_[0], b_scales, own, 64 * half, field(4, 2), &b[n], columns_);
    }
    const std::array<uint32_t, 3> key{static_cast<uint32_t>(address(d_cells)),
                                      field(17, 12) | thread_ << 16, write_.record.stamp.time};
    const bool recorded = std::exchange(warp_.tensor.last_product, key) == key && adds();

    for (Block& block : blocks_)
      for (int first = 0; first < rows_; first += product_rows) {
        MatrixA a;
        ProductPoison poison = b_poison;
        read_a(block, first, a, poison);
        MatrixD product;
        multiply(a, b, depth_, columns_, product);
        for (int m = 0; m < product_rows; ++m)
          for (int n = 0; n < columns_; n += splits_columns() ? share : columns_)
            update(block, lane_of(first + m) + (n > 0 ? 64 : 0),
                   {&product[m][n], static_cast<size_t>(splits_columns() ? share : columns_)},
                   recorded, poison, m, n);
      }
  }

 private:
  uint32_t field(int first, int bits) const {
    return warp_.row(in_, idesc)[thread_] >> first & low_bits(bits);
  }
  Word address(Input operand) const { return warp_.address(in_, operand, thread_); }
  bool scaled() const { return in_.mode >= mxf8f6f4; }
  /// What N must be a multiple of.
  int column_step() const {
    const bool paired = blocks_.size() == 2;
    const bool coarse = (in_.mode == kind_i8 && (paired || columns_ > 32)) ||
                        (field(16, 1) != 0 && bits_of(b_type_) == 8);
    return (coarse ? 16 : 8) * (paired ? 2 : 1);
  }
  bool adds() const { return warp_.row(in_, accumulates)[thread_] & 1; }
  bool splits_columns() const { return rows_ == 64 && blocks_.size() == 2; }
  uint32_t lane_of(int row) const {
    return rows_ == 64 && !splits_columns() ? row / 16 * 32 + row % 16 : row;
  }

  SharedMatrix matrix(Block& block, Input operand, Type type, bool transposed) const {
    return {block, checked_descriptor(warp_, in_, operand, thread_), type, transposed,
            in_.mode < mxf4 && type >= Type::e2m1 && type <= Type::e3m2};
  }

  Place cells(Block& block, Input operand, uint32_t lane, uint32_t column, uint32_t count) const {
    return locate_cells(warp_, in_, block, address(operand) + (lane << tensor_lane_shift) + column,
                        count);
  }

  /// Multiplies the elements of a row of A or a column of B, `step` apart, by their scales.
  void scale(Block& block, Input operand, int index, int first_lane, int first_byte,
             float* elements, int step) {
    Place place = cells(block, operand, first_lane + index % 32, index / 32, 1);
    if (first_byte % in_.count != 0)
      refuse_step(warp_, in_, thread_,
                  "a scale's byte index is not a multiple of the scales in a row");
    place.data += first_byte;
    if (!touch(read_, place, in_.count))
      report_poison(warp_, in_, thread_, origin_of(read_, place, in_.count), "is used as a scale");
    const int length = depth_ / in_.count;
    for (int i = 0; i < in_.count; ++i) {
      const float factor = to_double(field(23, 1) != 0 ? Type::ue8m0 : Type::ue4m3, place.data[i]);
      for (int k = i * length; k < (i + 1) * length; ++k) elements[k * step] *= factor;
    }
  }

  void read_a(Block& block, int first, MatrixA& a, ProductPoison& poison) {
    constexpr uint32_t row_cells = 8;
    if (in_.flags == 0)
      matrix(block, a_operand, a_type_, field(15, 1)).read_a(in_, read_, first, depth_, a, poison);
    for (int m = 0; m < product_rows; ++m) {
      float* row = a.at[m].data();
      if (in_.flags != 0) {
        const Place place = cells(block, a_operand, lane_of(first + m), 0, row_cells);
        std::array<uint32_t, row_cells> words{};
        std::memcpy(words.data(), place.data, sizeof words);
        for (int k = 0; const uint32_t word : words)
          k += decode_register(a_type_, in_.mode < mxf4, word, row + k);
        if (!touch(read_, place, sizeof words)) {
          poison.rows |= 1U << m;
          poison.any = true;
          poison.origin = origin_of(read_, place, sizeof words);
        }
      }
      if (scaled()) scale(block, a_scales, first + m, 0, field(29, 2), row, 1);
      if (field(13, 1) != field(14, 1)) std::transform(row, row + depth_, row, std::negate());
    }
  }

  /// Adds `terms`, from row `m` and column `n` of a product, to one lane of D.
  void update(Block& block, uint32_t lane, std::span<const float> terms, bool recorded,
              const ProductPoison& poison, int m, int n) {
    const int mask = a_scales + (&block - blocks_.data()) * 4 + lane / 32;
    if (!scaled() && mask < in_.inputs && (warp_.row(in_, mask)[thread_] >> lane % 32 & 1)) return;
    const Place place = cells(block, d_cells, lane, 0, terms.size());
    const bool keeps = adds();
    if (place.shadow != nullptr && !recorded) {
      std::vector<std::pair<size_t, Origin>> spoiled;
      for (size_t i = 0; i < terms.size() && keeps; ++i)
        if (const Place cell{place.data + i * cell_bytes, place.shadow, &block};
            !place.shadow->is_defined(cell.data))
          spoiled.emplace_back(i, origin_of(write_, cell, cell_bytes));
      touch(write_, place, terms.size() * cell_bytes);
      for (const auto& [i, origin] : spoiled) store_poison(place, i * cell_bytes, origin);
    }
    for (size_t i = 0; i < terms.size() && poison.any; ++i)
      if ((poison.rows >> m & 1) || poison.columns[n + i])
        store_poison(place, i * cell_bytes, poison.origin);

    std::array<uint32_t, max_product_columns> sums;
    std::memcpy(sums.data(), place.data, terms.size() * cell_bytes);
    if (!keeps) sums.fill(0);
    const float factor = 1.0F / static_cast<float>(1 << in_.target);
    if (d_type_ == Type::f32) {
      for (size_t i = 0; i < terms.size(); ++i)
        sums[i] = from_float(as_float(sums[i]) * factor + terms[i]);
    } else if (d_type_ == Type::f16) {
      for (size_t i = 0; i < terms.size(); ++i)
        sums[i] = from_double(Type::f16, double{half_to_float(sums[i])} * factor + terms[i]);
    } else {
      for (size_t i = 0; i < terms.size(); ++i) {
        const int64_t sum = sign_extend(sums[i], 32) + static_cast<int64_t>(terms[i]);
        sums[i] = field(3, 1) != 0 ? std::clamp<int64_t>(sum, INT32_MIN, INT32_MAX) : sum;
      }
    }
    std::memcpy(place.data, sums.data(), terms.size() * cell_bytes);
  }

  Warp& warp_;
  const Instruction& in_;
  int thread_;
  std::span<Block> blocks_;
  Access read_, write_;
  Type a_type_, b_type_, d_type_;
  int rows_;  ///< In each block.
  int columns_, depth_;
};

Step multiply_cells(Warp& warp, const Instruction& in, Lanes lanes) {
  for (const int thread : each(lanes)) Product(warp, in, thread).run();
  return Step::next;
}

void take_scales(Decoder& d) {
  Instruction& in = d.in;
  d.require("block_scale");
  const int vector =
      d.take_one_of({"scale_vec::1X", "scale_vec::2X", "scale_vec::4X", "block16", "block32"});
  in.count = vector == 3                 ? 4
             : vector >= 0 && vector < 3 ? 1 << vector
             : in.mode == mxf8f6f4       ? 1
                                         : 2;
  if ((in.count == 1) != (in.mode == mxf8f6f4) || (in.count == 4 && in.mode != mxf4nvf4))
    d.refuse("there are no such scales for this kind");
  d.expect_operands(7);
  d.input(d[6], Type::pred);
  d.address(d[4], Space::generic);
  d.address(d[5], Space::generic);
}

}  // namespace

void decode_tensor_product(Decoder& d) {
  Instruction& in = d.in;
  in.mode = d.require_one_of({"kind::f16", "kind::tf32", "kind::i8", "kind::f8f6f4",
                              "kind::mxf8f6f4", "kind::mxf4", "kind::mxf4nvf4"});
  if (in.mode == kind_i8) d.require_target("sm_100a");
  d.take_one_of({"collector::a::fill", "collector::a::use", "collector::a::lastuse",
                 "collector::a::discard"});
  d.address(d[0], Space::generic);
  in.flags = d[1].kind == Term::Kind::address;
  if (in.flags != 0)
    d.address(d[1], Space::generic);
  else
    d.input(d[1], Type::b64);
  d.input(d[2], Type::b64);
  d.input(d[3]);
  if (in.mode >= mxf8f6f4) {
    take_scales(d);
  } else {
    const size_t masked = d[4].kind == Term::Kind::vector;
    d.expect_operands(5 + masked, 5 + masked + (in.mode <= kind_tf32));
    d.input(d[4 + masked], Type::pred);
    if (masked) d.inputs(d[4], size_t{4} * d.program.tensor_group);
    if (d.size() > 5 + masked) in.target = d.immediate(d[5 + masked]) & 15;
  }
  d.emit(multiply_cells);
}

}  // namespace kiln::sim
