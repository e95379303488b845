// What the threads of the checksum kernel do. A CPU can run each step for all of them in a loop.
//
// Apart from its first and last value, a CRC is the sum of its words, each times x to the power of
// the bits from there to the end. So words can be summed in any grouping:
// - A span of memory is cut into tiles. A block sums one tile, and the host joins the tiles' sums.
// - A tile is read in rounds, in which neighbouring threads load neighbouring 16 bytes.
// - A thread keeps a sum for each of its four words, and moves it past one round at a time.
// Rounds are aligned in memory. Bytes of a round that lie outside the span count as zeros.
#pragma once

#include "checksum/polynomial.h"

namespace tensorlift::checksum {

constexpr u32 threads_per_tile = 256;
constexpr u32 round_bytes = threads_per_tile * sizeof(Words);
constexpr u32 tile_bytes = 32 * round_bytes;
constexpr u32 spans_per_launch = 120;

constexpr u32 past_word = power_of_x(32);
constexpr u32 past_round = power_of_x(8 * round_bytes);

struct Span {
    u64 begin, end;  // Addresses. A span is not empty.
    u32 first_tile;  // In the launch.
};

// The kernel's one argument.
struct Launch {
    u32* sums;  // Gets one for each tile.
    u32 span_count;
    Span spans[spans_per_launch];
    u32 past_rest_of_round[threads_per_tile];  // From each thread's last word.
};
static_assert(sizeof(Span) == 24 && sizeof(Launch) == 3920, "the host and the GPU must agree");

// Products with `past_round`, for each digit of a word. A digit has five bits so that its entries
// lie in the 32 banks of shared memory, one in each. No two lookups of a warp then conflict.
constexpr u32 digit_bits = 5, digit_values = 32, digits = 7;
using Table = u32[digits][digit_values];
static_assert(digits * digit_values <= threads_per_tile);

TENSORLIFT_SHARED u64 start_of_round(u64 address) { return address / round_bytes * round_bytes; }
TENSORLIFT_SHARED u64 end_of_rounds(u64 end) { return start_of_round(end + round_bytes - 1); }

TENSORLIFT_SHARED void fill_table(Table& table, u32 thread) {
    u32 digit = thread / digit_values, value = thread % digit_values;
    if (digit < digits) table[digit][value] = multiply(value << digit * digit_bits, past_round);
}

TENSORLIFT_SHARED u32 move_past_round(const Table& table, u32 sum) {
    u32 moved = 0;
    TENSORLIFT_UNROLL
    for (u32 digit = 0; digit < digits; ++digit) {
        moved ^= table[digit][(sum >> digit * digit_bits) % digit_values];
    }
    return moved;
}

TENSORLIFT_SHARED Span span_of(const Launch& launch, u32 tile) {
    u32 low = 0, high = launch.span_count;
    while (high - low > 1) {
        u32 middle = (low + high) / 2;
        (launch.spans[middle].first_tile <= tile ? low : high) = middle;
    }
    return launch.spans[low];
}

// It touches no byte outside the span.
TENSORLIFT_SHARED Words load_words(const Span& span, u64 address) {
    if (address >= span.begin && address + sizeof(Words) <= span.end) {
        return load<Words>(reinterpret_cast<const u8*>(address));
    }
    Words words = {};
    TENSORLIFT_UNROLL
    for (u32 i = 0; i < sizeof(Words); ++i) {
        if (address + i < span.begin || address + i >= span.end) continue;
        words.at[i / 4] |= u32{*reinterpret_cast<const u8*>(address + i)} << 8 * (i % 4);
    }
    return words;
}

// The XOR of all threads' shares is the sum of the tile, up to the end of its last round.
TENSORLIFT_SHARED u32 share_of_thread(const Launch& launch, const Table& table, u32 tile,
                                      u32 thread) {
    const Span span = span_of(launch, tile);
    u64 begin = start_of_round(span.begin) + u64{tile - span.first_tile} * tile_bytes;
    Words sums = {};
    for (u64 round = begin; round < begin + tile_bytes && round < span.end; round += round_bytes) {
        Words words = load_words(span, round + thread * sizeof(Words));
        TENSORLIFT_UNROLL
        for (u32 i = 0; i < 4; ++i) sums.at[i] = move_past_round(table, sums.at[i]) ^ words.at[i];
    }
    u32 share = sums.at[0];
    TENSORLIFT_UNROLL
    for (u32 i = 1; i < 4; ++i) share = multiply(share, past_word) ^ sums.at[i];
    return multiply(share, launch.past_rest_of_round[thread]);
}

}  // namespace tensorlift::checksum
