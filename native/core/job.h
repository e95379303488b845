// A caller's handle on the pump. One thread at a time may use it.
#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "core/pump.h"

namespace tensorlift {

class Job {
public:
    explicit Job(Settings settings);
    ~Job() { close(); }
    Job(const Job&) = delete;

    // Queues a table without blocking. `ordinal` is -1 for host memory. On a GPU the copies start
    // after the work now queued on `stream`, which may still use the memory's previous content.
    void add(std::shared_ptr<File> file, const std::vector<Copy>& table, Access access, int ordinal,
             cuda::Stream stream, Patterns patterns = {});

    // Pins the ring in the background, for another job that is still being planned.
    void prepare(int ordinal);
    // Starts the tables for host memory, which otherwise start with the first wait.
    void start();

    // Whether the first `batches` tables are complete. After it throws, close the job.
    bool wait(std::size_t batches, std::chrono::microseconds timeout);

    std::uint64_t finished_bytes();

    // The CRC32C of each row of a complete table, for a job with that setting. Rows that land on
    // a GPU are summed there, unless its driver refuses the kernel.
    std::vector<std::uint32_t> checksums(std::size_t batch);

    // When this returns, nothing touches the job's memory or files any more.
    void close();

private:
    struct State {
        explicit State(Settings settings) : work(settings) {}
        Work work;
        std::deque<std::unique_ptr<Batch>> held;  // For the host, and not started yet.
        std::deque<std::vector<std::uint32_t>> checksums;
        std::map<const Gpu*, bool> kernel_works;
        std::size_t batches = 0;
    };

    State& state();
    bool can_sum_on(Gpu& gpu);

    Pump& pump_;
    std::unique_ptr<State> state_;
};

}  // namespace tensorlift
