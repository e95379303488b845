// The hash of a tensor's words, as docs/delta-format.md fixes it for good.
#pragma once

#include "cuda/shared_code.h"

namespace tensorlift::delta {

constexpr u64 key_step = 0x9E3779B97F4A7C15;  // From one word's key to the next.

TENSORLIFT_SHARED u64 key_of(u64 index) { return (index + 1) * key_step; }

// One word's share of the hash. Every line is a bijection.
//
// What a change adds to the hash must be as good as random, or changes by +1 and -1 would cancel
// far more often than once in 2^64. Constant factors fall short of that, since they keep equal
// differences equal. Squares make a difference depend on all of x.
TENSORLIFT_SHARED u64 mix(u64 key, u32 word) {
    u64 x = key + word;
    x ^= x >> 32;
    x *= 2 * x + 1;
    x ^= x >> 32;
    x *= 2 * x + 1;
    return x ^ x >> 32;
}

}  // namespace tensorlift::delta
