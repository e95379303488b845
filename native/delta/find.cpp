// Finding the changes between two views, and coding them as blocks.
//
// 1. Count the changes of every lane, and hash both views. What has changed too much ends here.
// 2. List the changes of as many blocks as the scratch memory holds, and plan their groups.
// 3. Write those blocks, and fetch them. Go on at 2 with the next ones.
//
// The host waits after each, and adds up the tasks' sums to tell the next where to write.
#include <algorithm>

#include "core/crc32c.h"
#include "delta/arrange.h"
#include "failure.h"

namespace tensorlift::delta {
namespace {

constexpr u64 block_words = 1 << 22;
constexpr u64 tile_words = task_threads * lane_words;
constexpr u64 most_span = 0xFFFFFFFF;
// On a GPU a task's threads wait for memory together, so small tasks on many cores are quickest.
constexpr u32 task_groups = 32;

// Deals out the scratch memory, in multiples of 16 bytes.
class Scratch {
public:
    Scratch(u8* start, u64 bytes) : next_(start), left_(bytes) {
        if (!holds_vectors(start)) throw misuse("the scratch memory is not aligned");
    }

    static u64 rounded(u64 bytes) { return (bytes + 15) / 16 * 16; }
    u64 left() const { return left_; }

    template <class T>
    T* take(u64 count) {
        u64 bytes = rounded(count * sizeof(T));
        if (bytes > left_) throw misuse("the scratch memory is too small");
        left_ -= bytes, next_ += bytes;
        return reinterpret_cast<T*>(next_ - bytes);
    }

private:
    u8* next_;
    u64 left_;
};

// A block in the making.
struct Draft {
    std::size_t owner;
    u64 first;
    u32 words;
    std::size_t tiles_begin, tiles_end;
    Sums counted{};
    u32 bytes = 0;

    u32 changes() const { return u32(counted.count); }

    // With order 31 a gap takes at most 33 bits, a size 32 and a sign 1. The best is no worse.
    u64 most_scratch() const {
        u64 each_group = sizeof(GroupPlan) + entry_bytes + order_bytes + 1;
        return counted.count * sizeof(Change) + counted.count * 66 / 8 +
               groups_of(changes()) * each_group + 64;
    }
};

class Finder {
public:
    Finder(Runner& runner, const std::vector<Comparison>& comparisons, Scratch scratch)
        : runner_(runner),
          comparisons_(comparisons),
          scratch_(scratch),
          found_(comparisons.size()) {}

    std::vector<Found> run() {
        for (std::size_t owner = 0; owner < comparisons_.size(); ++owner) cut(owner);
        count_changes();
        for (auto begin = drafts_.begin(), end = begin; begin != drafts_.end(); begin = end) {
            u64 needed = end++->most_scratch();
            while (end != drafts_.end() && (needed += end->most_scratch()) <= scratch_.left())
                ++end;
            std::vector<Draft> wave(begin, end);
            Scratch scratch = scratch_;
            std::vector<CodeTask> tasks = list_changes(wave, scratch);
            write_blocks(wave, tasks, scratch);
        }
        return std::move(found_);
    }

private:
    void cut(std::size_t owner) {
        const Comparison& it = comparisons_[owner];
        auto [before, after] = in_index_order(runner_, it.before, it.after);
        for (u64 begin = 0, total = words_of(before), words; begin < total; begin += words) {
            u64 first = index_at(before, begin), span;
            words = std::min(block_words, total - begin);
            while ((span = index_at(before, begin + words - 1) - first + 1) > most_span) words /= 2;
            std::size_t tiles_begin = tiles_.size();
            for (u64 at = begin; at < begin + words; at += tile_words) {
                u64 end = std::min(begin + words, at + tile_words);
                u16* counts = scratch_.take<u16>((end - at + lane_words - 1) / lane_words);
                tiles_.push_back({before, after, at, end, counts, nullptr, first});
            }
            drafts_.push_back({owner, first, u32(span), tiles_begin, tiles_.size()});
        }
    }

