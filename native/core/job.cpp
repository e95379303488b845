// A caller's handle on the pump. One thread at a time may use it.
#include "core/job.h"

#include <utility>

namespace tensorlift {

Job::Job(Settings settings) : pump_(Pump::instance()) {
    if (settings.threads == 0 || settings.chunk_bytes == 0) throw misuse("a setting is zero");
    settings.chunk_bytes = round_up(settings.chunk_bytes, least_chunk_bytes);
    auto state = std::make_unique<State>(settings);
    pump_.enter(state->work);
    state_ = std::move(state);
}

Job::State& Job::state() {
    if (&pump_ != &Pump::instance()) throw misuse("the work belongs to the parent of this process");
    if (!state_) throw misuse("the job was closed");
    return *state_;
}

void Job::add(std::shared_ptr<File> file, const std::vector<Copy>& table, Access access,
              int ordinal, cuda::Stream stream, Patterns patterns) {
    std::size_t number = state().batches;
    try {
        Gpu* gpu = ordinal < 0 ? nullptr : &Gpu::get(ordinal);
        std::unique_ptr<Event> gate;
        if (gpu) {
            Gpu::Scope scope(*gpu);
            gate = Event::behind(stream);
        }
        auto batch =
            std::make_unique<Batch>(std::move(file), table, std::move(patterns), access, gpu);
        batch->number = number;
        batch->gate = std::move(gate);
        if (state_->work.settings.checksums) {
            bool on_gpu = gpu && !batch->writes() && can_sum_on(*gpu);
            batch->sum_into(state_->checksums.emplace_back(table.size()).data(), on_gpu);
        }
        ++state_->batches;
        state_->held.push_back(std::move(batch));
        // Host batches start with the wait. Page faults and the caller's next allocations would
        // otherwise queue on the lock of the address space.
        if (gpu) start();
    } catch (Failure& failure) {
        failure.batch = number;
        throw;
    }
}

bool Job::can_sum_on(Gpu& gpu) {
    auto [known, is_new] = state_->kernel_works.try_emplace(&gpu);
    if (is_new) {
        Gpu::Scope scope(gpu);
        known->second = GpuSums::work_on(gpu);
    }
    return known->second;
}

void Job::prepare(int ordinal) {
    if (state().work.settings.slots == 0) throw misuse("a GPU job needs slots");
    pump_.prepare(state_->work, Gpu::get(ordinal));
}

void Job::start() {
    while (!state().held.empty()) {
        std::unique_ptr<Batch> batch = std::move(state_->held.front());
        state_->held.pop_front();
        pump_.admit(state_->work, std::move(batch));
    }
}

bool Job::wait(std::size_t batches, std::chrono::microseconds timeout) {
    if (batches > state().batches) throw misuse("the job has fewer batches");
    start();
    return pump_.wait(state_->work, batches, timeout);
}

std::uint64_t Job::finished_bytes() { return pump_.finished_bytes(state().work); }

std::vector<std::uint32_t> Job::checksums(std::size_t batch) {
    if (!wait(batch + 1, {})) throw misuse("the table is still running");
    return state_->checksums.at(batch);
}

void Job::close() {
    if (!state_) return;
    if (&pump_ != &Pump::instance()) {
        // In a forked child the state refers to threads, slots and events that are not there.
        static_cast<void>(state_.release());
        return;
    }
    pump_.leave(state_->work);
    state_.reset();
}

}  // namespace tensorlift
