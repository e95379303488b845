// Sharing work among the calling thread and a few that last for one call.
#pragma once

#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

#include "os/threads.h"

namespace tensorlift {

// `action` takes each number below `count`, and must not throw.
template <class Action>
void side_by_side(std::size_t count, std::size_t threads, const std::vector<int>& cpus,
                  Action action) {
    std::atomic<std::size_t> next{0};
    auto work = [&] {
        for (std::size_t number; (number = next++) < count;) action(number);
    };
    std::vector<std::thread> helpers;
    helpers.reserve(threads);
    try {
        SignalsBlocked blocked;
        while (helpers.size() + 1 < threads) {
            helpers.emplace_back([&] {
                become_worker(cpus);
                work();
            });
        }
    } catch (const std::system_error&) {
        // The threads that did start do it all.
    }
    work();
    for (std::thread& helper : helpers) helper.join();
}

}  // namespace tensorlift
