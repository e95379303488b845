// Launching the kernel that unpacks.
#include <algorithm>

#include "cuda/kernel.h"
#include "failure.h"
#include "packing/codec.h"
#include "packing/kernel.h"

namespace tensorlift::packing {
namespace {

constexpr u32 threads_per_block = 256;
static_assert(threads_per_frame % threads_per_block == 0);

constexpr Kernel kernel{
    "tensorlift_unpack",
#include "packing/kernel_ptx.inc"
};

void queue(const std::vector<Frame>& frames, u32* damaged, const Gpu& gpu, cuda::Stream stream) {
    for (std::size_t first = 0; first < frames.size(); first += frames_per_launch) {
        auto count = static_cast<u32>(std::min<u64>(frames_per_launch, frames.size() - first));
        Launch launch{damaged, static_cast<u32>(first), {}};
        std::copy_n(&frames[first], count, launch.frames);
        Grid grid{threads_per_frame / threads_per_block, count, threads_per_block};
        kernel.launch(gpu, grid, stream, launch);
    }
}

}  // namespace

void load_kernel(int ordinal) {
    Gpu& gpu = Gpu::get(ordinal);
    Gpu::Scope scope(gpu);
    MappedWords proof_of_room(gpu, 1);
    kernel.load(gpu);
}

Damage unpack_on_gpu(const std::vector<Frame>& frames, int ordinal, cuda::Stream stream,
                     bool wait) {
    // One misaligned access would end all of the process's work on the GPU.
    for (const Frame& frame : frames) {
        if (reinterpret_cast<u64>(frame.source) % alignment ||
            reinterpret_cast<u64>(frame.target) % frame.width) {
            throw misuse("the memory is not aligned for unpacking");
        }
    }
    Gpu& gpu = Gpu::get(ordinal);
    Gpu::Scope scope(gpu);
    if (!wait) {
        queue(frames, nullptr, gpu, stream);
        return std::nullopt;
    }
    MappedWords damaged(gpu, 1);
    draining_on_failure(stream, [&] { queue(frames, damaged.on_gpu(), gpu, stream); });
    TENSORLIFT_CUDA(cuStreamSynchronize, stream);
    return damaged[0] ? Damage(damaged[0] - 1) : std::nullopt;
}

}  // namespace tensorlift::packing
