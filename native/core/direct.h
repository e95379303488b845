// The direct route: the GPU copies from the page cache itself, beside the ring and with no CPU
// copy.
//
// Pinning a byte takes a fraction of the CPU time that reading it does. But only one thread can pin
// at a time, and unpinning cannot overlap with any copy. So the route carries only what the ring
// cannot: a worker pins the next window whenever the link is about to run out of work, and all
// windows are unpinned together, at the end or at the cap.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/window.h"

namespace tensorlift {

using Windows = std::vector<std::unique_ptr<Window>>;

using Seconds = std::chrono::duration<double>;

// Compares the two routes on this machine, from the times that their steps have taken so far.
class Rates {
public:
    void note_read(std::uint64_t bytes, Seconds time);
    void note_pin(std::uint64_t bytes, Seconds time);

    // With its unpinning, the direct route brings a load to about the rate at which it pins.
    bool pinning_beats(std::size_t readers) const;

private:
    double read_bytes_ = 0, read_seconds_ = 0;
    double best_pin_rate_ = 0;  // The best, since a pin often waits for the driver's lock first.
    std::size_t reads_ = 0, pins_ = 0;
};

// One call's use of the route, which several jobs may share. All of it is under the pump's lock.
struct DirectRoute {
    DirectRoute(std::uint64_t cap, bool forced, bool yields = false)
        : cap_bytes(cap), always(forced), yielding(yields) {}

    std::uint64_t window_bytes(std::size_t threads) const;

    const std::uint64_t cap_bytes;  // For all windows of the process.
    const bool always;              // Also where the ring is as fast.
    // Pins only while a caller waits. One that queues copies of its own would otherwise wait for
    // the driver's lock at each, and hand over too little work for the readers to get any.
    const bool yielding;
    std::size_t waiting_callers = 0;
    bool open = true;               // Until its call ends, or a window is refused.
    bool ended = false;
    Windows spent;  // Their copies are complete.
    std::uint64_t copied_bytes = 0;
    Rates rates;
};

}  // namespace tensorlift
