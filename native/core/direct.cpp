// The direct route: when it is worth taking, and the pump's steps on it.
#include "core/direct.h"

#include <algorithm>
#include <utility>

#include "core/pump.h"

namespace tensorlift {
namespace {

// Until enough steps have been timed, a fast machine is assumed. In bytes a second.
constexpr double usual_read_rate = 9e9, usual_pin_rate = 40e9;
constexpr std::size_t reads_for_a_verdict = 64, pins_for_a_verdict = 16;
// With this much queued, the link will still be busy when the next window has been pinned.
constexpr double windows_of_lead = 2;
// Each call to pin has a fixed cost, which a shorter run does not repay.
constexpr std::uint64_t least_window_bytes = 3 << 20;
// The driver makes small copies with the CPU, even from pinned memory: version 580 one of 24 KiB,
// though not one of 32. From a file that has shrunk, that would raise SIGBUS.
constexpr std::uint64_t least_copy_bytes = 128 << 10;

}  // namespace

void Rates::note_read(std::uint64_t bytes, Seconds time) {
    read_bytes_ += static_cast<double>(bytes);
    read_seconds_ += time.count();
    ++reads_;
}

void Rates::note_pin(std::uint64_t bytes, Seconds time) {
    best_pin_rate_ = std::max(best_pin_rate_, static_cast<double>(bytes) / time.count());
    ++pins_;
}

bool Rates::pinning_beats(std::size_t readers) const {
    double read = reads_ < reads_for_a_verdict ? usual_read_rate : read_bytes_ / read_seconds_;
    double pin = pins_ < pins_for_a_verdict ? usual_pin_rate : best_pin_rate_;
    return pin > read * static_cast<double>(readers);
}

// The ring's copies wait while a window is pinned, so beside more readers it is smaller.
std::uint64_t DirectRoute::window_bytes(std::size_t threads) const {
    return std::min<std::uint64_t>(std::max<std::size_t>(128 / threads, 32) << 20, cap_bytes / 2);
}

bool Work::goes_direct() const {
    const DirectRoute* route = settings.direct.get();
    return route && route->open && (route->always || route->rates.pinning_beats(settings.threads));
}

Pump::Step Pump::next_direct_step(const Work& work) const {
    if (pinning_ || !work.goes_direct()) return Step::none;
    const DirectRoute& route = *work.settings.direct;
    if (route.yielding && route.waiting_callers == 0) return Step::none;
    std::uint64_t window = route.window_bytes(work.settings.threads);
    if (queued_bytes_ >= static_cast<double>(window) * windows_of_lead) return Step::none;
    std::uint64_t least = route.always ? least_copy_bytes : least_window_bytes;
    if (!work.uncut.front()->starts_with_cached_run(least)) return Step::none;
    bool fits = Window::pinned_bytes() + window + 2 * page_bytes() <= route.cap_bytes;
    return fits ? Step::send_window : route.spent.empty() ? Step::none : Step::unpin_windows;
}

void Pump::send_window(Work& work, Lock& lock) {
    DirectRoute& route = *work.settings.direct;
    Chunk chunk = cut(work, route.window_bytes(work.settings.threads));
    leave_to_ring(work, chunk, least_copy_bytes);
    if (chunk.bytes == 0) return;

    pinning_ = true;
    if (std::unique_ptr<Window> window = pin_window(work, chunk, lock)) {
        send(work, {std::move(chunk), nullptr, std::move(window)}, lock);
    } else {
        // If the file or the driver is at fault, the ring meets that too, and reports it.
        route.open = false;
        leave_to_ring(work, chunk, chunk.bytes + 1);
    }
    while (!work.unsent.empty()) send(work, pop_front(work.unsent), lock);
    collect_landed(work, lock);
    pinning_ = false;
}

// Null where the filesystem or the driver refuses.
std::unique_ptr<Window> Pump::pin_window(Work& work, const Chunk& chunk, Lock& lock) {
    std::unique_ptr<Window> window;
    auto attempt = [&](auto action) {
        unlocked(work, chunk.batch->number, chunk.offset, lock, [&] {
            try {
                action();
            } catch (const Failure&) {
                window.reset();
            }
        });
    };
    auto started = std::chrono::steady_clock::now();
    std::uint64_t bytes = chunk.extent();
    ++work.readers;
    attempt([&] { window = std::make_unique<Window>(chunk.batch->file(), chunk.offset, bytes); });
    driver_is_busy_ = true;
    if (window) attempt([&] { window->pin(*chunk.batch->gpu()); });
    driver_is_busy_ = false;
    --work.readers;
    work.settings.direct->rates.note_pin(bytes, std::chrono::steady_clock::now() - started);
    return window;
}

void Pump::leave_to_ring(Work& work, Chunk& chunk, std::uint64_t least_bytes) {
    Batch& batch = *chunk.batch;
    std::uint64_t before = batch.uncut_bytes();
    batch.take_back_small_copies(chunk, least_bytes);
    work.cut_bytes -= batch.uncut_bytes() - before;
    if (before == 0 && batch.uncut_bytes() > 0) work.uncut.push_front(&batch);
}

void Pump::unpin_windows(Work& work, Lock& lock) {
    Windows spent = std::exchange(work.settings.direct->spent, {});
    pinning_ = driver_is_busy_ = true;
    unlocked(work, 0, 0, lock, [&] { spent.clear(); });
    pinning_ = driver_is_busy_ = false;
}

// Keeps `queued_bytes_` fresh without a wait, which would take a CPU from reading and pinning.
void Pump::collect_landed(Work& work, Lock& lock) {
    while (!work.flights.empty() && !driver_is_busy_) {
        Flight flight = pop_front(work.flights);
        const Chunk& chunk = flight.chunk;
        bool landed = false;
        bool asked = unlocked(work, chunk.batch->number, chunk.offset, lock,
                              [&] { landed = copies_have_landed(chunk, flight.buffer()); });
        if (asked && !landed) return work.flights.push_front(std::move(flight));
        land(work, std::move(flight), landed);
    }
}

void Pump::end_route(DirectRoute& route) {
    Windows spent;  // Unpinned after the lock is released.
    Lock lock(mutex_);
    route.open = false;
    route.ended = true;
    spent.swap(route.spent);
}

std::uint64_t Pump::copied_bytes(const DirectRoute& route) {
    Lock lock(mutex_);
    return route.copied_bytes;
}

}  // namespace tensorlift
