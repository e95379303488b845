// Packing values into frames. The bytes depend on the values alone, on any machine.
#include <array>
#include <numeric>

#include "failure.h"
#include "packing/parallel.h"

namespace tensorlift::packing {
namespace {

// The sign, the exponent and 7 bits of the mantissa: all of a BF16, and the top half of an F32.
template <u32 width>
u32 top_of(const u8* values, u32 index) {
    return load<u16>(values + index * width + width - 2);
}

struct Table {
    std::array<u8, table_bytes> exponents{};
    u32 escapes;
};

// The seven commonest exponents, and among equally common ones the smaller.
template <u32 width>
Table choose_table(const u8* source, u32 values) {
    // Neighbours often share an exponent, and would wait for each other on a single counter.
    constexpr u32 ways = 8;
    u32 partial[ways][256] = {}, index = 0;
    for (; index + ways <= values; index += ways) {
        TENSORLIFT_UNROLL
        for (u32 way = 0; way < ways; ++way) {
            ++partial[way][u8(top_of<width>(source + index * width, way) >> 7)];
        }
    }
    for (; index < values; ++index) ++partial[0][u8(top_of<width>(source, index) >> 7)];
    std::array<int, 256> counts{};
    for (const auto& way : partial) {
        for (u32 exponent = 0; exponent < 256; ++exponent) counts[exponent] += way[exponent];
    }

    Table table{{}, values};
    for (u32 code = 1; code < table_bytes; ++code) {
        auto commonest = std::max_element(counts.begin(), counts.end());
        table.exponents[code] = static_cast<u8>(commonest - counts.begin());
        table.escapes -= *commonest;
        *commonest = -1;
    }
    return table;
}

// Returns how many escapes it wrote.
template <u32 width>
u32 pack_block(const u8* __restrict source, Table table, u8* __restrict block,
               u8* __restrict escapes) {
    u8 exponents[block_values], codes[block_values];
    for (u32 i = 0; i < block_values; ++i) {
        u32 top = top_of<width>(source, i);
        exponents[i] = u8(top >> 7);
        block[rests_at + i] = u8((top >> 8 & 0x80) | (top & 0x7F));
        if constexpr (width == 4) store(block + lows_at + 2 * i, load<u16>(source + 4 * i));
    }
    // Unlike a look-up, seven comparisons become vector instructions on any processor.
    for (u32 i = 0; i < block_values; ++i) {
        u8 found = 0;
        TENSORLIFT_UNROLL
        for (u8 code = 1; code < table_bytes; ++code) {
            found |= u8(-(exponents[i] == table.exponents[code])) & code;
        }
        codes[i] = found;
    }
    for (u32 byte = 0; byte < plane_bytes; ++byte) {
        u64 eight = load<u64>(codes + 8 * byte);
        TENSORLIFT_UNROLL
        for (u32 plane = 0; plane < 3; ++plane) {
            // The product has the lowest bit of each byte in its top byte.
            u64 bits = eight >> plane & 0x0101010101010101;
            block[plane * plane_bytes + byte] = u8(bits * 0x0102040810204080 >> 56);
        }
    }
    u32 count = 0;
    for (u32 at = 0; at < plane_bytes; at += 8) {
        u64 coded = load<u64>(block + at) | load<u64>(block + plane_bytes + at) |
                    load<u64>(block + 2 * plane_bytes + at);
        for (u64 left = ~coded; left; left &= left - 1) {
            escapes[count++] = exponents[8 * at + __builtin_ctzll(left)];
        }
    }
    return count;
}

// Stays inside `bytes` even if another thread changes the values meanwhile.
template <u32 width>
bool pack_frame(const u8* source, u32 values, u8* frame, u32 bytes) {
    Table table = choose_table<width>(source, values);
    u32 start = escapes_at(values, width);
    if (bytes != start + aligned(table.escapes)) return false;
    std::memset(frame, 0, blocks_at(values));
    std::memcpy(frame, table.exponents.data(), table_bytes);

    u32 written = 0;
    for (u32 number = 0; number < blocks_of(values); ++number) {
        const u8* from = source + number * block_values * width;
        u8 padded[block_values * width], escapes[block_values];
        if (u32 left = values - number * block_values; left < block_values) {
            std::memset(padded, 0, sizeof padded);
            std::memcpy(padded, from, left * width);
            for (u32 i = left; i < block_values; ++i) {
                store(padded + i * width + width - 2, u16(table.exponents[1] << 7));
            }
            from = padded;
        }
        u8* block = frame + blocks_at(values) + number * block_bytes(width);
        u32 count = pack_block<width>(from, table, block, escapes);
        if (written + count > table.escapes) return false;
        std::memcpy(frame + start + written, escapes, count);
        store(frame + table_bytes + 4 * number, written += count);
    }
    std::memset(frame + start + written, 0, bytes - start - written);
    return written == table.escapes;
}

std::size_t count_frames(u64 values, u32 width) {
    if (width != 2 && width != 4) throw misuse("only values of 2 or 4 bytes can be packed");
    return (values + frame_values - 1) / frame_values;
}

u32 values_in(std::size_t frame, u64 values) {
    return static_cast<u32>(std::min<u64>(frame_values, values - frame * frame_values));
}

}  // namespace

std::vector<u32> measure(const u8* source, u64 values, u32 width, const Threads& threads) {
    std::vector<u32> sizes(count_frames(values, width));
    auto choose = width == 2 ? choose_table<2> : choose_table<4>;
    for_each_frame(sizes.size(), values, threads, [&](std::size_t number) {
        u32 own = values_in(number, values);
        Table table = choose(source + number * frame_values * width, own);
        sizes[number] = escapes_at(own, width) + aligned(table.escapes);
    });
    return sizes;
}

bool pack(const u8* source, u64 values, u32 width, const std::vector<u32>& sizes, u8* target,
          const Threads& threads) {
    if (sizes.size() != count_frames(values, width)) throw misuse("each frame needs one size");
    std::vector<u64> starts(sizes.size());
    std::exclusive_scan(sizes.begin(), sizes.end(), starts.begin(), u64{0});
    auto pack_one = width == 2 ? pack_frame<2> : pack_frame<4>;
    std::atomic<bool> unchanged{true};
    for_each_frame(sizes.size(), values, threads, [&](std::size_t number) {
        const u8* from = source + number * frame_values * width;
        if (!pack_one(from, values_in(number, values), target + starts[number], sizes[number])) {
            unchanged = false;
        }
    });
    return unchanged;
}

}  // namespace tensorlift::packing
