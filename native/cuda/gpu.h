// One GPU's context and copy streams, and the events that order work on them.
#pragma once

#include <array>
#include <atomic>
#include <memory>

#include "cuda/driver.h"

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

    // On such a GPU, as in Grace Hopper, registering memory fills its pages and locks none.
    bool shares_host_page_tables() const;

private:
    explicit Gpu(int ordinal);

    int device_ = 0;
    cuda::Context context_ = nullptr;
    std::array<cuda::Stream, 2> streams_{};  // The second hides the gap between two copies.
    std::atomic<unsigned> turn_{0};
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

}  // namespace tensorlift
