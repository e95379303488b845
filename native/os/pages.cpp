// Host memory straight from the kernel.
#include "os/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

#include "failure.h"

namespace tensorlift {

std::uint64_t page_bytes() { return static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE)); }

void prefer_huge_pages(std::uint64_t address, std::uint64_t bytes) {
    std::uint64_t begin = round_up(address, huge_page_bytes);
    std::uint64_t end = round_down(address + bytes, huge_page_bytes);
    if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

Mapping::Mapping(std::size_t bytes, int protection, int flags, int descriptor, std::uint64_t offset)
    : bytes_(bytes) {
    void* address = mmap(nullptr, bytes, protection, flags, descriptor, static_cast<off_t>(offset));
    data_ = address == MAP_FAILED ? nullptr : static_cast<std::byte*>(address);
}

Mapping::~Mapping() {
    if (data_) munmap(data_, bytes_);
}

bool Mapping::advise(int advice) const { return data_ && madvise(data_, bytes_, advice) == 0; }

Buffer::Buffer(std::size_t bytes)
    : mapping_(bytes + huge_page_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
      bytes_(bytes) {
    if (!mapping_) throw system_failure("mmap", errno);
    if (!mapping_.advise(MADV_DONTFORK)) throw system_failure("madvise", errno);
    auto address = round_up(reinterpret_cast<std::uint64_t>(mapping_.data()), huge_page_bytes);
    data_ = reinterpret_cast<std::byte*>(address);
    prefer_huge_pages(address, bytes);
}

}  // namespace tensorlift
