// Controls of the fake driver, beside the driver's own symbols.
#pragma once

#include <cstddef>

extern "C" {
// Device memory, poisoned. As in torch, small blocks lie end to end inside larger allocations.
void* fake_allocate(int device, std::size_t bytes);
void fake_free(void* address);

void* fake_new_stream(int device);
// Queues work that overwrites memory after a delay, as a slow kernel would.
void fake_fill_later(void* stream, void* address, std::size_t bytes, int milliseconds);
void fake_set_capturing(void* stream, int capturing);

// After `skip` more calls of the symbol, the next `times` calls give `code`. Pinning a file's
// pages counts as the symbol "cuMemHostRegister_v2 read-only", and a launch also as its kernel's
// name. Where "a sound copy" fails, no call does: the copy flips a bit.
void fake_fail(const char* symbol, int skip, int times, int code);
void fake_set_copy_delay(int microseconds);
// So many more copies run inside their call. To the pump, that is a slow reader and an idle link.
void fake_set_inline_copies(int count);
// While held, kernels wait, as on a GPU that is full of others. Copies go on.
void fake_hold_kernels(int held);
// For every device, by its number in cuda.h.
void fake_set_attribute(int attribute, int value);
void fake_reset();

// A symbol's calls, or one of: copied_bytes, unpinned_bytes, pinned_bytes, live_bytes,
// live_events, pending_copies, large_copies (of over 2 MiB), and for pinned pages of files
// window_bytes, peak_window_bytes and window_copied_bytes.
long fake_count(const char* name);
// The first rule of the real driver that was broken, or null.
const char* fake_violation();
}
