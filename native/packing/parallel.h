// Sharing frames among the calling thread and a few that last for one call.
#pragma once

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>

#include "os/threads.h"
#include "packing/codec.h"

namespace tensorlift::packing {

// `values` is the size of all the work. `action` takes a frame's number, and must not throw.
template <class Action>
void for_each_frame(std::size_t frames, u64 values, const Threads& threads, Action action) {
    // Starting a thread takes about as long as decoding one frame.
    std::size_t useful = std::min<u64>(threads.count, values / (3 * frame_values));
    std::atomic<std::size_t> next{0};
    auto work = [&] {
        for (std::size_t number; (number = next++) < frames;) action(number);
    };
    std::vector<std::thread> helpers;
    helpers.reserve(useful);
    try {
        SignalsBlocked blocked;
        while (helpers.size() + 1 < useful) {
            helpers.emplace_back([&] {
                become_worker(threads.cpus);
                work();
            });
        }
    } catch (const std::system_error&) {
        // The threads that did start do it all.
    }
    work();
    for (std::thread& helper : helpers) helper.join();
}

}  // namespace tensorlift::packing
