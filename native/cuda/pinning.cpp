// Pinning a caller's host memory, so that GPUs can copy from it by themselves.
#include "cuda/pinning.h"

namespace tensorlift {

void pin_host_memory(void* memory, std::size_t bytes, const Gpu& gpu) {
    Gpu::Scope scope(gpu);
    TENSORLIFT_CUDA(cuMemHostRegister_v2, memory, bytes, cuda::host_register_portable);
}

void unpin_host_memory(void* memory, const Gpu& gpu) {
    Gpu::Scope scope(gpu);
    TENSORLIFT_CUDA(cuMemHostUnregister, memory);
}

}  // namespace tensorlift
