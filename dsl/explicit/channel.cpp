#include "dsl/channel.h"

#include "dsl/core/host.h"
#include "dsl/trace/operands.h"

namespace kiln {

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
  for (int i = 0; i < length_; ++i) message.push_back(load(slot[0][i], {}, where));
  slot.release(where);
  return message;
}

}  // namespace kiln
