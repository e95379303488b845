// Running tasks on a GPU. They and their results stay in host memory that the kernel reaches, so a
// launch takes no memory on the GPU, and does not queue behind the copies that fill the link.
#include <algorithm>
#include <deque>
#include <optional>

#include "checksum/gpu_sums.h"
#include "cuda/kernel.h"
#include "delta/runner.h"
#include "failure.h"

namespace tensorlift::delta {
namespace {

const char ptx[] =
#include "delta/kernel_ptx.inc"
    ;
const Kernel kernel{"tensorlift_delta", ptx};

// Pinned memory is never given back, so these bound it.
constexpr u64 most_launch_bytes = 2 << 20;
constexpr u64 most_queued_bytes = 8 << 20;

constexpr u64 vectors_per_copy = 2048;

class Mapped {
public:
    Mapped(const Gpu& gpu, u64 bytes) : words_(gpu, (bytes + 3) / 4) {}
    u8* on_host() const { return reinterpret_cast<u8*>(words_.on_host()); }
    u8* on_gpu() const { return reinterpret_cast<u8*>(words_.on_gpu()); }

private:
    MappedWords words_;
};

// A launch's memory has its results first, and then its tasks.
struct Queued {
    Queued(const Gpu& gpu, u64 bytes, Sums* results, u64 count)
        : memory(gpu, bytes), sums(results), tasks(count) {}

    Mapped memory;
    Sums* sums;
    u64 tasks;
};

class GpuRunner final : public Runner {
public:
    GpuRunner(int ordinal, cuda::Stream stream)
        : gpu_(Gpu::get(ordinal)), scope_(gpu_), stream_(stream) {
        int capturing = 0;
        TENSORLIFT_CUDA(cuStreamIsCapturing, stream, &capturing);
        if (capturing) throw misuse("the current stream is capturing a CUDA graph");
    }

    ~GpuRunner() override {
        if (!queued_.empty()) cuda::driver().cuStreamSynchronize(stream_);
    }

    void wait() override {
        if (queued_.empty()) return;
        TENSORLIFT_CUDA(cuStreamSynchronize, stream_);
        for (const Queued& it : queued_) {
            std::memcpy(it.sums, it.memory.on_host(), it.tasks * sizeof(Sums));
        }
        queued_.clear();
        queued_bytes_ = 0;
    }

    const u8* fetch(const u8* source, u64 bytes) override {
        fetched_.resize(bytes);
        std::vector<Sums> unused;
        for (u64 done = 0; done < bytes; done += most_queued_bytes) {
            u64 piece = std::min(bytes - done, most_queued_bytes);
            u64 vectors = (piece + sizeof(Words) - 1) / sizeof(Words);
            landing_.emplace(gpu_, vectors * sizeof(Words));
            std::vector<CopyTask> tasks;
            for (u64 i = 0; i < vectors; i += vectors_per_copy) {
                u64 at = i * sizeof(Words), count = std::min(vectors - i, vectors_per_copy);
                tasks.push_back({source + done + at, landing_->on_gpu() + at, count});
            }
            queue(Kind::copy, tasks, unused);
            wait();
            std::memcpy(&fetched_[done], landing_->on_host(), piece);
        }
        return fetched_.data();
    }

    bool needs_alignment() const override { return true; }

private:
    void launch(const Launch& all, std::size_t tasks) override {
        const u64 each = sizeof(Sums) + all.task_bytes, most = most_launch_bytes / each;
        for (u64 done = 0; done < tasks; done += most) {
            u64 count = std::min<u64>(tasks - done, most), tasks_at = count * sizeof(Sums);
            if (queued_bytes_ + count * each > most_queued_bytes) wait();
            Mapped& memory =
                queued_.emplace_back(gpu_, count * each, all.sums + done, count).memory;
            queued_bytes_ += count * each;
            std::memcpy(memory.on_host() + tasks_at, all.tasks + done * all.task_bytes,
                        count * all.task_bytes);
            Launch argument{all.kind, all.task_bytes, memory.on_gpu() + tasks_at,
                            reinterpret_cast<Sums*>(memory.on_gpu())};
            kernel.launch(gpu_, {u32(count), 1, task_threads}, stream_, argument);
        }
    }

    Gpu& gpu_;
    Gpu::Scope scope_;
    cuda::Stream stream_;
    std::deque<Queued> queued_;
    u64 queued_bytes_ = 0;
    std::optional<Mapped> landing_;  // A member, so that it outlasts a kernel when a call fails.
    std::vector<u8> fetched_;
};

}  // namespace

std::unique_ptr<Runner> gpu_runner(int ordinal, cuda::Stream stream) {
    return std::make_unique<GpuRunner>(ordinal, stream);
}

void load_kernel(int ordinal) {
    Gpu& gpu = Gpu::get(ordinal);
    Gpu::Scope scope(gpu);
    kernel.load(gpu);
    GpuSums::work_on(gpu);  // So that the first fetch of blocks does not wait for the compiler.
}

}  // namespace tensorlift::delta
