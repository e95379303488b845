// The checksum kernel. `make kernel` compiles it to kernel_ptx.inc, which the library embeds.
#include "checksum/kernel.h"

using namespace tensorlift::checksum;

// Each block sums one tile.
extern "C" __global__ void tensorlift_checksum(const Launch launch) {
    __shared__ Table table;
    __shared__ unsigned sum;
    if (threadIdx.x == 0) sum = 0;
    fill_table(table, threadIdx.x);
    __syncthreads();
    atomicXor(&sum, share_of_thread(launch, table, blockIdx.x, threadIdx.x));
    __syncthreads();
    if (threadIdx.x == 0) launch.sums[blockIdx.x] = sum;
}
