#include <fmt/format.h>
#include <fmt/ranges.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "tools/kiln/bench/measure.h"
#include "tools/kiln/bench/worker.h"
#include "tools/kiln/commands.h"
#include "tools/kiln/environment.h"
#include "tools/kiln/files.h"

namespace kiln::cli {
namespace {

using bench::Case;
using bench::Worker;
using Json = nlohmann::ordered_json;

constexpr size_t max_line_bytes = 65536;

std::string to_text(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

Json failure(const std::exception& error) {
  const auto* ours = dynamic_cast<const Error*>(&error);
  return {{"error", error.what()},
          {"status", static_cast<int>(ours ? ours->kind() : Error::Kind::failure)}};
}

Json success(const bench::Measurement& measured) {
  Json json = {{"seconds", measured.seconds},
               {"flops", measured.flops ? Json(*measured.flops) : Json()},
               {"bytes", measured.bytes},
               {"registers", measured.registers},
               {"checked_against", measured.checked_against},
               {"warnings", measured.warnings}};
  if (!measured.baseline.empty()) {
    json["baseline"] = measured.baseline;
    json["baseline_seconds"] = measured.baseline_seconds;
    json["speedup"] = measured.baseline_seconds / measured.seconds;
  }
  return json;
}

struct Selection {
  std::vector<Case> cases;
  bool needs_gpu = false;

  /// Words that give no input stand for the kernel's standard cases, with those settings.
  void add(const Case& words, bool may_have_none = false) {
    if (!std::all_of(words.begin() + 1, words.end(), is_setting)) return cases.push_back(words);
    std::vector<Case> standard = bench::standard_cases(unqualified(words[0]));
    if (standard.empty() && !may_have_none) cases.push_back(words);
    for (Case& each : standard) {
      each[0] = words[0];
      each.insert(each.end(), words.begin() + 1, words.end());
      cases.push_back(std::move(each));
      needs_gpu = true;
    }
  }
};

Selection select_cases(const Case& words, const Catalog& kernels) {
  Selection selection;
  if (words.empty()) {
    for (const Kernel& kernel : kernels.kernels()) selection.add({kernel.name()}, true);
  } else if (words[0] != "-") {
    kernels.find(words[0]);
    selection.add(words);
  } else {
    if (words.size() > 1) throw Error("bench - reads its cases from standard input alone");
    while (const auto line = read_line(max_line_bytes)) {
      if (line->size() > max_line_bytes) throw Error("a line is longer than 65536 bytes");
      const Case each = bench::split_words(*line);
      if (!each.empty() && !each[0].starts_with('#')) selection.add(each);
    }
  }
  if (selection.cases.empty()) throw Error("there is no case to run");
  return selection;
}

void print_row(const Json& row, std::ostream& out) {
  out << fmt::format("{:<14} {:<44} ", row["kernel"].get<std::string>(),
                     row["case"].get<std::string>());
  if (row.contains("error")) {
    out << "FAILED: " << row["error"].get<std::string>() << '\n' << std::flush;
    return;
  }
  const double seconds = row["seconds"], bytes = row["bytes"];
  // Below about 30 operations a byte, memory is what limits any recent card.
  const double flops = row["flops"].is_null() ? 0 : row["flops"].get<double>();
  out << fmt::format("{:10.1f} us ", seconds * 1e6)
      << (flops > 30 * bytes ? fmt::format("{:6.1f} TFLOP/s", flops / seconds * 1e-12)
                             : fmt::format("{:6.0f} GB/s   ", bytes / seconds * 1e-9));
  if (!row["baseline"].is_null())
    out << fmt::format("  {:.3f}x {}", row["speedup"].get<double>(),
                       row["baseline"].get<std::string>());
  out << (row["checked_against"].empty() ? "  (result not checked)\n" : "\n");
  for (const Json& warning : row["warnings"])
    out << "  warning: " << warning.get<std::string>() << '\n';
  out.flush();
}

/// Runs the cases in a worker, and in a new one after any case that may have ruined the last.
class Runner {
 public:
  Runner(const CommandLine& line, Catalog kernels, Selection selection)
      : line_(line),
        kernels_(std::move(kernels)),
        selection_(std::move(selection)),
        settings_{line.value("--against"), chosen_dtype(line), line.real("--seconds", 0.2, 0, 600)},
        timeout_(line.real("--timeout", 30 + 2 * settings_.seconds, 0.001, 86400)) {
    if (settings_.against) kernels_.find(*settings_.against);
  }

  int run() {
    std::ostream& table = line_.has("--json") ? std::cerr : std::cout;
    Json rows = Json::array();
    int status = 0;
    for (size_t i = 0; i < selection_.cases.size(); ++i) {
      if (!worker_) start_worker(i);
      const Case& words = selection_.cases[i];
      Json row = {{"kernel", words[0]},
                  {"case", fmt::format("{}", fmt::join(words.begin() + 1, words.end(), " "))},
                  {"device", device_name_},
                  {"seconds", nullptr},
                  {"baseline", nullptr},
                  {"baseline_seconds", nullptr}};
      row.update(next_result());
      if (row.contains("error")) {
        const auto kind = static_cast<Error::Kind>(row["status"].get<int>());
        if (line_.words().size() > 1 && selection_.cases.size() == 1)
          throw Error(row["error"].get<std::string>(), kind);
        if (kind != Error::Kind::bad_input) worker_.reset();
        if (status == 0) status = static_cast<int>(kind);
      }
      if (i == 0) table << device_name_ << '\n';
      print_row(row, table);
      rows.push_back(std::move(row));
    }
    if (line_.has("--json")) std::cout << to_text(rows, 1) << '\n';
    return status;
  }

 private:
  /// The worker's side: a greeting, and then one result for each case from `first` on.
  void serve(size_t first, const Worker::Send& send) const try {
    const std::shared_ptr<Device> device = open_device(line_);
    if (device->is_simulator() && selection_.needs_gpu)
      throw Error("the standard cases need a GPU; on the simulator, give small inputs");
    bench::Bench bench(*device, kernels_, settings_);
    const auto cases = std::span(selection_.cases).subspan(first);
    send(to_text({{"device", device->name()}}));
    // A compiler that crashes here would be blamed on the first case, so only one worker tries.
    if (first == 0 && cases.size() > 1) bench.compile_ahead(cases);
    for (const Case& words : cases) {
      try {
        send(to_text(success(bench.measure(words))));
      } catch (const std::exception& error) {
        send(to_text(failure(error)));
      }
    }
  } catch (const std::exception& error) {
    send(to_text(failure(error)));
  }

  void start_worker(size_t first) {
    worker_.emplace([&](const Worker::Send& send) { serve(first, send); });
    const Json greeting = Json::parse(worker_->receive(60));
    if (greeting.contains("error"))
      throw Error(greeting["error"].get<std::string>(),
                  static_cast<Error::Kind>(greeting["status"].get<int>()));
    device_name_ = greeting["device"];
    // The first result also waits for every case to compile.
    grace_ = first == 0 ? 0.5 * static_cast<double>(selection_.cases.size() - 1) : 0;
  }

  Json next_result() try {
    return Json::parse(worker_->receive(timeout_ + std::exchange(grace_, 0)));
  } catch (const Error& error) {
    return failure(error);
  }

  const CommandLine& line_;
  Catalog kernels_;
  Selection selection_;
  bench::Settings settings_;
  double timeout_, grace_ = 0;
  std::optional<Worker> worker_;
  std::string device_name_;
};

int run_bench(const CommandLine& line) {
  Catalog kernels(line);
  Selection selection = select_cases(line.words(), kernels);
  if (!line.has("--list")) return Runner(line, std::move(kernels), std::move(selection)).run();
  for (const Case& words : selection.cases) std::cout << fmt::format("{}\n", fmt::join(words, " "));
  return 0;
}

}  // namespace

Command bench_command() {
  constexpr auto flag = Option::Takes::nothing;
  return {"bench", "[KERNEL [INPUT... KEY=VALUE...]] [--against KERNEL] [--json]",
          "Check kernels, and time them beside cuBLASLt or a device copy.\n"
          "With no INPUT, run the standard cases. With KERNEL -, read one case a line.\n"
          "  --against KERNEL  compare results and times with this kernel's instead\n"
          "  --json            print a list of objects; the table goes to standard error\n"
          "  --list            only print the cases, as `kiln bench -` reads them\n"
          "  --seconds S       how long to time each case (0.2)\n"
          "  --timeout S       when to give up on a case (30)",
          with_common_options(
              {{"--against"}, {"--json", flag}, {"--list", flag}, {"--seconds"}, {"--timeout"}}),
          run_bench};
}

}  // namespace kiln::cli
