#include "runtime/internal/wire.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <bit>
#include <cstring>

#include "runtime/internal/text.h"

namespace kiln::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "numbers are stored as they are held");

constexpr DType last_of(DType) { return e5m2; }
constexpr Argument::Kind last_of(Argument::Kind) { return Argument::Kind::real; }
constexpr Parameter::Kind last_of(Parameter::Kind) { return Parameter::Kind::dtype; }
constexpr Expr::Op last_of(Expr::Op) { return Expr::Op::given; }
constexpr bool last_of(bool) { return true; }

template <class T>
concept Byte = std::is_enum_v<T> || std::same_as<T, bool>;
template <class T>
concept Number = std::is_arithmetic_v<T> && !Byte<T>;

/// Each record's fields in order, stated once for both directions. `T` is const for writing.
template <class Archive, class T>
void fields(Archive& io, T& x) {
  using Record = std::remove_const_t<T>;
  if constexpr (std::same_as<Record, Argument>) {
    io(x.kind, x.integer, x.real);
  } else if constexpr (std::same_as<Record, Parameter>) {
    io(x.name, x.kind, x.dtype, x.has_default, x.default_value);
  } else if constexpr (std::same_as<Record, TensorClass>) {
    io(x.unit_axis, x.aligned_base, x.aligned_strides, x.aligned_extent, x.small);
  } else if constexpr (std::same_as<Record, ArgumentType>) {
    io(x.kind, x.dtype, x.rank, x.layout, x.constant, x.written, x.may_alias);
  } else if constexpr (std::same_as<Record, Expr>) {
    io(x.op, x.a, x.b, x.c, x.value);
  } else if constexpr (std::same_as<Record, Requirement>) {
    io(x.condition, x.message);
  } else if constexpr (std::same_as<Record, Output>) {
    io(x.dtype, x.shape);
  } else if constexpr (std::same_as<Record, Workspace>) {
    io(x.name, x.bytes, x.zeroed);
  } else if constexpr (std::same_as<Record, TensorMap>) {
    io(x.dtype, x.address, x.extents, x.byte_strides, x.box, x.swizzle_bytes, x.sweeps);
  } else if constexpr (std::same_as<Record, KernelArgument>) {
    io(x.is_tensor_map, x.index);
  } else if constexpr (std::same_as<Record, std::array<int32_t, 3>>) {
    io(x[0], x[1], x[2]);
  } else if constexpr (std::same_as<Record, Launch>) {
    io(x.entry, x.grid, x.cluster, x.threads, x.shared_bytes, x.cooperative, x.dependent,
       x.beside_previous, x.tensor_maps, x.arguments, x.threads_y, x.threads_z);
  } else if constexpr (std::same_as<Record, Plan>) {
    io(x.signature, x.expressions, x.guards, x.requirements, x.outputs, x.workspaces, x.launches,
       x.flops, x.bytes);
  } else if constexpr (std::same_as<Record, Resources>) {
    io(x.entry, x.registers, x.spilled_bytes);
  } else if constexpr (std::same_as<Record, Variant>) {
    io(x.target, x.plan, x.ptx);
    if constexpr (std::is_const_v<T>) {
      io(x.cubins);
    } else {
      io.version < 3 ? io(x.cubins.emplace_back()) : io(x.cubins);
    }
    io(x.resources, x.warnings);
  } else {
    static_assert(std::same_as<Record, BundledKernel>);
    io(x.name, x.parameters, x.variants);
  }
}

class Writer {
 public:
  template <class... Fields>
  void operator()(const Fields&... values) {
    (put(values), ...);
  }

  std::string bytes;

 private:
  template <class T>
  void put(const T& value) {
    if constexpr (Byte<T> || Number<T>) {
      bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else {
      fields(*this, value);
    }
  }
  template <class T>
  void put(const std::vector<T>& list) {
    put_count(list.size());
    for (const T& element : list) put(element);
  }
  void put(const std::string& text) {
    put_count(text.size());
    bytes += text;
  }
  void put(const std::shared_ptr<const Variant>& variant) { put(*variant); }

  void put_count(size_t count) {
    if (count > UINT32_MAX) refuse("a bundle cannot hold a field of ", count, " elements");
    put(static_cast<uint32_t>(count));
  }
};

class Reader {
 public:
  explicit Reader(std::string_view bytes, uint32_t version = format_version)
      : version(version), rest_(bytes) {}

