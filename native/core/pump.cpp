// The process's worker threads, and the jobs that they take turns on.
#include "core/pump.h"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <new>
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

constexpr std::chrono::microseconds gate_nap{100};
constexpr std::uint64_t bytes_worth_a_thread = 1 << 20;
// Below this, the fixed cost of each copy loses more than an early start gains.
constexpr std::uint64_t least_efficient_chunk_bytes = 2 << 20;
// The link is about this many times as fast as one reader.
constexpr std::uint64_t link_to_reader_ratio = 8;
// So many threads always read on, since their few slots fit in the cache anyway.
constexpr std::size_t least_busy_readers = 8;
// With this many waiting, the link is behind, and it copies faster if the others read on.
constexpr std::size_t most_patient_workers = 4;

template <class Item>
Item pop_front(std::deque<Item>& items) {
    Item item = std::move(items.front());
    items.pop_front();
    return item;
}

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
    start_workers(std::min<std::uint64_t>(work.settings.threads, useful));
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
    start_workers(1);
    work.preparing = &gpu;
    work_ready_.notify_one();
}

void Pump::stop(Work& work, std::optional<Failure> failure) {
    if (!work.stopped) work.failure = std::move(failure);
    work.stopped = true;
    work.changed.notify_all();
}

bool Pump::wait(Work& work, std::size_t batches, std::chrono::microseconds timeout) {
    Lock lock(mutex_);
    if (work.admitted_cost <= small_job_bytes) {
        Scratch scratch;
        for (Step step; (step = next_step(work)) != Step::none && step != Step::watch_gate;) {
            take_step(work, lock, scratch);
        }
        if (next_work()) work_ready_.notify_one();
    }
    auto over = [&] { return work.stopped ? work.drained() : work.finished_batches >= batches; };
    if (!work.changed.wait_for(lock, timeout, over)) return false;
    if (work.stopped) throw work.failure.value_or(misuse("the job was closed"));
    return true;
}

std::uint64_t Pump::finished_bytes(const Work& work) {
    Lock lock(mutex_);
    return work.finished_bytes;
}

