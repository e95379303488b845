// From a view as a caller gives it to one that tasks take.
#include "delta/arrange.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "failure.h"

namespace tensorlift::delta {
namespace {

// One misaligned access would end all of the process's work on the GPU.
void check_words(const Runner& runner, const Described& view) {
    if (view.width != 1 && view.width != 2 && view.width != 4)
        throw misuse("there is no such word");
    if (runner.needs_alignment() && reinterpret_cast<u64>(view.address) % view.width) {
        throw misuse("the memory is not aligned to its words");
    }
}

bool same_words(const Described& one, const Described& other) {
    auto same = [](auto& a, auto& b) { return a.count == b.count && a.step == b.step; };
    return one.first == other.first && one.width == other.width &&
           std::equal(one.dimensions.begin(), one.dimensions.end(), other.dimensions.begin(),
                      other.dimensions.end(), same);
}

bool continues(const View& view, const Dimension& outer) {
    if (!view.rank) return false;
    const Dimension& inner = view.dimensions[view.rank - 1];
    return outer.step == inner.count * inner.step &&
           outer.stride == static_cast<long long>(inner.count) * inner.stride;
}

}  // namespace

std::array<View, 2> in_index_order(const Runner& runner, const Described& one,
                                   const Described& other) {
    check_words(runner, one);
    check_words(runner, other);
    if (!same_words(one, other)) throw misuse("the two views hold different words");
    std::vector<std::size_t> order(one.dimensions.size());
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(),
              [&](auto a, auto b) { return one.dimensions[a].step < one.dimensions[b].step; });
    bool empty = std::any_of(one.dimensions.begin(), one.dimensions.end(),
                             [](auto& it) { return it.count == 0; });

    View first{one.address, one.first, one.width, 0, {}}, second = first;
    second.address = other.address;
    u64 span = 0;
    for (std::size_t number : order) {
        const Dimension &a = one.dimensions[number], &b = other.dimensions[number];
        if (empty || a.count == 1) continue;
        if (a.step <= span) throw misuse("a view's dimensions overlap");
        span += (a.count - 1) * a.step;
        if (continues(first, a) && continues(second, b)) {
            first.dimensions[first.rank - 1].count *= a.count;
            second.dimensions[second.rank - 1].count *= a.count;
        } else if (first.rank == most_dimensions) {
            throw misuse("a view has too many dimensions");
        } else {
            first.dimensions[first.rank++] = a;
            second.dimensions[second.rank++] = b;
        }
    }
    if (!first.rank) {
        first.dimensions[first.rank++] = second.dimensions[second.rank++] = {!empty, 1, one.width};
    }
    return {first, second};
}

View in_memory_order(View view) {
    auto closer = [](auto& a, auto& b) { return std::abs(a.stride) < std::abs(b.stride); };
    std::swap(view.dimensions[0],
              *std::min_element(view.dimensions, view.dimensions + view.rank, closer));
    return view;
}

u64 words_of(const View& view) {
    u64 words = 1;
    for (u32 i = 0; i < view.rank; ++i) words *= view.dimensions[i].count;
    return words;
}

}  // namespace tensorlift::delta
