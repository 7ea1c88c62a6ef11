#include "runtime/internal/launcher.h"

#include <algorithm>
#include <cstring>

#include "runtime/internal/text.h"

namespace kiln::detail {
namespace {

constexpr int64_t workspace_alignment = 256;
constexpr int max_side_streams = 7;
constexpr std::array<int64_t, 3> max_grid = {(int64_t{1} << 31) - 1, 65535, 65535};

std::string place_name(int device) {
  return device == TensorView::host ? "the host" : concat("GPU ", device);
}

void check_memory(const Plan& plan, const BoundCall& call) {
  const Interface& interface = call.interface();
  for (int i = 0; i < call.size(); ++i) {
    const Footprint footprint = call.geometry(i).footprint;
    if (footprint.empty()) continue;
    const TensorView& tensor = call.tensor(i);
    if (tensor.data == nullptr) refuse(interface.name, ": ", interface.label(i), " has no memory");
    if (!plan.signature[i].written && i < call.parameter_count()) continue;

    if (tensor.read_only) {
      refuse(interface.name, ": ", interface.label(i), " is read-only, but the kernel writes it");
    }
    if (overlaps_itself(tensor)) {
      refuse(interface.name, ": ", interface.label(i),
             " is written, but its strides put two elements at one address");
    }
    for (int j = 0; j < call.size(); ++j) {
      if (j == i || !overlap(tensor, footprint, call.tensor(j), call.geometry(j).footprint))
        continue;
      const bool in_place =
          plan.signature[i].may_alias && j < call.parameter_count() && !plan.signature[j].written;
      if (in_place && same_view(tensor, call.tensor(j))) continue;
      refuse(interface.name, ": ", interface.label(i), " is written, but overlaps ",
             interface.label(j), in_place ? "\n  to work in place, pass the very same view" : "");
    }
  }
}

/// One call's workspaces, in one block. The zeroed ones come first, so that one fill does for all.
class Scratch {
 public:
  Scratch(const Plan& plan, const Interface& interface, const Values& values)
      : count_(plan.workspaces.size()) {
    for (const bool zeroed : {true, false}) {
      for (size_t i = 0; i < count_; ++i) {
        const Workspace& workspace = plan.workspaces[i];
        if (workspace.zeroed != zeroed) continue;
        const int64_t size = values[workspace.bytes];
        if (size < 0 || size > (int64_t{1} << 48)) {
          refuse(interface.name, ": workspace '", workspace.name, "' would be ", size, " bytes");
        }
        addresses_[i] = bytes_;
        bytes_ += (size + workspace_alignment - 1) / workspace_alignment * workspace_alignment;
      }
      if (zeroed) zeroed_bytes_ = bytes_;
    }
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    if (owner_ != nullptr) owner_->release_on(stream_, base_);
  }

  size_t bytes() const { return bytes_; }
  const int64_t* addresses() const { return addresses_.data(); }

  void acquire(const BoundCall& call, WorkspaceView given, Device& device, void* stream) {
    if (bytes_ == 0) return;
    stream_ = stream;
    if (given.data == nullptr) {
      base_ = device.allocate_on(stream, bytes_);
      owner_ = &device;
    } else {
      check_given(call, given);
      base_ = given.data;
    }
    for (size_t i = 0; i < count_; ++i) addresses_[i] += reinterpret_cast<intptr_t>(base_);
  }

  void zero(Device& device) const {
    if (zeroed_bytes_ > 0) device.fill(base_, 0, zeroed_bytes_, stream_);
  }

 private:
  void check_given(const BoundCall& call, WorkspaceView given) const {
    const Interface& interface = call.interface();
    if (given.bytes < bytes()) {
      refuse(interface.name, ": the workspace has ", given.bytes, " bytes, but needs ", bytes_);
    }
    if (reinterpret_cast<uintptr_t>(given.data) % workspace_alignment != 0) {
      refuse(interface.name, ": the workspace must be aligned to ", workspace_alignment, " bytes");
    }
    TensorView view = row_major(given.data, u8, {bytes_});
    const Footprint footprint = canonicalize(view).footprint;
    for (int i = 0; i < call.size(); ++i) {
      if (overlap(view, footprint, call.tensor(i), call.geometry(i).footprint)) {
        refuse(interface.name, ": the workspace overlaps ", interface.label(i));
      }
    }
  }

  size_t count_;
  std::array<int64_t, max_workspaces> addresses_;
  int64_t bytes_ = 0, zeroed_bytes_ = 0;
  void* base_ = nullptr;
  void* stream_ = nullptr;
  Device* owner_ = nullptr;
};

/// A map cannot be empty, so an empty tensor gets the smallest one, on no memory. The kernel then
/// aims its copies past the one element.
void make_unreachable(TensorMapSpec& spec) {
  spec.address = nullptr;
  spec.extents.fill(1);
  spec.byte_strides.fill(16);
  for (int axis = 0; spec.im2col && axis < spec.rank - 2; ++axis)
    spec.extents[axis + 1] = std::max(1, spec.lower_corner[axis] - spec.upper_corner[axis] + 1);
}

class Launcher {
 public:
  Launcher(const Executable& executable, const Loaded& loaded, const BoundCall& call,
           Device& device, const Scratch& scratch, Values& values, const Replay& replay)
      : executable_(executable),
        plan_(executable.plan()),
        loaded_(loaded),
        call_(call),
        device_(device),
        scratch_(scratch),
        values_(values),
        replay_(replay) {}

