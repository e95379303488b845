// The codec's work, cut into tasks. On a GPU a task takes a block of threads, which share nothing
// but the sum of their results. On the CPU one thread runs the same code, with `threads` set to 1.
#pragma once

#include "delta/block.h"
#include "delta/hash.h"
#include "delta/view.h"

namespace tensorlift::delta {

constexpr u32 task_threads = 256;
constexpr u32 lane_words = 256;  // What one thread compares.

enum class Kind : u32 { hash, apply, count, gather, plan, write, copy };

// The result of a thread, or of a task.
struct Sums {
    u64 before, after;  // Shares of a hash.
    u64 count;          // Of damaged groups, changes or bytes.

    TENSORLIFT_SHARED void add(const Sums& other) {
        before += other.before, after += other.after, count += other.count;
    }
};

// The kernel's one argument. Its block number i takes task i, and writes sums i.
struct Launch {
    Kind kind;
    u32 task_bytes;
    const u8* tasks;
    Sums* sums;
};

// Hashing.

struct HashTask {
    View view;
    u64 begin, end;  // Ordinals.
};

// How many a GPU's thread loads at once, to hide the memory's latency.
template <u32 width>
constexpr u32 hash_vectors = width == 1 ? 2 : 4;

template <u32 threads, u32 width>
TENSORLIFT_SHARED u64 hash_stretch(const Stretch& stretch, const Dimension& along) {
    constexpr u32 per_vector = sizeof(Words) / width;
    u64 sum = 0, key = key_of(stretch.index), step = along.step * key_step;
    if (threads > 1 && along.stride == width && stretch.words == hash_vectors<width> * per_vector &&
        holds_vectors(stretch.address)) {
        Words vectors[hash_vectors<width>];
        TENSORLIFT_UNROLL
        for (u32 v = 0; v < hash_vectors<width>; ++v) {
            vectors[v] = load<Words>(stretch.address + v * sizeof(Words));
        }
        TENSORLIFT_UNROLL
        for (u32 v = 0; v < hash_vectors<width>; ++v) {
            TENSORLIFT_UNROLL
            for (u32 i = 0; i < per_vector; ++i, key += step) {
                sum += mix(key, word_in<width>(vectors[v], i));
            }
        }
    } else if (threads == 1 && along.stride == width) {  // A loop that compilers vectorise.
        for (u64 i = 0; i < stretch.words; ++i, key += step) {
            sum += mix(key, load_word(stretch.address + i * width, width));
        }
    } else {
        TENSORLIFT_ROLLED
        for (long long i = 0; u64(i) < stretch.words; ++i, key += step) {
            sum += mix(key, load_word(stretch.address + i * along.stride, width));
        }
    }
    return sum;
}

template <u32 threads, u32 width>
TENSORLIFT_SHARED Sums hash(const HashTask& task, u32 thread) {
    u64 chunk = threads == 1 ? task.end - task.begin : hash_vectors<width> * sizeof(Words) / width;
    u64 sum = 0;
    TENSORLIFT_ROLLED
    for (u64 begin = task.begin + thread * chunk; begin < task.end; begin += threads * chunk) {
        TENSORLIFT_ROLLED
        for (u64 at = begin, end = begin + chunk < task.end ? begin + chunk : task.end; at < end;) {
            Stretch stretch = stretch_at(task.view, at, end);
            sum += hash_stretch<threads, width>(stretch, task.view.dimensions[0]);
            at += stretch.words;
        }
    }
    return {0, sum, 0};
}

// Applying.

// The host does not know a block's groups, so it deals them out by shares.
struct BlockShare {
    Block block;
    u32 share, shares;
};

struct ApplyTask {
    BlockShare part;
    View view;
    u64 last;  // The index of the view's last word.
};

// Returns how many were damaged.
template <u32 threads, class Read>
TENSORLIFT_SHARED u64 each_group(const BlockShare& task, u32 thread, Read read) {
    u32 changes = open_block(task.block);
    u64 groups = groups_of(changes), damaged = changes == 0;
    u32 end = groups * (task.share + 1) / task.shares;
    TENSORLIFT_ROLLED
    for (u32 number = groups * task.share / task.shares + thread; number < end; number += threads) {
        Group group;
        damaged += !(open_group(task.block, changes, number, group) && read(group));
    }
    return damaged;
}

template <u32 threads>
TENSORLIFT_SHARED Sums apply(const ApplyTask& task, u32 thread) {
    const Block block = task.part.block;
    const u32 width = task.view.width;
    Sums sums{};
    auto change_word = [&](u8* address, Change change) {
        u64 key = key_of(block.first + change.position);
        u32 before = load_word(address, width);
        u32 after = with_difference(before, change.difference, width);
        store_word(address, after, width);
        sums.add({mix(key, before), mix(key, after), 0});
    };
    u64 damaged = each_group<threads>(task.part, thread, [&](const Group& group) {
        if (block.first + group.limit <= task.view.first) return true;
        if (block.first + group.position > task.last) return true;
#ifndef __CUDACC__
        if constexpr (threads == 1) {  // Nearly every word misses the cache, so ask for all first.
            u8* addresses[group_changes];
            Change changes[group_changes];
            u32 count = 0;
            bool sound = read_group(block, group, [&](Change change) {
                addresses[count] = address_of(task.view, block.first + change.position);
                if (!addresses[count]) return;
                __builtin_prefetch(addresses[count], 1);
                changes[count++] = change;
            });
            for (u32 i = 0; i < count; ++i) change_word(addresses[i], changes[i]);
            return sound;
        }
#endif
        return read_group(block, group, [&](Change change) {
            u8* address = address_of(task.view, block.first + change.position);
            if (address) change_word(address, change);
        });
    });
    return {sums.before, sums.after, damaged};
}

// Finding changes: one pass counts them in each lane, and a second lists them.

struct CompareTask {
    View before, after;  // They differ only in their addresses and strides.
    u64 begin, end;      // Ordinals.
    u16* counts;         // One for each lane.
    Change* changes;     // These two are for the second pass.
    u64 first;           // The index of the block's position 0.
};

// Gives `visit` the stretches of both views that make up a lane.
template <class Visit>
TENSORLIFT_SHARED void each_stretch(const CompareTask& task, u32 lane, Visit visit) {
    u64 at = task.begin + lane * lane_words;
    TENSORLIFT_ROLLED
    for (u64 end = at + lane_words < task.end ? at + lane_words : task.end; at < end;) {
        Stretch before = stretch_at(task.before, at, end);
        visit(before, stretch_at(task.after, at, end).address);
        at += before.words;
    }
}

template <u32 threads, u32 width>
TENSORLIFT_SHARED Sums count(const CompareTask& task, u32 thread) {
    constexpr u32 per_vector = sizeof(Words) / width;
    const Dimension old = task.before.dimensions[0], now = task.after.dimensions[0];
    const bool dense = old.stride == width && now.stride == width;
    Sums total{};
    TENSORLIFT_ROLLED
    for (u32 lane = thread; task.begin + lane * lane_words < task.end; lane += threads) {
        Sums sums{};
        each_stretch(task, lane, [&](const Stretch& stretch, const u8* after) {
            const u8* before = stretch.address;
            u64 key = key_of(stretch.index);
            auto compare = [&](u32 a, u32 b) {
                sums.add({mix(key, a), mix(key, b), a != b});
                key += old.step * key_step;
            };
            long long i = 0, words = stretch.words;
            if (threads > 1 && dense && holds_vectors(before) && holds_vectors(after)) {
                TENSORLIFT_ROLLED
                for (; i + per_vector <= words; i += per_vector) {
                    Words a = load<Words>(before + i * width), b = load<Words>(after + i * width);
                    TENSORLIFT_UNROLL
                    for (u32 j = 0; j < per_vector; ++j) {
                        compare(word_in<width>(a, j), word_in<width>(b, j));
                    }
                }
            } else if (threads == 1 && dense) {  // A loop that compilers vectorise.
                for (; i < words; ++i) {
                    compare(load_word(before + i * width, width),
                            load_word(after + i * width, width));
                }
            }
            TENSORLIFT_ROLLED
            for (; i < words; ++i) {
                compare(load_word(before + i * old.stride, width),
                        load_word(after + i * now.stride, width));
            }
        });
        task.counts[lane] = u16(sums.count);
        total.add(sums);
    }
    return total;
}

TENSORLIFT_SHARED bool same_vectors(const u8* left, const u8* right) {
    Words a = load<Words>(left), b = load<Words>(right);
    return !((a.at[0] ^ b.at[0]) | (a.at[1] ^ b.at[1]) | (a.at[2] ^ b.at[2]) | (a.at[3] ^ b.at[3]));
}

// Lists no more than was counted, even if the words have changed since. The sums then tell.
template <u32 threads>
TENSORLIFT_SHARED Sums gather(const CompareTask& task, u32 thread) {
    const Dimension old = task.before.dimensions[0], now = task.after.dimensions[0];
    const u32 width = task.before.width, per_vector = sizeof(Words) / width;
    const bool dense = old.stride == width && now.stride == width;
    Sums sums{};
    u32 start = 0, passed = 0;
    TENSORLIFT_ROLLED
    for (u32 lane = thread; task.begin + lane * lane_words < task.end; lane += threads) {
        u32 room = task.counts[lane];
        if (!room) continue;
        TENSORLIFT_ROLLED
        while (passed < lane) start += task.counts[passed++];
        Change* next = task.changes + start;
        each_stretch(task, lane, [&](const Stretch& stretch, const u8* after) {
            const u8* before = stretch.address;
            bool vectors =
                dense && (threads == 1 || (holds_vectors(before) && holds_vectors(after)));
            TENSORLIFT_ROLLED
            for (long long at = 0, words = stretch.words; at < words && room; at += per_vector) {
                long long end = at + per_vector;
                if (vectors && end <= words &&
                    same_vectors(before + at * width, after + at * width)) {
                    continue;
                }
                TENSORLIFT_ROLLED
                for (long long i = at; i < end && i < words && room; ++i) {
                    u32 a = load_word(before + i * old.stride, width);
                    u32 b = load_word(after + i * now.stride, width);
                    if (a == b) continue;
                    u64 index = stretch.index + i * old.step;
                    *next++ = {u32(index - task.first), difference_between(a, b, width)};
                    sums.add({mix(key_of(index), a), mix(key_of(index), b), 1});
                    --room;
                }
            }
        });
    }
    return sums;
}

// Coding a list of changes: one pass plans the groups, and a second writes them.

struct CodeTask {
    const Change* changes;  // These are all of the block's,
    GroupPlan* plans;
    u32 count;
    u32 begin, end;  // and these the groups that the task takes.
    u32 offset;      // For the second pass: where the first of those groups starts in the block.
    u8* block;
};

template <u32 threads>
TENSORLIFT_SHARED Sums plan(const CodeTask& task, u32 thread) {
    u64 bytes = 0;
    TENSORLIFT_ROLLED
    for (u32 group = task.begin + thread; group < task.end; group += threads) {
        const Change* changes = task.changes + group * group_changes;
        GroupPlan planned = plan_group(changes, changes_in(group, task.count));
        task.plans[group] = planned;
        bytes += planned.bytes;
    }
    return {0, 0, bytes};
}

template <u32 threads>
TENSORLIFT_SHARED Sums write(const CodeTask& task, u32 thread) {
    u32 offset = task.offset, passed = task.begin;
    TENSORLIFT_ROLLED
    for (u32 group = task.begin + thread; group < task.end; group += threads) {
        TENSORLIFT_ROLLED
        while (passed < group) offset += task.plans[passed++].bytes;
        const Change* changes = task.changes + group * group_changes;
        const GroupPlan planned = task.plans[group];
        u8* entry = task.block + count_bytes + entry_bytes * group;
        if (group == 0) write_u32(task.block, task.count);
        write_u32(entry, changes->position);
        write_u32(entry + 4, offset + planned.bytes);
        write_group(changes, changes_in(group, task.count), planned, task.block + offset);
    }
    return {};
}

// To host memory. A copy engine would first finish the large copies that are queued on it.
struct CopyTask {
    const u8* source;
    u8* target;
    u64 vectors;
};

template <u32 threads>
TENSORLIFT_SHARED Sums copy(const CopyTask& task, u32 thread) {
    TENSORLIFT_ROLLED
    for (u64 i = thread; i < task.vectors; i += threads) {
        store(task.target + i * sizeof(Words), load<Words>(task.source + i * sizeof(Words)));
    }
    return {};
}

union AnyTask {
    HashTask hash;
    ApplyTask apply;
    CompareTask compare;
    CodeTask code;
    CopyTask copy;
};
static_assert(sizeof(AnyTask) == 376 && sizeof(Launch) == 24, "the host and the GPU must agree");

template <u32 threads>
TENSORLIFT_SHARED Sums run_thread(Kind kind, const void* any, u32 thread) {
    switch (kind) {
        case Kind::hash: {
            auto& task = *static_cast<const HashTask*>(any);
            if (task.view.width == 1) return hash<threads, 1>(task, thread);
            if (task.view.width == 2) return hash<threads, 2>(task, thread);
            return hash<threads, 4>(task, thread);
        }
        case Kind::count: {
            auto& task = *static_cast<const CompareTask*>(any);
            if (task.before.width == 1) return count<threads, 1>(task, thread);
            if (task.before.width == 2) return count<threads, 2>(task, thread);
            return count<threads, 4>(task, thread);
        }
        case Kind::apply: return apply<threads>(*static_cast<const ApplyTask*>(any), thread);
        case Kind::gather: return gather<threads>(*static_cast<const CompareTask*>(any), thread);
        case Kind::plan: return plan<threads>(*static_cast<const CodeTask*>(any), thread);
        case Kind::write: return write<threads>(*static_cast<const CodeTask*>(any), thread);
        case Kind::copy: return copy<threads>(*static_cast<const CopyTask*>(any), thread);
    }
    return {};
}

}  // namespace tensorlift::delta
