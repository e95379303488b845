// Launching the checksum kernel, and joining the sums of its tiles.
#include "checksum/gpu_sums.h"

#include <algorithm>
#include <utility>

#include "checksum/kernel.h"
#include "core/crc32c.h"
#include "failure.h"

namespace tensorlift {
namespace {

using namespace checksum;
using Range = GpuSums::Range;

constexpr Kernel kernel{
    "tensorlift_checksum",
#include "checksum/kernel_ptx.inc"
};

// Moving a sum past so many bytes changes nothing, so a move past a few less is a move back.
constexpr u64 period_bytes = (u64{1} << 31) - 1;
static_assert(power_of_x(8 * period_bytes) == one);

constexpr Launch empty_launch = [] {
    Launch launch{};
    u32 factor = past_word;
    for (u32 thread = threads_per_tile; thread--;) {
        launch.past_rest_of_round[thread] = factor;
        factor = multiply(factor, power_of_x(8 * sizeof(Words)));
    }
    return launch;
}();

u64 bytes_in_rounds(Range range) {
    return end_of_rounds(range.address + range.bytes) - start_of_round(range.address);
}

u32 tiles_of(Range range) {
    return static_cast<u32>((bytes_in_rounds(range) + tile_bytes - 1) / tile_bytes);
}

std::size_t tiles_of(const std::vector<Range>& ranges) {
    std::size_t tiles = 0;
    for (Range range : ranges) tiles += tiles_of(range);
    return tiles;
}

}  // namespace

bool GpuSums::work_on(Gpu& gpu) {
    try {
        kernel.load(gpu);
        gpu.urgent_stream();
        MappedWords proof_of_room(gpu, 1);
        return true;
    } catch (const Failure&) {
        return false;
    }
}

GpuSums::GpuSums(Gpu& gpu, std::vector<Range> ranges)
    : ranges_(std::move(ranges)), stream_(gpu.urgent_stream()), tile_sums_(gpu, tiles_of(ranges_)) {
    draining_on_failure(stream_, [&] {
        launch(gpu);
        done_.record(stream_);
    });
}

void GpuSums::launch(const Gpu& gpu) {
    u32* sums = tile_sums_.on_gpu();
    for (auto range = ranges_.begin(); range != ranges_.end();) {
        Launch launch = empty_launch;
        launch.sums = sums;
        u32 tiles = 0;
        for (; range != ranges_.end() && launch.span_count < spans_per_launch; ++range) {
            u64 end = range->address + range->bytes;
            launch.spans[launch.span_count++] = {range->address, end, tiles};
            tiles += tiles_of(*range);
        }
        kernel.launch(gpu, {tiles, 1, threads_per_tile}, stream_, launch);
        sums += tiles;
    }
}

bool GpuSums::ended() const {
    return draining_on_failure(stream_, [&] { return done_.reached(); });
}

std::vector<std::uint32_t> GpuSums::checksums() const {
    std::vector<std::uint32_t> checksums;
    std::size_t tile = 0;
    for (Range range : ranges_) {
        u32 sum = 0;
        for (u64 left = bytes_in_rounds(range), bytes; left; left -= bytes) {
            bytes = std::min<u64>(left, tile_bytes);
            sum = crc32c_share(sum, bytes) ^ tile_sums_[tile++];
        }
        // Zeros before the range added nothing, but those after it moved the sum on.
        u64 end = range.address + range.bytes;
        if (u64 zeros = end_of_rounds(end) - end) sum = crc32c_share(sum, period_bytes - zeros);
        // CRC32C starts from all ones, and inverts its result.
        checksums.push_back(~(sum ^ crc32c_share(0xFFFFFFFF, range.bytes)));
    }
    return checksums;
}

}  // namespace tensorlift
