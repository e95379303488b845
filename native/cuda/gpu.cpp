// One GPU's context and copy streams, and the events that order work on them.
#include "cuda/gpu.h"

#include <unistd.h>

#include <map>
#include <mutex>

#include "failure.h"

namespace tensorlift {

Gpu& Gpu::get(int ordinal) {
    // Checked before the lock, which a thread of the parent may have held during the fork.
    static std::atomic<pid_t> owner{0};
    pid_t seen = 0;
    if (!owner.compare_exchange_strong(seen, getpid()) && seen != getpid()) {
        throw misuse("CUDA cannot be used in a forked child; start the process with 'spawn'");
    }

    // Never destroyed: the driver can be gone by the time that static destructors run.
    static auto& gpus = *new std::map<int, Gpu*>;
    static std::mutex mutex;
    std::lock_guard lock(mutex);
    Gpu*& gpu = gpus[ordinal];
    if (!gpu) gpu = new Gpu(ordinal);
    return *gpu;
}

Gpu::Gpu(int ordinal) {
    TENSORLIFT_CUDA(cuDeviceGet, &device_, ordinal);
    TENSORLIFT_CUDA(cuDevicePrimaryCtxRetain, &context_, device_);
    Scope scope(*this);
    for (cuda::Stream& stream : streams_) {
        TENSORLIFT_CUDA(cuStreamCreate, &stream, cuda::stream_non_blocking);
    }
}

cuda::Stream Gpu::next_stream() { return streams_[turn_++ % streams_.size()]; }

cuda::Stream Gpu::urgent_stream() {
    std::lock_guard lock(mutex_);
    if (!urgent_stream_) {
        TENSORLIFT_CUDA(cuStreamCreateWithPriority, &urgent_stream_, cuda::stream_non_blocking,
                        cuda::highest_priority);
    }
    return urgent_stream_;
}

bool Gpu::shares_host_page_tables() const {
    int shares = 0;
    TENSORLIFT_CUDA(cuDeviceGetAttribute, &shares,
                    cuda::pageable_memory_access_uses_host_page_tables, device_);
    return shares != 0;
}

Gpu::Scope::Scope(const Gpu& gpu) {
    TENSORLIFT_CUDA(cuCtxPushCurrent_v2, gpu.context_);
    // In the default mode our waits would break a graph capture that runs in any other thread.
    cuda::driver().cuThreadExchangeStreamCaptureMode(&capture_mode_);
}

Gpu::Scope::~Scope() {
    cuda::Context popped = nullptr;
    cuda::driver().cuThreadExchangeStreamCaptureMode(&capture_mode_);
    cuda::driver().cuCtxPopCurrent_v2(&popped);
}

Event::Event() { TENSORLIFT_CUDA(cuEventCreate, &event_, cuda::event_disable_timing); }

Event::~Event() { cuda::driver().cuEventDestroy_v2(event_); }

std::unique_ptr<Event> Event::behind(cuda::Stream stream) {
    int capturing = 0;
    TENSORLIFT_CUDA(cuStreamIsCapturing, stream, &capturing);
    if (capturing) throw misuse("the current stream is capturing a CUDA graph");

    cuda::Result state = cuda::driver().cuStreamQuery(stream);
    if (state == cuda::success) return nullptr;
    if (state != cuda::not_ready) cuda::check(state, "cuStreamQuery");
    auto event = std::make_unique<Event>();
    event->record(stream);
    return event;
}

void Event::record(cuda::Stream stream) { TENSORLIFT_CUDA(cuEventRecord, event_, stream); }

bool Event::reached() const {
    cuda::Result state = cuda::driver().cuEventQuery(event_);
    if (state == cuda::not_ready) return false;
    cuda::check(state, "cuEventQuery");
    return true;
}

// The driver's own waits either spin, or have every event raise an interrupt that slows the link.
void Event::wait(bool imminent) const {
    for (int eager_polls = imminent ? 50 : 0; !reached(); --eager_polls) {
        if (eager_polls <= 0) usleep(30);
    }
}

}  // namespace tensorlift
