// Bytes that lie apart in a file and end to end in memory, such as some columns of a matrix.
#include "core/pattern.h"

#include <algorithm>
#include <cstring>
#include <memory>

#include "failure.h"
#include "os/page_cache.h"

namespace tensorlift {
namespace {

// A gap is read and thrown away where that costs less than one more read.
constexpr std::uint64_t cached_gap_bytes = 4 << 10;
constexpr std::uint64_t disk_gap_bytes = 128 << 10;
// Stays in a core's cache between being read and being picked from.
constexpr std::uint64_t cached_window_bytes = 256 << 10;
constexpr std::uint64_t runs_worth_a_descriptor = 128;

// A place in a pattern.
class Cursor {
public:
    Cursor(const Pattern& pattern, std::uint64_t offset, std::uint64_t position)
        : levels_(pattern.levels()), run_(pattern.run()), start_(offset), within_(position % run_) {
        position /= run_;
        for (const Pattern::Level& level : levels_) {
            indices_.push_back(position % level.count);
            start_ += indices_.back() * level.stride;
            position /= level.count;
        }
    }

    std::uint64_t offset() const { return start_ + within_; }
    std::uint64_t left_in_run() const { return run_ - within_; }
    std::uint64_t runs_left_in_line() const { return levels_[0].count - indices_[0]; }

    // Where the part of the grid ends that differs from here in its inner `depth` levels only.
    std::uint64_t end_of_block(std::size_t depth) const {
        std::uint64_t end = start_ + run_;
        for (std::size_t level = 0; level < depth; ++level) {
            end += (levels_[level].count - 1 - indices_[level]) * levels_[level].stride;
        }
        return end;
    }

    void advance(std::uint64_t bytes) {
        if ((within_ += bytes) == run_) advance_runs(1);
    }

