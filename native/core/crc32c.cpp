// CRC32C, the Castagnoli checksum of iSCSI and ext4.
#include "core/crc32c.h"

#include <array>
#include <cstring>

#include "checksum/polynomial.h"

#if defined(__x86_64__)
#include <immintrin.h>
#define TENSORLIFT_CRC_TARGET __attribute__((target("sse4.2")))
#define TENSORLIFT_CRC_WORD _mm_crc32_u64
#define TENSORLIFT_CRC_AVAILABLE __builtin_cpu_supports("sse4.2")
#elif defined(__aarch64__) && !defined(__clang__)
#include <arm_acle.h>

#include "os/cpu.h"
#define TENSORLIFT_CRC_TARGET __attribute__((target("+crc")))
#define TENSORLIFT_CRC_WORD __crc32cd
#define TENSORLIFT_CRC_AVAILABLE has_crc_instructions()
#endif

namespace tensorlift {
namespace {

using namespace checksum;

// Entry n moves a checksum past 2^n bytes.
constexpr auto strides = [] {
    std::array<std::uint32_t, 64> powers{one >> 8};
    for (std::size_t n = 1; n < powers.size(); ++n)
        powers[n] = multiply(powers[n - 1], powers[n - 1]);
    return powers;
}();

constexpr auto byte_table = [] {
    std::array<std::uint32_t, 256> table{};
    for (std::uint32_t byte = 0; byte < table.size(); ++byte)
        table[byte] = multiply(byte, strides[0]);
    return table;
}();

std::uint32_t advance_bytes(std::uint32_t state, const std::byte* data, std::size_t bytes) {
    for (; bytes; --bytes) {
        state = (state >> 8) ^ byte_table[(state ^ std::to_integer<std::uint32_t>(*data++)) & 0xFF];
    }
    return state;
}

#ifdef TENSORLIFT_CRC_TARGET
std::uint64_t word_at(const std::byte* data) {
    std::uint64_t word;
    std::memcpy(&word, data, sizeof word);
    return word;
}

TENSORLIFT_CRC_TARGET std::uint32_t advance_words(std::uint64_t state, const std::byte* data,
                                                  std::size_t bytes) {
    // The instruction takes three cycles and can start one each cycle, so three lanes run at once.
    if (std::size_t lane = bytes / 24 * 8; lane >= 2048) {
        std::uint64_t second = 0, third = 0;
        for (std::size_t at = 0; at < lane; at += 8) {
            state = TENSORLIFT_CRC_WORD(state, word_at(data + at));
            second = TENSORLIFT_CRC_WORD(second, word_at(data + lane + at));
            third = TENSORLIFT_CRC_WORD(third, word_at(data + 2 * lane + at));
        }
        std::uint32_t past_lane = crc32c_share(one, lane);
        state = multiply(multiply(state, past_lane) ^ second, past_lane) ^ third;
        data += 3 * lane;
        bytes -= 3 * lane;
    }
    for (; bytes >= 8; data += 8, bytes -= 8) state = TENSORLIFT_CRC_WORD(state, word_at(data));
    return advance_bytes(state, data, bytes);
}
#endif

#ifdef __x86_64__
constexpr std::size_t fold_bytes = 128;

// Twice as fast again. Carry-less products move a block forward onto the next without changing
// the checksum, until one block stands for all before it. Needs at least one block.
__attribute__((target("avx2,vpclmulqdq"))) std::uint32_t advance_folding(std::uint32_t state,
                                                                         const std::byte* data,
                                                                         std::size_t bytes) {
    constexpr std::uint32_t early = power_of_x(8 * fold_bytes + 31),
                            late = power_of_x(8 * fold_bytes - 33);
    const __m256i factors = _mm256_set_epi64x(late, early, late, early);
    __m256i block[fold_bytes / sizeof(__m256i)];
    std::memcpy(block, data, fold_bytes);
    block[0] ^= _mm256_set_epi64x(0, 0, 0, state);
    for (data += fold_bytes, bytes -= fold_bytes; bytes >= fold_bytes; bytes -= fold_bytes) {
#pragma GCC unroll 4
        for (__m256i& part : block) {
            part = _mm256_clmulepi64_epi128(part, factors, 0x00) ^
                   _mm256_clmulepi64_epi128(part, factors, 0x11) ^
                   _mm256_loadu_si256(reinterpret_cast<const __m256i*>(data));
            data += sizeof part;
        }
    }
    std::byte folded[fold_bytes];
    std::memcpy(folded, block, fold_bytes);
    return advance_words(advance_words(0, folded, fold_bytes), data, bytes);
}
#endif

}  // namespace

std::uint32_t crc32c_portable(const std::byte* data, std::size_t bytes) {
    return ~advance_bytes(0xFFFFFFFF, data, bytes);
}

std::uint32_t crc32c(const std::byte* data, std::size_t bytes) {
#ifdef __x86_64__
    if (bytes >= fold_bytes && __builtin_cpu_supports("avx2") &&
        __builtin_cpu_supports("vpclmulqdq")) {
        return ~advance_folding(0xFFFFFFFF, data, bytes);
    }
#endif
    return crc32c_without_vectors(data, bytes);
}

std::uint32_t crc32c_without_vectors(const std::byte* data, std::size_t bytes) {
#ifdef TENSORLIFT_CRC_TARGET
    if (TENSORLIFT_CRC_AVAILABLE) return ~advance_words(0xFFFFFFFF, data, bytes);
#endif
    return crc32c_portable(data, bytes);
}

std::uint32_t crc32c_share(std::uint32_t part, std::uint64_t bytes_after) {
    for (std::size_t n = 0; bytes_after; ++n, bytes_after >>= 1) {
        if (bytes_after & 1) part = multiply(part, strides[n]);
    }
    return part;
}

}  // namespace tensorlift
