// Which optional instructions this processor has, where only the system can say.
#pragma once

#if defined(__aarch64__) && !defined(__clang__)
#include <sys/auxv.h>

namespace tensorlift {

inline bool has_crc_instructions() { return getauxval(AT_HWCAP) & HWCAP_CRC32; }

}  // namespace tensorlift
#endif
