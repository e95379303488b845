// The GPU kernel. `make kernel` compiles it to kernel_ptx.inc, which the library embeds.
#include "packing/kernel.h"

using namespace tensorlift::packing;

// Each row of the grid takes one frame, and each thread 32 of its values.
extern "C" __global__ void tensorlift_unpack(const Launch launch) {
    const Frame frame = launch.frames[blockIdx.y];
    if (!run_thread(frame, blockIdx.x * blockDim.x + threadIdx.x) && launch.damaged) {
        *launch.damaged = launch.first_number + blockIdx.y + 1;
    }
}
