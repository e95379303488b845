// Unpacking frames on the CPU: with AVX2 where there is any, and otherwise as the GPU does.
#include "failure.h"
#include "packing/parallel.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace tensorlift::packing {
namespace {

template <u32 width>
bool unpack_portably(const Frame& frame) {
    for (u32 number = frame.first / block_values; number < blocks_of(frame.last); ++number) {
        Block block;
        if (!open_block(frame, number, 0, block)) return false;
        const u8* escapes = block.escapes;
        for (u32 group = 0; group < block_groups; ++group) {
            u32 value = number * block_values + group * group_values;
            escapes = decode_group<width>(frame, block, group, value, escapes);
        }
    }
    return true;
}

#ifdef __x86_64__
#define TENSORLIFT_AVX2 __attribute__((target("avx2,bmi,popcnt")))

TENSORLIFT_AVX2 __m256i load_vector(const u8* from) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}

TENSORLIFT_AVX2 void store_vector(u8* to, __m256i vector) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), vector);
}

// A byte for each of 32 bits, which is `weight` where the bit is set.
TENSORLIFT_AVX2 __m256i spread(const u8* word, char weight) {
    constexpr long long each = 0x0101010101010101;
    const __m256i bits = _mm256_set1_epi64x(static_cast<long long>(0x8040201008040201));
    __m256i bytes = _mm256_shuffle_epi8(_mm256_set1_epi32(load<int>(word)),
                                        _mm256_setr_epi64x(0, each, 2 * each, 3 * each));
    return _mm256_cmpeq_epi8(bytes & bits, bits) & _mm256_set1_epi8(weight);
}

template <u32 width>
TENSORLIFT_AVX2 void decode_block(const Block& block, u8* target) {
    alignas(32) u8 exponents[block_values];
    const __m256i table = _mm256_set1_epi64x(static_cast<long long>(block.table));
    for (u32 group = 0; group < block_groups; ++group) {
        const u8* word = block.bytes + 4 * group;
        __m256i codes =
            spread(word, 1) | spread(word + plane_bytes, 2) | spread(word + 2 * plane_bytes, 4);
        store_vector(exponents + group * group_values, _mm256_shuffle_epi8(table, codes));
    }

    const u8* escapes = block.escapes;
    for (u32 at = 0; at < plane_bytes; at += 8) {
        const u8* word = block.bytes + at;
        u64 coded =
            load<u64>(word) | load<u64>(word + plane_bytes) | load<u64>(word + 2 * plane_bytes);
        for (u64 left = ~coded; left; left &= left - 1) {
            exponents[8 * at + __builtin_ctzll(left)] = *escapes++;
        }
    }

    for (u32 i = 0; i < block_values; i += 16) {
        auto sixteen = [&](const u8* from) { return reinterpret_cast<const __m128i*>(from + i); };
        // Widening with the sign puts it in the top bit.
        __m256i rests = _mm256_cvtepi8_epi16(_mm_loadu_si128(sixteen(block.bytes + rests_at)));
        __m256i wide = _mm256_cvtepu8_epi16(_mm_loadu_si128(sixteen(exponents)));
        __m256i tops = (rests & _mm256_set1_epi16(short(0x807F))) | _mm256_slli_epi16(wide, 7);
        if constexpr (width == 2) {
            store_vector(target + 2 * i, tops);
        } else {
            __m256i lows = load_vector(block.bytes + lows_at + 2 * i);
            __m256i a = _mm256_unpacklo_epi16(lows, tops), b = _mm256_unpackhi_epi16(lows, tops);
            store_vector(target + 4 * i, _mm256_permute2x128_si256(a, b, 0x20));
            store_vector(target + 4 * i + 32, _mm256_permute2x128_si256(a, b, 0x31));
        }
    }
}

template <u32 width>
TENSORLIFT_AVX2 __attribute__((flatten)) bool unpack_with_avx2(const Frame& frame) {
    for (u32 number = frame.first / block_values; number < blocks_of(frame.last); ++number) {
        Block block;
        if (!open_block(frame, number, 0, block)) return false;
        u32 start = number * block_values;
        u32 first = std::max(start, frame.first), last = std::min(start + block_values, frame.last);
        u8* target = frame.target + (first - frame.first) * width;
        if (last - first == block_values) {
            decode_block<width>(block, target);
        } else {
            u8 whole[block_values * width];
            decode_block<width>(block, whole);
            std::memcpy(target, whole + (first - start) * width, (last - first) * width);
        }
    }
    return true;
}
#endif

bool unpack_frame(const Frame& frame, [[maybe_unused]] bool vectors) {
#ifdef __x86_64__
    if (vectors && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi")) {
        return frame.width == 2 ? unpack_with_avx2<2>(frame) : unpack_with_avx2<4>(frame);
    }
#endif
    return frame.width == 2 ? unpack_portably<2>(frame) : unpack_portably<4>(frame);
}

}  // namespace

void add_frames(const Run& run, std::vector<Frame>& frames) {
    if (run.width != 2 && run.width != 4) throw misuse("packed values have 2 or 4 bytes");
    if (run.values > u64{frame_values} * run.sizes.size() || run.first > run.last ||
        run.last > run.values || run.last - run.first > run.target_bytes / run.width) {
        throw misuse("the packed values do not fit their frames or their memory");
    }
    u64 offset = 0, start = 0;
    for (u32 bytes : run.sizes) {
        if (start >= run.last) break;
        u64 end = std::min(start + frame_values, run.values);
        auto values = static_cast<u32>(end - start);
        if (bytes < escapes_at(values, run.width) || bytes % alignment ||
            offset + bytes > run.source_bytes) {
            throw misuse("a frame does not fit its values or its memory");
        }
        if (u64 first = std::max(start, run.first), last = std::min(end, run.last); first < last) {
            frames.push_back({run.source + offset, run.target + (first - run.first) * run.width,
                              bytes, values, run.width, static_cast<u32>(first - start),
                              static_cast<u32>(last - start)});
        }
        offset += bytes, start = end;
    }
}

Damage unpack_on_host(const std::vector<Frame>& frames, const Threads& threads, bool vectors) {
    u64 values = 0;
    for (const Frame& frame : frames) values += frame.last - frame.first;
    std::atomic<std::size_t> damaged{frames.size()};
    for_each_frame(frames.size(), values, threads, [&](std::size_t number) {
        if (!unpack_frame(frames[number], vectors)) damaged = number;
    });
    return damaged < frames.size() ? Damage(damaged) : std::nullopt;
}

}  // namespace tensorlift::packing
