#include "tools/kiln/npy.h"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "runtime/error.h"
#include "runtime/tensor_view.h"

namespace kiln::cli {
namespace {

constexpr std::string_view magic = "\x93NUMPY";
constexpr size_t max_header_bytes = 1 << 20;

struct TypeCode {
  std::string_view code;
  DType dtype;
};
constexpr TypeCode type_codes[] = {{"b1", boolean}, {"i1", i8},  {"i2", i16}, {"i4", i32},
                                   {"i8", i64},     {"u1", u8},  {"u2", u16}, {"u4", u32},
                                   {"u8", u64},     {"f2", f16}, {"f4", f32}, {"f8", f64}};

struct Header {
  DType dtype = f32;
  bool big_endian = false;
  bool fortran_order = false;
  std::vector<int64_t> shape;
};

/// Reads the Python literal `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }`.
class HeaderParser {
 public:
  explicit HeaderParser(std::string_view text) : rest_(text) {}

  Header parse() {
    std::vector<std::string_view> missing = {"descr", "fortran_order", "shape"};
    expect("{");
    list("}", [&] {
      const std::string_view key = quoted();
      if (std::erase(missing, key) == 0) malformed();
      expect(":");
      if (key == "descr") {
        element_type();
      } else if (key == "shape") {
        expect("(");
        list(")", [&] { header_.shape.push_back(extent()); });
      } else {
        header_.fortran_order = accept("True");
        if (!header_.fortran_order) expect("False");
      }
    });
    skip_space();
    if (!missing.empty() || !rest_.empty()) malformed();
    return header_;
  }

 private:
  [[noreturn]] static void malformed() { throw Error("its .npy header is malformed"); }

  void skip_space() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }

  bool accept(std::string_view token) {
    skip_space();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) malformed();
  }

  template <class Item>
  void list(std::string_view close, Item item) {
    while (!accept(close)) {
      item();
      if (!accept(",")) return expect(close);
    }
  }

  std::string_view quoted() {
    const char quote = accept("\"") ? '"' : (expect("'"), '\'');
    const size_t end = rest_.find(quote);
    if (end == std::string_view::npos) malformed();
    const std::string_view text = rest_.substr(0, end);
    rest_.remove_prefix(end + 1);
    return text;
  }

  int64_t extent() {
    int64_t value = 0;
    const auto [end, status] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    if (status != std::errc() || value < 0) malformed();
    rest_.remove_prefix(end - rest_.data());
    accept("L");  // Python 2 wrote long integers so.
    return value;
  }

  void element_type() {
    if (accept("[")) throw Error("structured arrays are not supported");
    const std::string_view description = quoted();
    std::string_view code = description;
    header_.big_endian = code.starts_with('>');
    if (code.find_first_of("<>|=") == 0) code.remove_prefix(1);
    const auto* known = std::ranges::find(type_codes, code, &TypeCode::code);
    if (known != std::end(type_codes)) {
      header_.dtype = known->dtype;
      return;
    }
    std::string shown(description.substr(0, 16));
    std::ranges::replace_if(shown, [](char c) { return c < ' ' || c > '~'; }, '?');
    throw Error("its dtype '" + shown + "' is not bool, an integer, or float16, 32 or 64");
  }

  std::string_view rest_;
  Header header_;
};

/// Grows with what arrives, so a header that lies about the size cannot exhaust memory.
std::string read_exactly(std::istream& stream, size_t count, const std::string& what) {
  std::string bytes;
  while (bytes.size() < count) {
    const size_t have = bytes.size(), step = std::min(count - have, std::max<size_t>(have, 4096));
    bytes.resize(have + step);
    if (!stream.read(bytes.data() + have, static_cast<std::streamsize>(step)))
      throw Error("it is truncated: " + what + " has " + std::to_string(have + stream.gcount()) +
                  " of " + std::to_string(count) + " bytes");
  }
  return bytes;
}

std::string from_column_major(const std::string& bytes, const std::vector<int64_t>& shape,
                              size_t width) {
  std::vector<size_t> strides(shape.size(), width);
  for (size_t axis = shape.size(); axis > 1; --axis)
    strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  std::string result(bytes.size(), '\0');
  std::vector<int64_t> index(shape.size());
  for (size_t from = 0, to = 0; from < bytes.size(); from += width) {
    std::memcpy(&result[to], &bytes[from], width);
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      to += strides[axis];
      if (++index[axis] < shape[axis]) break;
      to -= strides[axis] * shape[axis];
      index[axis] = 0;
    }
  }
  return result;
}

}  // namespace

