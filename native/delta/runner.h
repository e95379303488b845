// What runs the codec's tasks: the CPU's threads, or a GPU.
#pragma once

#include <memory>
#include <vector>

#include "cuda/driver.h"
#include "delta/kernel.h"

namespace tensorlift::delta {

class Runner {
public:
    virtual ~Runner() = default;  // Waits for what is still queued.

    // The tasks run side by side, after all that were queued before. `sums` holds their results
    // once `wait` has returned, and must stay where it is until then.
    template <class Task>
    void queue(Kind kind, const std::vector<Task>& tasks, std::vector<Sums>& sums) {
        static_assert(sizeof(Task) % sizeof(u64) == 0 && sizeof(Task) <= sizeof(AnyTask));
        sums.assign(tasks.size(), {});
        if (tasks.empty()) return;
        launch({kind, sizeof(Task), reinterpret_cast<const u8*>(tasks.data()), sums.data()},
               tasks.size());
    }

    virtual void wait() = 0;

    // Waits, and returns these bytes in host memory, which lasts until the next call. They start at
    // a multiple of 16, and it may read on to the next.
    virtual const u8* fetch(const u8* source, u64 bytes) = 0;

    virtual bool needs_alignment() const = 0;

private:
    virtual void launch(const Launch& launch, std::size_t tasks) = 0;
};

// `cpus` are where the threads may run, if not where the calling thread may.
std::unique_ptr<Runner> host_runner(std::size_t threads, std::vector<int> cpus);

// It keeps the GPU current, so only the calling thread may use it.
std::unique_ptr<Runner> gpu_runner(int ordinal, cuda::Stream stream);

// Throws where the driver cannot compile the kernel for this GPU.
void load_kernel(int ordinal);

}  // namespace tensorlift::delta