    // Leaves only the drafts that become blocks.
    void count_changes() {
        runner_.queue(Kind::count, tiles_, counted_);
        runner_.wait();
        for (Draft& draft : drafts_) {
            for (auto i = draft.tiles_begin; i < draft.tiles_end; ++i)
                draft.counted.add(counted_[i]);
            Found& found = found_[draft.owner];
            found.before += draft.counted.before, found.after += draft.counted.after;
            found.changes += draft.counted.count;
        }
        auto needless = [&](const Draft& it) {
            return !it.changes() || found_[it.owner].changes > comparisons_[it.owner].most_changes;
        };
        drafts_.erase(std::remove_if(drafts_.begin(), drafts_.end(), needless), drafts_.end());
    }

    // Returns the tasks that write the blocks, in order, and gives each draft its size.
    std::vector<CodeTask> list_changes(std::vector<Draft>& wave, Scratch& scratch) {
        std::vector<CompareTask> tiles;
        std::vector<CodeTask> tasks;
        for (const Draft& draft : wave) {
            u32 groups = groups_of(draft.changes());
            Change* changes = scratch.take<Change>(draft.changes());
            GroupPlan* plans = scratch.take<GroupPlan>(groups);
            for (u32 group = 0; group < groups; group += task_groups) {
                u32 end = std::min(groups, group + task_groups);
                tasks.push_back({changes, plans, draft.changes(), group, end, 0, nullptr});
            }
            for (auto i = draft.tiles_begin; i < draft.tiles_end; ++i) {
                if (counted_[i].count) tiles.emplace_back(tiles_[i]).changes = changes;
                changes += counted_[i].count;
            }
        }
        std::vector<Sums> listed, planned;
        runner_.queue(Kind::gather, tiles, listed);
        runner_.queue(Kind::plan, tasks, planned);
        runner_.wait();

        std::size_t tile = 0, task = 0;
        for (Draft& draft : wave) {
            Sums sums{};
            for (auto i = draft.tiles_begin; i < draft.tiles_end; ++i) {
                if (counted_[i].count) sums.add(listed[tile++]);
            }
            if (sums.count != draft.counted.count ||
                sums.after - sums.before != draft.counted.after - draft.counted.before) {
                found_[draft.owner].steady = false;
            }
            u32 groups = groups_of(draft.changes());
            draft.bytes = count_bytes + entry_bytes * groups;
            for (u32 group = 0; group < groups; group += task_groups, ++task) {
                tasks[task].offset = draft.bytes;
                draft.bytes += planned[task].count;
            }
        }
        return tasks;
    }

    void write_blocks(const std::vector<Draft>& wave, std::vector<CodeTask>& tasks,
                      Scratch& scratch) {
        u64 total = 0;
        for (const Draft& draft : wave) total += draft.bytes;
        u8 *start = scratch.take<u8>(total), *block = start;
        auto draft = wave.begin();
        for (CodeTask& task : tasks) {
            task.block = block;
            if (task.end == groups_of(task.count)) block += draft++->bytes;
        }
        std::vector<Sums> unused;
        runner_.queue(Kind::write, tasks, unused);
        const u8* bytes = runner_.fetch(start, total);
        for (const Draft& it : wave) {
            Found& found = found_[it.owner];
            u32 checksum = crc32c(reinterpret_cast<const std::byte*>(bytes), it.bytes);
            found.blocks.push_back({it.first, it.words, it.bytes, checksum});
            found.bytes.insert(found.bytes.end(), bytes, bytes + it.bytes);
            bytes += it.bytes;
        }
    }

    Runner& runner_;
    const std::vector<Comparison>& comparisons_;
    Scratch scratch_;
    std::vector<Found> found_;
    std::vector<CompareTask> tiles_;
    std::vector<Sums> counted_;  // Of each tile.
    std::vector<Draft> drafts_;
};

}  // namespace

std::vector<Found> find_changes(Runner& runner, const std::vector<Comparison>& comparisons,
                                u8* scratch, u64 scratch_bytes) {
    return Finder(runner, comparisons, {scratch, scratch_bytes}).run();
}

}  // namespace tensorlift::delta
