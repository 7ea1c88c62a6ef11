#include "runtime/internal/replay.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <optional>
#include <utility>

#include "runtime/cuda/nvtx.h"
#include "runtime/internal/anchors.h"
#include "runtime/internal/memo.h"

namespace kiln::detail {
namespace {

constexpr size_t most_arguments = 48, most_maps = 4, map_bytes = 128;

uintptr_t address_of(const Argument& argument) {
  return reinterpret_cast<uintptr_t>(argument.tensor.data);
}

}  // namespace

struct Replay::Record {
  struct Tensor {
    uintptr_t address = 0;
    Footprint footprint{};
    bool written = false;
  };
  /// A kernel's argument that moves with a tensor.
  struct Pointer {
    uint8_t argument = 0, tensor = 0;
    bool is_map = false;
  };

  /// Of the last call that came here. A call that comes just once is not worth copying.
  uint64_t last_hash = 0;
  Function function = nullptr;
  std::optional<LaunchConfig> config;
  size_t size = 0, pointer_count = 0;
  bool movable = false;
  std::array<uint64_t, most_words> words{};
  std::array<Tensor, most_tensors> tensors{};
  std::array<Pointer, most_arguments> pointers{};
  std::array<void*, most_arguments> arguments{};   ///< Into the next two.
  std::array<uint64_t, most_arguments> numbers{};  ///< For a map, its address.
  alignas(map_bytes) std::array<std::array<std::byte, map_bytes>, most_maps> maps{};
};

// All zeros, so that it takes memory only where it is used.
static constinit Memo<Replay::Record, 512> records;

Replay::Replay(uint64_t edition, Device& device, const Call& call) : device_(device) {
  add_word(edition);
  add_word(device.serial());
  add_word(call.positional.size());
  for (const Argument& argument : call.positional) add(argument);
  for (const Named& named : call.named) add(named);
  hash_ = mix(hash_, size_);
}

inline void Replay::add_word(uint64_t word) {
  if (size_ < most_words) words_[size_] = word;
  ++size_;
  hash_ = std::rotl(hash_, 7) + word;
}

inline void Replay::add(const Argument& argument) {
  const auto kind = static_cast<uint64_t>(argument.kind);
  if (argument.kind != Argument::Kind::tensor) {
    add_word(kind);
    add_word(argument.kind == Argument::Kind::real ? std::bit_cast<uint64_t>(argument.real)
                                                   : argument.integer);
    return;
  }
  const TensorView& tensor = argument.tensor;
  if (tensor.rank < 0 || tensor.rank > max_rank || tensor_count_ >= most_tensors) {
    tensor_count_ = most_tensors + 1;
    return;
  }
  tensors_[tensor_count_++] = &argument;
  add_word(kind | static_cast<uint64_t>(tensor.dtype) << 8 |
           static_cast<uint64_t>(tensor.rank) << 16 | uint64_t{tensor.read_only} << 24 |
           address_of(argument) % anchor_step << 25 | static_cast<uint64_t>(tensor.device) << 32);
  for (int axis = 0; axis < tensor.rank; ++axis) {
    add_word(tensor.shape[axis]);
    add_word(tensor.strides[axis]);
  }
}

inline void Replay::add(const Named& named) {
  add_word(named.name.size());
  for (size_t at = 0; at < named.name.size(); at += sizeof(uint64_t)) {
    uint64_t letters = 0;
    for (const unsigned char letter : named.name.substr(at, sizeof letters))
      letters = letters << 8 | letter;
    add_word(letters);
  }
  add(named.value);
}

/// False if the call needs its checks after all.
bool Replay::move_here(Record& record) const {
  const std::span tensors(record.tensors.data(), tensor_count_);
  std::array<uintptr_t, most_tensors> moves;
  uintptr_t any_move = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    moves[i] = tensors[i].footprint.empty() ? 0 : address_of(*tensors_[i]) - tensors[i].address;
    any_move |= moves[i];
  }
  if (any_move == 0) return true;
  if (!record.movable) return false;

  const auto ends_before = [&](size_t i, size_t j) {
    return tensors[i].footprint.end + moves[i] <= tensors[j].footprint.begin + moves[j];
  };
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (moves[i] != 0 && address_of(*tensors_[i]) == 0) return false;
    if (!tensors[i].written) continue;
    // Tensors that move together overlap as they did when they were checked.
    for (size_t j = 0; j < tensors.size(); ++j)
      if (moves[i] != moves[j] && !ends_before(i, j) && !ends_before(j, i)) return false;
  }

  for (size_t i = 0; i < tensors.size(); ++i) {
    tensors[i].address += moves[i];
    tensors[i].footprint.begin += moves[i];
    tensors[i].footprint.end += moves[i];
  }
  for (const auto [argument, tensor, is_map] :
       std::span(record.pointers).first(record.pointer_count)) {
    if (moves[tensor] == 0) continue;
    auto* address = reinterpret_cast<void*>(record.numbers[argument] += moves[tensor]);
    if (is_map && !device_.move_tensor_map(record.arguments[argument], address)) {
      record.size = 0;
      return false;
    }
  }
  return true;
}

bool Replay::run(const char* name, void* stream) const {
  bool known = false;
  if (!fits()) return known;
  records.use(hash_, [&](Record& record) {
    known = record.size == size_ &&
            std::equal(words_.data(), words_.data() + size_, record.words.data()) &&
            move_here(record);
    if (!known) return;
    const cuda::NvtxRange range(name);
    device_.launch(record.function, *record.config, record.arguments.data(), stream);
  });
  return known;
}

void Replay::offer(const Executable& executable, const BoundCall& call, const Values& values,
                   Function function, const LaunchConfig& config, void* const* arguments) const {
  const Launch& launch = executable.plan().launches[0];
  if (!fits() || launch.arguments.size() > most_arguments || launch.tensor_maps.size() > most_maps)
    return;
  records.use(hash_, [&](Record& record) {
    if (std::exchange(record.last_hash, hash_) != hash_) return;
    record.function = function;
    record.config = config;
    record.size = size_;
    record.movable = executable.anchors().has_value();
    std::copy_n(words_.begin(), size_, record.words.begin());

    std::array<uint8_t, max_arguments> places{};
    for (int i = 0; i < call.size(); ++i) {
      if (!call.is_tensor(i)) continue;
      const size_t place =
          std::find(tensors_.data(), tensors_.data() + tensor_count_, call.source(i)) -
          tensors_.data();
      if (place == tensor_count_) {  // A parameter's default.
        record.movable = false;
        continue;
      }
      places[i] = place;
      record.tensors[place] = {
          address_of(*call.source(i)), call.geometry(i).footprint,
          executable.plan().signature[i].written || i >= call.parameter_count()};
    }

    record.pointer_count = 0;
    for (size_t i = 0; i < launch.arguments.size(); ++i) {
      const auto [is_map, index] = launch.arguments[i];
      record.numbers[i] = values[is_map ? launch.tensor_maps[index].address : index];
      record.arguments[i] =
          is_map ? std::memcpy(&record.maps[index], arguments[i], map_bytes) : &record.numbers[i];
      if (!record.movable || (is_map && is_empty(launch.tensor_maps[index], values))) continue;
      if (const int anchor = (*executable.anchors())[i]; anchor != no_anchor)
        record.pointers[record.pointer_count++] = {static_cast<uint8_t>(i), places[anchor], is_map};
    }
  });
}

}  // namespace kiln::detail
