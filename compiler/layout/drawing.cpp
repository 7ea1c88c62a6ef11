#include "compiler/layout/drawing.h"

#include <algorithm>

namespace kiln::detail {
namespace {

struct Cell {
  std::string label;  ///< Empty where nothing lies.
  std::string note;   ///< A second line.
  int64_t colour = 0;
};

struct Grid {
  Grid(int64_t row_count, int64_t column_count) : rows(row_count), columns(column_count) {
    check_size(Int(rows) * columns);
    cells.resize(rows * columns);
  }

  static void check_size(int64_t count) {
    if (count > max_drawn_cells)
      throw Error("cannot draw " + std::to_string(count) + " cells; the limit is " +
                  std::to_string(max_drawn_cells));
  }

  int64_t rows, columns;
  std::vector<Cell> cells;  ///< Column-major.
};

/// Cells take their colour from the bits that a swizzle changes, which shows how it spreads them.
Grid offset_grid(const Layout& layout, int64_t start = 0) {
  if (layout.axis_count() > 0) throw Error("cannot draw a layout of coordinates");
  const Swizzle swizzle = layout.swizzle();
  const int64_t rows = layout.rank() > 1 ? layout.mode(0).size() : 1;
  Grid grid(rows, layout.size() / rows);
  const int colour_bit = swizzle.base() - std::min(swizzle.shift(), 0);
  for (int64_t i = 0; i < layout.size(); ++i) {
    const int64_t offset = start + layout(i);
    grid.cells[i] = {.label = std::to_string(offset), .colour = offset >> colour_bit};
  }
  return grid;
}

/// One period, with a cell for each run of 2^base offsets, which move together.
Grid swizzle_grid(const Swizzle& swizzle) {
  const int64_t run = int64_t{1} << swizzle.base();
  const int64_t columns = int64_t{1} << std::abs(swizzle.shift());
  return offset_grid(
      Layout({int64_t{1} << swizzle.bits(), columns}, {columns * run, run}).swizzled(swizzle));
}

/// An element that several threads hold shows the first, and a plus sign.
Grid owner_grid(const ThreadValueLayout& owners) {
  Grid grid(owners.rows, owners.columns);
  Grid::check_size(owners.layout.size());
  const Layout threads = owners.layout.mode(0), values = owners.layout.mode(1);
  for (int64_t thread = 0; thread < threads.size(); ++thread) {
    for (int64_t value = 0; value < values.size(); ++value) {
      Cell& cell = grid.cells.at(threads(thread) + values(value));
      if (cell.label.empty())
        cell = {"T" + std::to_string(thread), "V" + std::to_string(value), thread};
      else if (!cell.label.ends_with('+'))
        cell.label += '+';
    }
  }
  return grid;
}

Grid grid_of(const LayoutValue& value) {
  if (const auto* layout = std::get_if<Layout>(&value)) return offset_grid(*layout);
  if (const auto* part = std::get_if<OffsetLayout>(&value))
    return offset_grid(part->layout, part->offset);
  if (const auto* swizzle = std::get_if<Swizzle>(&value)) return swizzle_grid(*swizzle);
  if (const auto* owners = std::get_if<ThreadValueLayout>(&value)) return owner_grid(*owners);
  throw Error("cannot draw " + format_layout_value(value) + ": it is not a layout or a swizzle");
}

std::string escaped(std::string_view text) {
  std::string result;
  for (const char c : text)
    result += c == '<' ? "&lt;" : c == '>' ? "&gt;" : c == '&' ? "&amp;" : std::string(1, c);
  return result;
}

std::string attribute(const std::string& name, int64_t value) {
  return " " + name + "=\"" + std::to_string(value) + "\"";
}

std::string text_at(int64_t x, int64_t y, const std::string& text, const char* style = "") {
  return "<text" + attribute("x", x) + attribute("y", y) + style + ">" + escaped(text) +
         "</text>\n";
}

}  // namespace

std::string draw_svg(const LayoutValue& value) {
  static constexpr const char* palette[] = {"#a8c8f0", "#f6c998", "#aee0b0", "#f2aeb0",
                                            "#cfb8ea", "#f0e69c", "#9fdede", "#d9c3b0"};
  constexpr int64_t glyph = 7, height = 30, left = 48, top = 52, margin = 12;
  constexpr const char* grey = " fill=\"#666\"";
  const Grid grid = grid_of(value);
  const std::string title = format_layout_value(value);

  int64_t longest = std::ssize(std::to_string(grid.columns));
  for (const Cell& cell : grid.cells)
    longest = std::max({longest, std::ssize(cell.label), std::ssize(cell.note)});
  const int64_t width = std::max(height, longest * glyph + 8);
  const int64_t page = left + std::max(grid.columns * width, std::ssize(title) * glyph) + margin;

  std::string svg = "<svg xmlns=\"http://www.w3.org/2000/svg\"" + attribute("width", page) +
                    attribute("height", top + grid.rows * height + margin) +
                    " font-family=\"monospace\" font-size=\"11\" text-anchor=\"middle\">\n"
                    "<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n";
  svg += text_at(left, 20, title, " text-anchor=\"start\"");
  for (int64_t column = 0; column < grid.columns; ++column)
    svg += text_at(left + column * width + width / 2, top - 6, std::to_string(column), grey);
  for (int64_t row = 0; row < grid.rows; ++row) {
    const int64_t y = top + row * height;
    svg += text_at(left / 2, y + 19, std::to_string(row), grey);
    for (int64_t column = 0; column < grid.columns; ++column) {
      const Cell& cell = grid.cells[row + column * grid.rows];
      const int64_t x = left + column * width;
      svg += "<rect" + attribute("x", x) + attribute("y", y) + attribute("width", width) +
             attribute("height", height) + " stroke=\"#444\" fill=\"" +
             (cell.label.empty() ? "white"
                                 : palette[static_cast<size_t>(cell.colour) % std::size(palette)]) +
             "\"/>\n";
      if (cell.label.empty()) continue;
      svg += text_at(x + width / 2, y + (cell.note.empty() ? 19 : 13), cell.label);
      if (!cell.note.empty()) svg += text_at(x + width / 2, y + 25, cell.note);
    }
  }
  return svg + "</svg>\n";
}

}  // namespace kiln::detail
