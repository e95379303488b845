// Bytes that lie apart in a file and end to end in memory, such as some columns of a matrix.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "os/file.h"
#include "os/pages.h"

namespace tensorlift {

// Equal runs of bytes at the points of a grid, in ascending order. A *position* counts the bytes
// of the runs alone.
class Pattern {
public:
    struct Level {
        std::uint64_t count;
        std::uint64_t stride;
    };

    // From the first position wanted, the bytes of a run, and a count and a stride for each level,
    // outermost first. Throws unless the runs ascend without overlap.
    explicit Pattern(const std::vector<std::uint64_t>& numbers);

    std::uint64_t first() const { return numbers_[0]; }
    std::uint64_t run() const { return numbers_[1]; }
    const std::vector<Level>& levels() const { return levels_; }  // Innermost first.

    // Throws unless so many bytes from `first` exist, and lie in the file for a grid at `offset`.
    void check(const File& file, std::uint64_t offset, std::uint64_t bytes) const;
    std::uint64_t offset_of(std::uint64_t position) const;
    // How many plain bytes could be read in the time that one of these takes.
    std::uint64_t cost_per_byte() const;

private:
    std::vector<std::uint64_t> numbers_;
    std::vector<Level> levels_;
    std::uint64_t bytes_;
    std::uint64_t extent_;
};

using Patterns = std::map<std::size_t, Pattern>;  // By the row of a table.

// Fills `target` from `position` on, for a grid that starts at `offset` of the file.
void gather(File& file, Access access, std::uint64_t offset, const Pattern& pattern,
            std::uint64_t position, std::byte* target, std::uint64_t bytes, Scratch& scratch);

}  // namespace tensorlift
