// Moving one chunk. Workers call these without the pump's lock.
#include "core/transfer.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/crc32c.h"
#include "failure.h"
#include "os/page_cache.h"

namespace tensorlift {
namespace {

std::byte* host_pointer(std::uint64_t address) { return reinterpret_cast<std::byte*>(address); }

// Where a chunk's pieces lie on the host: end to end in a buffer, or else at their own addresses.
std::vector<iovec> places_of(const Chunk& chunk, std::byte* buffer) {
    std::vector<iovec> places;
    for (const Piece& piece : chunk.pieces) {
        places.push_back({buffer ? buffer : host_pointer(piece.address), piece.bytes});
        if (buffer) buffer += piece.bytes;
    }
    return places;
}

void sum_pieces(Chunk& chunk, const std::vector<iovec>& places, std::size_t first,
                std::size_t end) {
    for (std::size_t index = first; chunk.batch->sums_on_host() && index < end; ++index) {
        Piece& piece = chunk.pieces[index];
        std::uint32_t own = crc32c(static_cast<std::byte*>(places[index].iov_base), piece.bytes);
        piece.checksum_share = crc32c_share(own, piece.bytes_after);
    }
}

// With checksums it goes in steps, so that each is summed while the core's cache still holds it.
void read_buffered(Chunk& chunk, std::byte* buffer) {
    File& file = chunk.batch->file();
    if (chunk.batch->access() == Access::fill_cache && chunk.bytes >= least_fill_bytes) {
        fill_cache(file, chunk.offset, chunk.bytes);
    }
    if (buffer && !chunk.batch->sums_on_host()) return file.read(chunk.offset, buffer, chunk.bytes);

    std::uint64_t step = chunk.batch->sums_on_host() ? checksum_step_bytes : chunk.bytes;
    std::vector<iovec> places = places_of(chunk, buffer);
    std::uint64_t offset = chunk.offset;
    for (std::size_t first = 0, end = 0; first < places.size(); first = end) {
        std::uint64_t bytes = 0;
        while (end < places.size() && bytes < step) bytes += places[end++].iov_len;
        file.read(offset, {places.begin() + first, places.begin() + end});
        sum_pieces(chunk, places, first, end);
        offset += bytes;
    }
}

// Reads a stretch into an aligned buffer and returns where in the buffer it starts.
std::byte* read_past_cache(const Batch& batch, std::uint64_t offset, std::uint64_t bytes,
                           std::byte* buffer) {
    std::uint64_t margin = batch.margin(offset);
    batch.file().read_past_cache(offset - margin, buffer, margin + bytes);
    return buffer + margin;
}

// Tensors lack the alignment that O_DIRECT needs, so the bytes pass through a buffer.
void read_past_cache_to_host(const Chunk& chunk, Buffer& buffer) {
    std::uint64_t offset = chunk.offset;
    std::uint64_t staged = 0;
    const std::byte* from = nullptr;
    for (Piece piece : chunk.pieces) {
        while (piece.bytes) {
            if (staged == 0) {
                staged = std::min(chunk.offset + chunk.bytes - offset,
                                  buffer.size() - chunk.batch->margin(offset));
                from = read_past_cache(*chunk.batch, offset, staged, buffer.data());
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

void read_pattern(Chunk& chunk, std::byte* target, Scratch& scratch) {
    gather(chunk.batch->file(), chunk.batch->access(), chunk.offset, *chunk.pattern, chunk.position,
           target, chunk.bytes, scratch);
    sum_pieces(chunk, places_of(chunk, target), 0, chunk.pieces.size());
}

void write_out(Chunk& chunk, std::byte* buffer) {
    std::vector<iovec> places = places_of(chunk, buffer);
    sum_pieces(chunk, places, 0, places.size());
    if (buffer) places = {{buffer, chunk.bytes}};
    chunk.batch->file().write(chunk.offset, std::move(places));
    if (chunk.batch->access() == Access::write_through) {
        chunk.batch->file().start_writeback(chunk.offset, chunk.bytes);
    }
}

void queue_copies(const Chunk& chunk, std::byte* host, cuda::Stream stream) {
    for (auto piece = chunk.pieces.begin(); piece != chunk.pieces.end();) {
        host += piece->gap;
        std::uint64_t address = piece->address;
        std::uint64_t bytes = piece->bytes;
        while (++piece != chunk.pieces.end() && piece->joins_previous) bytes += piece->bytes;
        if (chunk.batch->writes()) {
            TENSORLIFT_CUDA(cuMemcpyDtoHAsync_v2, host, address, bytes, stream);
        } else {
            TENSORLIFT_CUDA(cuMemcpyHtoDAsync_v2, address, host, bytes, stream);
        }
        host += bytes;
    }
}

}  // namespace

void move_on_host(Chunk& chunk, Scratch& scratch) {
    if (chunk.batch->writes()) return write_out(chunk, nullptr);
    if (chunk.pattern) return read_pattern(chunk, host_pointer(chunk.pieces[0].address), scratch);
    if (chunk.batch->access() != Access::bypass_cache) return read_buffered(chunk, nullptr);
    read_past_cache_to_host(chunk, scratch.get());
    sum_pieces(chunk, places_of(chunk, nullptr), 0, chunk.pieces.size());
}

void read_to_slot(Chunk& chunk, Slot& slot, Scratch& scratch) {
    if (chunk.pattern) return read_pattern(chunk, slot.data, scratch);
    if (chunk.batch->access() != Access::bypass_cache) return read_buffered(chunk, slot.data);
    std::byte* start = read_past_cache(*chunk.batch, chunk.offset, chunk.bytes, slot.data);
    sum_pieces(chunk, places_of(chunk, start), 0, chunk.pieces.size());
}

void write_from_gpu(Chunk& chunk, Slot& slot) {
    start_copies(chunk, slot);
    await_copies(chunk, slot);
    write_out(chunk, slot.data);
}

void start_copies(const Chunk& chunk, PinnedBuffer& buffer) {
    Gpu& gpu = *chunk.batch->gpu();
    buffer.stream = gpu.next_stream();
    Gpu::Scope scope(gpu);
    draining_on_failure(buffer.stream, [&] {
        Event& copied = buffer.copied[&gpu];
        std::uint64_t margin = chunk.pattern ? 0 : chunk.batch->margin(chunk.offset);
        queue_copies(chunk, buffer.data + margin, buffer.stream);
        copied.record(buffer.stream);
    });
}

void await_copies(const Chunk& chunk, PinnedBuffer& buffer) {
    Gpu& gpu = *chunk.batch->gpu();
    Gpu::Scope scope(gpu);
    draining_on_failure(buffer.stream,
                        [&] { buffer.copied.at(&gpu).wait(chunk.bytes <= small_job_bytes); });
}

bool copies_have_landed(const Chunk& chunk, PinnedBuffer& buffer) {
    Gpu& gpu = *chunk.batch->gpu();
    Gpu::Scope scope(gpu);
    return draining_on_failure(buffer.stream, [&] { return buffer.copied.at(&gpu).reached(); });
}

}  // namespace tensorlift
