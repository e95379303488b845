// The GPU kernel. `make kernel` compiles it to kernel_ptx.inc, which the library embeds.
#include "delta/kernel.h"

using namespace tensorlift;
using namespace tensorlift::delta;

constexpr u32 warp_threads = 32;

__device__ u64 sum_of_warp(u64 share) {
    for (u32 distance = warp_threads / 2; distance; distance /= 2) {
        share += __shfl_xor_sync(~0u, share, distance);
    }
    return share;
}

extern "C" __global__ __launch_bounds__(task_threads,
                                        3) void tensorlift_delta(const Launch launch) {
    __shared__ AnyTask task;
    __shared__ Sums of_warps[task_threads / warp_threads];

    // The tasks are in host memory, so each crosses the link just once.
    const u8* source = launch.tasks + u64(blockIdx.x) * launch.task_bytes;
    if (u32 at = threadIdx.x * sizeof(u64); at < launch.task_bytes) {
        store(reinterpret_cast<u8*>(&task) + at, load<u64>(source + at));
    }
    __syncthreads();

    Sums own = run_thread<task_threads>(launch.kind, &task, threadIdx.x);

    Sums sums{sum_of_warp(own.before), sum_of_warp(own.after), sum_of_warp(own.count)};
    if (threadIdx.x % warp_threads == 0) of_warps[threadIdx.x / warp_threads] = sums;
    __syncthreads();
    if (threadIdx.x == 0) {
        for (u32 warp = 1; warp < task_threads / warp_threads; ++warp) sums.add(of_warps[warp]);
        launch.sums[blockIdx.x] = sums;
    }
}
