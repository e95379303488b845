// Moving one chunk. Workers call these without the pump's lock.
#pragma once

#include "core/batch.h"
#include "core/ring.h"

namespace tensorlift {

// Between the file and host memory, in the batch's direction.
void move_on_host(Chunk& chunk, Scratch& scratch);

void read_to_slot(Chunk& chunk, Slot& slot, Scratch& scratch);

// If one of these throws, none of the chunk's copies is still running.
void start_copies(const Chunk& chunk, PinnedBuffer& buffer);
void await_copies(const Chunk& chunk, PinnedBuffer& buffer);
bool copies_have_landed(const Chunk& chunk, PinnedBuffer& buffer);
void write_from_gpu(Chunk& chunk, Slot& slot);

}  // namespace tensorlift
