#include "kiln/dsl/channel.h"

#include "kiln/dsl/host.h"
#include "kiln/dsl/trace/operands.h"

namespace kiln {

namespace {

/// After a shuffle from one lane, ptxas can keep a value in a uniform register.
Value known_uniform(const Value& x) {
  if (x.dtype() != i32) return x;
  detail::Trace& trace = detail::tracing();
  auto op = trace.emit<ir::PtxOp>(trace.type_of(i32), "shfl.sync.idx.b32 $0, $1, 0, 31, -1;",
                                  trace.get(x), true);
  return trace.wrap(op.getResult(0), i32);
}

}  // namespace

Channel::Channel(int length, int depth, Location where)
    : length_(length),
      slots_(pipeline(depth, {shared({length}, index_type(), "channel", where)}, {}, where)) {}

void Channel::send(const Values& message, Location where) const {
  if (std::ssize(message) != length_)
    detail::refuse_at(where, "this channel carries {} values, not {}", length_, message.size());
  const Stage slot = slots_.produce(where);
  for (int i = 0; i < length_; ++i)
    store(slot[0][i], {cast({message[i], where}, index_type()), where});
  slot.commit(where);
}

Values Channel::receive(Location where) const {
  const Stage slot = slots_.consume(where);
  Values message;
  for (int i = 0; i < length_; ++i) message.push_back(known_uniform(load(slot[0][i], {}, where)));
  slot.release(where);
  return message;
}

}  // namespace kiln
