#include <algorithm>
#include <charconv>
#include <cstdio>
#include <cstring>
#include <memory>
#include <set>

#include "runtime/error.h"
#include "runtime/sim/simulator.h"
#include "tools/kiln/commands.h"
#include "tools/kiln/environment.h"
#include "tools/kiln/files.h"
#include "tools/kiln/npy.h"

namespace kiln::cli {
namespace {

using EntryParameter = detail::EntrySignature::Parameter;

constexpr size_t max_ptx_bytes = size_t{256} << 20;
constexpr size_t tensor_map_bytes = 128;
// Untouched address space after each buffer, so that a stray index does not land in the next.
constexpr size_t guard_bytes = size_t{64} << 20;
// A cooperative grid has to be resident, so by default it gets an H100's SMs.
constexpr int cooperative_sms = 132;

/// Positive integers with `separator` between them; empty if `text` is anything else.
std::vector<uint32_t> parse_extents(std::string_view text, char separator) {
  std::vector<uint32_t> extents;
  for (size_t start = 0; start <= text.size();) {
    const size_t end = std::min(text.find(separator, start), text.size());
    const std::optional<int64_t> extent = parse_integer(text.substr(start, end - start));
    if (!extent || *extent < 1 || *extent > UINT32_MAX) return {};
    extents.push_back(*extent);
    start = end + 1;
  }
  return extents;
}

std::array<uint32_t, 3> extents_option(const CommandLine& line, const std::string& option) {
  const std::string text = line.value(option).value_or("1");
  std::vector<uint32_t> extents = parse_extents(text, ',');
  if (extents.empty() || extents.size() > 3)
    throw Error(option + " takes one to three positive numbers, as X[,Y,Z], not '" + text + "'");
  extents.resize(3, 1);
  return {extents[0], extents[1], extents[2]};
}

/// The entry that `name` means: itself, or else the only C++ function of that name.
std::string entry_named(const std::string& ptx, const std::string& name) {
  const std::string mangled = std::to_string(name.size()) + name;
  std::set<std::string> matches;
  for (size_t at = 0; (at = ptx.find(".entry ", at)) != std::string::npos;) {
    at += std::strlen(".entry ");
    const std::string entry = ptx.substr(at, ptx.find_first_of("( \t\r\n", at) - at);
    if (entry == name) return name;
    if (entry.starts_with("_Z" + mangled) ||
        (entry.starts_with("_ZN") && (entry.find(mangled + "E") != std::string::npos ||
                                      entry.find(mangled + "I") != std::string::npos)))
      matches.insert(entry);
  }
  return matches.size() == 1 ? *matches.begin() : name;
}

/// Decimal or 0x hexadecimal, up to 2^64 - 1, which wraps.
std::optional<int64_t> parse_bits(std::string_view word, size_t bytes) {
  const bool is_hex = word.starts_with("0x");
  uint64_t bits = 0;
  const auto [end, error] =
      std::from_chars(word.data() + (is_hex ? 2 : 0), word.end(), bits, is_hex ? 16 : 10);
  if (error != std::errc() || end != word.end() || (bits > INT64_MAX && bytes != sizeof bits))
    return parse_integer(word);
  return static_cast<int64_t>(bits);
}

/// A number as a parameter's bytes. An untyped parameter is a float if the number is written as
/// one.
std::string encode_number(const std::string& word, const EntryParameter& parameter) {
  const std::optional<int64_t> integer = parse_bits(word, parameter.bytes);
  const std::optional<double> real = parse_real(word);
  if (!integer && !real) throw Error("it is neither a number nor a .npy file");
  const size_t size = parameter.bytes;
  if (size == 0 || size > sizeof(int64_t))
    throw Error("its parameter has " + std::to_string(size) + " bytes; pass them in a .npy file");
  std::string bytes(size, '\0');
  const char kind = parameter.type[0];
  if (integer && kind != 'f') {
    if (size < 8 &&
        (*integer >= int64_t{1} << (8 * size) || *integer < -(int64_t{1} << (8 * size - 1))))
      throw Error("it does not fit in " + std::to_string(size) + " bytes");
    std::memcpy(bytes.data(), &*integer, size);
  } else if ((kind == 'f' || kind == 'b') && (size == 2 || size == 4 || size == 8)) {
    encode(size == 2   ? f16
           : size == 4 ? f32
                       : f64,
           real ? *real : static_cast<double>(*integer), bytes.data());
  } else {
    throw Error("its parameter is an integer, of type ." + std::string(parameter.type));
  }
  return bytes;
}

/// `box` is such as "64x32/128": the box's sides in the array's order, then the swizzle.
std::string encode_map(Device& device, const TensorView& tensor, const std::string& box) {
  const size_t slash = std::min(box.find('/'), box.size());
  const std::vector<uint32_t> sides = parse_extents(box.substr(0, slash), 'x');
  const std::optional<int64_t> swizzle =
      slash < box.size() ? parse_integer(box.substr(slash + 1)) : 0;
  detail::TensorMapSpec spec{.dtype = tensor.dtype, .rank = tensor.rank, .address = tensor.data};
  if (sides.empty() || std::ssize(sides) != tensor.rank || sides.size() > spec.box.size() ||
      !swizzle)
    throw Error("a tensor map's box has a side for each of up to 5 axes, as in a.npy@64x32/128");
  spec.swizzle_bytes = std::clamp<int64_t>(*swizzle, -1, 256);
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const int from = tensor.rank - 1 - axis;
    spec.extents[axis] = tensor.shape[from];
    spec.box[axis] = sides[from];
    if (axis > 0) spec.byte_strides[axis - 1] = tensor.strides[from] * size_of(tensor.dtype);
  }
  alignas(64) std::array<char, tensor_map_bytes> map{};
  device.encode_tensor_map(spec, map.data());
  return {map.data(), map.size()};
}

/// A launch's arguments, and the buffers among them.
class Arguments {
 public:
  Arguments(Device& device, std::optional<DType> dtype) : device_(device), dtype_(dtype) {}