  template <class... Fields>
  void operator()(Fields&... values) {
    (get(values), ...);
  }

  template <class T>
  T all() {
    T value;
    get(value);
    if (!rest_.empty()) refuse("it is damaged: bytes follow its end");
    return value;
  }

  const uint32_t version;

 private:
  template <class T>
  void get(T& value) {
    if constexpr (Byte<T>) {
      const auto byte = static_cast<uint8_t>(take(1)[0]);
      if (byte > static_cast<uint8_t>(last_of(T{}))) {
        refuse("it has a code that this version of Kiln does not know");
      }
      value = static_cast<T>(byte);
    } else if constexpr (Number<T>) {
      take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    } else {
      fields(*this, value);
    }
  }
  // Lists grow as they are read, so that a false count cannot ask for much memory.
  template <class T>
  void get(std::vector<T>& list) {
    for (uint32_t left = count(); left > 0; --left) get(list.emplace_back());
  }
  void get(std::string& text) { text = take(count()); }
  void get(std::shared_ptr<const Variant>& variant) {
    auto made = std::make_shared<Variant>();
    get(*made);
    variant = std::move(made);
  }

  uint32_t count() {
    uint32_t value = 0;
    get(value);
    return value;
  }
  std::string_view take(size_t size) {
    if (size > rest_.size()) refuse("it is damaged: a field runs past its end");
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  std::string_view rest_;
};

template <class T>
std::string written(const T& value) {
  Writer writer;
  writer(value);
  return std::move(writer.bytes);
}

/// The seed shows damage to the version, which decides how the payload is read.
uint64_t checksum(std::string_view payload, uint32_t version) {
  return XXH3_64bits_withSeed(payload.data(), payload.size(), version < 3 ? 0 : version);
}

}  // namespace

std::string seal(std::string_view magic, std::string_view payload, uint32_t version) {
  Writer writer{std::string(magic)};
  writer(version, uint32_t{0}, uint64_t{payload.size()}, checksum(payload, version));
  writer.bytes += payload;
  return std::move(writer.bytes);
}

Unsealed unseal(std::string_view magic, std::string_view bytes) {
  if (bytes.empty()) refuse("it is empty");
  if (!magic.starts_with(bytes.substr(0, magic.size()))) refuse("it is some other kind of file");
  if (bytes.size() < envelope_bytes) refuse("it is truncated");
  uint32_t version = 0, reserved = 0;
  uint64_t length = 0, sum = 0;
  Reader(bytes.substr(magic.size()))(version, reserved, length, sum);
  if (version > format_version) {
    refuse("it has format version ", version, ", and this Kiln reads up to ", format_version,
           ": it needs a newer Kiln");
  }
  const std::string_view payload = bytes.substr(envelope_bytes);
  if (payload.size() < length) {
    refuse("it is truncated: ", payload.size(), " of ", length, " bytes are there");
  }
  if (version == 0 || reserved != 0 || payload.size() != length ||
      checksum(payload, version) != sum) {
    refuse("it is damaged: its checksum is wrong");
  }
  return {version, payload};
}

std::string digest(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  std::string text;
  for (const uint64_t half : {hash.high64, hash.low64}) {
    for (int shift = 60; shift >= 0; shift -= 4) text += "0123456789abcdef"[(half >> shift) & 15];
  }
  return text;
}

std::string serialize(const std::vector<Parameter>& parameters) { return written(parameters); }
std::string serialize(const std::vector<BundledKernel>& kernels) { return written(kernels); }
std::string serialize(const Variant& variant) { return written(variant); }

std::vector<BundledKernel> parse_kernels(const Unsealed& bundle) {
  return Reader(bundle.payload, bundle.version).all<std::vector<BundledKernel>>();
}

Variant parse_variant(std::string_view payload) { return Reader(payload).all<Variant>(); }

}  // namespace kiln::detail
