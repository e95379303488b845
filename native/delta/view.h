// Where some words of a tensor lie in memory.
#pragma once

#include "cuda/shared_code.h"

namespace tensorlift::delta {

constexpr u32 most_dimensions = 6;

struct Dimension {
    u64 count;
    u64 step;          // In the tensor's word indices.
    long long stride;  // In bytes of memory.
};

// The innermost dimension comes first. A word's ordinal is its number in that order.
struct View {
    u8* address;
    u64 first;  // The index of the word at `address`.
    u32 width;  // The bytes of a word: 1, 2 or 4.
    u32 rank;   // At least 1.
    Dimension dimensions[most_dimensions];
};

// A word, and those that follow it in the innermost dimension.
struct Stretch {
    u8* address;
    u64 index;
    u64 words;
};

// From an ordinal of the view, up to `end` at most.
TENSORLIFT_SHARED Stretch stretch_at(const View& view, u64 ordinal, u64 end) {
    Stretch stretch{view.address, view.first, end - ordinal};
    TENSORLIFT_ROLLED
    for (u32 i = 0; i < view.rank; ++i) {
        const Dimension& it = view.dimensions[i];
        u64 outer = ordinal < it.count ? 0 : ordinal / it.count, place = ordinal - outer * it.count;
        if (i == 0 && it.count - place < stretch.words) stretch.words = it.count - place;
        stretch.address += static_cast<long long>(place) * it.stride;
        stretch.index += place * it.step;
        ordinal = outer;
    }
    return stretch;
}

// Null where the view lacks that word. Each step must exceed all that the inner dimensions span.
TENSORLIFT_SHARED u8* address_of(const View& view, u64 index) {
    if (index < view.first) return nullptr;
    u64 rest = index - view.first;
    u8* address = view.address;
    TENSORLIFT_ROLLED
    for (u32 i = view.rank; i--;) {
        const Dimension& it = view.dimensions[i];
        u64 place = it.step == 1 ? rest : rest / it.step;
        if (place >= it.count) return nullptr;
        rest -= place * it.step;
        address += static_cast<long long>(place) * it.stride;
    }
    return rest ? nullptr : address;
}

TENSORLIFT_SHARED u32 load_word(const u8* from, u32 width) {
    return width == 2 ? load<u16>(from) : width == 4 ? load<u32>(from) : *from;
}

TENSORLIFT_SHARED void store_word(u8* to, u32 word, u32 width) {
    width == 2 ? store(to, u16(word)) : width == 4 ? store(to, word) : store(to, u8(word));
}

template <u32 width>
TENSORLIFT_SHARED u32 word_in(const Words& words, u32 number) {
    return words.at[number * width / 4] >> number * width % 4 * 8 & ~0u >> (32 - 8 * width);
}

TENSORLIFT_SHARED bool holds_vectors(const u8* address) {
    return reinterpret_cast<u64>(address) % sizeof(Words) == 0;
}

}  // namespace tensorlift::delta