  void add(const std::string& word, const EntryParameter& parameter) {
    const size_t suffix = word.rfind(".npy");
    if (suffix == std::string::npos) return values_.push_back(encode_number(word, parameter));
    const size_t at = std::min(word.find('@', suffix), word.size());
    const std::string paths = word.substr(0, at);
    const size_t colon = paths.find(".npy:");
    Buffer buffer{.input = colon == std::string::npos ? paths : paths.substr(0, colon + 4)};
    if (colon != std::string::npos) buffer.output = paths.substr(colon + 5);
    if (colon != std::string::npos && buffer.output.empty())
      throw Error("no file follows the colon");
    buffer.tensor = read_npy(buffer.input);
    if (dtype_ && is_float(buffer.tensor.dtype)) buffer.tensor = convert(buffer.tensor, *dtype_);

    const bool is_map = at < word.size();
    if (!is_map && parameter.bytes > sizeof(void*) && buffer.tensor.bytes.size() == parameter.bytes)
      return values_.push_back(buffer.tensor.bytes);
    if (parameter.bytes != (is_map ? tensor_map_bytes : sizeof(void*)) || parameter.type[0] == 'f')
      throw Error("its parameter, ." + std::string(parameter.type) + " of " +
                  std::to_string(parameter.bytes) + " bytes, is no " +
                  (is_map ? "tensor map" : "pointer"));
    buffer.view = upload(buffer.tensor);
    values_.push_back(is_map
                          ? encode_map(device_, buffer.view, word.substr(at + 1))
                          : std::string(reinterpret_cast<char*>(&buffer.view.data), sizeof(void*)));
    buffers_.push_back(std::move(buffer));
  }

  void launch(detail::Function function, detail::LaunchConfig config) {
    std::vector<detail::Region> regions;
    for (const Buffer& buffer : buffers_) regions.push_back({buffer.input, buffer.view});
    if (device_.is_simulator()) config.regions = regions;
    std::vector<void*> pointers;
    for (std::string& value : values_) pointers.push_back(value.data());
    device_.launch(function, config, pointers.data(), nullptr);
    device_.synchronize(nullptr);
  }

  void save() {
    std::vector<FileContents> files;
    for (Buffer& buffer : buffers_) {
      if (buffer.output.empty()) continue;
      device_.download(buffer.tensor.bytes.data(), buffer.view.data, buffer.tensor.bytes.size());
      files.push_back({buffer.output, format_npy(buffer.tensor)});
    }
    write_files(files);
  }

 private:
  struct Buffer {
    std::string input, output;
    HostTensor tensor;
    TensorView view;
  };

  /// The memory lasts as long as the device.
  TensorView upload(const HostTensor& tensor) {
    TensorView view{.data = device_.allocate(tensor.bytes.size() + guard_bytes),
                    .dtype = tensor.dtype,
                    .rank = static_cast<int>(tensor.shape.size())};
    device_.upload(view.data, tensor.bytes.data(), tensor.bytes.size());
    int64_t stride = 1;
    for (int axis = view.rank - 1; axis >= 0; --axis) {
      view.shape[axis] = tensor.shape[axis];
      view.strides[axis] = stride;
      stride *= tensor.shape[axis];
    }
    return view;
  }

