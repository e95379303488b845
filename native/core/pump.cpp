// The process's worker threads, and the jobs that they take turns on.
#include "core/pump.h"

#include <algorithm>
#include <atomic>
#include <system_error>
#include <utility>

#include "os/threads.h"

namespace tensorlift {
namespace {

std::atomic<Pump*> current_pump{nullptr};

// The parent's pump is abandoned, not destroyed: its lock may be held, and its ring is unmapped.
[[maybe_unused]] const bool fork_handled =
    (after_fork_in_child([] { current_pump = nullptr; }), true);

const Failure::Kind exiting = Failure::Kind::exiting;

constexpr std::uint64_t bytes_worth_a_thread = 1 << 20;

}  // namespace

Pump& Pump::instance() {
    Pump* pump = current_pump;
    if (pump) return *pump;
    auto fresh = std::make_unique<Pump>();
    return current_pump.compare_exchange_strong(pump, fresh.get()) ? *fresh.release() : *pump;
}

void Pump::enter(Work& work) {
    Slots outgrown;
    Lock lock(mutex_);
    if (exiting_thread_ && *exiting_thread_ != std::this_thread::get_id())
        throw Failure{exiting, ""};
    // While other jobs use the ring its slots stay as they are, and chunks are cut to fit them.
    if (work.settings.slots && ring_.slot_bytes() != work.settings.chunk_bytes &&
        std::none_of(jobs_.begin(), jobs_.end(), [](Work* job) { return job->settings.slots; })) {
        outgrown = ring_.reset(work.settings.chunk_bytes);
    }
    jobs_.push_back(&work);
}

void Pump::admit(Work& work, std::unique_ptr<Batch> batch) {
    Lock lock(mutex_);
    if (work.stopped) return;
    if (batch->gpu() && work.settings.slots == 0) throw misuse("a GPU job needs slots");
    std::uint64_t bytes = batch->uncut_bytes();
    std::uint64_t cost = batch->cost();
    std::uint64_t useful = 1 + (work.admitted_cost + cost) / bytes_worth_a_thread;
    start_workers(std::min<std::uint64_t>(work.settings.threads, useful), work.settings.cpus);
    bool small = work.admitted_cost + cost <= small_job_bytes;

    work.admitted_bytes += bytes;
    work.admitted_cost += cost;
    bool gated = batch->gate != nullptr;
    if (bytes) work.uncut.push_back(batch.get());
    work.unfinished.push_back(std::move(batch));
    finish(work, {work.unfinished.back().get(), 0, 0, {}});
    lock.unlock();
    if (small && !gated) return;  // Its caller runs it, in `wait`.
    cost > bytes_worth_a_thread ? work_ready_.notify_all() : work_ready_.notify_one();
}

void Pump::prepare(Work& work, Gpu& gpu) {
    Lock lock(mutex_);
    if (work.stopped || !ring_.shortfall(work.settings.slots, work.settings.chunk_bytes)) return;
    start_workers(1, work.settings.cpus);
    work.preparing = &gpu;
    work_ready_.notify_one();
}

void Pump::stop(Work& work, std::optional<Failure> failure) {
    if (!work.stopped) work.failure = std::move(failure);
    work.stopped = true;
    if (!work.unsent.empty()) work_ready_.notify_one();
    while (!work.unsent.empty()) put_away(work, pop_front(work.unsent));
    work.changed.notify_all();
}

bool Pump::wait(Work& work, std::size_t batches, std::chrono::microseconds timeout) {
    Lock lock(mutex_);
    if (work.admitted_cost <= small_job_bytes) {
        Scratch scratch;
        auto deadline = std::chrono::steady_clock::now() + timeout;
        for (Step step; (step = next_step(work)) != Step::none && step != Step::watch_gate;) {
            // On a GPU that is full of other kernels, ours may be long in coming.
            if (step == Step::watch_sums && std::chrono::steady_clock::now() > deadline) break;
            take_step(work, lock, scratch);
        }
        if (next_work()) work_ready_.notify_one();
    }
    auto over = [&] { return work.stopped ? work.drained() : work.finished_batches >= batches; };
    DirectRoute* route = over() ? nullptr : work.settings.direct.get();
    if (route && ++route->waiting_callers == 1 && route->yielding) work_ready_.notify_one();
    bool is_over = work.changed.wait_for(lock, timeout, over);
    if (route) --route->waiting_callers;
    if (!is_over) return false;
    if (work.stopped) throw work.failure.value_or(misuse("the job was closed"));
    return true;
}

std::uint64_t Pump::finished_bytes(const Work& work) {
    Lock lock(mutex_);
    return work.finished_bytes;
}

void Pump::leave(Work& work) {
    Windows spent;  // Unpinned after the lock is released.
    Lock lock(mutex_);
    stop(work);
    work.changed.wait(lock, [&] { return work.drained(); });
    jobs_.remove(&work);
    if (const auto& route = work.settings.direct; route && route->ended) spent.swap(route->spent);
    release_if_due(lock);
}

void Pump::release() {
    Lock lock(mutex_);
    release_due_ = true;
    release_if_due(lock);
}

void Pump::release_if_due(Lock& lock) {
    if (!release_due_ || !jobs_.empty()) return;
    release_due_ = false;
    Slots slots = ring_.reset(0);
    stop_workers(lock);
}

void Pump::stop_for_exit() {
    Lock lock(mutex_);
    exiting_thread_ = std::this_thread::get_id();
    for (Work* work : jobs_) stop(*work, Failure{exiting, ""});
    // Workers await every copy in flight before they look at the generation.
    stop_workers(lock);
}

void Pump::start_workers(std::size_t count, const std::vector<int>& cpus) {
    if (workers_.size() >= count) return;
    SignalsBlocked blocked;
    int error = 0;
    try {
        while (workers_.size() < count)
            workers_.emplace_back(&Pump::run_worker, this, generation_, cpus);
    } catch (const std::system_error& refusal) {
        error = refusal.code().value();
    }
    if (workers_.empty()) throw system_failure("pthread_create", error);
}

void Pump::stop_workers(Lock& lock) {
    std::vector<std::thread> leaving = std::exchange(workers_, {});
    ++generation_;
    lock.unlock();
    work_ready_.notify_all();
    for (std::thread& worker : leaving) worker.join();
}

void Pump::run_worker(std::uint64_t generation, const std::vector<int>& cpus) {
    become_worker(cpus);
    Scratch scratch;
    Lock lock(mutex_);
    while (true) {
        if (Work* work = next_work()) {
            jobs_.splice(jobs_.end(), jobs_, std::find(jobs_.begin(), jobs_.end(), work));
            take_step(*work, lock, scratch);
        } else if (generation != generation_) {
            return;
        } else {
            work_ready_.wait(lock);
        }
    }
}

}  // namespace tensorlift
