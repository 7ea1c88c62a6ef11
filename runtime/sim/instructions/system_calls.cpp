// vprintf, __assertfail and trap.
#include <cstdio>
#include <cstring>

#include "runtime/sim/checks/report.h"
#include "runtime/sim/instructions/numbers.h"
#include "runtime/sim/machine/memory.h"
#include "runtime/sim/ptx/decoder.h"
#include "runtime/sim/ptx/lexer.h"

namespace kiln::sim {
namespace {

constexpr size_t max_string_bytes = 1 << 16;
constexpr size_t max_width_digits = 3;

/// One lane's view of memory, through generic addresses.
struct Reader {
  Warp& warp;
  const Instruction& in;
  int lane;

  Word value(Word address, uint32_t bytes) const {
    Word result = 0;
    std::memcpy(&result, locate(warp, in, lane, {Space::generic, address, bytes}).data, bytes);
    return result;
  }

  std::string string(Word address) const {
    std::string text;
    while (text.size() < max_string_bytes)
      if (const char c = value(address++, 1))
        text += c;
      else
        break;
    return text;
  }
};

template <class T>
std::string format_one(const std::string& specification, T value) {
  std::string text(std::max(std::snprintf(nullptr, 0, specification.c_str(), value), 0), '\0');
  std::snprintf(text.data(), text.size() + 1, specification.c_str(), value);
  return text;
}

/// C's printf. The host is handed only specifications that this has taken apart and rebuilt.
std::string format(const Reader& reader, const std::string& pattern, Word arguments, int& count) {
  const auto next = [&](uint32_t bytes) {
    ++count;
    arguments = round_up(arguments, bytes) + bytes;
    return reader.value(arguments - bytes, bytes);
  };
  std::string text;
  for (const char* at = pattern.c_str(); *at != '\0';) {
    if (*at != '%' || at[1] == '%') {
      text += *at;
      at += *at == '%' ? 2 : 1;
      continue;
    }
    const char* start = at++;
    const auto take = [&](const char* set, size_t limit) {
      const size_t length = std::min(std::strspn(at, set), limit);
      at += length;
      return std::string(at - length, length);
    };
    const auto number = [&] {
      if (take("*", 1).empty()) return take("0123456789", max_width_digits);
      return std::to_string(std::min<uint32_t>(next(4), 999));
    };
    std::string specification = "%" + take("-+ #0", 5);
    specification += number();
    if (!take(".", 1).empty()) specification += "." + number();
    const std::string half = take("h", 2);
    const bool wide = !take("lzjt", 2).empty();
    if (const std::string kind = take("diuoxX", 1); !kind.empty())
      text += wide ? format_one(specification + "ll" + kind, static_cast<long long>(next(8)))
                   : format_one(specification + half + kind, static_cast<int>(next(4)));
    else if (const std::string real = take("fFeEgGaA", 1); !real.empty())
      text += format_one(specification + real, as_double(next(8)));
    else if (!take("c", 1).empty())
      text += format_one(specification + "c", static_cast<int>(next(4)));
    else if (!take("s", 1).empty())
      text += format_one(specification + "s", reader.string(next(8)).c_str());
    else if (!take("p", 1).empty())
      text += hex(next(8));
    else
      text.append(start, at);
  }
  return text;
}

[[noreturn]] void stop(Warp& warp, const Instruction& in, int lane, std::string message) {
  while (message.ends_with('\n')) message.pop_back();
  throw Error(cat(message, "\n  ", describe_step(warp, in, lane)), Error::Kind::failure);
}

/// What a thread prints just before it stops, with only calls' set-up between, says why it stops.
std::string just_printed(const Warp& warp, const Instruction& in, int lane) {
  constexpr uint32_t nearby = 32;
  return !warp.last_printed.empty() && warp.pc_of(in) - warp.printed_at < nearby
             ? warp.last_printed[lane]
             : "";
}

}  // namespace

// Operands: the result, the format, the arguments.
Step print_formatted(Warp& warp, const Instruction& in, Lanes lanes) {
  warp.last_printed.resize(warp_size);
  for (const int lane : each(lanes)) {
    const Reader reader{warp, in, lane};
    int count = 0;
    warp.last_printed[lane] =
        format(reader, reader.string(warp.row(in, 1)[lane]), warp.row(in, 2)[lane], count);
    warp.launch->print(warp.last_printed[lane]);
    warp.row(in, 0)[lane] = count;
  }
  warp.printed_at = warp.pc_of(in);
  return Step::next;
}

// Operands: a result, then the message, file, line and function.
Step fail_assertion(Warp& warp, const Instruction& in, Lanes lanes) {
  const int lane = first_lane(lanes);
  const Reader reader{warp, in, lane};
  const std::string printed = just_printed(warp, in, lane);
  stop(warp, in, lane,
       cat(printable(reader.string(warp.row(in, 2)[lane]), 400), ":",
           static_cast<uint32_t>(warp.row(in, 3)[lane]),
           ": assertion failed: ", printable(reader.string(warp.row(in, 1)[lane]), 1000),
           printed.empty() ? "" : "\n  ", printed));
}

Step trap(Warp& warp, const Instruction& in, Lanes lanes) {
  const int lane = first_lane(lanes);
  const std::string printed = just_printed(warp, in, lane);
  stop(warp, in, lane, printed.empty() ? "the kernel trapped" : printed);
}

}  // namespace kiln::sim
