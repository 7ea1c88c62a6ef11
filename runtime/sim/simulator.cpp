#include "kiln/runtime/sim/simulator.h"

#include "kiln/runtime/error.h"

namespace kiln {

std::unique_ptr<Device> make_simulator(const SimulatorOptions&) {
  throw Error("this build's simulator cannot run PTX", Error::Kind::failure);
}

Device& simulator() {
  static const std::unique_ptr<Device> device = make_simulator();
  return *device;
}

}  // namespace kiln
