#include <algorithm>
#include <cmath>
#include <map>

#include "runtime/internal/text.h"
#include "runtime/timeline.h"

namespace kiln {
namespace {

using detail::concat;
using Track = Timeline::Track;

/// Safe both in a JSON string and in XML.
std::string plain(std::string text) {
  const auto is_special = [](unsigned char c) {
    return c < ' ' || c > '~' ||
           std::string_view("\"\\<>&").find(static_cast<char>(c)) != std::string_view::npos;
  };
  std::ranges::replace_if(text, is_special, '?');
  return text;
}

std::string title_of(const Track& track) { return plain(track.entry + ": " + track.role); }

std::string title_of(const Timeline::Wait& wait) {
  return plain(wait.stage < 0 ? wait.cause : concat(wait.cause, "[", wait.stage, "]"));
}

}  // namespace

std::string describe(const Timeline& timeline) {
  std::string text;
  for (const Track& track : timeline.tracks) {
    std::map<std::string, int64_t> totals;
    for (const Timeline::Wait& wait : track.waits) totals[wait.cause] += wait.end - wait.begin;
    const int64_t cycles = std::max<int64_t>(track.end - track.begin, 1);
    text += concat("timeline   ", title_of(track), ": ", cycles, " cycles",
                   track.complete ? "" : " (cut short)");
    for (const auto& [cause, total] : totals)
      text += concat(", ", 100 * total / cycles, "% waiting for ", cause);
    text += "\n";
  }
  return text;
}

std::string to_perfetto(const Timeline& timeline) {
  const auto microseconds = [&](int64_t cycles) {
    return concat(std::llround(static_cast<double>(cycles) * 1e9 / timeline.hertz), "e-3");
  };
  std::string events;
  for (size_t number = 1; number <= timeline.tracks.size(); ++number) {
    const Track& track = timeline.tracks[number - 1];
    const std::string start = concat(R"({"pid": 1, "tid": )", number, ", ");
    events +=
        concat(number > 1 ? ",\n" : "", start,
               R"("ph": "M", "name": "thread_name", "args": {"name": ")", title_of(track), "\"}}");
    const auto add = [&](const std::string& name, int64_t begin, int64_t end,
                         const std::string& where) {
      // Rounded down, so that rounding cannot make neighbours overlap.
      const int64_t length = std::max<int64_t>(end - begin - 2, 0);
      events += concat(",\n", start, R"("ph": "X", "name": ")", name, R"(", "ts": )",
                       microseconds(begin), R"(, "dur": )", microseconds(length),
                       R"(, "args": {"line": ")", plain(where), "\"}}");
    };
    int64_t working_since = track.begin;
    for (const Timeline::Wait& wait : track.waits) {
      add("work", working_since, wait.begin, "");
      add("wait for " + title_of(wait), wait.begin, wait.end, wait.where);
      working_since = wait.end;
    }
    add("work", working_since, track.end, "");
  }
  return concat(R"({"displayTimeUnit": "ns", "traceEvents": [)", "\n", events, "\n]}\n");
}

std::string to_svg(const Timeline& timeline) {
  constexpr int width = 1600, row = 44, bar = 20;
  constexpr std::array colours = {"#d55e00", "#0072b2", "#e69f00", "#cc79a7", "#56b4e9", "#666666"};
  constexpr const char* working = "#009e73";
  int64_t longest = 1;
  for (const Track& track : timeline.tracks) longest = std::max(longest, track.end);
  const double scale = width / static_cast<double>(longest);

  std::vector<std::string> causes;
  std::string shapes;
  int y = 0;
  const auto add_box = [&](int64_t begin, int64_t end, const char* colour,
                           const std::string& title) {
    shapes += concat(R"(<rect x=")", static_cast<double>(begin) * scale, R"(" y=")", y,
                     R"(" width=")", static_cast<double>(end - begin) * scale, R"(" height=")", bar,
                     R"(" fill=")", colour, R"("><title>)", title, "</title></rect>\n");
  };
  for (const Track& track : timeline.tracks) {
    y += row;
    shapes += concat(R"(<text y=")", y - 5, R"(">)", title_of(track), "</text>\n");
    add_box(track.begin, track.end, working, "work");
    for (const Timeline::Wait& wait : track.waits) {
      const size_t index = std::ranges::find(causes, wait.cause) - causes.begin();
      if (index == causes.size()) causes.push_back(wait.cause);
      add_box(wait.begin, wait.end, colours[index % colours.size()],
              concat(title_of(wait), " at ", plain(wait.where), ": ", wait.end - wait.begin,
                     " cycles"));
    }
  }
  std::string legend = concat(longest, R"( cycles of <tspan fill=")", working,
                              R"(">work</tspan>, and of waits for:)");
  for (size_t i = 0; i < causes.size(); ++i) {
    legend += concat(R"( <tspan fill=")", colours[i % colours.size()], R"(">)", plain(causes[i]),
                     "</tspan>");
  }
  return concat(
      R"(<svg xmlns="http://www.w3.org/2000/svg" font-family="sans-serif" font-size="14" )",
      R"(width=")", width, R"(" height=")", y + row, R"(">)", "\n",
      R"(<rect width="100%" height="100%" fill="white"/><text y="16">)", legend, "</text>\n",
      shapes, "</svg>\n");
}

}  // namespace kiln