  void check() const {
    for (const Launch& launch : plan_.launches) {
      if (is_empty(launch)) continue;
      check_grid(launch);
      for (const TensorMap& map : launch.tensor_maps) check_map(map);
    }
  }

  void run(void* stream) {
    const std::vector<Launch>& launches = plan_.launches;
    for (size_t first = 0, end = 0; first < launches.size(); first = end) {
      end = first + 1;
      while (end < launches.size() && launches[end].beside_previous) ++end;
      if (end == first + 1) {
        start(first, stream);
      } else {
        start_side_by_side(first, end, stream);
      }
    }
    if (!device_.is_simulator()) return;
    for (int i = call_.parameter_count(); i < call_.size(); ++i)
      if (call_.tensor(i).fresh)
        device_.require_written({call_.interface().label(i), call_.tensor(i), written(i)});
  }

 private:
  bool is_empty(const Launch& launch) const {
    return std::any_of(launch.grid.begin(), launch.grid.end(),
                       [&](ExprId id) { return values_[id] == 0; });
  }

  template <class... Pieces>
  [[noreturn]] void refuse_call(const Pieces&... pieces) const {
    refuse(call_.interface().name, ": ", pieces..., "\n  ", call_.describe_inputs());
  }

  void check_grid(const Launch& launch) const {
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t blocks = values_[launch.grid[axis]];
      const std::string_view name = std::string_view("xyz").substr(axis, 1);
      if (blocks < 0 || blocks > max_grid[axis]) {
        refuse_call("the grid has ", blocks, " blocks in ", name, ", where a GPU takes 0 to ",
                    max_grid[axis]);
      }
      if (launch.cluster[axis] > 1 && blocks % launch.cluster[axis] != 0) {
        refuse_call("the grid's ", blocks, " blocks in ", name, " do not divide into clusters of ",
                    launch.cluster[axis]);
      }
    }
  }

  void check_map(const TensorMap& map) const {
    if (detail::is_empty(map, values_)) return;
    if (values_[map.address] % 16 != 0) refuse_call("TMA needs a tensor aligned to 16 bytes");
    for (ExprId id : map.extents) {
      if (values_[id] > (int64_t{1} << 32)) {
        refuse_call("TMA takes extents up to 2^32, not ", values_[id]);
      }
    }
    for (ExprId id : map.byte_strides) {
      if (values_[id] < 0 || values_[id] >= (int64_t{1} << 40) || values_[id] % 16 != 0) {
        refuse_call("TMA takes strides that are multiples of 16 bytes, from 0 to below 2^40, not ",
                    values_[id]);
      }
    }
  }

  void encode(const TensorMap& map, std::span<std::byte, 128> encoded) const {
    TensorMapSpec spec{.dtype = map.dtype,
                       .rank = static_cast<int>(map.extents.size()),
                       .address = reinterpret_cast<void*>(values_[map.address]),
                       .swizzle_bytes = map.swizzle_bytes};
    for (int axis = 0; axis < spec.rank; ++axis) {
      spec.extents[axis] = values_[map.extents[axis]];
      // A negative side asks for that of the last box which the extent is cut into.
      const int side = std::abs(map.box[axis]);
      spec.box[axis] = map.box[axis] > 0 ? side : (spec.extents[axis] + side - 1) % side + 1;
      if (axis > 0) spec.byte_strides[axis - 1] = values_[map.byte_strides[axis - 1]];
    }
    spec.im2col = !map.sweeps.empty();
    for (size_t axis = 0; axis < map.sweeps.size() / 3; ++axis) {
      spec.lower_corner[axis] = map.sweeps[3 * axis];
      spec.upper_corner[axis] = map.sweeps[3 * axis + 1];
      spec.steps[axis + 1] = map.sweeps[3 * axis + 2];
    }
    if (detail::is_empty(map, values_)) make_unreachable(spec);
    device_.encode_tensor_map(spec, encoded.data());
  }

  void start(size_t index, void* stream) {
    const Launch& launch = plan_.launches[index];
    if (is_empty(launch)) return;
    alignas(128) std::array<std::array<std::byte, 128>, max_tensor_maps> maps;
    for (size_t i = 0; i < launch.tensor_maps.size(); ++i) encode(launch.tensor_maps[i], maps[i]);
    std::array<void*, max_kernel_arguments> arguments;
    std::transform(launch.arguments.begin(), launch.arguments.end(), arguments.begin(),
                   [&](const KernelArgument& argument) -> void* {
                     if (argument.is_tensor_map) return &maps[argument.index];
                     return &values_[argument.index];
                   });
    LaunchConfig config = config_of(launch);
    for (int axis = 0; axis < 3; ++axis) config.grid[axis] = values_[launch.grid[axis]];
    if (device_.is_simulator()) {
      start_with_regions(loaded_.functions[index], config, arguments.data(), stream);
      return;
    }
    device_.launch(loaded_.functions[index], config, arguments.data(), stream);
    if (plan_.launches.size() == 1 && scratch_.bytes() == 0)
      replay_.offer(executable_, call_, values_, loaded_.functions[index], config,
                    arguments.data());
  }

