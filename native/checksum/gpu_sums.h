// The CRC32C of ranges of a GPU's memory, from a kernel that runs in the background.
#pragma once

#include <cstdint>
#include <vector>

#include "cuda/kernel.h"

namespace tensorlift {

// Every call but the destructor needs the GPU to be current. If one throws, no kernel still runs.
class GpuSums {
public:
    struct Range {
        std::uint64_t address, bytes;  // Of any alignment, and not empty.
    };

    // False where the driver cannot compile the kernel, or has no memory for its results.
    static bool work_on(Gpu& gpu);

    // Starts at once, so the bytes must be in place. Keep this, and them, until it has ended.
    GpuSums(Gpu& gpu, std::vector<Range> ranges);

    bool ended() const;
    // One for each range, once it has ended.
    std::vector<std::uint32_t> checksums() const;

private:
    void launch(const Gpu& gpu);

    std::vector<Range> ranges_;
    cuda::Stream stream_;
    MappedWords tile_sums_;
    Event done_;
};

}  // namespace tensorlift
