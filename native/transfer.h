// Moving one chunk. Workers call these without the pump's lock.
#pragma once

#include <optional>

#include "batch.h"
#include "ring.h"

namespace tensorlift {

// A worker's own buffer, made on first use.
class Scratch {
public:
    Buffer& get() { return buffer_ ? *buffer_ : buffer_.emplace(huge_page_bytes); }

private:
    std::optional<Buffer> buffer_;
};

void read_to_host(const Chunk& chunk, Scratch& scratch);

void read_to_slot(const Chunk& chunk, Slot& slot);

// If either of these throws, none of the chunk's copies is still running.
void send_to_gpu(const Chunk& chunk, Slot& slot);
void await_gpu(const Chunk& chunk, Slot& slot);

}  // namespace tensorlift
