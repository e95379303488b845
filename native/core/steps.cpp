// What a worker does next for a job, and the steps that go through the ring or stay on the host.
#include <algorithm>
#include <utility>

#include "core/pump.h"

namespace tensorlift {
namespace {

constexpr std::chrono::microseconds gate_nap{100};
// Below this, the fixed cost of each copy loses more than an early start gains.
constexpr std::uint64_t least_efficient_chunk_bytes = 2 << 20;
// The link is about this many times as fast as one reader.
constexpr std::uint64_t link_to_reader_ratio = 8;
// So many threads always read on, since their few slots fit in the cache anyway.
constexpr std::size_t least_busy_readers = 8;
// With this many waiting, the link is behind, and it copies faster if the others read on.
constexpr std::size_t most_patient_workers = 4;

}  // namespace

Pump::Step Pump::next_step(const Work& work) const {
    if (!work.unsent.empty() && !driver_is_busy_) return Step::send_unsent;
    if (!work.stopped && !work.unsummed.empty() && !driver_is_busy_) return Step::start_sums;
    if (!work.stopped && work.preparing) return Step::grow_ring;
    if (!work.stopped && !work.uncut.empty() && work.uncut.front()->gate) {
        // Earlier copies come first, unless another worker is seeing to those.
        if (!work.watching_gate && (work.flights.empty() || work.awaiting)) return Step::watch_gate;
    } else if (!work.stopped && !work.uncut.empty() && work.readers < work.settings.threads) {
        if (!work.uncut.front()->gpu()) return Step::move_on_host;
        if (Step step = next_direct_step(work); step != Step::none) return step;
        if (ring_.free_slots()) return Step::use_slot;
        if (ring_.shortfall(work.settings.slots, work.settings.chunk_bytes)) return Step::grow_ring;
    }
    if (driver_is_busy_) return Step::none;
    if (!work.flights.empty()) return Step::await_gpu;
    return work.summing.empty() ? Step::none : Step::watch_sums;
}

// The job that has waited longest, so that a small load does not queue behind a large one.
Work* Pump::next_work() const {
    for (Work* work : jobs_) {
        if (next_step(*work) != Step::none) return work;
    }
    return nullptr;
}

void Pump::take_step(Work& work, Lock& lock, Scratch& scratch) {
    ++work.workers;
    Step step = next_step(work);
    switch (step) {
        case Step::move_on_host: move(work, nullptr, lock, scratch); break;
        case Step::use_slot: move(work, ring_.take(), lock, scratch); break;
        case Step::send_unsent: send(work, pop_front(work.unsent), lock); break;
        case Step::send_window: send_window(work, lock); break;
        case Step::unpin_windows: unpin_windows(work, lock); break;
        case Step::await_gpu: await(work, pop_front(work.flights), lock); break;
        case Step::grow_ring: grow_ring(work, lock); break;
        case Step::watch_gate: watch_gate(work, lock); break;
        case Step::start_sums: start_sums(work, lock); break;
        case Step::watch_sums:
        case Step::none: break;
    }
    // After every step, since a busy job has no idle worker, and its caller waits for the sums.
    collect_sums(work, lock, step == Step::watch_sums);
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
    Chunk chunk = cut(work, chunk_limit(work));
    auto started = std::chrono::steady_clock::now();
    ++work.readers;
    bool done = unlocked(work, chunk.batch->number, chunk.offset, lock, [&] {
        if (!slot) return move_on_host(chunk, scratch);
        chunk.batch->writes() ? write_from_gpu(chunk, *slot) : read_to_slot(chunk, *slot, scratch);
    });
    --work.readers;
    if (const auto& route = work.settings.direct) {
        route->rates.note_read(chunk.bytes, std::chrono::steady_clock::now() - started);
    }
    if (!slot || chunk.batch->writes()) {
        if (slot) ring_.give_back(std::move(slot));
        if (done) finish(work, chunk);
    } else if (work.stopped) {
        ring_.give_back(std::move(slot));
    } else if (driver_is_busy_) {
        work.unsent.push_back({std::move(chunk), std::move(slot)});
    } else if (work.goes_direct()) {
        send(work, {std::move(chunk), std::move(slot)}, lock);
        collect_landed(work, lock);
    } else {
        bool cached = chunk.batch->access() == Access::read;
        bool sent = send(work, {std::move(chunk), std::move(slot)}, lock);
        // In a job that is short of threads or slots, few would wait even behind a full link.
        if (cached && work.workers >= least_busy_readers + most_patient_workers)
            work.pace.note(work.awaiting);
        // While the link keeps up, a worker waits for its own copy and takes the same slot again.
        // Fewer slots then share the cache, which makes reads faster where memory is contended.
        bool link_keeps_up = work.awaiting < most_patient_workers;
        if (sent && link_keeps_up && work.awaiting + least_busy_readers < work.settings.threads) {
            Flight own = std::move(work.flights.back());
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

void Pump::await(Work& work, Flight flight, Lock& lock) {
    const Chunk& chunk = flight.chunk;
    ++work.awaiting;
    bool done = unlocked(work, chunk.batch->number, chunk.offset, lock,
                         [&] { await_copies(chunk, flight.buffer()); });
    --work.awaiting;
    land(work, std::move(flight), done);
}

bool Pump::send(Work& work, Flight flight, Lock& lock) {
    const Chunk& chunk = flight.chunk;
    queued_bytes_ += chunk.bytes;
    bool sent = unlocked(work, chunk.batch->number, chunk.offset, lock,
                         [&] { start_copies(chunk, flight.buffer()); });
    sent ? work.flights.push_back(std::move(flight)) : land(work, std::move(flight), false);
    return sent;
}

void Pump::land(Work& work, Flight flight, bool complete) {
    queued_bytes_ -= flight.chunk.bytes;
    if (complete && flight.window) work.settings.direct->copied_bytes += flight.chunk.bytes;
    if (Batch& batch = *flight.chunk.batch; complete && batch.sums_on_gpu()) {
        if (auto due = batch.collect(flight.chunk)) work.unsummed.push_back(std::move(*due));
    } else if (complete) {
        finish(work, flight.chunk);
    }
    put_away(work, std::move(flight));
}

void Pump::put_away(Work& work, Flight flight) {
    if (flight.slot) return ring_.give_back(std::move(flight.slot));
    work.settings.direct->spent.push_back(std::move(flight.window));
}

std::uint64_t Pump::chunk_limit(const Work& work) const {
    const Batch& batch = *work.uncut.front();
    std::uint64_t limit = work.settings.chunk_bytes;
    if (batch.gpu()) limit = std::min<std::uint64_t>(limit, ring_.slot_bytes());
    // Beside the direct route the link has no time to spare, so chunks keep their full size.
    if (batch.gpu() && batch.access() == Access::read && !work.goes_direct()) {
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
    return limit;
}

Chunk Pump::cut(Work& work, std::uint64_t limit) {
    Batch& batch = *work.uncut.front();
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
