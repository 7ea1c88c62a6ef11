#pragma once

#include <kiln/runtime/device.h>

#include <functional>

namespace llama {

/// What repeats `work` on the device's default stream: on a GPU, the replay of a CUDA graph.
std::function<void()> capture(kiln::Device& device, const std::function<void(kiln::Stream)>& work);

}  // namespace llama
