// What one thread of the GPU kernel does. Threads share nothing, so a CPU can run them in a loop.
#pragma once

#include "packing/frame.h"

namespace tensorlift::packing {

constexpr u32 threads_per_frame = frame_values / group_values;
constexpr u32 frames_per_launch = 96;

// The kernel's one argument, of which there may be 4 KiB.
struct Launch {
    u32* damaged;  // Gets 1 more than the number of a damaged frame. May be null.
    u32 first_number;
    Frame frames[frames_per_launch];
};
static_assert(sizeof(Frame) == 40 && sizeof(Launch) == 3856, "the host and the GPU must agree");

// False where the thread's block is damaged.
TENSORLIFT_SHARED bool run_thread(const Frame& frame, u32 thread) {
    u32 value = thread * group_values, group = thread % block_groups;
    if (value >= frame.last || value + group_values <= frame.first) return true;
    Block block;
    if (!open_block(frame, thread / block_groups, group, block)) return false;
    const u8* escapes = block.escapes + block.escapes_before_group;
    if (frame.width == 2) {
        decode_group<2>(frame, block, group, value, escapes);
    } else {
        decode_group<4>(frame, block, group, value, escapes);
    }
    return true;
}

}  // namespace tensorlift::packing
