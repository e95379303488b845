// Pinning a caller's host memory, so that GPUs can copy from it by themselves.
#pragma once

#include <cstddef>

#include "cuda/gpu.h"

namespace tensorlift {

void pin_host_memory(void* memory, std::size_t bytes, const Gpu& gpu);
void unpin_host_memory(void* memory, const Gpu& gpu);

}  // namespace tensorlift
