// The process's worker threads, and the jobs that they take turns on.
#pragma once

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <new>
#include <optional>
#include <thread>
#include <vector>

#include "checksum/gpu_sums.h"
#include "core/batch.h"
#include "core/direct.h"
#include "core/pace.h"
#include "core/ring.h"
#include "core/transfer.h"
#include "failure.h"

namespace tensorlift {

struct Settings {
    std::size_t threads;
    std::size_t chunk_bytes;
    std::size_t slots;  // How far this job may grow the ring.
    bool checksums = false;
    std::shared_ptr<DirectRoute> direct{};  // Null keeps the job to the ring.
    std::vector<int> cpus{};  // For the workers that it starts. Empty means the caller's.
};

// A chunk on its way to a GPU, from a slot of the ring or from a window of the page cache.
struct Flight {
    PinnedBuffer& buffer() const { return slot ? static_cast<PinnedBuffer&>(*slot) : *window; }

    Chunk chunk;
    std::unique_ptr<Slot> slot;
    std::unique_ptr<Window> window{};
};

// Pieces that have reached a GPU, and the kernel that sums them there.
struct Summing {
    Chunk landed;
    std::unique_ptr<GpuSums> sums;
};

// What the pump knows of one job. All of it is under the pump's lock.
struct Work {
    explicit Work(Settings chosen) : settings(std::move(chosen)) {}

    bool drained() const { return workers == 0 && flights.empty() && summing.empty(); }
    bool goes_direct() const;

    Settings settings;
    Pace pace;
    std::deque<std::unique_ptr<Batch>> unfinished;
    std::deque<Batch*> uncut;
    std::deque<Flight> unsent;   // Read while the driver was busy.
    std::deque<Flight> flights;  // Copies that the GPU has been given, oldest first.
    std::deque<Chunk> unsummed;  // On the GPU, and due for its kernel.
    std::deque<Summing> summing;
    std::size_t workers = 0;     // Inside any step of this job.
    std::size_t awaiting = 0;    // Those of them that wait for the GPU.
    std::size_t readers = 0;     // Those of them that read or write the file.
    std::size_t finished_batches = 0;
    std::uint64_t admitted_bytes = 0;
    std::uint64_t admitted_cost = 0;
    std::uint64_t cut_bytes = 0;
    std::uint64_t finished_bytes = 0;
    Gpu* preparing = nullptr;  // Grows the ring for this GPU, with no table of its own.
    bool watching_gate = false;
    bool stopped = false;
    std::optional<Failure> failure;
    std::condition_variable changed;
};

class Pump {
public:
    // A forked child gets a new one: it has neither the parent's threads nor its ring.
    static Pump& instance();

    void enter(Work& work);
    void admit(Work& work, std::unique_ptr<Batch> batch);
    void prepare(Work& work, Gpu& gpu);
    // Whether the first `batches` are complete. Throws the job's failure once nothing of it runs.
    bool wait(Work& work, std::size_t batches, std::chrono::microseconds timeout);
    std::uint64_t finished_bytes(const Work& work);
    // Abandons what has not started, and returns when nothing of the job runs.
    void leave(Work& work);

    // Unpins a route's windows. A job that is still using it goes on through the ring.
    void end_route(DirectRoute& route);
    std::uint64_t copied_bytes(const DirectRoute& route);

    // Frees the threads and the ring: now, or when the last running job leaves.
    void release();
    // Stops every job. From then on only the calling thread, which runs the exit handlers, may
    // start one. The ring is left to the operating system.
    void stop_for_exit();

private:
    using Lock = std::unique_lock<std::mutex>;
    enum class Step {
        none,
        move_on_host,
        use_slot,
        send_unsent,
        send_window,
        unpin_windows,
        grow_ring,
        await_gpu,
        start_sums,
        watch_sums,
        watch_gate
    };

    void stop(Work& work, std::optional<Failure> failure = std::nullopt);
    void start_workers(std::size_t count, const std::vector<int>& cpus);
    void stop_workers(Lock& lock);
    void release_if_due(Lock& lock);

    void run_worker(std::uint64_t generation, const std::vector<int>& cpus);

    // In steps.cpp.
    Step next_step(const Work& work) const;
    Work* next_work() const;
    void take_step(Work& work, Lock& lock, Scratch& scratch);
    void grow_ring(Work& work, Lock& lock);
    void watch_gate(Work& work, Lock& lock);
    void move(Work& work, std::unique_ptr<Slot> slot, Lock& lock, Scratch& scratch);
    void await(Work& work, Flight flight, Lock& lock);
    bool send(Work& work, Flight flight, Lock& lock);
    void land(Work& work, Flight flight, bool complete);
    void put_away(Work& work, Flight flight);
    std::uint64_t chunk_limit(const Work& work) const;
    Chunk cut(Work& work, std::uint64_t limit);
    void finish(Work& work, const Chunk& chunk);
    template <class Action>
    bool unlocked(Work& work, std::size_t batch, std::uint64_t offset, Lock& lock, Action action);

    // In direct.cpp.
    Step next_direct_step(const Work& work) const;
    void send_window(Work& work, Lock& lock);
    std::unique_ptr<Window> pin_window(Work& work, const Chunk& chunk, Lock& lock);
    void leave_to_ring(Work& work, Chunk& chunk, std::uint64_t least_bytes);
    void unpin_windows(Work& work, Lock& lock);
    void collect_landed(Work& work, Lock& lock);

    // In sums.cpp.
    void start_sums(Work& work, Lock& lock);
    void collect_sums(Work& work, Lock& lock, bool idle);

    std::mutex mutex_;
    std::condition_variable work_ready_;
    std::list<Work*> jobs_;
    std::vector<std::thread> workers_;
    std::uint64_t generation_ = 0;  // Workers of an earlier one exit.
    Ring ring_;
    std::uint64_t queued_bytes_ = 0;  // Of all flights.
    bool pinning_ = false;  // One worker at a time: the driver would make a second one wait.
    // Pinning holds the driver's lock. Workers then read on, and leave their calls for later.
    bool driver_is_busy_ = false;
    bool release_due_ = false;
    std::optional<std::thread::id> exiting_thread_;
};

template <class Item>
Item pop_front(std::deque<Item>& items) {
    Item item = std::move(items.front());
    items.pop_front();
    return item;
}

// Runs the slow part of a step. A failure stops the job; returns whether there was none.
template <class Action>
bool Pump::unlocked(Work& work, std::size_t batch, std::uint64_t offset, Lock& lock,
                    Action action) {
    bool more_to_do = next_work() != nullptr;
    lock.unlock();
    if (more_to_do) work_ready_.notify_one();

    std::optional<Failure> failure;
    try {
        action();
    } catch (Failure& thrown) {
        failure = std::move(thrown);
    } catch (const std::bad_alloc&) {
        failure = system_failure("malloc", ENOMEM);
    }
    lock.lock();
    if (!failure) return true;
    failure->batch = batch;
    failure->offset = std::max(failure->offset, offset);
    stop(work, std::move(*failure));
    return false;
}

}  // namespace tensorlift
