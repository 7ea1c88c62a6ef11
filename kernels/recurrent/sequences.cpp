#include "kernels/recurrent/sequences.h"

namespace kiln::kernels {

// A packed sequence's slots begin at start / chunk + index. That leaves room for its last, partial
// chunk, and needs no running sum.
Sequences::Sequences(const Tensor& x, const std::optional<Tensor>& starts, int64_t chunk)
    : starts_(starts), batch_(x.dim(0)), length_(x.dim(1)), chunk_(chunk) {
  if (!starts) return;
  require(starts->rank() == 1 && is_integer(starts->dtype()),
          "starts must be a vector of integers");
  require(batch_ == 1, "packed sequences must be a batch of one");
  require(starts->dim(0) > (length_ > 0),
          "starts must have each sequence's start, and then the end");
  owners_ = workspace({slots()}, index_type());
  launch({.grid = count(), .warps = 1}, [&] {
    const Value s = block(), first = cast(load((*starts)[s]), i64),
                end = cast(load((*starts)[s + 1]), i64);
    check(first >= 0 && first <= end && end <= length_ && (s > 0 || first == 0) &&
              (s + 1 < count() || end == length_),
          "sequence {} runs from {} to {}, but starts must rise from 0 to {}",
          {s, first, end, length_});
    const Value slot = start_of(s) / chunk + s, number = start_of(s + 1) / chunk + s + 1 - slot;
    for (Value i : range(cdiv(number, 32)))
      store(owners_.slice(0, slot, number).tile({32}, {i}), s);
  });
}

Sequences::Sequence Sequences::operator[](const Value& index) const {
  if (!starts_) return {false, index, 0, length_, cdiv(length_, chunk_), index * slots_each()};
  const Value start = start_of(index), length = start_of(index + 1) - start;
  return {true, index, start, length, cdiv(length, chunk_), start / chunk_ + index};
}

Sequences::Chunk Sequences::in_slot(const Value& slot) const {
  const Sequence sequence = (*this)[starts_ ? load(owners_[slot]) : slot / slots_each()];
  return {sequence, slot - sequence.first_slot};
}

void with_state(const Tensor& states, const std::optional<Tensor>& indices, const Value& sequence,
                const std::function<void(const Tensor&)>& body, const std::function<void()>& skip) {
  if (!indices) return body(states[sequence]);
  const Value index = cast(load((*indices)[sequence]), i64);
  check(index >= -1 && index < states.dim(0), "indices[{}] is {}, but there are {} states",
        {sequence, index, states.dim(0)});
  for (auto _ : when(index >= 0)) body(states[cast(index, index_type())]);
  for (auto _ : otherwise()) skip();
}

void check_states(const Tensor& states, const std::optional<Tensor>& indices, const Value& batch,
                  Values shape, std::string_view message) {
  require_float(states);
  require(states.rank() > 0, message);
  shape.insert(shape.begin(), indices ? states.dim(0) : batch);
  require_shape(states, shape, message);
  if (!indices) return;
  require(is_signed(indices->dtype()) && is_integer(indices->dtype()),
          "indices must hold signed integers");
  require_shape(*indices, {batch}, "indices needs an element for each sequence");
}

}  // namespace kiln::kernels
