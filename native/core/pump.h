// The process's worker threads, and the jobs that they take turns on.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "core/batch.h"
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
};

// What the pump knows of one job. All of it is under the pump's lock.
struct Work {
    struct Flight {
        Chunk chunk;
        std::unique_ptr<Slot> slot;
    };

    explicit Work(Settings chosen) : settings(chosen) {}

    bool drained() const { return workers == 0 && flights.empty(); }

    Settings settings;
    Pace pace;
    std::deque<std::unique_ptr<Batch>> unfinished;
    std::deque<Batch*> uncut;
    std::deque<Flight> flights;  // Copies that the GPU has been given, oldest first.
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

    // Frees the threads and the ring: now, or when the last running job leaves.
    void release();
    // Stops every job. From then on only the calling thread, which runs the exit handlers, may
    // start one. The ring is left to the operating system.
    void stop_for_exit();

private:
    using Lock = std::unique_lock<std::mutex>;
    enum class Step { none, move_on_host, use_slot, grow_ring, await_gpu, watch_gate };

    void stop(Work& work, std::optional<Failure> failure = std::nullopt);
    void start_workers(std::size_t count);
    void stop_workers(Lock& lock);
    void release_if_due(Lock& lock);

    void run_worker(std::uint64_t generation);
    Step next_step(const Work& work) const;
    Work* next_work() const;
    void take_step(Work& work, Lock& lock, Scratch& scratch);
    void grow_ring(Work& work, Lock& lock);
    void watch_gate(Work& work, Lock& lock);
    void move(Work& work, std::unique_ptr<Slot> slot, Lock& lock, Scratch& scratch);
    void await(Work& work, Work::Flight flight, Lock& lock);
    bool send(Work& work, Work::Flight flight, Lock& lock);
    Chunk cut(Work& work);
    void finish(Work& work, const Chunk& chunk);
    template <class Action>
    bool unlocked(Work& work, std::size_t batch, std::uint64_t offset, Lock& lock, Action action);

    std::mutex mutex_;
    std::condition_variable work_ready_;
    std::list<Work*> jobs_;
    std::vector<std::thread> workers_;
    std::uint64_t generation_ = 0;  // Workers of an earlier one exit.
    Ring ring_;
    bool release_due_ = false;
    std::optional<std::thread::id> exiting_thread_;
};

}  // namespace tensorlift
