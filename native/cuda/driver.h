// The CUDA driver, bound at run time so that building and importing need no CUDA.
#pragma once

#include <cstddef>

namespace tensorlift::cuda {

using Result = int;
using Address = unsigned long long;
using Context = struct OpaqueContext*;
using Stream = struct OpaqueStream*;
using Event = struct OpaqueEvent*;
using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;

constexpr Result success = 0;
constexpr Result not_ready = 600;
constexpr unsigned stream_non_blocking = 1;
constexpr int highest_priority = -100;  // The driver takes the nearest that it has.
constexpr unsigned event_disable_timing = 2;
constexpr unsigned host_alloc_device_map = 2;
constexpr unsigned host_register_portable = 1;
constexpr unsigned host_register_read_only = 8;
constexpr int capture_mode_relaxed = 2;
constexpr int pageable_memory_access_uses_host_page_tables = 100;

// Exported names, not cuda.h's macros: a name with its suffix has one signature for good.
#define TENSORLIFT_DRIVER_SYMBOLS(X)                                                         \
    X(cuInit, (unsigned))                                                                    \
    X(cuGetErrorName, (Result, const char**))                                                \
    X(cuDeviceGet, (int*, int))                                                              \
    X(cuDeviceGetAttribute, (int*, int, int))                                                \
    X(cuDevicePrimaryCtxRetain, (Context*, int))                                             \
    X(cuCtxPushCurrent_v2, (Context))                                                        \
    X(cuCtxPopCurrent_v2, (Context*))                                                        \
    X(cuThreadExchangeStreamCaptureMode, (int*))                                             \
    X(cuStreamCreate, (Stream*, unsigned))                                                   \
    X(cuStreamCreateWithPriority, (Stream*, unsigned, int))                                  \
    X(cuStreamQuery, (Stream))                                                               \
    X(cuStreamSynchronize, (Stream))                                                         \
    X(cuStreamIsCapturing, (Stream, int*))                                                   \
    X(cuEventCreate, (Event*, unsigned))                                                     \
    X(cuEventRecord, (Event, Stream))                                                        \
    X(cuEventQuery, (Event))                                                                 \
    X(cuEventDestroy_v2, (Event))                                                            \
    X(cuModuleLoadData, (Module*, const void*))                                              \
    X(cuModuleGetFunction, (Function*, Module, const char*))                                 \
    X(cuLaunchKernel, (Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
                       unsigned, Stream, void**, void**))                                    \
    X(cuMemHostAlloc, (void**, std::size_t, unsigned))                                       \
    X(cuMemHostGetDevicePointer_v2, (Address*, void*, unsigned))                             \
    X(cuMemHostRegister_v2, (void*, std::size_t, unsigned))                                  \
    X(cuMemHostUnregister, (void*))                                                          \
    X(cuMemGetAddressRange_v2, (Address*, std::size_t*, Address))                            \
    X(cuMemcpyDtoHAsync_v2, (void*, Address, std::size_t, Stream))                           \
    X(cuMemcpyHtoDAsync_v2, (Address, const void*, std::size_t, Stream))

struct Driver {
#define TENSORLIFT_DECLARE(name, parameters) Result(*name) parameters;
    TENSORLIFT_DRIVER_SYMBOLS(TENSORLIFT_DECLARE)
#undef TENSORLIFT_DECLARE
};

// Binds on first use. Throws a Failure where the process has no working driver.
const Driver& driver();

void check(Result result, const char* call);

#define TENSORLIFT_CUDA(name, ...) cuda::check(cuda::driver().name(__VA_ARGS__), #name)

}  // namespace tensorlift::cuda
