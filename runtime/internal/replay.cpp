#include "kiln/runtime/internal/replay.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <optional>
#include <utility>

#include "kiln/runtime/cuda/nvtx.h"
#include "kiln/runtime/internal/memo.h"

namespace kiln::detail {
namespace {

constexpr size_t most_arguments = 48, most_maps = 4, map_bytes = 128;

struct Record {
  /// Of the last call that came here. A call that comes just once is not worth copying.
  uint64_t last_hash = 0;
  Function function = nullptr;
  std::optional<LaunchConfig> config;
  size_t size = 0;
  std::array<uint64_t, Replay::most_words> words{};
  std::array<void*, most_arguments> arguments{};  ///< Into the next two.
  std::array<int64_t, most_arguments> numbers{};
  alignas(map_bytes) std::array<std::array<std::byte, map_bytes>, most_maps> maps{};
};

// All zeros, so that it takes memory only where it is used.
constinit Memo<Record, 512> records;

/// Writes a call as words, so that two calls with the same words are the same.
class Speller {
 public:
  explicit Speller(std::span<uint64_t> room) : room_(room) {}

  /// 0 if they did not fit.
  size_t size() const { return size_ <= room_.size() ? size_ : 0; }
  uint64_t hash() const { return mix(hash_, size_); }

  void add_word(uint64_t word) {
    if (size_ < room_.size()) room_[size_] = word;
    ++size_;
    hash_ = std::rotl(hash_, 7) + word;
  }

  void add(const Argument& argument) {
    const auto kind = static_cast<uint64_t>(argument.kind);
    if (argument.kind != Argument::Kind::tensor) {
      add_word(kind);
      add_word(argument.kind == Argument::Kind::real ? std::bit_cast<uint64_t>(argument.real)
                                                     : argument.integer);
      return;
    }
    const TensorView& tensor = argument.tensor;
    if (tensor.rank < 0 || tensor.rank > max_rank) {
      size_ += room_.size();
      return;
    }
    add_word(kind | static_cast<uint64_t>(tensor.dtype) << 8 |
             static_cast<uint64_t>(tensor.rank) << 16 | uint64_t{tensor.read_only} << 24 |
             static_cast<uint64_t>(tensor.device) << 32);
    add_word(reinterpret_cast<uintptr_t>(tensor.data));
    for (int axis = 0; axis < tensor.rank; ++axis) {
      add_word(tensor.shape[axis]);
      add_word(tensor.strides[axis]);
    }
  }

  void add(const Named& named) {
    add_word(named.name.size());
    for (size_t at = 0; at < named.name.size(); at += sizeof(uint64_t)) {
      uint64_t letters = 0;
      for (const unsigned char letter : named.name.substr(at, sizeof letters))
        letters = letters << 8 | letter;
      add_word(letters);
    }
    add(named.value);
  }

 private:
  std::span<uint64_t> room_;
  size_t size_ = 0;
  uint64_t hash_ = 0;
};

}  // namespace

Replay::Replay(uint64_t edition, Device& device, const Call& call) : device_(device) {
  Speller speller(words_);
  speller.add_word(edition);
  speller.add_word(device.serial());
  speller.add_word(call.positional.size());
  for (const Argument& argument : call.positional) speller.add(argument);
  for (const Named& named : call.named) speller.add(named);
  size_ = speller.size();
  hash_ = speller.hash();
}

bool Replay::run(const char* name, void* stream) const {
  bool known = false;
  if (size_ == 0) return known;
  records.use(hash_, [&](Record& record) {
    known = record.size == size_ &&
            std::equal(words_.data(), words_.data() + size_, record.words.data());
    if (!known) return;
    const cuda::NvtxRange range(name);
    device_.launch(record.function, *record.config, record.arguments.data(), stream);
  });
  return known;
}

void Replay::offer(Function function, const LaunchConfig& config, const Launch& launch,
                   void* const* arguments) const {
  if (size_ == 0 || launch.arguments.size() > most_arguments ||
      launch.tensor_maps.size() > most_maps)
    return;
  records.use(hash_, [&](Record& record) {
    if (std::exchange(record.last_hash, hash_) != hash_) return;
    record.function = function;
    record.config = config;
    record.size = size_;
    std::copy_n(words_.begin(), size_, record.words.begin());
    for (size_t i = 0; i < launch.arguments.size(); ++i) {
      const auto [is_map, index] = launch.arguments[i];
      void* kept = is_map ? static_cast<void*>(&record.maps[index]) : &record.numbers[i];
      record.arguments[i] = std::memcpy(kept, arguments[i], is_map ? map_bytes : sizeof(int64_t));
    }
  });
}

}  // namespace kiln::detail
