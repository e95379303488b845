// Kernels that the library embeds as PTX, and the host memory that they write their results to.
//
// A kernel is a folder of native/ with a kernel.cu, which `make kernel` compiles to kernel_ptx.inc.
// Its work is in a header that a CPU can run too, as tests/native/fake_kernels.h does.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/gpu.h"

namespace tensorlift {

struct Grid {
    unsigned columns, rows;  // Of blocks.
    unsigned threads;        // In a block.
};

// Every call needs its GPU to be current.
struct Kernel {
    // Has the driver compile it for this GPU, once in a process. Throws where the driver cannot.
    cuda::Function load(const Gpu& gpu) const;

    // Queues it with its one argument, which the driver copies before this returns.
    template <class Argument>
    void launch(const Gpu& gpu, Grid grid, cuda::Stream stream, Argument& argument) const {
        static_assert(sizeof(Argument) <= 4096, "the driver takes no more");
        void* arguments[] = {&argument};
        TENSORLIFT_CUDA(cuLaunchKernel, load(gpu), grid.columns, grid.rows, 1, grid.threads, 1, 1,
                        0, stream, arguments, nullptr);
    }

    const char* name;
    const char* ptx;
};

// Host memory that a kernel writes to, so that its results need no copy back. Kernels store to it
// plainly: atomics across the link are slow. Keep it until they have ended.
class MappedWords {
public:
    // The words start at 0. The GPU must be current.
    MappedWords(const Gpu& gpu, std::size_t count);
    ~MappedWords();
    MappedWords(const MappedWords&) = delete;

    std::uint32_t operator[](std::size_t index) const { return place_.on_host[index]; }
    std::uint32_t* on_host() const { return place_.on_host; }
    std::uint32_t* on_gpu() const { return place_.on_gpu; }

private:
    struct Place {
        std::uint32_t* on_host;
        std::uint32_t* on_gpu;
    };
    struct Pool;

    Pool& pool_;
    Place place_;
};

}  // namespace tensorlift
