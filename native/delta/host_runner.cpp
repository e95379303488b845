// Running tasks on the calling thread and a few that last for one launch.
#include "delta/runner.h"
#include "os/parallel.h"

namespace tensorlift::delta {
namespace {

Sums run_task(Kind kind, const void* task) { return run_thread<1>(kind, task, 0); }

#ifdef __x86_64__
// The same code, compiled for processors that multiply several 64-bit numbers at once.
[[gnu::target("avx512f,avx512dq,avx512bw,avx512vl,bmi,bmi2"), gnu::flatten]]
Sums run_with_avx512(Kind kind, const void* task) {
    return run_thread<1>(kind, task, 0);
}

[[gnu::target("avx2,bmi,bmi2"), gnu::flatten]]
Sums run_with_avx2(Kind kind, const void* task) {
    return run_thread<1>(kind, task, 0);
}
#endif

auto fastest() {
#ifdef __x86_64__
    if (!__builtin_cpu_supports("bmi2")) return run_task;
    if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl")) {
        return run_with_avx512;
    }
    if (__builtin_cpu_supports("avx2")) return run_with_avx2;
#endif
    return run_task;
}

class HostRunner final : public Runner {
public:
    HostRunner(std::size_t threads, std::vector<int> cpus)
        : threads_(threads), cpus_(std::move(cpus)) {}

    void wait() override {}
    const u8* fetch(const u8* source, u64) override { return source; }
    bool needs_alignment() const override { return false; }

private:
    void launch(const Launch& launch, std::size_t tasks) override {
        // Starting a thread takes about as long as a small task.
        std::size_t useful = std::min(threads_, tasks / 2);
        side_by_side(tasks, useful, cpus_, [&, run = fastest()](std::size_t number) {
            launch.sums[number] = run(launch.kind, launch.tasks + number * launch.task_bytes);
        });
    }

    std::size_t threads_;
    std::vector<int> cpus_;
};

}  // namespace

std::unique_ptr<Runner> host_runner(std::size_t threads, std::vector<int> cpus) {
    return std::make_unique<HostRunner>(threads, std::move(cpus));
}

}  // namespace tensorlift::delta