  Device& device_;
  std::optional<DType> dtype_;
  std::vector<std::string> values_;
  std::vector<Buffer> buffers_;
};

int simulate(const CommandLine& line) {
  const std::vector<std::string>& words = line.words();
  if (words.size() < 2) throw Error("sim needs a PTX file and an entry's name");
  if (!line.has("--grid") || !line.has("--block")) throw Error("sim needs --grid and --block");
  detail::LaunchConfig config{
      .grid = extents_option(line, "--grid"),
      .block = extents_option(line, "--block"),
      .cluster = extents_option(line, "--cluster"),
      .shared_bytes = static_cast<uint32_t>(line.integer("--shared", 0, 0, UINT32_MAX))};
  SimulatorOptions options{.checks = !line.has("--no-checks"), .strict = line.has("--strict")};
  if (line.has("--counts"))
    options.count = [](std::string_view, std::span<const LineTraffic> lines) {
      std::fputs(to_string(lines).c_str(), stdout);
    };
  options.step_limit = line.integer("--step-limit", options.step_limit, 1, INT64_MAX);
  options.threads = line.integer("--threads", 0, 0, 1024);

  const std::string ptx = read_file(words[0], max_ptx_bytes);
  const std::string entry = entry_named(ptx, words[1]);
  const auto naming_the_file = [&](const auto& step) {
    try {
      return step();
    } catch (const Error& error) {
      throw Error(words[0] + ": " + error.what(), error.kind());
    }
  };
  const detail::EntrySignature signature =
      naming_the_file([&] { return detail::signature_of(ptx, entry); });
  config.cooperative = signature.syncs_grid || line.has("--cooperative");
  options.target = line.value("--target").value_or(std::string(signature.target));
  options.sms = line.integer("--sms", config.cooperative ? cooperative_sms : options.sms, 1, 1024);
  options.max_cluster = line.integer("--max-cluster", options.max_cluster, 2, 16);
  const std::shared_ptr<Device> device =
      line.value("--device").value_or("sim") == "sim" ? make_simulator(options) : open_device(line);
  const detail::Function function =
      naming_the_file([&] { return device->load(ptx, {}, entry, config.shared_bytes); });

  if (words.size() - 2 != signature.parameters.size()) {
    std::string types;
    for (const EntryParameter& parameter : signature.parameters)
      types += (types.empty() ? "." : ", .") + std::string(parameter.type);
    throw Error(words[1] + " takes " + std::to_string(signature.parameters.size()) +
                " arguments (" + types + "), not " + std::to_string(words.size() - 2));
  }
  Arguments arguments(*device, chosen_dtype(line));
  for (size_t i = 0; i < signature.parameters.size(); ++i) {
    try {
      arguments.add(words[i + 2], signature.parameters[i]);
    } catch (const Error& error) {
      throw Error("argument " + std::to_string(i + 1) + ", '" + words[i + 2] + "': " + error.what(),
                  error.kind());
    }
  }
  arguments.launch(function, config);
  arguments.save();
  return 0;
}

}  // namespace

Command sim_command() {
  constexpr auto flag = Option::Takes::nothing;
  return {"sim", "FILE.ptx ENTRY --grid X[,Y,Z] --block X[,Y,Z] ARG...",
          "Run any compiler's PTX in the simulator, and look for races and other faults.\n"
          "An ARG is a number, in.npy (a buffer), in.npy:out.npy (saved afterwards),\n"
          "or a buffer followed by @64x32/128 (a tensor map with that box and swizzle).\n"
          "  --cluster X[,Y,Z]  blocks in a cluster\n"
          "  --shared BYTES     dynamic shared memory\n"
          "  --cooperative      keep all blocks resident; implied by a grid-wide sync\n"
          "  --strict           hold to the PTX ISA's letter\n"
          "  --no-checks        check only bounds, alignment and deadlocks\n"
          "  --counts           print bytes, sectors and bank conflicts by source line\n"
          "  --device gpu       run the same launch on the GPU, to compare results\n"
          "  --step-limit N     instructions that a warp may run (10000000)\n"
          "  --target NAME      the simulated card (sm_90a, or the PTX's own if that is newer)\n"
          "  --sms N            how many SMs the simulator has (4; 132 if cooperative)\n"
          "  --max-cluster N    the most blocks in its clusters (the target's)\n"
          "  --threads N        host threads (one a core)\n"
          "  --dtype bf16       convert floating buffers",
          with_common_options({{"--grid"},
                               {"--block"},
                               {"--cluster"},
                               {"--shared"},
                               {"--step-limit"},
                               {"--threads"},
                               {"--cooperative", flag},
                               {"--strict", flag},
                               {"--counts", flag},
                               {"--no-checks", flag}}),
          simulate};
}

}  // namespace kiln::cli
