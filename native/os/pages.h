// Host memory straight from the kernel.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

namespace tensorlift {

constexpr std::uint64_t huge_page_bytes = 2 << 20;

constexpr std::uint64_t round_down(std::uint64_t value, std::uint64_t unit) {
    return value / unit * unit;
}

constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t unit) {
    return round_down(value + unit - 1, unit);
}

std::uint64_t page_bytes();

// Asks for huge pages wherever a whole one fits: they fault in several times faster.
void prefer_huge_pages(std::uint64_t address, std::uint64_t bytes);

// A mapping that is removed with its owner. Empty where mmap failed, with errno set.
class Mapping {
public:
    Mapping(std::size_t bytes, int protection, int flags, int descriptor, std::uint64_t offset);
    ~Mapping();
    Mapping(const Mapping&) = delete;

    explicit operator bool() const { return data_ != nullptr; }
    std::byte* data() const { return data_; }
    bool advise(int advice) const;
    // Leaves it mapped until the process ends.
    void abandon() { data_ = nullptr; }

private:
    std::byte* data_;
    std::size_t bytes_;
};

// A buffer for DMA and O_DIRECT: aligned, and absent from forked children, because a fork's
// copy-on-write could move its pages under a transfer.
class Buffer {
public:
    explicit Buffer(std::size_t bytes);

    std::byte* data() const { return data_; }
    std::size_t size() const { return bytes_; }
    void abandon() { mapping_.abandon(); }

private:
    Mapping mapping_;
    std::byte* data_;
    std::size_t bytes_;
};

// A worker's own buffer, made on first use.
class Scratch {
public:
    Buffer& get() { return buffer_ ? *buffer_ : buffer_.emplace(huge_page_bytes); }

private:
    std::optional<Buffer> buffer_;
};

}  // namespace tensorlift