void Pump::leave(Work& work) {
    Lock lock(mutex_);
    stop(work);
    work.changed.wait(lock, [&] { return work.drained(); });
    jobs_.remove(&work);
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

void Pump::start_workers(std::size_t count) {
    if (workers_.size() >= count) return;
    SignalsBlocked blocked;
    int error = 0;
    try {
        while (workers_.size() < count) workers_.emplace_back(&Pump::run_worker, this, generation_);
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

void Pump::run_worker(std::uint64_t generation) {
    become_worker();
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

Pump::Step Pump::next_step(const Work& work) const {
    if (!work.stopped && work.preparing) return Step::grow_ring;
    if (!work.stopped && !work.uncut.empty() && work.uncut.front()->gate) {
        // Earlier copies come first, unless another worker is seeing to those.
        if (!work.watching_gate && (work.flights.empty() || work.awaiting)) return Step::watch_gate;
    } else if (!work.stopped && !work.uncut.empty() && work.readers < work.settings.threads) {
        if (!work.uncut.front()->gpu()) return Step::move_on_host;
        if (ring_.free_slots()) return Step::use_slot;
        if (ring_.shortfall(work.settings.slots, work.settings.chunk_bytes)) return Step::grow_ring;
    }
    return work.flights.empty() ? Step::none : Step::await_gpu;
}

// The job that has waited longest, so that a small load does not queue behind a large one.
Work* Pump::next_work() const {
    for (Work* work : jobs_) {
        if (next_step(*work) != Step::none) return work;
    }
    return nullptr;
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

void Pump::take_step(Work& work, Lock& lock, Scratch& scratch) {
    ++work.workers;
    switch (next_step(work)) {
        case Step::move_on_host: move(work, nullptr, lock, scratch); break;
        case Step::use_slot: move(work, ring_.take(), lock, scratch); break;
        case Step::await_gpu: await(work, pop_front(work.flights), lock); break;
        case Step::grow_ring: grow_ring(work, lock); break;
        case Step::watch_gate: watch_gate(work, lock); break;
        case Step::none: break;
    }
    --work.workers;
    if (work.stopped && work.drained()) work.changed.notify_all();
}

void Pump::grow_ring(Work& work, Lock& lock) {
    std::size_t batch = work.preparing ? 0 : work.uncut.front()->number;
    Gpu& gpu =
        work.preparing ? *std::exchange(work.preparing, nullptr) : *work.uncut.front()->gpu();
    std::size_t count = ring_.shortfall(work.settings.slots, work.settings.chunk_bytes);
    if (count == 0) return;
    std::size_t bytes = ring_.slot_bytes();
    Slots made;
    ring_.begin_growth(count);
    unlocked(work, batch, 0, lock,
             [&] { made = make_slots(count, bytes, gpu, work.settings.threads); });
    ring_.end_growth(count, std::move(made));
    work_ready_.notify_all();
}

// One look and at most one nap, so that a worker soon turns to other jobs, or sees a stop.
void Pump::watch_gate(Work& work, Lock& lock) {
    Batch& batch = *work.uncut.front();
    bool reached = false;
    work.watching_gate = true;
    unlocked(work, batch.number, 0, lock, [&] {
        Gpu::Scope scope(*batch.gpu());
        if (!(reached = batch.gate->reached())) std::this_thread::sleep_for(gate_nap);
    });
    work.watching_gate = false;
    if (!reached) return;
    batch.gate.reset();
    work_ready_.notify_all();
}

void Pump::move(Work& work, std::unique_ptr<Slot> slot, Lock& lock, Scratch& scratch) {
    Chunk chunk = cut(work);
    ++work.readers;
    bool done = unlocked(work, chunk.batch->number, chunk.offset, lock, [&] {
        if (!slot) return move_on_host(chunk, scratch);
        chunk.batch->writes() ? write_from_gpu(chunk, *slot) : read_to_slot(chunk, *slot, scratch);
    });
    --work.readers;
    if (!slot || chunk.batch->writes()) {
        if (slot) ring_.give_back(std::move(slot));
        if (done) finish(work, chunk);
    } else if (work.stopped) {
        ring_.give_back(std::move(slot));
    } else {
        bool cached = chunk.batch->access() == Access::read;
        bool sent = send(work, {std::move(chunk), std::move(slot)}, lock);
        // In a job that is short of threads or slots, few would wait even behind a full link.
        if (cached && work.workers >= least_busy_readers + most_patient_workers) {
            work.pace.note(work.awaiting);
        }
        // While the link keeps up, a worker waits for its own copy and takes the same slot again.
        // Fewer slots then share the cache, which makes reads faster where memory is contended.
        bool link_keeps_up = work.awaiting < most_patient_workers;
        if (sent && link_keeps_up && work.awaiting + least_busy_readers < work.settings.threads) {
            Work::Flight own = std::move(work.flights.back());
            work.flights.pop_back();
            std::size_t batch = own.chunk.batch->number;
            await(work, std::move(own), lock);
            // With slots to spare, nobody else would see to these, and their batch would not end.
            while (!work.flights.empty() && work.flights.front().chunk.batch->number < batch) {
                await(work, pop_front(work.flights), lock);
            }
        }
    }
}

void Pump::await(Work& work, Work::Flight flight, Lock& lock) {
    const Chunk& chunk = flight.chunk;
    ++work.awaiting;
    bool done = unlocked(work, chunk.batch->number, chunk.offset, lock,
                         [&] { await_copies(chunk, *flight.slot); });
    --work.awaiting;
    if (done) finish(work, chunk);
    ring_.give_back(std::move(flight.slot));
}

bool Pump::send(Work& work, Work::Flight flight, Lock& lock) {
    const Chunk& chunk = flight.chunk;
    bool sent = unlocked(work, chunk.batch->number, chunk.offset, lock,
                         [&] { start_copies(chunk, *flight.slot); });
    sent ? work.flights.push_back(std::move(flight)) : ring_.give_back(std::move(flight.slot));
    return sent;
}

Chunk Pump::cut(Work& work) {
    Batch& batch = *work.uncut.front();
    std::uint64_t limit = work.settings.chunk_bytes;
    if (batch.gpu()) limit = std::min<std::uint64_t>(limit, ring_.slot_bytes());
    if (batch.gpu() && batch.access() == Access::read) {
        // Smaller chunks cost the link time that it then has to spare, and they are read faster.
        if (work.pace.reads_are_behind()) limit = std::min(limit, least_efficient_chunk_bytes);
        // The link waits for the first read, and at the end the readers wait for the link.
        // Smaller chunks near those ends shorten both waits.
        std::uint64_t margin = std::min(work.cut_bytes, work.admitted_bytes - work.cut_bytes);
        std::uint64_t prompt = round_down(margin / link_to_reader_ratio, least_chunk_bytes);
        std::uint64_t shared =
            round_up(work.admitted_bytes / work.settings.threads + 1, small_job_bytes);
        limit = std::min(limit, std::max(prompt, std::min(shared, least_efficient_chunk_bytes)));
    }
    Chunk chunk = batch.cut(limit);
    work.cut_bytes += chunk.bytes;
    // Writes to one file queue on its lock, so files take turns.
    if (batch.uncut_bytes() == 0 || batch.writes()) work.uncut.pop_front();
    if (batch.uncut_bytes() > 0 && batch.writes()) work.uncut.push_back(&batch);
    return chunk;
}

void Pump::finish(Work& work, const Chunk& chunk) {
    chunk.batch->finish(chunk);
    work.finished_bytes += chunk.bytes;
    while (!work.unfinished.empty() && work.unfinished.front()->finished()) {
        work.unfinished.pop_front();
        ++work.finished_batches;
        work.changed.notify_all();
    }
}

}  // namespace tensorlift
