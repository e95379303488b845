// What the pump needs of the system for its worker threads.
#pragma once

#include <signal.h>

#include <vector>

namespace tensorlift {

// Threads that start meanwhile inherit this, so signals go to threads that can act on them.
class SignalsBlocked {
public:
    SignalsBlocked();
    ~SignalsBlocked();
    SignalsBlocked(const SignalsBlocked&) = delete;

private:
    sigset_t previous_;
};

// Names the calling thread, makes its short naps precise, and lets it run on these CPUs if any.
void become_worker(const std::vector<int>& cpus);

void after_fork_in_child(void (*action)());

}  // namespace tensorlift
