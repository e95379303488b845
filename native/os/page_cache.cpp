// Looking into the kernel's page cache, and filling it. Both affect speed only.
#include "os/page_cache.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <random>
#include <utility>

#include "failure.h"
#include "os/filesystem.h"
#include "os/pages.h"

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ \
    22  // Linux 5.14. Older kernels refuse it, and plain reads fill the cache.
#endif

namespace tensorlift {
namespace {

constexpr std::uint64_t most_samples = 32;

bool resident(const Mapping& mapping, std::uint64_t offset) {
    unsigned char state = 0;
    return mincore(mapping.data() + offset, 1, &state) != 0 || (state & 1);
}

long blocks_read_by_this_thread() {
    rusage usage{};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_inblock;
}

std::optional<bool> readable_without_disk(const File& file, std::uint64_t offset) {
    char byte = 0;
    iovec target{&byte, 1};
    long blocks_before = blocks_read_by_this_thread();
    ssize_t result = preadv2(file.descriptor(), &target, 1, static_cast<off_t>(offset), RWF_NOWAIT);
    if (result < 0 && errno != EAGAIN) return std::nullopt;
    // The call starts to read a missing page, and a fast disk can deliver it before the call ends.
    return result == 1 && blocks_read_by_this_thread() == blocks_before;
}

// Asked for every chunk, so a thread remembers its last filesystem and spares it the round trip.
bool is_local(const File& file) {
    thread_local std::optional<std::pair<std::uint32_t, std::uint32_t>> last_device;
    thread_local bool local = false;
    struct statx status{};
    if (statx(file.descriptor(), "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, 0, &status) != 0) {
        return on_local_filesystem(file);
    }
    std::pair<std::uint32_t, std::uint32_t> device{status.stx_dev_major, status.stx_dev_minor};
    if (device != std::exchange(last_device, device)) local = on_local_filesystem(file);
    return local;
}

}  // namespace

std::optional<double> cached_share(const File& file) {
    if (file.descriptor() < 0 || file.size() == 0) return 1.0;

    // For a file that we may not write, mincore calls every page cached, even one past the end.
    std::uint64_t past_end = round_up(file.size(), huge_page_bytes) + huge_page_bytes;
    Mapping mapping(past_end + 1, PROT_READ, MAP_SHARED, file.descriptor(), 0);
    bool mincore_works = mapping && !resident(mapping, past_end);

    std::uint64_t pages = round_up(file.size(), page_bytes()) / page_bytes();
    std::uint64_t samples = std::min(pages, most_samples);
    // A refused read starts to cache its page, so no two calls may ask for the same pages.
    std::minstd_rand random(
        static_cast<unsigned>(std::chrono::steady_clock::now().time_since_epoch().count()));
    double cached = 0;
    for (std::uint64_t sample = 0; sample < samples; ++sample) {
        std::uint64_t page = sample * pages / samples + random() % (pages / samples);
        std::uint64_t offset = page * page_bytes();
        auto hit = mincore_works ? resident(mapping, offset) : readable_without_disk(file, offset);
        if (!hit) return std::nullopt;
        cached += *hit;
    }
    return cached / static_cast<double>(samples);
}

// The mapping reaches out to huge pages, which the kernel then maps in one step each.
CachedPages::CachedPages(const File& file, std::uint64_t offset, std::uint64_t bytes)
    : mapping_(round_up(offset % huge_page_bytes + bytes, huge_page_bytes), PROT_READ, MAP_SHARED,
               file.descriptor(), round_down(offset, huge_page_bytes)) {
    if (!mapping_ || !mapping_.advise(MADV_DONTFORK)) throw system_failure("mmap", errno);
    // Such a mount must be able to drop its pages when another machine writes to the file.
    if (!is_local(file)) throw misuse("they are on a FUSE or network mount");
    begin_ = mapping_.data() + round_down(offset % huge_page_bytes, page_bytes());
    size_ = round_up(offset % page_bytes() + bytes, page_bytes());
    // Here, since the driver would do it under its lock. An old kernel leaves it to the driver.
    if (madvise(begin_, size_, MADV_POPULATE_READ) != 0 && errno != EINVAL) {
        throw system_failure("madvise", errno);
    }
}

void CachedPages::leave_resident_set() const { mapping_.advise(MADV_DONTNEED); }

void fill_cache(const File& file, std::uint64_t offset, std::uint64_t bytes) {
    if (!is_local(file)) return;
    // The mapping is never touched: where a touch would raise SIGBUS, populating just fails, and
    // the read that follows reports why. One page at a time keeps the resident size small.
    for (std::uint64_t page = round_down(offset, huge_page_bytes); page < offset + bytes;
         page += huge_page_bytes) {
        Mapping window(page_bytes(), PROT_READ, MAP_SHARED, file.descriptor(), page);
        if (!window.advise(MADV_HUGEPAGE) || !window.advise(MADV_POPULATE_READ)) return;
    }
}

void read_into_cache(const File& file, std::uint64_t offset, std::uint64_t bytes) {
    fill_cache(file, offset, bytes);
    std::vector<std::byte> unused(1 << 20);
    for (std::uint64_t at = 0; at < bytes; at += unused.size()) {
        file.read(offset + at, unused.data(), std::min<std::uint64_t>(unused.size(), bytes - at));
    }
}

}  // namespace tensorlift
