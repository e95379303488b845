// CRC32C, the Castagnoli checksum of iSCSI and ext4.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tensorlift {

std::uint32_t crc32c(const std::byte* data, std::size_t bytes);

// What `crc32c` falls back on, in turn, where the processor lacks an instruction.
std::uint32_t crc32c_without_vectors(const std::byte* data, std::size_t bytes);
std::uint32_t crc32c_portable(const std::byte* data, std::size_t bytes);

// A part's share in the checksum of a whole that has `bytes_after` more bytes. The checksum of the
// whole is the XOR of its parts' shares, so parts can finish in any order.
std::uint32_t crc32c_share(std::uint32_t part, std::uint64_t bytes_after);

}  // namespace tensorlift
