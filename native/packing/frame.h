// A frame of packed values, as docs/packing.md lays it out, and the code that decodes 32 of them.
// The GPU kernel is compiled from this too.
#pragma once

#include "cuda/shared_code.h"

namespace tensorlift::packing {

constexpr u32 group_values = 32;  // One word of each bit plane.
constexpr u32 block_values = 1024;
constexpr u32 frame_values = 256 * block_values;
constexpr u32 block_groups = block_values / group_values;
constexpr u32 alignment = 16;

constexpr u32 table_bytes = 8;
constexpr u32 plane_bytes = block_values / 8;
constexpr u32 rests_at = 3 * plane_bytes;  // In a block: each value's sign and 7 bits of mantissa,
constexpr u32 lows_at = rests_at + block_values;  // and for F32 the other 16 bits.

TENSORLIFT_SHARED u32 aligned(u32 bytes) { return (bytes + alignment - 1) / alignment * alignment; }
TENSORLIFT_SHARED u32 blocks_of(u32 values) { return (values + block_values - 1) / block_values; }
TENSORLIFT_SHARED u32 block_bytes(u32 width) { return lows_at + (width - 2) * block_values; }
TENSORLIFT_SHARED u32 blocks_at(u32 values) { return aligned(table_bytes + 4 * blocks_of(values)); }
TENSORLIFT_SHARED u32 escapes_at(u32 values, u32 width) {
    return blocks_at(values) + blocks_of(values) * block_bytes(width);
}

// A frame to decode. These fields are trusted, and nothing that `source` points to is.
struct Frame {
    const u8* source;
    u8* target;  // For the value `first`.
    u32 bytes;   // At least `escapes_at`.
    u32 values;
    u32 width;        // The bytes of a value: 2 or 4.
    u32 first, last;  // The values that are wanted.
};

struct Block {
    u64 table;  // Byte c is the exponent that code c stands for.
    const u8* bytes;
    const u8* escapes;
    u32 escapes_before_group;
};

// The one check on a file's data. If it passes, each code 0 of the block has an escape in the
// frame.
TENSORLIFT_SHARED bool open_block(const Frame& frame, u32 number, u32 group, Block& block) {
    const u8* counts = frame.source + table_bytes;
    u32 begin = number ? load<u32>(counts + 4 * (number - 1)) : 0;
    u32 end = load<u32>(counts + 4 * number);
    u32 start = escapes_at(frame.values, frame.width), room = frame.bytes - start;
    if (begin > end || end > room) return false;
    if (number + 1 == blocks_of(frame.values) && aligned(end) != room) return false;

    block.table = load<u64>(frame.source);
    block.bytes = frame.source + blocks_at(frame.values) + number * block_bytes(frame.width);
    block.escapes = frame.source + start + begin;
    block.escapes_before_group = 0;
    u32 escapes = 0;
    for (u32 word = 0; word < block_groups; word += 4) {
        const u8* at = block.bytes + 4 * word;
        Words low = load<Words>(at), middle = load<Words>(at + plane_bytes);
        Words high = load<Words>(at + 2 * plane_bytes);
        TENSORLIFT_UNROLL
        for (u32 i = 0; i < 4; ++i) {
            if (word + i == group) block.escapes_before_group = escapes;
            escapes += count_bits(~(low.at[i] | middle.at[i] | high.at[i]));
        }
    }
    return escapes == end - begin;
}

// Writes those values of a group that are wanted. Returns where the next group's escapes start.
template <u32 width>
TENSORLIFT_SHARED const u8* decode_group(const Frame& frame, const Block& block, u32 group,
                                         u32 first_value, const u8* escapes) {
    constexpr u32 per_word = 4 / width, per_vector = 4 * per_word;
    u32 low = load<u32>(block.bytes + 4 * group);
    u32 middle = load<u32>(block.bytes + plane_bytes + 4 * group);
    u32 high = load<u32>(block.bytes + 2 * plane_bytes + 4 * group);
    const u8* rests = block.bytes + rests_at + group_values * group;
    const u8* lows = block.bytes + (width == 4 ? lows_at + 2 * group_values * group : 0);

    for (u32 done = 0; done < group_values; done += per_vector) {
        u64 rest = width == 2 ? load<u64>(rests + done) : load<u32>(rests + done);
        u64 low_halves = width == 4 ? load<u64>(lows + 2 * done) : 0;
        Words out = {};
        TENSORLIFT_UNROLL
        for (u32 i = 0; i < per_vector; ++i) {
            u32 code = (low >> i & 1) | (middle >> i & 1) << 1 | (high >> i & 1) << 2;
            u32 exponent = code ? u8(block.table >> 8 * code) : *escapes++;
            u32 byte = u8(rest >> 8 * i);
            u32 top = (byte & 0x80) << 8 | exponent << 7 | (byte & 0x7F);
            if constexpr (width == 2) {
                out.at[i / 2] |= top << 16 * (i % 2);
            } else {
                out.at[i] = top << 16 | u16(low_halves >> 16 * i);
            }
        }
        low >>= per_vector, middle >>= per_vector, high >>= per_vector;

        u32 value = first_value + done;
        if (value >= frame.first && value + per_vector <= frame.last) {
            u8* target = frame.target + (value - frame.first) * width;
            if (reinterpret_cast<u64>(target) % sizeof(Words) == 0) {
                store(target, out);
                continue;
            }
        }
        TENSORLIFT_UNROLL
        for (u32 i = 0; i < per_vector; ++i) {
            if (value + i < frame.first || value + i >= frame.last) continue;
            u8* target = frame.target + (value + i - frame.first) * width;
            if constexpr (width == 2) {
                store(target, u16(out.at[i / 2] >> 16 * (i % 2)));
            } else {
                store(target, out.at[i]);
            }
        }
    }
    return escapes;
}

}  // namespace tensorlift::packing
