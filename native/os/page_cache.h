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

}  // namespace tensorlift
