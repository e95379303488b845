// A window: a range of a file's cached pages, pinned in place so that a GPU can copy from it.
#include "core/window.h"

#include <atomic>

#include "failure.h"

namespace tensorlift {
namespace {

std::atomic<std::uint64_t> pinned_now{0}, pinned_peak{0};

}  // namespace

Window::Window(const File& file, std::uint64_t offset, std::uint64_t bytes)
    : pages_(file, offset, bytes) {
    data = pages_.begin() + offset % page_bytes();
}

void Window::pin(Gpu& gpu) {
    // Unlocked pages vanish when their file is cut short, and the GPU would fault on them.
    if (gpu.shares_host_page_tables()) {
        throw Failure{Failure::Kind::driver,
                      "this GPU shares the host's page tables, so its driver locks no pages"};
    }
    Gpu::Scope scope(gpu);
    TENSORLIFT_CUDA(cuMemHostRegister_v2, pages_.begin(), pages_.size(),
                    cuda::host_register_read_only);
    pinned_for_ = &gpu;
    pages_.leave_resident_set();
    std::uint64_t now = pinned_now += pages_.size();
    if (now > pinned_peak) pinned_peak = now;
}

Window::~Window() {
    if (!pinned_for_) return;
    if (unpin(pages_.begin(), *pinned_for_)) {
        pinned_now -= pages_.size();
    } else {
        pages_.abandon();
    }
}

std::uint64_t Window::pinned_bytes() { return pinned_now; }

std::uint64_t Window::take_peak_bytes() { return pinned_peak.exchange(pinned_now); }

}  // namespace tensorlift