  /// Under its own name, or as the output that takes its place.
  bool is_written(int index) const {
    if (plan_.signature[index].written) return true;
    for (int output = call_.parameter_count(); output < call_.size(); ++output) {
      if (same_view(call_.tensor(output), call_.tensor(index))) return true;
    }
    return false;
  }

  /// The simulator's notes on a region. The arguments come first, and then the workspaces.
  std::vector<uint16_t>* written(size_t region) {
    written_.resize(call_.size() + plan_.workspaces.size());
    return &written_[region];
  }

  void start_with_regions(Function function, LaunchConfig config, void** arguments, void* stream) {
    const Interface& interface = call_.interface();
    std::vector<std::string> names(call_.size());
    std::vector<Region> regions;
    for (int i = 0; i < call_.size(); ++i) {
      if (call_.geometry(i).footprint.empty()) continue;
      names[i] = i < call_.parameter_count() ? interface.parameters[i].name : interface.label(i);
      const bool fresh = i >= call_.parameter_count() && call_.tensor(i).fresh;
      regions.push_back({names[i], call_.tensor(i), fresh ? written(i) : nullptr});
      regions.back().tensor.read_only = !is_written(i);
      regions.back().is_settled = (has_launched_ || call_.tensor(i).settled) && !is_written(i);
    }
    for (size_t i = 0; i < plan_.workspaces.size(); ++i) {
      const Workspace& workspace = plan_.workspaces[i];
      if (values_[workspace.bytes] == 0) continue;
      void* data = reinterpret_cast<void*>(scratch_.addresses()[i]);
      regions.push_back({workspace.name, row_major(data, u8, {values_[workspace.bytes]}),
                         workspace.zeroed ? nullptr : written(call_.size() + i)});
    }
    config.regions = regions;
    has_launched_ = true;
    device_.launch(function, config, arguments, stream);
  }

  void start_side_by_side(size_t first, size_t end, void* stream) {
    std::array<void*, 1 + max_side_streams> streams{stream};
    const size_t count = std::min(end - first, streams.size());
    const std::span<void*> sides(streams.data() + 1, count - 1);
    device_.fork(stream, sides);
    try {
      for (size_t i = first; i < end; ++i) start(i, streams[(i - first) % count]);
    } catch (...) {
      device_.join(stream, sides);  // What did start may still be using the workspace.
      throw;
    }
    device_.join(stream, sides);
  }

  const Executable& executable_;
  const Plan& plan_;
  const Loaded& loaded_;
  const BoundCall& call_;
  Device& device_;
  const Scratch& scratch_;
  Values& values_;
  const Replay& replay_;
  std::vector<std::vector<uint16_t>> written_;
  bool has_launched_ = false;
};

const Loaded& advance_to_device(const Executable& executable, const BoundCall& call, Device& device,
                                Values& values) {
  const Loaded& loaded = executable.load(device);
  executable.advance(
      Stage::device, call,
      {.sm_count = loaded.sm_count, .resident_blocks = loaded.resident_blocks.data()}, values);
  return loaded;
}

}  // namespace

void check_devices(const BoundCall& call, const Device& device) {
  const int ordinal = device.ordinal();
  for (int i = 0; i < call.size(); ++i) {
    const int place = call.tensor(i).device;
    if (place == ordinal || place == TensorView::unstated) continue;
    refuse(call.interface().name, ": ", call.interface().label(i), " is on ", place_name(place),
           ", but the kernel runs on ",
           device.is_simulator() ? "the simulator, which takes host memory" : place_name(ordinal));
  }
}

size_t workspace_bytes(const Executable& executable, const BoundCall& call, Device& device,
                       Values& values) {
  if (executable.plan().workspaces.empty()) return 0;
  advance_to_device(executable, call, device, values);
  return Scratch(executable.plan(), call.interface(), values).bytes();
}

void launch(const Executable& executable, const BoundCall& call, Device& device, void* stream,
            WorkspaceView workspace, Values& values, const Replay& replay) {
  const Plan& plan = executable.plan();
  if (call.size() < std::ssize(plan.signature)) {
    refuse(call.interface().name, ": ", call.interface().label(call.size()), " is missing: pass a ",
           describe(executable.output(call.size() - call.parameter_count(), values)),
           " after the inputs");
  }
  check_memory(plan, call);
  const Loaded& loaded = advance_to_device(executable, call, device, values);
  Scratch scratch(plan, call.interface(), values);
  if (!plan.workspaces.empty()) {
    scratch.acquire(call, workspace, device, stream);
    executable.advance(Stage::workspace, call, {.workspaces = scratch.addresses()}, values);
  }
  Launcher launcher(executable, loaded, call, device, scratch, values, replay);
  launcher.check();
  scratch.zero(device);
  launcher.run(stream);
}

}  // namespace kiln::detail
