// Sharing frames among the calling thread and a few that last for one call.
#pragma once

#include <algorithm>

#include "os/parallel.h"
#include "packing/codec.h"

namespace tensorlift::packing {

// `values` is the size of all the work. `action` takes a frame's number, and must not throw.
template <class Action>
void for_each_frame(std::size_t frames, u64 values, const Threads& threads, Action action) {
    // Starting a thread takes about as long as decoding one frame.
    std::size_t useful = std::min<u64>(threads.count, values / (3 * frame_values));
    side_by_side(frames, useful, threads.cpus, action);
}

}  // namespace tensorlift::packing
