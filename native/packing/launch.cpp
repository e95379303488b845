// Loading the embedded kernel through the driver, and launching it.
#include <algorithm>
#include <map>
#include <mutex>

#include "cuda/gpu.h"
#include "failure.h"
#include "packing/codec.h"
#include "packing/kernel.h"

namespace tensorlift::packing {
namespace {

constexpr u32 threads_per_block = 256;
static_assert(threads_per_frame % threads_per_block == 0);

const char ptx[] =
#include "packing/kernel_ptx.inc"
    ;

// A word of host memory that the GPU can write to, so that a sound frame costs no copy back.
struct Flag {
    volatile u32* on_host;
    u32* on_gpu;
};

// One for each GPU, kept for the life of the process. Every call needs that GPU to be current.
class Kernel {
public:
    static Kernel& get(int ordinal) {
        static auto& kernels = *new std::map<int, Kernel*>;
        static std::mutex mutex;
        std::lock_guard lock(mutex);
        Kernel*& kernel = kernels[ordinal];
        if (!kernel) kernel = new Kernel;
        return *kernel;
    }

    void queue(const std::vector<Frame>& frames, u32* damaged, cuda::Stream stream) const {
        for (std::size_t first = 0; first < frames.size(); first += frames_per_launch) {
            auto count = static_cast<u32>(std::min<u64>(frames_per_launch, frames.size() - first));
            Launch launch{damaged, static_cast<u32>(first), {}};
            std::copy_n(&frames[first], count, launch.frames);
            void* arguments[] = {&launch};  // The driver copies it before it returns.
            TENSORLIFT_CUDA(cuLaunchKernel, function_, threads_per_frame / threads_per_block, count,
                            1, threads_per_block, 1, 1, 0, stream, arguments, nullptr);
        }
    }

    Flag take_flag() {
        std::lock_guard lock(mutex_);
        if (flags_.empty()) add_flags();
        Flag flag = flags_.back();
        flags_.pop_back();
        *flag.on_host = 0;
        return flag;
    }

    void give_back(Flag flag) {
        std::lock_guard lock(mutex_);
        flags_.push_back(flag);
    }

private:
    Kernel() {
        add_flags();
        cuda::Module module = nullptr;
        TENSORLIFT_CUDA(cuModuleLoadData, &module, ptx);
        TENSORLIFT_CUDA(cuModuleGetFunction, &function_, module, "tensorlift_unpack");
    }

    void add_flags() {
        constexpr std::size_t count = 64;
        void* on_host = nullptr;
        cuda::Address on_gpu = 0;
        TENSORLIFT_CUDA(cuMemHostAlloc, &on_host, count * sizeof(u32), cuda::host_alloc_device_map);
        TENSORLIFT_CUDA(cuMemHostGetDevicePointer_v2, &on_gpu, on_host, 0);
        for (std::size_t i = 0; i < count; ++i) {
            flags_.push_back({static_cast<u32*>(on_host) + i, reinterpret_cast<u32*>(on_gpu) + i});
        }
    }

    cuda::Function function_ = nullptr;
    std::mutex mutex_;
    std::vector<Flag> flags_;
};

}  // namespace

void load_kernel(int ordinal) {
    Gpu::Scope scope(Gpu::get(ordinal));
    Kernel::get(ordinal);
}

Damage unpack_on_gpu(const std::vector<Frame>& frames, int ordinal, cuda::Stream stream,
                     bool wait) {
    // One misaligned access would end all of the process's work on the GPU.
    for (const Frame& frame : frames) {
        if (reinterpret_cast<u64>(frame.source) % alignment ||
            reinterpret_cast<u64>(frame.target) % frame.width) {
            throw misuse("the memory is not aligned for unpacking");
        }
    }
    Gpu::Scope scope(Gpu::get(ordinal));
    Kernel& kernel = Kernel::get(ordinal);
    if (!wait) {
        kernel.queue(frames, nullptr, stream);
        return std::nullopt;
    }
    Flag flag = kernel.take_flag();
    try {
        kernel.queue(frames, flag.on_gpu, stream);
    } catch (const Failure&) {
        cuda::driver().cuStreamSynchronize(stream);  // Earlier launches still use the memory.
        throw;
    }
    TENSORLIFT_CUDA(cuStreamSynchronize, stream);
    u32 damaged = *flag.on_host;
    kernel.give_back(flag);
    return damaged ? Damage(damaged - 1) : std::nullopt;
}

}  // namespace tensorlift::packing
