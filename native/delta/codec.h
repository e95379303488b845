// Hashing views, and finding and applying changes. Addresses are the caller's promise.
// Every call has ended on its device when it returns.
#pragma once

#include <optional>
#include <vector>

#include "delta/runner.h"

namespace tensorlift::delta {

// A view as a caller gives it: with any number of dimensions, in any order.
struct Described {
    u8* address;
    u64 first;
    u32 width;
    std::vector<Dimension> dimensions;
};

std::vector<u64> hash_views(Runner& runner, const std::vector<Described>& views);

struct Patch {
    std::vector<Block> blocks;
    Described view;
};

// What a patch has added to its view's hash. Nothing where it is damaged.
using Applied = std::optional<u64>;

// One step after the other. The patches of a step run side by side.
std::vector<std::vector<Applied>> apply_steps(Runner& runner,
                                              const std::vector<std::vector<Patch>>& steps);

struct Comparison {
    Described before, after;
    u64 most_changes;  // With more, it gets no blocks.
};

struct Coded {
    u64 first;
    u32 words, bytes, checksum;
};

struct Found {
    u64 before = 0, after = 0;  // Hashes.
    u64 changes = 0;
    bool steady = true;  // False where the words changed during the call.
    std::vector<Coded> blocks;
    std::vector<u8> bytes;
};

// `scratch` is on the runner's device. `scratch_bytes` in codec.py says how much is enough.
std::vector<Found> find_changes(Runner& runner, const std::vector<Comparison>& comparisons,
                                u8* scratch, u64 scratch_bytes);

}  // namespace tensorlift::delta
