// The pinned buffers that bytes pass through between the host and a GPU.
#include "core/ring.h"

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>
#include <utility>

#include "failure.h"

namespace tensorlift {
namespace {

// The driver would fault the pages in one at a time, and under its lock.
void touch(const Buffer& buffer, std::size_t threads) {
    std::atomic<std::size_t> next{0};
    auto touch_pages = [&] {
        for (std::size_t at; (at = next.fetch_add(huge_page_bytes)) < buffer.size();) {
            std::size_t end = std::min<std::size_t>(at + huge_page_bytes, buffer.size());
            for (; at < end; at += 4096) buffer.data()[at] = std::byte{0};
        }
    };
    std::vector<std::thread> helpers;
    threads = std::min<std::size_t>(threads, buffer.size() / (2 * huge_page_bytes));
    helpers.reserve(threads);
    try {
        while (helpers.size() + 1 < threads) helpers.emplace_back(touch_pages);
    } catch (const std::system_error&) {
        // Fewer threads do the same work.
    }
    touch_pages();
    for (std::thread& helper : helpers) helper.join();
}

}  // namespace

Slab::Slab(std::size_t bytes, Gpu& gpu, std::size_t threads) : buffer_(bytes), pinned_by_(gpu) {
    touch(buffer_, threads);
    Gpu::Scope scope(gpu);
    pinned_ = cuda::driver().cuMemHostRegister_v2(data(), bytes, cuda::host_register_portable) ==
              cuda::success;
}

Slab::~Slab() {
    if (pinned_ && !unpin(data(), pinned_by_)) buffer_.abandon();
}

bool unpin(std::byte* memory, Gpu& gpu) {
    try {
        Gpu::Scope scope(gpu);
        return cuda::driver().cuMemHostUnregister(memory) == cuda::success;
    } catch (const Failure&) {
        return false;
    }
}

Slots make_slots(std::size_t count, std::size_t slot_bytes, Gpu& gpu, std::size_t threads) {
    auto slab = std::make_shared<Slab>(count * slot_bytes, gpu, threads);
    while (!slab->pinned() && count > 1) {
        slab.reset();
        count /= 2;
        slab = std::make_shared<Slab>(count * slot_bytes, gpu, threads);
    }
    Slots slots;
    for (std::size_t index = 0; index < count; ++index) {
        slots.push_back(std::make_unique<Slot>(Slot{{slab->data() + index * slot_bytes}, slab}));
    }
    return slots;
}

std::unique_ptr<Slot> Ring::take() {
    auto slot = std::move(free_.back());
    free_.pop_back();
    return slot;
}

std::size_t Ring::shortfall(std::size_t slots, std::size_t bytes_each) const {
    std::size_t wanted = std::clamp<std::size_t>(slots * bytes_each / slot_bytes_, 1, slots);
    if (pinning_exhausted_ || slots_ + growing_ >= wanted) return 0;
    return wanted - slots_ - growing_;
}

void Ring::end_growth(std::size_t count, Slots made) {
    growing_ -= count;
    if (made.empty()) return;
    bool pinned = made.front()->slab->pinned();
    if (!pinned || made.size() < count) pinning_exhausted_ = true;
    if (!pinned && slots_ > 0) return;
    slots_ += made.size();
    for (auto& slot : made) give_back(std::move(slot));
}

Slots Ring::reset(std::size_t slot_bytes) {
    Slots slots = std::move(free_);
    *this = Ring();
    slot_bytes_ = slot_bytes;
    return slots;
}

}  // namespace tensorlift
