// What code needs in order to compile both for the CPU and into a kernel, where it has no headers.
#pragma once

#ifdef __CUDACC__
#define TENSORLIFT_SHARED __device__ __forceinline__
#define TENSORLIFT_UNROLL _Pragma("unroll")
#define TENSORLIFT_ROLLED _Pragma("unroll 1")  // Less code, which the driver compiles sooner.
#else
#include <cstring>
#define TENSORLIFT_SHARED inline
#define TENSORLIFT_UNROLL _Pragma("GCC unroll 32")
#define TENSORLIFT_ROLLED
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
#endif

namespace tensorlift {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

// The most that a thread loads or stores at once.
struct alignas(16) Words {
    u32 at[4];
};

#ifdef __CUDACC__
// On a GPU every address must be aligned to its type.
template <class T>
TENSORLIFT_SHARED T load(const u8* from) {
    return *reinterpret_cast<const T*>(from);
}
template <class T>
TENSORLIFT_SHARED void store(u8* to, T value) {
    *reinterpret_cast<T*>(to) = value;
}
TENSORLIFT_SHARED u32 count_bits(u32 word) { return __popc(word); }
#else
template <class T>
T load(const u8* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}
template <class T>
void store(u8* to, const T& value) {
    std::memcpy(to, &value, sizeof value);
}
inline u32 count_bits(u32 word) { return __builtin_popcount(word); }
#endif

}  // namespace tensorlift
