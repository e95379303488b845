// One GPU's context and copy streams, and the events that order work on them.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>

#include "cuda/driver.h"
#include "failure.h"

namespace tensorlift {

class Gpu {
public:
    // Made on first use and kept for the life of the process, as the primary context is.
    static Gpu& get(int ordinal);

    // Makes this GPU current on the calling thread, and leaves the thread as it was found.
    class Scope {
    public:
        explicit Scope(const Gpu& gpu);
        ~Scope();
        Scope(const Scope&) = delete;

    private:
        int capture_mode_ = cuda::capture_mode_relaxed;
    };

    cuda::Stream next_stream();
    // Its kernels run ahead of what the caller's have not begun. The GPU must be current.
    cuda::Stream urgent_stream();

    // On such a GPU, as in Grace Hopper, registering memory fills its pages and locks none.
    bool shares_host_page_tables() const;

private:
    explicit Gpu(int ordinal);

    int device_ = 0;
    cuda::Context context_ = nullptr;
    std::array<cuda::Stream, 2> streams_{};  // The second hides the gap between two copies.
    std::atomic<unsigned> turn_{0};
    std::mutex mutex_;
    cuda::Stream urgent_stream_ = nullptr;  // Made on first use.
};

// Every call but the destructor needs the event's GPU to be current.
class Event {
public:
    Event();
    ~Event();
    Event(const Event&) = delete;

    // An event behind the work now queued on a caller's stream, or null where there is none.
    static std::unique_ptr<Event> behind(cuda::Stream stream);

    void record(cuda::Stream stream);
    bool reached() const;
    void wait(bool imminent) const;

private:
    cuda::Event event_ = nullptr;
};

// If the action fails, what it has queued ends before the memory can be given up.
template <class Action>
auto draining_on_failure(cuda::Stream stream, Action action) {
    try {
        return action();
    } catch (const Failure&) {
        cuda::driver().cuStreamSynchronize(stream);
        throw;
    }
}

}  // namespace tensorlift
