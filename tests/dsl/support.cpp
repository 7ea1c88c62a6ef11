#include "tests/dsl/support.h"

#include <fmt/format.h>

#include <cmath>
#include <cstring>
#include <map>
#include <random>

#include "runtime/sim/simulator.h"

namespace kiln::test {

namespace {

Number number_from(DType dtype, uint64_t bits) {
  return is_float(dtype) ? decode(dtype, &bits) : wrap(dtype, bits);
}

Value bits_of(const Value& x) {
  if (!is_float(x.dtype())) return cast(x, u64);
  const int size = size_of(x.dtype());
  return cast(bitcast(x, size == 1 ? u8 : size == 2 ? u16 : size == 4 ? u32 : u64), u64);
}

}  // namespace

Device& simulator_for(const std::string& target) {
  static std::map<std::string, std::unique_ptr<Device>> simulators;
  std::unique_ptr<Device>& device = simulators[target];
  if (!device) device = make_simulator({.target = target, .sms = 8, .threads = 1});
  return *device;
}

std::vector<Device*> devices() {
  if (has_gpu()) return {&simulator_for("sm_90a"), &gpu()};
  return {&simulator_for("sm_90a")};
}

Array upload(Device& device, const HostTile& tile) {
  const size_t size = size_of(tile.dtype);
  std::vector<std::byte> bytes(tile.values.size() * size);
  for (size_t i = 0; i < tile.values.size(); ++i) {
    uint64_t bits = 0;
    if (is_float(tile.dtype))
      encode(tile.dtype, static_cast<double>(tile.values[i]), &bits);
    else
      bits = static_cast<uint64_t>(static_cast<__int128>(tile.values[i]));
    std::memcpy(&bytes[i * size], &bits, size);
  }
  return Array::from_bytes(device, tile.dtype, tile.shape, bytes);
}

HostTile download(const Array& array) {
  HostTile tile{array.dtype(), array.shape()};
  const std::vector<std::byte> bytes = array.bytes();
  const size_t size = size_of(tile.dtype);
  for (size_t offset = 0; offset < bytes.size(); offset += size) {
    uint64_t bits = 0;
    std::memcpy(&bits, &bytes[offset], size);
    tile.values.push_back(number_from(tile.dtype, bits));
  }
  return tile;
}

HostTile list(DType dtype, const Numbers& values) {
  return HostTile::make(dtype, {std::ssize(values)}, [&](const Index& i) { return values[i[0]]; });
}

HostTile random_tile(DType dtype, const Index& shape, int64_t low, int64_t high, int seed) {
  std::mt19937_64 engine(seed + count_of(shape));
  return HostTile::make(dtype, shape, [&](const Index&) {
    return static_cast<Number>(low + static_cast<int64_t>(engine() % (high - low + 1)));
  });
}

std::string difference(const Numbers& actual, const Numbers& expected, Number tolerance) {
  if (actual.size() != expected.size())
    return fmt::format("{} elements, not {}", actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    const Number a = actual[i], b = expected[i];
    const bool same = a == b && (tolerance > 0 || std::signbit(a) == std::signbit(b));
    const bool near = std::isfinite(b) && std::abs(a - b) < tolerance * std::abs(b);
    if (!same && !near && !(std::isnan(a) && std::isnan(b)))
      return fmt::format("element {} is {}, not {}", i, a, b);
  }
  return "";
}

Claim::Claim(const Operand& actual, HostTile wanted, Number within)
    : value(actual), expected(std::move(wanted)), tolerance(within) {}

Claim::Claim(const Operand& actual, const Numbers& wanted, Number within)
    : Claim(actual, HostTile{actual.dtype(), actual.shape(), wanted}, within) {}

Kernel kernel_of(size_t count, const std::function<void(const Tensors&)>& program) {
  return detail::make_kernel("test", std::vector<Parameter>(count), {}, [=] {
    Tensors tensors;
    for (size_t i = 0; i < count; ++i) tensors.push_back(*detail::tensor_parameter(i));
    program(tensors);
  });
}

void launch_on(Device& device, const Kernel& kernel, const std::vector<Array>& tensors) {
  const std::vector<Argument> arguments(tensors.begin(), tensors.end());
  kernel.launch(device, {arguments});
}

void check_tiles(const std::vector<HostTile>& inputs,
                 const std::function<Claims(const Values&)>& body, LaunchOptions options) {
  constexpr int64_t capacity = 1 << 16;
  struct Stored {
    HostTile expected;
    Number tolerance;
    int64_t offset;
    unsigned line;
  };
  std::vector<Stored> stored;
  const Kernel kernel = kernel_of(inputs.size() + 1, [&](const Tensors& tensors) {
    launch(options, [&] {
      Values tiles;
      for (size_t i = 0; i < inputs.size(); ++i)
        tiles.push_back(load(tensors[i].tile(inputs[i].shape, Values(inputs[i].shape.size(), 0))));
      stored.clear();
      int64_t offset = 0;
      for (const Claim& claim : body(tiles)) {
        INFO("the claim at line " << claim.value.where.line());
        REQUIRE(name_of(claim.value.dtype()) == name_of(claim.expected.dtype));
        REQUIRE(claim.value.shape() == claim.expected.shape);
        const int64_t count = count_of(claim.expected.shape);
        for (auto _ : when(block() == options.cluster - 1))
          store(tensors.back().window({count}, {offset}),
                reshape(bits_of(cast(claim.value, claim.expected.dtype)), {count}));
        stored.push_back({claim.expected, claim.tolerance, offset, claim.value.where.line()});
        offset += count;
      }
    });
  });
  for (Device* device : devices()) {
    std::vector<Array> arrays;
    for (const HostTile& input : inputs) arrays.push_back(upload(*device, input));
    arrays.emplace_back(*device, i64, Index{capacity}, std::vector<int64_t>(capacity, -77));
    launch_on(*device, kernel, arrays);
    const std::vector<int64_t> bits = arrays.back().integers();
    for (const auto& [expected, tolerance, offset, line] : stored) {
      INFO("the claim of " << name_of(expected.dtype) << " at line " << line << ", on "
                           << device->name());
      Numbers actual;
      for (int64_t i = 0; i < count_of(expected.shape); ++i)
        actual.push_back(number_from(expected.dtype, bits.at(offset + i)));
      CHECK(difference(actual, expected.values, tolerance) == std::string());
    }
  }
}

void check_program(const std::vector<HostTile>& tensors,
                   const std::function<void(const Tensors&)>& program, const Numbers& expected) {
  const Kernel kernel = kernel_of(tensors.size(), program);
  for (Device* device : devices()) {
    INFO(device->name());
    std::vector<Array> arrays;
    for (const HostTile& tensor : tensors) arrays.push_back(upload(*device, tensor));
    launch_on(*device, kernel, arrays);
    CHECK(difference(download(arrays.back()).values, expected) == std::string());
  }
}

void check_block(const std::vector<HostTile>& tensors,
                 const std::function<void(const Tensors&)>& body, const Numbers& expected,
                 LaunchOptions options) {
  check_program(tensors, [&](const Tensors& t) { launch(options, [&] { body(t); }); }, expected);
}

void check_mistake(const std::string& cause, int lines_down,
                   const std::function<void(const Tensor&)>& body, Location where) {
  Device& device = simulator_for("sm_90a");
  std::string message = "accepted";
  try {
    launch_on(device, kernel_of(1, [&](const Tensors& t) { launch({}, [&] { body(t[0]); }); }),
              {upload(device, random_tile(f32, {8, 8}, 0, 9))});
  } catch (const Error& error) {
    message = error.what();
  }
  const std::string place = fmt::format("{}:{}: ", where.file_name(), where.line() + lines_down);
  INFO("wanted " << place << cause << "\ngot " << message);
  CHECK(message.starts_with(place));
  CHECK(message.find(cause) != std::string::npos);
}

}  // namespace kiln::test
