// Looking into the kernel's page cache, and filling it. Both affect speed only.
#pragma once

#include <cstdint>
#include <optional>

#include "os/file.h"

namespace tensorlift {

// The share of the file that is cached, from a sample. Nothing where the kernel does not say.
std::optional<double> cached_share(const File& file);

// Caches a range in huge pages, from which every later read is about twice as fast. It leaves
// FUSE and network mounts to plain reads, whose requests are the ones that those are tuned for.
void fill_cache(const File& file, std::uint64_t offset, std::uint64_t bytes);

// Filling reads whole huge pages, which a small read should not wait for.
constexpr std::uint64_t least_fill_bytes = 256 << 10;

// Fills the cache, and then reads what that has left out, with no use for the bytes.
void read_into_cache(const File& file, std::uint64_t offset, std::uint64_t bytes);

// A read-only mapping of whole pages of a file, for a driver to pin. The CPU must never touch it:
// that would raise SIGBUS if the file had shrunk.
class CachedPages {
public:
    // Throws where the file cannot be mapped, or no longer has these pages.
    CachedPages(const File& file, std::uint64_t offset, std::uint64_t bytes);

    std::byte* begin() const { return begin_; }
    std::size_t size() const { return size_; }

    // Pinned pages stay cached without it, and are no memory of this process.
    void leave_resident_set() const;
    void abandon() { mapping_.abandon(); }

private:
    Mapping mapping_;
    std::byte* begin_;
    std::size_t size_;
};

}  // namespace tensorlift
