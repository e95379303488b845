// A file's bytes, behind a descriptor or in memory.
#pragma once

#include <sys/uio.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "os/pages.h"

namespace tensorlift {

// How the file is read or written. src/tensorlift/_pump/table.py has the same list, explained.
enum class Access { read, fill_cache, bypass_cache, write, write_through };

// Jobs share ownership, so a descriptor's number is never reused while a worker still reads it.
class File {
public:
    File(int descriptor, std::uint64_t size);  // Takes over the descriptor.
    // Memory that holds a file's bytes from `begin` on.
    File(std::byte* memory, std::uint64_t bytes, std::uint64_t begin = 0);
    ~File();
    File(const File&) = delete;

    std::uint64_t size() const { return size_; }
    int descriptor() const { return descriptor_; }
    std::byte* memory_at(std::uint64_t offset) const { return memory_ + (offset - begin_); }
    void check_range(std::uint64_t offset, std::uint64_t bytes) const;

    // A second opening of the same file, or null where that is refused.
    std::unique_ptr<File> reopen() const;

    // The whole file, copy-on-write.
    std::unique_ptr<Mapping> map_privately() const;

    // Each fills its target whole or throws.
    void read(std::uint64_t offset, std::byte* target, std::size_t bytes) const;
    void read(std::uint64_t offset, std::vector<iovec> targets) const;

    void write(std::uint64_t offset, std::vector<iovec> sources) const;

    // Takes the file's space on the disk now, where the filesystem can, so a full disk shows early.
    void reserve() const;
    // Sets the disk to work on a range, so that little is left for the final sync.
    void start_writeback(std::uint64_t offset, std::uint64_t bytes) const;

    // What O_DIRECT needs of offsets and lengths, or 0 where this file does not support it.
    std::uint64_t bypass_alignment();

    // Reads past the page cache. `offset` and `target` are aligned, and the target has room for
    // `bytes` rounded up to the alignment.
    void read_past_cache(std::uint64_t offset, std::byte* target, std::size_t bytes);

private:
    void move(std::uint64_t offset, std::vector<iovec> places, bool writing) const;
    int open_again(int flags) const;
    void open_for_bypass();

    int descriptor_ = -1;
    std::byte* memory_ = nullptr;
    std::uint64_t begin_ = 0;
    std::uint64_t size_;

    std::once_flag bypass_opened_;
    int bypass_descriptor_ = -1;
    std::uint64_t bypass_alignment_ = 0;
    std::atomic<bool> bypass_refused_{false};
};

}  // namespace tensorlift
