#include "file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstring>
#include <string>

#include "failure.h"
#include "pages.h"

namespace tensorlift {

File::File(int descriptor, std::uint64_t size) : descriptor_(descriptor), size_(size) {}

File::File(std::byte* memory, std::uint64_t size) : memory_(memory), size_(size) {}

File::~File() {
    if (descriptor_ >= 0) close(descriptor_);
    if (direct_descriptor_ >= 0) close(direct_descriptor_);
}

void File::read(std::uint64_t offset, std::byte* target, std::size_t bytes) const {
    if (bytes) read(offset, {{target, bytes}});
}

void File::read(std::uint64_t offset, std::vector<iovec> targets) const {
    if (descriptor_ < 0) {
        for (const iovec& target : targets) {
            std::memcpy(target.iov_base, memory_ + offset, target.iov_len);
            offset += target.iov_len;
        }
        return;
    }
    for (std::size_t next = 0; next < targets.size();) {
        int count = static_cast<int>(std::min<std::size_t>(targets.size() - next, IOV_MAX));
        ssize_t result = preadv(descriptor_, &targets[next], count, static_cast<off_t>(offset));
        if (result < 0 && errno == EINTR) continue;
        if (result < 0) throw system_failure("read", errno, offset);
        if (result == 0) throw Failure{Failure::Kind::end_of_file, "", 0, 0, offset};

        auto moved = static_cast<std::size_t>(result);
        offset += moved;
        while (next < targets.size() && moved >= targets[next].iov_len) {
            moved -= targets[next++].iov_len;
        }
        if (moved) {
            targets[next].iov_base = static_cast<std::byte*>(targets[next].iov_base) + moved;
            targets[next].iov_len -= moved;
        }
    }
}

std::uint64_t File::direct_alignment() {
    std::call_once(direct_opened_, &File::open_direct, this);
    return direct_alignment_;
}

void File::open_direct() {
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
    // Through /proc, because the path may name another file by now.
    std::string same_file = "/proc/self/fd/" + std::to_string(descriptor_);
    direct_descriptor_ = open(same_file.c_str(), O_RDONLY | O_DIRECT | O_CLOEXEC);
    if (direct_descriptor_ >= 0) direct_alignment_ = alignment;
}

void File::read_direct(std::uint64_t offset, std::byte* target, std::size_t bytes) {
    std::size_t done = 0;
    while (done < bytes && done % direct_alignment_ == 0 && !direct_refused_) {
        ssize_t result =
            pread(direct_descriptor_, target + done, round_up(bytes - done, direct_alignment_),
                  static_cast<off_t>(offset + done));
        if (result == 0) break;
        if (result > 0) {
            done += static_cast<std::size_t>(result);
        } else if (errno == EINVAL) {
            direct_refused_ = true;
        } else if (errno != EINTR) {
            throw system_failure("read", errno, offset + done);
        }
    }
    // A buffered read finishes what O_DIRECT would not, and reports an early end of the file.
    if (done < bytes) read(offset + done, target + done, bytes - done);
}

}  // namespace tensorlift
