// A window: a range of a file's cached pages, pinned in place so that a GPU can copy from it.
#pragma once

#include <cstdint>

#include "core/ring.h"
#include "os/file.h"
#include "os/page_cache.h"

namespace tensorlift {

class Window : public PinnedBuffer {
public:
    // Maps the range. Each window has addresses of its own, since pinned ranges cannot overlap.
    Window(const File& file, std::uint64_t offset, std::uint64_t bytes);
    // Unpinning waits for all work on the GPU, and holds up other threads' launches meanwhile.
    ~Window();

    void pin(Gpu& gpu);

    // Of all windows in the process: now, and the most since the last call.
    static std::uint64_t pinned_bytes();
    static std::uint64_t take_peak_bytes();

private:
    CachedPages pages_;
    Gpu* pinned_for_ = nullptr;
};

}  // namespace tensorlift
