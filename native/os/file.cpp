// A file's bytes, behind a descriptor or in memory.
#include "os/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstring>
#include <string>
#include <utility>

#include "failure.h"
#include "os/pages.h"

namespace tensorlift {

File::File(int descriptor, std::uint64_t size) : descriptor_(descriptor), size_(size) {}

File::File(std::byte* memory, std::uint64_t bytes, std::uint64_t begin)
    : memory_(memory), begin_(begin), size_(begin + bytes) {}

File::~File() {
    if (descriptor_ >= 0) close(descriptor_);
    if (bypass_descriptor_ >= 0) close(bypass_descriptor_);
}

void File::check_range(std::uint64_t offset, std::uint64_t bytes) const {
    if (offset < begin_ || offset > size_ || bytes > size_ - offset) {
        throw misuse("a copy reaches past the end of its file");
    }
}

std::unique_ptr<File> File::reopen() const {
    int descriptor = open_again(0);
    return descriptor < 0 ? nullptr : std::make_unique<File>(descriptor, size_);
}

std::unique_ptr<Mapping> File::map_privately() const {
    // Without NORESERVE the kernel refuses a writable mapping that is larger than memory.
    auto mapping = std::make_unique<Mapping>(size_, PROT_READ | PROT_WRITE,
                                             MAP_PRIVATE | MAP_NORESERVE, descriptor_, 0);
    if (!*mapping) throw system_failure("mmap", errno);
    return mapping;
}

// Through /proc, because the path may name another file by now.
int File::open_again(int flags) const {
    std::string same_file = "/proc/self/fd/" + std::to_string(descriptor_);
    return open(same_file.c_str(), O_RDONLY | O_CLOEXEC | flags);
}

void File::read(std::uint64_t offset, std::byte* target, std::size_t bytes) const {
    // The cheapest call first. The general one finishes what that leaves, or says why it cannot.
    ssize_t result =
        descriptor_ < 0 ? 0 : pread(descriptor_, target, bytes, static_cast<off_t>(offset));
    if (result < 0 && errno != EINTR) throw system_failure("read", errno, offset);
    std::size_t done = result < 0 ? 0 : static_cast<std::size_t>(result);
    if (done < bytes) read(offset + done, {{target + done, bytes - done}});
}

void File::read(std::uint64_t offset, std::vector<iovec> targets) const {
    move(offset, std::move(targets), false);
}

void File::write(std::uint64_t offset, std::vector<iovec> sources) const {
    move(offset, std::move(sources), true);
}

void File::move(std::uint64_t offset, std::vector<iovec> places, bool writing) const {
    if (descriptor_ < 0) {
        for (const iovec& place : places) {
            void* inside = memory_at(offset);
            std::memcpy(writing ? inside : place.iov_base, writing ? place.iov_base : inside,
                        place.iov_len);
            offset += place.iov_len;
        }
        return;
    }
    for (std::size_t next = 0; next < places.size();) {
        int count = static_cast<int>(std::min<std::size_t>(places.size() - next, IOV_MAX));
        ssize_t result = (writing ? pwritev : preadv)(descriptor_, &places[next], count,
                                                      static_cast<off_t>(offset));
        if (result < 0 && errno == EINTR) continue;
        if (result < 0) throw system_failure(writing ? "write" : "read", errno, offset);
        if (result == 0 && writing) throw system_failure("write", EIO, offset);
        if (result == 0) throw Failure{Failure::Kind::end_of_file, "", 0, 0, offset};

        auto moved = static_cast<std::size_t>(result);
        offset += moved;
        while (next < places.size() && moved >= places[next].iov_len) {
            moved -= places[next++].iov_len;
        }
        if (moved) {
            places[next].iov_base = static_cast<std::byte*>(places[next].iov_base) + moved;
            places[next].iov_len -= moved;
        }
    }
}

void File::reserve() const {
    // Not posix_fallocate, which would write the whole file where the filesystem cannot reserve.
    if (fallocate(descriptor_, 0, 0, static_cast<off_t>(size_)) == 0) return;
    if (errno == ENOSPC || errno == EDQUOT || errno == EFBIG)
        throw system_failure("fallocate", errno);
}

void File::start_writeback(std::uint64_t offset, std::uint64_t bytes) const {
    // Whole huge pages only: writing to a page that is under writeback may have to wait for it.
    std::uint64_t begin = round_up(offset, huge_page_bytes);
    std::uint64_t end = round_down(offset + bytes, huge_page_bytes);
    if (descriptor_ < 0 || begin >= end) return;
    // A failure here is reported by the sync that follows.
    sync_file_range(descriptor_, static_cast<off_t>(begin), static_cast<off_t>(end - begin),
                    SYNC_FILE_RANGE_WRITE);
}

std::uint64_t File::bypass_alignment() {
    std::call_once(bypass_opened_, &File::open_for_bypass, this);
    return bypass_alignment_;
}

void File::open_for_bypass() {
    if (descriptor_ < 0) return;
    std::uint64_t alignment = 4096;
#ifdef STATX_DIOALIGN
    struct statx status{};
    if (statx(descriptor_, "", AT_EMPTY_PATH, STATX_DIOALIGN, &status) == 0 &&
        (status.stx_mask & STATX_DIOALIGN)) {
        if (status.stx_dio_offset_align == 0) return;
        alignment = std::max<std::uint64_t>(
            {alignment, status.stx_dio_offset_align, status.stx_dio_mem_align});
    }
#endif
    bypass_descriptor_ = open_again(O_DIRECT);
    if (bypass_descriptor_ >= 0) bypass_alignment_ = alignment;
}

void File::read_past_cache(std::uint64_t offset, std::byte* target, std::size_t bytes) {
    std::size_t done = 0;
    while (done < bytes && done % bypass_alignment_ == 0 && !bypass_refused_) {
        ssize_t result =
            pread(bypass_descriptor_, target + done, round_up(bytes - done, bypass_alignment_),
                  static_cast<off_t>(offset + done));
        if (result == 0) break;
        if (result > 0) {
            done += static_cast<std::size_t>(result);
        } else if (errno == EINVAL) {
            bypass_refused_ = true;
        } else if (errno != EINTR) {
            throw system_failure("read", errno, offset + done);
        }
    }
    // A buffered read finishes what O_DIRECT would not, and reports an early end of the file.
    if (done < bytes) read(offset + done, target + done, bytes - done);
}

}  // namespace tensorlift
