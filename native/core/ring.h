// The pinned buffers that bytes pass through between the host and a GPU.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <vector>

#include "cuda/gpu.h"
#include "os/pages.h"

namespace tensorlift {

// The memory of several slots. Each call to pin has a high fixed cost, and blocks all copies.
class Slab {
public:
    // Pins for every GPU. Where the driver refuses, the memory still works, more slowly.
    Slab(std::size_t bytes, Gpu& gpu, std::size_t threads);
    ~Slab();

    std::byte* data() const { return buffer_.data(); }
    bool pinned() const { return pinned_; }

private:
    Buffer buffer_;
    Gpu& pinned_by_;
    bool pinned_;
};

// Host memory that a GPU copies from or to.
struct PinnedBuffer {
    std::byte* data = nullptr;
    std::map<const Gpu*, Event> copied{};  // Marks the last copy. An event belongs to one GPU.
    cuda::Stream stream = nullptr;         // Where that copy runs.
};

struct Slot : PinnedBuffer {
    std::shared_ptr<Slab> slab;
};

// Where this fails, keep the mapping. The driver may still know its addresses, and would serve a
// copy from whatever is mapped there next with the old pages.
[[nodiscard]] bool unpin(std::byte* memory, Gpu& gpu);

using Slots = std::vector<std::unique_ptr<Slot>>;

// Up to `count` slots: fewer where pinned memory is limited, and one unpinned where there is none.
Slots make_slots(std::size_t count, std::size_t slot_bytes, Gpu& gpu, std::size_t threads);

// Book-keeping only, under the pump's lock. Slots are pinned and unpinned outside that lock.
class Ring {
public:
    std::size_t slot_bytes() const { return slot_bytes_; }

    std::size_t free_slots() const { return free_.size(); }
    std::unique_ptr<Slot> take();
    void give_back(std::unique_ptr<Slot> slot) { free_.push_back(std::move(slot)); }

    // How many slots to add for a job that wants so many, of a size that may not be the ring's.
    std::size_t shortfall(std::size_t slots, std::size_t bytes_each) const;
    void begin_growth(std::size_t count) { growing_ += count; }
    void end_growth(std::size_t count, Slots made);

    // Empties an idle ring. Its next slots have the given size.
    Slots reset(std::size_t slot_bytes);

private:
    Slots free_;
    std::size_t slot_bytes_ = 0;
    std::size_t slots_ = 0;
    std::size_t growing_ = 0;
    bool pinning_exhausted_ = false;
};

}  // namespace tensorlift
