#include "transfer.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "failure.h"
#include "page_cache.h"

namespace tensorlift {
namespace {

// Filling reads whole huge pages, which a small read should not wait for.
constexpr std::uint64_t least_fill_bytes = 256 << 10;

std::byte* host_pointer(std::uint64_t address) { return reinterpret_cast<std::byte*>(address); }

void prepare_cache(const Chunk& chunk) {
    if (chunk.batch->access() == Access::fill_cache && chunk.bytes >= least_fill_bytes) {
        fill_cache(chunk.batch->file(), chunk.offset, chunk.bytes);
    }
}

// Reads a stretch into an aligned buffer and returns where in the buffer it starts.
std::byte* stage(const Batch& batch, std::uint64_t offset, std::uint64_t bytes, std::byte* buffer) {
    if (batch.access() != Access::direct) {
        batch.file().read(offset, buffer, bytes);
        return buffer;
    }
    std::uint64_t margin = batch.margin(offset);
    batch.file().read_direct(offset - margin, buffer, margin + bytes);
    return buffer + margin;
}

// Tensors lack the alignment that O_DIRECT needs, so the bytes pass through a buffer.
void read_direct_to_host(const Chunk& chunk, Buffer& buffer) {
    std::uint64_t offset = chunk.offset;
    std::uint64_t staged = 0;
    const std::byte* from = nullptr;
    for (Piece piece : chunk.pieces) {
        while (piece.bytes) {
            if (staged == 0) {
                staged = std::min(chunk.offset + chunk.bytes - offset,
                                  buffer.size() - chunk.batch->margin(offset));
                from = stage(*chunk.batch, offset, staged, buffer.data());
                offset += staged;
            }
            std::uint64_t bytes = std::min(piece.bytes, staged);
            std::memcpy(host_pointer(piece.address), from, bytes);
            from += bytes;
            staged -= bytes;
            piece.address += bytes;
            piece.bytes -= bytes;
        }
    }
}

void queue_copies(const Chunk& chunk, const std::byte* from, cuda::Stream stream) {
    for (auto piece = chunk.pieces.begin(); piece != chunk.pieces.end();) {
        std::uint64_t address = chunk.batch->base() + piece->address;
        std::uint64_t bytes = piece->bytes;
        while (++piece != chunk.pieces.end() && piece->joins_previous) bytes += piece->bytes;
        TENSORLIFT_CUDA(cuMemcpyHtoDAsync_v2, address, from, bytes, stream);
        from += bytes;
    }
}

}  // namespace

void read_to_host(const Chunk& chunk, Scratch& scratch) {
    if (chunk.batch->access() == Access::direct) return read_direct_to_host(chunk, scratch.get());
    prepare_cache(chunk);
    std::vector<iovec> targets;
    for (const Piece& piece : chunk.pieces) {
        targets.push_back({host_pointer(piece.address), piece.bytes});
    }
    chunk.batch->file().read(chunk.offset, std::move(targets));
}

void read_to_slot(const Chunk& chunk, Slot& slot) {
    prepare_cache(chunk);
    stage(*chunk.batch, chunk.offset, chunk.bytes, slot.data);
}

void send_to_gpu(const Chunk& chunk, Slot& slot) {
    Gpu& gpu = *chunk.batch->gpu();
    Gpu::Scope scope(gpu);
    Event& copied = slot.copied[&gpu];
    slot.stream = gpu.next_stream();
    try {
        queue_copies(chunk, slot.data + chunk.batch->margin(chunk.offset), slot.stream);
        copied.record(slot.stream);
    } catch (const Failure&) {
        cuda::driver().cuStreamSynchronize(slot.stream);
        throw;
    }
}

void await_gpu(const Chunk& chunk, Slot& slot) {
    Gpu& gpu = *chunk.batch->gpu();
    Gpu::Scope scope(gpu);
    try {
        slot.copied.at(&gpu).wait(chunk.bytes <= small_job_bytes);
    } catch (const Failure&) {
        cuda::driver().cuStreamSynchronize(slot.stream);
        throw;
    }
}

}  // namespace tensorlift
