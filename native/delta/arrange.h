// From a view as a caller gives it to one that tasks take.
#pragma once

#include <array>

#include "delta/codec.h"

namespace tensorlift::delta {

// Ordinals rise with indices, and neighbouring dimensions are joined where both views allow it.
// Throws unless the two hold the same words of the tensor, and each of them once.
std::array<View, 2> in_index_order(const Runner& runner, const Described& one,
                                   const Described& other);

inline View in_index_order(const Runner& runner, const Described& view) {
    return in_index_order(runner, view, view)[0];
}

// For work that takes the words in any order.
View in_memory_order(View view);

u64 words_of(const View& view);

inline u64 index_at(const View& view, u64 ordinal) {
    return stretch_at(view, ordinal, ordinal + 1).index;
}

}  // namespace tensorlift::delta
