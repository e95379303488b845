// A block of changes, as docs/delta-format.md lays it out. One thread reads or writes a group.
// Bytes are taken one by one, so a block may lie at any address.
#pragma once

#include "cuda/shared_code.h"

namespace tensorlift::delta {

constexpr u32 group_changes = 128;
constexpr u32 count_bytes = 4;  // A block starts with its number of changes,
constexpr u32 entry_bytes = 8;  // and then has an entry for each group.
constexpr u32 order_bytes = 2;  // A group starts with the orders of its two codes.
constexpr u32 most_order = 31;

// These fields are trusted, and nothing that `source` points to is.
struct Block {
    const u8* source;
    u64 first;  // The index in the tensor of the word at position 0.
    u32 words;
    u32 bytes;
};

struct alignas(8) Change {
    u32 position;
    u32 difference;  // Twice 1 less than its magnitude, plus 1 if it is negative.
};

TENSORLIFT_SHARED u32 difference_between(u32 before, u32 after, u32 width) {
    u32 unused = 32 - 8 * width;
    int difference = int((after - before) << unused) >> unused;
    return difference > 0 ? u32(difference - 1) << 1 : u32(~difference) << 1 | 1;
}

TENSORLIFT_SHARED u32 with_difference(u32 word, u32 difference, u32 width) {
    u32 sum = difference & 1 ? word + ~(difference >> 1) : word + (difference >> 1) + 1;
    return sum & ~0u >> (32 - 8 * width);
}

TENSORLIFT_SHARED u32 groups_of(u32 changes) {
    return changes / group_changes + (changes % group_changes != 0);
}

TENSORLIFT_SHARED u32 changes_in(u32 group, u32 changes) {
    u32 left = changes - group * group_changes;
    return left < group_changes ? left : group_changes;
}

#ifdef __CUDACC__
TENSORLIFT_SHARED u32 bit_length(u32 number) { return 32 - __clz(number); }
TENSORLIFT_SHARED u32 trailing_zeros(u64 bits) { return __ffsll(bits) - 1; }
#else
inline u32 bit_length(u32 number) { return number ? 32 - __builtin_clz(number) : 0; }
inline u32 trailing_zeros(u64 bits) { return __builtin_ctzll(bits); }
#endif

TENSORLIFT_SHARED u32 read_u32(const u8* from) {
    return from[0] | from[1] << 8 | from[2] << 16 | u32(from[3]) << 24;
}

TENSORLIFT_SHARED void write_u32(u8* to, u32 number) {
    for (u32 i = 0; i < 4; ++i) to[i] = u8(number >> 8 * i);
}

// Reading. Each function returns false, or 0, where the block is damaged.

class BitReader {
public:
    TENSORLIFT_SHARED BitReader(const u8* begin, const u8* end) : next_(begin), end_(end) {}

    TENSORLIFT_SHARED bool take(u32 count, u32& number) {
        if (held_ < count) refill();
        if (held_ < count) return false;
        number = u32(bits_ & ((1ull << count) - 1));
        bits_ >>= count, held_ -= count;
        return true;
    }

    TENSORLIFT_SHARED bool take_code(u32 order, u32& number) {
        if (held_ < 33) refill();
        u32 zeros = trailing_zeros(bits_ | 1ull << 33);
        if (order + zeros > 32 || zeros >= held_) return false;
        bits_ >>= zeros + 1, held_ -= zeros + 1;
        u32 count = order + zeros - (zeros != 0);
        if (!take(count, number)) return false;
        number |= u32(zeros != 0) << count;
        return true;
    }

    TENSORLIFT_SHARED bool in_last_byte() const { return next_ == end_ && held_ < 8; }

private:
    TENSORLIFT_SHARED void refill() {
#ifndef __CUDACC__
        if (end_ - next_ >= 8) {  // The bits above those held come again with the next refill.
            bits_ |= load<u64>(next_) << held_;
            next_ += (63 - held_) / 8, held_ |= 56;
            return;
        }
#endif
        TENSORLIFT_ROLLED
        for (; held_ <= 56 && next_ != end_; held_ += 8) bits_ |= u64(*next_++) << held_;
    }