int64_t element_count(const std::vector<int64_t>& shape) {
  if (shape.size() > max_rank)
    throw Error("it has " + std::to_string(shape.size()) + " axes; the limit is " +
                std::to_string(max_rank));
  // An empty tensor's other extents are held to the limit too, as strides are made of them.
  int64_t count = 1;
  for (const int64_t extent : shape)
    if (__builtin_mul_overflow(count, std::max<int64_t>(extent, 1), &count) || count > int64_t{1}
                                                                                           << 48)
      throw Error("it has more than 2^48 elements");
  return std::ranges::count(shape, 0) > 0 ? 0 : count;
}

HostTensor convert(const HostTensor& tensor, DType dtype) {
  if (tensor.dtype == dtype) return tensor;
  const int64_t count = element_count(tensor.shape);
  HostTensor result{dtype, tensor.shape, std::string(count * size_of(dtype), '\0')};
  for (int64_t i = 0; i < count; ++i)
    encode(dtype, decode(tensor.dtype, &tensor.bytes[i * size_of(tensor.dtype)]),
           &result.bytes[i * size_of(dtype)]);
  return result;
}

HostTensor parse_npy(std::istream& stream) {
  std::string start(magic.size(), '\0');
  if (!stream.read(start.data(), magic.size()) || start != magic)
    throw Error(start.starts_with("PK") ? "it is an .npz or other zip archive, not a .npy file"
                                        : "it is not a .npy file");
  const std::string version = read_exactly(stream, 2, "the version");
  if (version[0] < 1 || version[0] > 3 || version[1] != 0)
    throw Error("its .npy format version is not 1.0, 2.0 or 3.0");
  const std::string length = read_exactly(stream, version[0] == 1 ? 2 : 4, "the header's length");
  uint32_t header_bytes = 0;
  std::memcpy(&header_bytes, length.data(), length.size());
  if (header_bytes > max_header_bytes) throw Error("its .npy header is longer than 1 MiB");
  const Header header = HeaderParser(read_exactly(stream, header_bytes, "the header")).parse();

  const size_t width = size_of(header.dtype);
  std::string bytes = read_exactly(stream, element_count(header.shape) * width, "the data");
  if (header.big_endian)
    for (size_t at = 0; at < bytes.size(); at += width)
      std::reverse(&bytes[at], &bytes[at] + width);
  if (header.dtype == boolean)
    for (char& byte : bytes) byte = static_cast<char>(byte != 0);
  if (header.fortran_order) bytes = from_column_major(bytes, header.shape, width);
  return {header.dtype, header.shape, std::move(bytes)};
}

HostTensor read_npy(const std::string& path) {
  try {
    std::ifstream stream(path, std::ios::binary);
    if (!stream) throw Error(std::strerror(errno));
    if (std::filesystem::is_directory(path)) throw Error(std::strerror(EISDIR));
    return parse_npy(stream);
  } catch (const Error& error) {
    throw Error("cannot read " + path + ": " + error.what());
  }
}

std::string format_npy(const HostTensor& tensor) {
  const auto* known = std::ranges::find(type_codes, tensor.dtype, &TypeCode::dtype);
  if (known == std::end(type_codes)) return format_npy(convert(tensor, f32));
  std::string header = size_of(tensor.dtype) == 1 ? "{'descr': '|" : "{'descr': '<";
  header += std::string(known->code) + "', 'fortran_order': False, 'shape': (";
  for (size_t axis = 0; axis < tensor.shape.size(); ++axis)
    header += (axis > 0 ? ", " : "") + std::to_string(tensor.shape[axis]);
  header += tensor.shape.size() == 1 ? ",), }" : "), }";
  // The format pads the header so that the data starts on a multiple of 64 bytes.
  header.append(63 - (magic.size() + 4 + header.size()) % 64, ' ') += '\n';
  const char version_and_length[] = {1, 0, static_cast<char>(header.size() & 255),
                                     static_cast<char>(header.size() >> 8)};
  return std::string(magic).append(version_and_length, 4) + header + tensor.bytes;
}

}  // namespace kiln::cli
