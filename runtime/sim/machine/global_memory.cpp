#include "runtime/sim/machine/global_memory.h"

#include <algorithm>
#include <cstdlib>

#include "runtime/sim/checks/report.h"

namespace kiln::sim {
namespace {

TensorView bytes_at(uint64_t address, uint64_t bytes) {
  return {.data = reinterpret_cast<void*>(address),
          .dtype = DType::u8,
          .rank = 1,
          .shape = {static_cast<int64_t>(bytes)},
          .strides = {1}};
}

std::string subscript(std::span<const int64_t> values) {
  std::string text;
  for (const int64_t value : values) text += (text.empty() ? "" : ",") + std::to_string(value);
  return "[" + text + "]";
}

}  // namespace

View::View(std::string_view name, uint64_t address, uint64_t bytes)
    : View(name, bytes_at(address, bytes)) {}

View::View(std::string_view name, const TensorView& tensor) : name(name), tensor(tensor) {
  const int element = size_of(tensor.dtype);
  begin = end = reinterpret_cast<uint64_t>(tensor.data);
  for (int axis = 0; axis < tensor.rank; ++axis)
    if (tensor.shape[axis] == 0) return;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const uint64_t extent = tensor.shape[axis], stride = std::abs(tensor.strides[axis]) * element;
    if (extent == 1 || stride == 0) continue;
    axes_.push_back({extent, stride, axis});
    if (tensor.strides[axis] < 0) begin -= (extent - 1) * stride;
  }
  std::sort(axes_.begin(), axes_.end(), [](Axis a, Axis b) { return a.stride > b.stride; });
  uint64_t span = element;
  bool nested = true;
  for (auto axis = axes_.rbegin(); axis != axes_.rend(); ++axis) {
    nested &= axis->stride >= span;
    has_gaps_ |= axis->stride > span;
    span += (axis->extent - 1) * axis->stride;
  }
  has_gaps_ &= nested;  // Where axes interleave, every byte of the span counts as an element.
  end = begin + span;
}

View::View(const detail::Region& region, bool checks) : View(region.name, region.tensor) {
  is_settled = region.is_settled;
  if (!checks || region.written == nullptr) return;
  region.written->resize((end - begin) / Shadow::cell_bytes + 2);
  defined = region.written->data();
}

std::optional<uint64_t> View::first_unwritten() const {
  constexpr uint64_t cell = Shadow::cell_bytes;
  for (uint64_t address = begin; defined != nullptr && address < end; ++address)
    if ((defined[address / cell - begin / cell] >> address % cell & 1) == 0 && holds(address, 1))
      return address;
  return std::nullopt;
}

bool View::holds(uint64_t address, uint64_t bytes) const {
  if (address < begin || address >= end || bytes > end - address) return false;
  if (!has_gaps_) return true;
  uint64_t run = size_of(tensor.dtype), offset = address - begin;
  size_t outer = axes_.size();
  while (axes_[outer - 1].stride == run) run *= axes_[--outer].extent;
  for (const Axis& axis : std::span(axes_).first(outer)) {
    if (offset / axis.stride >= axis.extent) return false;
    offset %= axis.stride;
  }
  if (offset >= run) return false;
  return offset + bytes <= run || holds(address + run - offset, offset + bytes - run);
}

std::string View::describe(uint64_t address) const {
  const std::string whole = cat(name, " (", name_of(tensor.dtype),
                                subscript(std::span(tensor.shape).first(tensor.rank)), ")");
  if (address < begin) return cat(begin - address, " bytes before the start of ", whole);
  if (address >= end) return cat(address - end, " bytes past the end of ", whole);
  if (!holds(address, 1)) return cat("a gap between the elements of ", whole);
  std::array<int64_t, max_rank> coordinates{};
  uint64_t offset = address - begin;
  for (const Axis& axis : axes_) {
    const uint64_t step = std::min(offset / axis.stride, axis.extent - 1);
    offset -= step * axis.stride;
    coordinates[axis.index] = tensor.strides[axis.index] < 0 ? axis.extent - 1 - step : step;
  }
  return name + subscript(std::span(coordinates).first(tensor.rank));
}

bool Arena::can_write(uint64_t address, uint64_t bytes) const {
  return std::any_of(views.begin(), views.end(), [&](const View* view) {
    return !view->tensor.read_only && view->holds(address, bytes);
  });
}

GlobalMemory::GlobalMemory(std::vector<View> views, bool checks) : views_(std::move(views)) {
  std::sort(views_.begin(), views_.end(),
            [](const View& a, const View& b) { return a.begin < b.begin; });
  for (const View& view : views_) {
    if (view.begin == view.end) continue;
    if (arenas_.empty() || view.begin >= arenas_.back().end) arenas_.push_back({view.begin});
    arenas_.back().end = std::max(arenas_.back().end, view.end);
    arenas_.back().views.push_back(&view);
  }
  for (Arena& arena : arenas_) {
    if (!checks || std::all_of(arena.views.begin(), arena.views.end(),
                               [](const View* view) { return view->tensor.read_only; }))
      continue;
    const uint64_t base = arena.begin / Shadow::cell_bytes * Shadow::cell_bytes;
    arena.shadow =
        std::make_unique<Shadow>(reinterpret_cast<uint8_t*>(base), arena.end - base,
                                 arena.views.size() == 1 ? arena.views[0]->defined : nullptr, true);
  }
}

const Arena* GlobalMemory::find(uint64_t address, uint64_t bytes) const {
  const auto found = std::partition_point(arenas_.begin(), arenas_.end(),
                                          [&](const Arena& arena) { return arena.end <= address; });
  if (found == arenas_.end() || address < found->begin || bytes > found->end - address)
    return nullptr;
  return &*found;
}

bool GlobalMemory::is_settled(uint64_t address) const {
  return std::ranges::all_of(
      views_, [&](const View& view) { return view.is_settled || !view.holds(address, 1); });
}

std::string GlobalMemory::describe(uint64_t address) const {
  const View* nearest = nullptr;
  uint64_t least = uint64_t{1} << 32;
  for (const View& view : views_) {
    const uint64_t distance = view.holds(address, 1) ? 0
                              : address < view.begin ? view.begin - address + 1
                              : address >= view.end  ? address - view.end + 1
                                                     : 1;
    if (distance >= least) continue;
    least = distance;
    nearest = &view;
  }
  return nearest == nullptr ? cat("address ", hex(address), ", which is near no tensor")
                            : nearest->describe(address);
}

}  // namespace kiln::sim
