// A checked table of copies between one file and memory, and the chunks that workers cut from it.
#include "core/batch.h"

#include <algorithm>
#include <utility>

#include "failure.h"
#include "os/pages.h"

namespace tensorlift {
namespace {

// A chunk of scattered runs is kept to the work of so many plain ones, so that threads share it.
constexpr std::uint64_t most_chunk_cost = 2;
// Enough to fill a GPU, and little enough that the sum after the last copy is soon over.
constexpr std::uint64_t bytes_per_gpu_sum = 128 << 20;

}  // namespace

std::uint64_t Chunk::extent() const {
    std::uint64_t total = bytes;
    for (const Piece& piece : pieces) total += piece.gap;
    return total;
}

Batch::Batch(std::shared_ptr<File> file, const std::vector<Copy>& table, Patterns patterns,
             Access access, Gpu* gpu)
    : file_(std::move(file)), patterns_(std::move(patterns)), access_(access), gpu_(gpu) {
    if (writes() && !patterns_.empty()) throw misuse("a write has a pattern");
    rows_.reserve(table.size());
    for (const Copy& copy : table) {
        auto number = static_cast<std::size_t>(&copy - table.data());
        const Pattern* pattern = patterns_.count(number) ? &patterns_.at(number) : nullptr;
        pattern ? pattern->check(*file_, copy.offset, copy.bytes)
                : file_->check_range(copy.offset, copy.bytes);
        if (copy.bytes == 0) continue;
        if (copy.bytes > copy.capacity || copy.address == 0 ||
            copy.address + copy.capacity < copy.address) {
            throw misuse("a copy does not fit its memory");
        }
        rows_.push_back({copy, number, pattern});
        cost_ += copy.bytes * (pattern ? pattern->cost_per_byte() : 1);
        uncut_bytes_ += copy.bytes;
    }
    unlanded_bytes_ = unfinished_bytes_ = uncut_bytes_;

    if (access_ == Access::bypass_cache) {
        std::uint64_t alignment = file_->bypass_alignment();
        if (alignment == 0 || least_chunk_bytes % alignment) access_ = Access::read;
    }
    pinnable_ = gpu_ && access_ == Access::read && file_->descriptor() >= 0;
    if (gpu_) join_neighbours();
    for (const Row& row : rows_) {
        if (!gpu_ && !writes()) prefer_huge_pages(row.address, row.bytes);
        if (file_->descriptor() < 0 && writes()) {
            prefer_huge_pages(reinterpret_cast<std::uint64_t>(file_->memory_at(row.offset)),
                              row.bytes);
        }
    }
}

std::uint64_t Batch::margin(std::uint64_t offset) const {
    return access_ == Access::bypass_cache ? offset % file_->bypass_alignment() : 0;
}

// Allocators lay small tensors end to end, and one large copy is much cheaper than many small
// ones. The driver refuses a copy that crosses from one of its allocations into the next.
void Batch::join_neighbours() {
    if (rows_.size() < 2) return;
    Gpu::Scope scope(*gpu_);
    cuda::Address base = 0;
    std::size_t length = 0;
    for (std::size_t index = 1; index < rows_.size(); ++index) {
        const Row& previous = rows_[index - 1];
        Row& row = rows_[index];
        if (previous.address + previous.bytes != row.address) continue;
        bool known = previous.address >= base && previous.address - base < length;
        if (!known && cuda::driver().cuMemGetAddressRange_v2(&base, &length, previous.address)) {
            return;
        }
        row.joins_previous = row.address + row.bytes <= base + length;
    }
}

Chunk Batch::cut(std::uint64_t limit) {
    const Row& first = rows_[next_row_];
    Chunk chunk{this, first.offset, 0, {}, first.pattern};
    if (first.pattern) {
        chunk.position = first.pattern->first() + taken_from_row_;
        limit = std::min(limit, 1 + limit * most_chunk_cost / first.pattern->cost_per_byte());
    } else {
        chunk.offset += taken_from_row_;
        limit -= margin(chunk.offset);
    }
    // A write ends where a huge page of the file does, so that the kernel caches whole ones.
    if (writes() && limit >= huge_page_bytes) limit -= (chunk.offset + limit) % huge_page_bytes;
    // A row is cut where its memory is aligned. That keeps DMA aligned, and on the host it keeps
    // two workers from faulting in the same huge page.
    std::uint64_t boundary = gpu_ ? 4096 : huge_page_bytes;

    while (next_row_ < rows_.size() && chunk.bytes < limit) {
        const Row& row = rows_[next_row_];
        bool follows = !row.pattern && !first.pattern && row.offset == chunk.offset + chunk.bytes;
        if (&row != &first && !follows) break;
        std::uint64_t address = row.address + taken_from_row_;
        std::uint64_t left = row.bytes - taken_from_row_;
        std::uint64_t bytes = std::min(left, limit - chunk.bytes);
        if (bytes < left && access_ != Access::bypass_cache && !writes()) {
            std::uint64_t aligned_end = round_down(address + bytes, boundary);
            if (aligned_end > address) bytes = aligned_end - address;
        }
        std::uint64_t step = sums_on_host() ? checksum_step_bytes : bytes;
        for (std::uint64_t at = 0; at < bytes; at += step) {
            std::uint64_t length = std::min(step, bytes - at);
            bool joins = at > 0 || (row.joins_previous && !chunk.pieces.empty());
            std::uint64_t after = left - at - length + row.bytes_after;
            chunk.pieces.push_back({address + at, length, joins, row.number, after});
        }
        chunk.bytes += bytes;
        if (bytes < left) {
            taken_from_row_ += bytes;
            break;
        }
        ++next_row_;
        taken_from_row_ = 0;
    }
    uncut_bytes_ -= chunk.bytes;
    return chunk;
}

bool Batch::starts_with_cached_run(std::uint64_t bytes) const {
    if (!pinnable_ || sums_on_host()) return false;
    std::uint64_t begin = rows_[next_row_].offset + taken_from_row_, end = rows_[next_row_].offset;
    for (auto row = rows_.begin() + next_row_; row != rows_.end(); ++row) {
        if (row->pattern || row->taken_back || row->offset != end) break;
        if ((end += row->bytes) - begin >= bytes) return true;
    }
    return false;
}

void Batch::take_back_small_copies(Chunk& chunk, std::uint64_t least_bytes) {
    std::vector<Piece> pieces = std::exchange(chunk.pieces, {});
    std::uint64_t offset = chunk.offset, gap = 0;
    for (auto first = pieces.begin(), end = first; first != pieces.end(); first = end) {
        std::uint64_t bytes = first->bytes;
        while (++end != pieces.end() && end->joins_previous) bytes += end->bytes;
        offset += first->gap;
        gap += first->gap;
        if (bytes >= least_bytes) {
            first->gap = std::exchange(gap, 0);
            chunk.pieces.insert(chunk.pieces.end(), first, end);
            offset += bytes;
            continue;
        }
        for (auto piece = first; piece != end; offset += piece++->bytes) {
            Copy copy{offset, piece->bytes, piece->address, piece->bytes};
            rows_.push_back(
                {copy, piece->row, nullptr, piece->joins_previous, true, piece->bytes_after});
        }
        gap += bytes;
        chunk.bytes -= bytes;
        uncut_bytes_ += bytes;
    }
}

void Batch::sum_into(std::uint32_t* checksums, bool on_gpu) {
    checksums_ = checksums;
    sums_on_gpu_ = on_gpu;
}

std::optional<Chunk> Batch::collect(const Chunk& landed) {
    Chunk& all = collected_ ? *collected_ : collected_.emplace(Chunk{this, landed.offset, 0, {}});
    all.pieces.insert(all.pieces.end(), landed.pieces.begin(), landed.pieces.end());
    all.bytes += landed.bytes;
    unlanded_bytes_ -= landed.bytes;
    if (unlanded_bytes_ && all.bytes < bytes_per_gpu_sum) return std::nullopt;
    return std::exchange(collected_, std::nullopt);
}

void Batch::finish(const Chunk& chunk) {
    unfinished_bytes_ -= chunk.bytes;
    if (!checksums_) return;
    for (const Piece& piece : chunk.pieces) checksums_[piece.row] ^= piece.checksum_share;
}

}  // namespace tensorlift
