// A checked table of copies between one file and memory, and the chunks that workers cut from it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "core/pattern.h"
#include "cuda/gpu.h"
#include "os/file.h"

namespace tensorlift {

// One row of the table, in the layout that Python writes.
struct Copy {
    std::uint64_t offset;
    std::uint64_t bytes;
    std::uint64_t address;
    std::uint64_t capacity;  // The length of the memory at `address`.
};

struct Piece {
    std::uint64_t address;
    std::uint64_t bytes;
    bool joins_previous;        // One driver call can serve both.
    std::size_t row;            // In the table.
    std::uint64_t bytes_after;  // In that row.
    std::uint32_t checksum_share = 0;
    std::uint64_t gap = 0;  // Bytes of the file before it that were taken back.
};

class Batch;

// One stretch of the file, which is one read or write, and the pieces of memory that it covers in
// order. With a pattern, it is some of the runs of one row, whose grid starts at `offset`.
struct Chunk {
    std::uint64_t extent() const;  // Its bytes, and the gaps between them.

    Batch* batch;
    std::uint64_t offset;
    std::uint64_t bytes;
    std::vector<Piece> pieces;
    const Pattern* pattern = nullptr;
    std::uint64_t position = 0;
};

class Batch {
public:
    // `gpu` is null for host memory. Throws where a copy leaves the file or its destination.
    Batch(std::shared_ptr<File> file, const std::vector<Copy>& table, Patterns patterns,
          Access access, Gpu* gpu);

    // The bytes that O_DIRECT reads before this offset.
    std::uint64_t margin(std::uint64_t offset) const;

    File& file() const { return *file_; }
    Access access() const { return access_; }
    bool writes() const { return access_ == Access::write || access_ == Access::write_through; }
    bool sums_on_host() const { return checksums_ && !sums_on_gpu_; }
    bool sums_on_gpu() const { return sums_on_gpu_; }
    Gpu* gpu() const { return gpu_; }
    std::uint64_t uncut_bytes() const { return uncut_bytes_; }
    std::uint64_t cost() const { return cost_; }  // In bytes of plain reads.
    bool finished() const { return unfinished_bytes_ == 0; }

    // The next chunk. With the margins that O_DIRECT reads, it is at most `limit` bytes.
    Chunk cut(std::uint64_t limit);
    // Whether the next so many bytes lie end to end in the page cache, and the CPU need not see
    // them.
    bool starts_with_cached_run(std::uint64_t bytes) const;
    // Takes the smaller copies out of a chunk of such a run. They are cut again later, for the
    // ring.
    void take_back_small_copies(Chunk& chunk, std::uint64_t least_bytes);
    // Collects chunks that have reached the GPU. Returns them as one when they are due for a sum.
    std::optional<Chunk> collect(const Chunk& landed);
    void finish(const Chunk& chunk);

    // Gives each row's CRC32C a place, which starts at 0 and is right once the batch is finished.
    void sum_into(std::uint32_t* checksums, bool on_gpu);

    std::size_t number = 0;  // Its place in the job, for errors.
    // Until its caller's stream has passed this, the memory may still be in use. Waiting on the
    // host keeps one caller's queue from holding up the shared streams, and lets Ctrl-C end it.
    std::unique_ptr<Event> gate;

private:
    struct Row : Copy {
        std::size_t number;
        const Pattern* pattern;
        bool joins_previous = false;
        bool taken_back = false;
        std::uint64_t bytes_after = 0;  // In the table's row, of which one taken back is a part.
    };

    void join_neighbours();

    std::shared_ptr<File> file_;
    Patterns patterns_;
    Access access_;
    Gpu* gpu_;
    bool pinnable_ = false;
    std::vector<Row> rows_;
    std::uint32_t* checksums_ = nullptr;
    bool sums_on_gpu_ = false;
    std::optional<Chunk> collected_;
    std::uint64_t cost_ = 0;
    std::size_t next_row_ = 0;
    std::uint64_t taken_from_row_ = 0;
    std::uint64_t uncut_bytes_ = 0;
    std::uint64_t unlanded_bytes_ = 0;
    std::uint64_t unfinished_bytes_ = 0;
};

constexpr std::uint64_t least_chunk_bytes = 64 << 10;
// Small enough to stay in a core's cache between being read and being summed.
constexpr std::uint64_t checksum_step_bytes = 256 << 10;
// Up to this size, a job is over before another thread would have woken.
constexpr std::uint64_t small_job_bytes = 256 << 10;

}  // namespace tensorlift