    // By at most `runs_left_in_line`.
    void advance_runs(std::uint64_t runs) {
        within_ = 0;
        for (std::size_t level = 0; level < levels_.size(); ++level, runs = 1) {
            start_ += runs * levels_[level].stride;
            if ((indices_[level] += runs) < levels_[level].count) return;
            start_ -= indices_[level] * levels_[level].stride;
            indices_[level] = 0;
        }
    }

private:
    const std::vector<Pattern::Level>& levels_;
    std::uint64_t run_;
    std::uint64_t start_;  // Of the current run.
    std::uint64_t within_;
    std::vector<std::uint64_t> indices_;
};

// How many of the inner levels have no gap above `most_gap`.
std::size_t dense_depth(const Pattern& pattern, std::uint64_t most_gap) {
    std::uint64_t extent = pattern.run();
    std::size_t depth = 0;
    for (const Pattern::Level& level : pattern.levels()) {
        if (level.stride - extent > most_gap) break;
        extent += (level.count - 1) * level.stride;
        ++depth;
    }
    return depth;
}

void pick(std::byte* to, const std::byte* from, std::uint64_t runs, std::uint64_t run,
          std::uint64_t stride) {
    auto loop = [&](auto bytes) {
        for (std::uint64_t index = 0; index < runs; ++index) {
            std::memcpy(to + index * bytes, from + index * stride, bytes);
        }
    };
    // With a constant size, the copy of a single element is one instruction.
    switch (run) {
        case 1: return loop(std::integral_constant<std::uint64_t, 1>());
        case 2: return loop(std::integral_constant<std::uint64_t, 2>());
        case 4: return loop(std::integral_constant<std::uint64_t, 4>());
        case 8: return loop(std::integral_constant<std::uint64_t, 8>());
        default: return loop(run);
    }
}

// A stretch of the file that is in memory.
struct Window {
    std::uint64_t begin = 0;
    std::uint64_t end = 0;
    const std::byte* data = nullptr;
};

Window read_window(File& file, Access access, std::uint64_t begin, std::uint64_t most_end,
                   Scratch& scratch) {
    if (file.descriptor() < 0) return {begin, file.size(), file.memory_at(begin)};
    Buffer& buffer = scratch.get();
    if (access == Access::bypass_cache) begin = round_down(begin, file.bypass_alignment());
    std::uint64_t room = access == Access::read ? cached_window_bytes : buffer.size();
    std::uint64_t bytes = std::min(most_end - begin, room);
    if (access == Access::fill_cache && bytes >= least_fill_bytes) fill_cache(file, begin, bytes);
    access == Access::bypass_cache ? file.read_past_cache(begin, buffer.data(), bytes)
                                   : file.read(begin, buffer.data(), bytes);
    return {begin, begin + bytes, buffer.data()};
}

void read_each_run(const File& shared, Cursor& cursor, std::uint64_t run, std::byte* target,
                   std::uint64_t bytes) {
    // The kernel counts an open file's users on each read, which threads would fight over.
    std::unique_ptr<File> own = bytes / run >= runs_worth_a_descriptor ? shared.reopen() : nullptr;
    const File& file = own ? *own : shared;
    for (std::byte* end = target + bytes; target < end;) {
        std::uint64_t length = std::min<std::uint64_t>(cursor.left_in_run(), end - target);
        file.read(cursor.offset(), target, length);
        cursor.advance(length);
        target += length;
    }
}

}  // namespace

Pattern::Pattern(const std::vector<std::uint64_t>& numbers) : numbers_(numbers) {
    if (numbers.size() < 4 || numbers.size() % 2 || run() == 0) throw misuse("a pattern is empty");
    bytes_ = extent_ = run();
    for (std::size_t at = numbers.size() - 2; at >= 2; at -= 2) {
        Level level{numbers[at], numbers[at + 1]};
        std::uint64_t span = 0;
        if (level.count == 0 || level.stride < extent_ ||
            __builtin_mul_overflow(level.count - 1, level.stride, &span) ||
            __builtin_add_overflow(extent_, span, &extent_)) {
            throw misuse("the runs of a pattern do not ascend");
        }
        bytes_ *= level.count;
        levels_.push_back(level);
    }
}

void Pattern::check(const File& file, std::uint64_t offset, std::uint64_t bytes) const {
    if (first() > bytes_ || bytes > bytes_ - first()) throw misuse("a copy outruns its pattern");
    if (offset + extent_ < offset) throw misuse("a pattern reaches past every file");
    if (bytes == 0) return;
    std::uint64_t begin = offset_of(first());
    file.check_range(offset + begin, offset_of(first() + bytes - 1) + 1 - begin);
}

std::uint64_t Pattern::offset_of(std::uint64_t position) const {
    return Cursor(*this, 0, position).offset();
}

std::uint64_t Pattern::cost_per_byte() const {
    return std::min(extent_ / bytes_, 1 + cached_gap_bytes / run());
}

void gather(File& file, Access access, std::uint64_t offset, const Pattern& pattern,
            std::uint64_t position, std::byte* target, std::uint64_t bytes, Scratch& scratch) {
    if (bytes == 0) return;
    Cursor cursor(pattern, offset, position);
    std::uint64_t run = pattern.run();
    std::uint64_t stride = pattern.levels()[0].stride;
    std::size_t depth =
        dense_depth(pattern, access == Access::read ? cached_gap_bytes : disk_gap_bytes);
    if (depth == 0 && access != Access::bypass_cache && file.descriptor() >= 0) {
        return read_each_run(file, cursor, run, target, bytes);
    }

    std::uint64_t last_end = offset + pattern.offset_of(position + bytes - 1) + 1;
    Window window;
    for (std::byte* end = target + bytes; target < end;) {
        std::uint64_t at = cursor.offset();
        if (at >= window.end) {
            std::uint64_t most_end = std::min(last_end, cursor.end_of_block(depth));
            window = read_window(file, access, at, most_end, scratch);
        }
        const std::byte* from = window.data + (at - window.begin);
        std::uint64_t wanted = static_cast<std::uint64_t>(end - target);
        std::uint64_t length = std::min({cursor.left_in_run(), wanted, window.end - at});
        if (length < run) {
            std::memcpy(target, from, length);
            cursor.advance(length);
            target += length;
            continue;
        }
        std::uint64_t in_window = 1 + (window.end - at - run) / stride;
        std::uint64_t runs = std::min({cursor.runs_left_in_line(), wanted / run, in_window});
        pick(target, from, runs, run, stride);
        cursor.advance_runs(runs);
        target += runs * run;
    }
}

}  // namespace tensorlift
