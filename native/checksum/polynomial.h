// The arithmetic of CRC32C: polynomials over GF(2), modulo the checksum's own. Their bits are
// reversed, as the checksum has them, so the top bit is x^0.
#pragma once

#include "cuda/shared_code.h"

namespace tensorlift::checksum {

constexpr u32 polynomial = 0x82F63B78;
constexpr u32 one = 0x80000000;

TENSORLIFT_SHARED constexpr u32 times_x(u32 value) {
    return (value >> 1) ^ (polynomial & (0 - (value & 1)));
}

TENSORLIFT_SHARED constexpr u32 multiply(u32 left, u32 right) {
    u32 product = 0;
    for (; left; left <<= 1, right = times_x(right)) product ^= right & (0 - (left >> 31));
    return product;
}

// A product with x^n moves a sum past n bits.
TENSORLIFT_SHARED constexpr u32 power_of_x(u64 exponent) {
    u32 power = one;
    for (u32 square = times_x(one); exponent; exponent >>= 1, square = multiply(square, square)) {
        if (exponent & 1) power = multiply(power, square);
    }
    return power;
}

}  // namespace tensorlift::checksum
