#include "runtime/c_api.h"
#include "runtime/sim/simulator.h"

kiln_device* kiln_simulator() {
  try {
    return reinterpret_cast<kiln_device*>(&kiln::simulator());
  } catch (...) {
    return nullptr;
  }
}