    const u8 *next_, *end_;
    u64 bits_ = 0;
    u32 held_ = 0;
};

// The block's number of changes. Their entries lie inside it.
TENSORLIFT_SHARED u32 open_block(const Block& block) {
    if (block.bytes < count_bytes) return 0;
    u32 changes = read_u32(block.source);
    return groups_of(changes) <= (block.bytes - count_bytes) / entry_bytes ? changes : 0;
}

struct Group {
    u32 changes;
    u32 position, limit;  // Of its first change, and what all of its positions are below.
    u32 begin, end;       // Its bytes in the block.
};

TENSORLIFT_SHARED bool open_group(const Block& block, u32 changes, u32 number, Group& group) {
    u32 groups = groups_of(changes), codes_at = count_bytes + entry_bytes * groups;
    const u8* entry = block.source + count_bytes + entry_bytes * number;
    bool last = number + 1 == groups;
    group.changes = changes_in(number, changes);
    group.position = read_u32(entry);
    group.limit = last ? block.words : read_u32(entry + entry_bytes);
    group.begin = number ? read_u32(entry - 4) : codes_at;
    group.end = read_u32(entry + 4);
    return group.position < group.limit && group.limit <= block.words && codes_at <= group.begin &&
           u64(group.begin) + order_bytes < group.end &&
           (last ? group.end == block.bytes : group.end < block.bytes);
}

// Gives `take` each change up to the first damage. Their positions rise, and are below the limit.
template <class Take>
TENSORLIFT_SHARED bool read_group(const Block& block, const Group& group, Take take) {
    const u8* bytes = block.source + group.begin;
    u32 gap_order = bytes[0], size_order = bytes[1], position = group.position;
    if (gap_order > most_order || size_order > most_order) return false;
    BitReader reader(bytes + order_bytes, block.source + group.end);
    TENSORLIFT_ROLLED
    for (u32 left = group.changes;;) {
        u32 negative, size, gap;
        if (!reader.take(1, negative) || !reader.take_code(size_order, size) || size >> 31) {
            return false;
        }
        take(Change{position, size << 1 | negative});
        if (!--left) return reader.in_last_byte();
        if (!reader.take_code(gap_order, gap) || gap >= group.limit - position - 1) return false;
        position += gap + 1;
    }
}

// Writing.

class BitWriter {
public:
    TENSORLIFT_SHARED explicit BitWriter(u8* target) : next_(target) {}

    TENSORLIFT_SHARED void put(u32 count, u64 number) {
        bits_ |= number << held_;
        TENSORLIFT_ROLLED
        for (held_ += count; held_ >= 8; held_ -= 8, bits_ >>= 8) *next_++ = u8(bits_);
    }

    TENSORLIFT_SHARED void put_code(u32 order, u32 number) {
        u32 length = bit_length(number), zeros = length > order ? length - order : 0;
        u32 count = order + zeros - (zeros != 0);
        put(zeros + 1, 1ull << zeros);
        put(count, number & ((1ull << count) - 1));
    }

    TENSORLIFT_SHARED void finish() { put(7, 0); }

private:
    u8* next_;
    u64 bits_ = 0;
    u32 held_ = 0;
};

TENSORLIFT_SHARED u32 code_bits(u32 order, u32 number) {
    u32 length = bit_length(number);
    return length > order ? 2 * length - order : order + 1;
}

// The lowest order that gives the fewest bits. Raising an order by 1 adds a bit to each number that
// fits in it, and takes one from each that is at least two bits longer.
template <class Number>
TENSORLIFT_SHARED u32 best_order(u32 count, Number number) {
    u32 order = 0;
    TENSORLIFT_ROLLED
    for (u32 step = 16; step; step /= 2) {
        int added = 0;
        for (u32 i = 0; i < count; ++i) {
            u32 above = number(i) >> (order + step - 1);
            added += int(above == 0) - int(above > 1);
        }
        if (added < 0) order += step;
    }
    return order;
}

struct alignas(4) GroupPlan {
    u16 bytes;
    u8 gap_order, size_order;
};

TENSORLIFT_SHARED u32 gap_after(const Change* change) {
    return change[1].position - change[0].position - 1;
}

TENSORLIFT_SHARED GroupPlan plan_group(const Change* changes, u32 count) {
    u32 gap_order = best_order(count - 1, [&](u32 i) { return gap_after(changes + i); });
    u32 size_order = best_order(count, [&](u32 i) { return changes[i].difference >> 1; });
    u32 bits = count;
    TENSORLIFT_ROLLED
    for (u32 i = 0; i < count; ++i) bits += code_bits(size_order, changes[i].difference >> 1);
    TENSORLIFT_ROLLED
    for (u32 i = 0; i + 1 < count; ++i) bits += code_bits(gap_order, gap_after(changes + i));
    return {u16(order_bytes + (bits + 7) / 8), u8(gap_order), u8(size_order)};
}

TENSORLIFT_SHARED void write_group(const Change* changes, u32 count, GroupPlan plan, u8* target) {
    target[0] = plan.gap_order, target[1] = plan.size_order;
    BitWriter writer(target + order_bytes);
    TENSORLIFT_ROLLED
    for (u32 i = 0; i < count; ++i) {
        writer.put(1, changes[i].difference & 1);
        writer.put_code(plan.size_order, changes[i].difference >> 1);
        if (i + 1 < count) writer.put_code(plan.gap_order, gap_after(changes + i));
    }
    writer.finish();
}

}  // namespace tensorlift::delta
