#include "runtime/profile.h"

#include <algorithm>
#include <cmath>

#include "runtime/internal/rehearsal.h"
#include "runtime/internal/text.h"
#include "runtime/internal/variant_table.h"

namespace kiln {
namespace {

using detail::concat;

/// One SM's capacity, and its dense operations a clock, with sums in 32 bits.
struct Multiprocessor {
  std::string_view target;
  int warps, blocks, shared_kib;
  int f32_flops, f64_flops, half_tensor_flops, f64_tensor_flops;
};

// Of the parts for data centres and workstations. GeForce cards halve `half_tensor_flops`.
constexpr std::array<Multiprocessor, 7> multiprocessors = {{
    {"sm_80", 64, 32, 164, 128, 64, 2048, 128},
    {"sm_86", 48, 16, 100, 256, 4, 1024, 4},
    {"sm_89", 48, 24, 100, 256, 4, 1024, 4},
    {"sm_90a", 64, 32, 228, 256, 128, 4096, 256},
    {"sm_100a", 64, 32, 228, 256, 128, 8192, 128},
    {"sm_103a", 64, 32, 228, 256, 4, 8192, 4},
    {"sm_120a", 48, 24, 100, 256, 4, 1024, 4},
}};

int round_up(int value, int unit) { return (value + unit - 1) / unit * unit; }

void find_occupancy(LaunchProfile& launch, const Multiprocessor& sm) {
  constexpr int partitions = 4, registers_a_partition = 16384, reserved_shared_bytes = 1024;
  const int warps = (launch.threads + 31) / 32;
  const int registers_a_warp = round_up(std::max(launch.registers, 1) * 32, 256);
  const std::array<std::pair<int, const char*>, 4> limits = {{
      {sm.warps / warps, "threads"},
      {sm.blocks, "blocks"},
      {sm.shared_kib * 1024 / round_up(launch.shared_bytes + reserved_shared_bytes, 128),
       "shared memory"},
      {registers_a_partition / registers_a_warp * partitions / warps, "registers"},
  }};
  const auto [blocks, limit] = std::ranges::min(limits, {}, &std::pair<int, const char*>::first);
  launch.blocks_per_sm = blocks;
  launch.limited_by = limit;
  launch.occupancy = static_cast<double>(blocks * warps) / sm.warps;
}

/// By the first matrix instruction's operands, or else those of the plain arithmetic units.
double flops_a_clock(std::string_view ptx, const Multiprocessor& sm) {
  const size_t at =
      std::min({ptx.find("wgmma.mma_async"), ptx.find("mma.sync"), ptx.find("mma.sp")});
  if (at == std::string_view::npos) {
    return ptx.find("fma.rn.f64") == std::string_view::npos ? sm.f32_flops : sm.f64_flops;
  }
  const std::string_view instruction = ptx.substr(at, ptx.find_first_of(" \t\n", at) - at);
  const auto has = [&](const char* part) { return instruction.find(part) != instruction.npos; };
  if (has(".f64")) return sm.f64_tensor_flops;
  const bool one_byte = has(".e4m3") || has(".e5m2") || has(".s8") || has(".u8");
  return sm.half_tensor_flops * (one_byte ? 2 : has(".tf32") ? 0.5 : 1) * (has(".sp") ? 2 : 1);
}

std::string percent(double part) { return concat(std::lround(part * 100), "%"); }

}  // namespace

Profile profile(const Kernel& kernel, Device& device, const Call& call, double seconds) {
  Device& partition = device.partition(nullptr);
  const auto* sm = std::ranges::find(multiprocessors, device.target(), &Multiprocessor::target);
  if (sm == multiprocessors.end()) detail::refuse("cannot profile for ", device.target());
  const detail::BoundCall bound(kernel.table().interface(), call);
  detail::Values values{};
  const detail::Executable& executable =
      kernel.table().select(detail::Place::for_launch(partition), bound, values);
  const detail::Loaded& loaded = executable.load(partition);
  executable.advance(
      detail::Stage::device, bound,
      {.sm_count = loaded.sm_count, .resident_blocks = loaded.resident_blocks.data()}, values);

  const detail::Variant& variant = *executable.variant();
  Profile result{device.name(), kernel.work(device, call)};
  if (!result.work.bytes) {
    std::vector<TensorView> tensors = kernel.outputs(device, call);
    for (int i = 0; i < bound.parameter_count(); ++i) {
      if (bound.is_tensor(i)) tensors.push_back(bound.tensor(i));
    }
    result.work.bytes = 0;
    for (const TensorView& tensor : tensors)
      *result.work.bytes += element_count(tensor) * size_of(tensor.dtype);
  }
  result.warnings = variant.warnings;
  for (const detail::Launch& launch : variant.plan.launches) {
    LaunchProfile& line = result.launches.emplace_back();
    line = {.entry = launch.entry, .threads = launch.threads, .shared_bytes = launch.shared_bytes};
    uint64_t blocks = 1;
    for (const detail::ExprId extent : launch.grid) blocks *= values[extent];
    line.blocks = static_cast<int64_t>(blocks);
    const auto used = std::ranges::find(variant.resources, launch.entry, &detail::Resources::entry);
    if (used != variant.resources.end()) {
      line.registers = used->registers;
      line.spilled_bytes = used->spilled_bytes;
    }
    find_occupancy(line, *sm);
  }

  const std::optional<detail::Card> card = device.card();
  if (!card) {
    // Past these, the simulator would take minutes.
    if (*result.work.bytes > int64_t{64} << 20 || result.work.flops > int64_t{1} << 34) {
      result.warnings.emplace_back("the call is too large for the simulator to count its traffic");
    } else {
      detail::Rehearsal(kernel, device, call).launch(kernel, {});
    }
    return result;
  }
  result.seconds = detail::Rehearsal(kernel, device, call).race(std::array{&kernel}, seconds)[0];
  if (card->bytes_a_second <= 0) return result;
  Roofline& roof = result.roofline.emplace();
  roof.peak_flops = flops_a_clock(variant.ptx, *sm) * partition.sm_count() * card->hertz;
  roof.peak_bytes = card->bytes_a_second;
  const double computing = static_cast<double>(result.work.flops.value_or(0)) / roof.peak_flops;
  const double moving = static_cast<double>(*result.work.bytes) / roof.peak_bytes;
  roof.memory_bound = moving >= computing;
  roof.attained = std::max(computing, moving) / *result.seconds;
  return result;
}

std::string describe(const Profile& profile) {
  std::string text = concat("device     ", profile.device, "\n");
  if (profile.seconds) text += concat("time       ", *profile.seconds * 1e6, " us\n");
  const auto add_work = [&](const char* title, std::optional<int64_t> amount, const char* unit,
                            double scale, const char* rate, double Roofline::* peak) {
    if (!amount) return;
    text += concat(title, *amount, unit);
    const double speed = static_cast<double>(*amount) / profile.seconds.value_or(1);
    if (profile.seconds) text += concat(", ", speed / scale, rate);
    if (profile.roofline) text += concat(" of ", (*profile.roofline).*peak / scale);
    text += "\n";
  };
  add_work("arithmetic ", profile.work.flops, " flops", 1e12, " TFLOP/s", &Roofline::peak_flops);
  add_work("traffic    ", profile.work.bytes, " bytes", 1e9, " GB/s", &Roofline::peak_bytes);
  if (!profile.work.flops)
    text += "arithmetic not declared; the kernel can call work(flops, bytes)\n";
  if (profile.roofline) {
    text += concat("roofline   ", percent(profile.roofline->attained), " of the limit that ",
                   profile.roofline->memory_bound ? "memory" : "arithmetic", " sets\n");
  }
  for (const LaunchProfile& launch : profile.launches) {
    text += concat("launch     ", launch.entry, ": ", launch.blocks, " blocks of ", launch.threads,
                   " threads\n           ", launch.registers, " registers, ", launch.spilled_bytes,
                   " bytes spilled, ", launch.shared_bytes, " bytes of shared memory\n           ",
                   "occupancy ", percent(launch.occupancy), ": ", launch.blocks_per_sm,
                   " blocks an SM, limited by ", launch.limited_by, "\n");
  }
  for (const std::string& warning : profile.warnings) text += concat("warning    ", warning, "\n");
  return text;
}

}  // namespace kiln
