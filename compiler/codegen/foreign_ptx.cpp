#include "compiler/codegen/foreign_ptx.h"

#include <algorithm>
#include <functional>
#include <set>

#include "runtime/internal/text.h"
#include "runtime/internal/wire.h"

namespace kiln::detail {
namespace {

constexpr std::string_view operand_prefix = "KILN_OPERAND_";

struct Line {
  std::string text;
  int depth;  ///< How many braces are open before it.

  bool has(std::string_view word) const { return text.find(word) != std::string::npos; }
  bool is_routine() const { return depth == 0 && (has(".entry ") || has(".func ")); }
};

bool is_in_name(unsigned char c) {
  return std::isalnum(c) != 0 || c == '_' || c == '$' || c == '%';
}

/// Without comments, the header, or the list of files and what follows it.
std::vector<Line> lines_of(const std::string& ptx) {
  std::vector<Line> lines;
  int depth = 0;
  for (std::string text : split(ptx, '\n')) {
    text.erase(std::min(text.find("//"), text.size()));
    std::ranges::replace(text, '\t', ' ');
    text.erase(0, text.find_first_not_of(' '));
    text.erase(text.find_last_not_of(' ') + 1);
    if (depth == 0 && (text.starts_with(".file") || text.starts_with(".section"))) break;
    if (text.empty() || text.starts_with(".version") || text.starts_with(".target") ||
        text.starts_with(".address_size")) {
      continue;
    }
    lines.push_back({text, depth});
    depth += static_cast<int>(std::ranges::count(text, '{') - std::ranges::count(text, '}'));
  }
  return lines;
}

/// The name that a line at the top level declares, unless it is one of the driver's functions.
std::string declared_by(const Line& line) {
  const bool is_variable = line.has(".global ") || line.has(".const ") || line.has(".shared ");
  if (line.depth > 0 || !(line.is_routine() ? !line.has(".extern") : is_variable)) return {};
  std::string head =
      line.is_routine() ? line.text : line.text.substr(0, line.text.find_first_of("[=;"));
  head.erase(head.find_last_not_of("() ") + 1);
  return head.substr(head.rfind(' ') + 1);
}

/// Replaces each name in `text`, but no part of an instruction such as `add.f32` or of `%tid.x`.
std::string renamed(const std::string& text,
                    const std::function<std::string(const std::string&)>& rename) {
  std::string result;
  for (size_t at = 0; at < text.size();) {
    const size_t end = std::find_if_not(text.begin() + at, text.end(), is_in_name) - text.begin();
    if (end == at) {
      result += text[at++];
      continue;
    }
    const std::string name = text.substr(at, end - at);
    const bool is_dotted = (at > 0 && text[at - 1] == '.') || text[end] == '.';
    result += is_dotted ? name : rename(name);
    at = end;
  }
  return result;
}

/// `$` would name an operand of inline PTX.
std::string without_dollars(std::string name) {
  for (size_t at = 0; (at = name.find('$', at)) != std::string::npos;) name.replace(at, 1, "kiln_");
  return name;
}

/// Gives the module's own names a suffix that no other source's have. Returns the entry's new name.
std::string make_unique(std::vector<Line>& lines, const CudaModule& module) {
  std::set<std::string> declared;
  std::string content;
  for (const Line& line : lines) {
    declared.insert(declared_by(line));
    content += line.text;
  }
  const std::string suffix = "_" + digest(content).substr(0, 12);
  const auto rename = [&](const std::string& name) {
    return without_dollars(declared.contains(name) ? name + suffix : name);
  };
  for (Line& line : lines) line.text = renamed(line.text, rename);
  return rename(module.entry);
}

/// Inside a kernel, the body's registers would hide the kernel's own, which are its operands.
std::string as_inline_ptx(const std::vector<std::string>& body) {
  const auto stem = [](const std::string& name) {
    return name.substr(0, name.find_last_not_of("0123456789") + 1);
  };
  std::set<std::string> registers;
  for (const std::string& line : body) {
    if (line.find(".reg ") == std::string::npos) continue;
    renamed(line.substr(0, line.find(';')), [&](const std::string& name) {
      if (name.starts_with('%')) registers.insert(stem(name));
      return name;
    });
  }
  std::string text = "{\n";
  for (const std::string& line : body) {
    text += renamed(line,
                    [&](const std::string& name) {
                      if (name == "ret") return std::string("bra kiln_return");
                      if (name.starts_with(operand_prefix))
                        return "$" + name.substr(operand_prefix.size());
                      return registers.contains(stem(name)) ? "%kiln_" + name.substr(1) : name;
                    }) +
            "\n";
  }
  const bool jumps_to_end = text.find("kiln_return") != std::string::npos;
  return text + (jumps_to_end ? "kiln_return:\n}" : "}");
}

}  // namespace

ForeignKernel adopt_kernel(const CudaModule& module) {
  constexpr int file_number = 1000;  // LLVM numbers the author's files from 1.
  std::vector<Line> lines = lines_of(module.ptx);
  ForeignKernel kernel{concat(".file\t", file_number, " \"source.cu\"\n"),
                       make_unique(lines, module)};
  for (const Line& line : lines) {
    if (!line.text.starts_with(".loc ")) {
      kernel.declarations += line.text + "\n";
    } else if (line.text.starts_with(".loc 1 ")) {  // Code from a header keeps its caller's line.
      const std::string place = line.text.substr(7, line.text.find(',') - 7);
      kernel.declarations += concat(".loc\t", file_number, " ", place, "\n");
    }
  }
  return kernel;
}

ForeignBody adopt_body(const CudaModule& module) {
  std::vector<Line> lines = lines_of(module.ptx);
  std::erase_if(lines, [](const Line& line) { return line.text.starts_with(".loc "); });
  const std::string entry = make_unique(lines, module);
  ForeignBody result;
  std::vector<std::string> body;
  bool in_entry = false;
  for (const Line& line : lines) {
    in_entry = in_entry || declared_by(line) == entry;
    if (!in_entry) {
      result.declarations += line.text + "\n";
    } else if (line.depth == 1 && line.text == "}") {
      in_entry = false;
    } else if (line.depth > 0) {
      body.push_back(line.text);
    }
  }
  if (!body.empty() && body.back() == "ret;") body.pop_back();
  result.text = as_inline_ptx(body);
  return result;
}

std::vector<int> bytes_of_array(const CudaModule& module, const std::string& name) {
  std::vector<int> bytes;
  for (const Line& line : lines_of(module.ptx)) {
    if (declared_by(line) != name || !line.has("{")) continue;
    for (const std::string& number : split(line.text.substr(line.text.find('{') + 1), ',')) {
      bytes.push_back(std::stoi(number));
    }
  }
  while (!bytes.empty() && bytes.back() == 0) bytes.pop_back();
  return bytes;
}

}  // namespace kiln::detail
