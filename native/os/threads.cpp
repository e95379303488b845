// What the pump needs of the system for its worker threads.
#include "os/threads.h"

#include <pthread.h>
#include <sched.h>
#include <sys/prctl.h>

namespace tensorlift {

SignalsBlocked::SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous_);
}

SignalsBlocked::~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

void become_worker(const std::vector<int>& cpus) {
    pthread_setname_np(pthread_self(), "tensorlift");
    // In nanoseconds. The default would triple each nap between polls.
    prctl(PR_SET_TIMERSLACK, 1000);
    cpu_set_t allowed;
    CPU_ZERO(&allowed);
    for (int cpu : cpus) CPU_SET(cpu, &allowed);
    if (!cpus.empty()) sched_setaffinity(0, sizeof allowed, &allowed);
}

void after_fork_in_child(void (*action)()) { pthread_atfork(nullptr, nullptr, action); }

}  // namespace tensorlift
