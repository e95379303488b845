// Packing and unpacking runs of BF16 or F32 values. Addresses and sizes are the caller's promise.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "cuda/driver.h"
#include "packing/frame.h"

namespace tensorlift::packing {

struct Threads {
    std::size_t count;
    std::vector<int> cpus;  // Where they may run, if not where the calling thread may.
};

// The bytes that each frame of these values will take.
std::vector<u32> measure(const u8* source, u64 values, u32 width, const Threads& threads);

// Writes frames of those sizes end to end. False where the values are no longer what was measured.
bool pack(const u8* source, u64 values, u32 width, const std::vector<u32>& sizes, u8* target,
          const Threads& threads);

// Frames that lie end to end, of which the values from `first` to `last` are wanted.
struct Run {
    const u8* source;
    u64 source_bytes;
    std::vector<u32> sizes;
    u64 values;
    u32 width;
    u64 first, last;
    u8* target;
    u64 target_bytes;
};

// Appends those frames that are needed. Throws unless they fit both the source and the target.
void add_frames(const Run& run, std::vector<Frame>& frames);

// These return the number of a damaged frame, if there is one.
using Damage = std::optional<std::size_t>;

Damage unpack_on_host(const std::vector<Frame>& frames, const Threads& threads, bool vectors);

// Without `wait` it only queues the kernel, and so reports no damage.
Damage unpack_on_gpu(const std::vector<Frame>& frames, int ordinal, cuda::Stream stream, bool wait);

// Throws where the driver cannot compile the kernel for this GPU.
void load_kernel(int ordinal);

}  // namespace tensorlift::packing
