// The kernels that the fake driver knows. Each runs its own code, one thread after the other.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "checksum/kernel.h"
#include "cuda/kernel.h"
#include "delta/kernel.h"
#include "packing/kernel.h"

namespace fake {

using namespace tensorlift;

struct Touched {
    const void* address;
    u64 bytes;
};

// One launch: the device memory that it uses, which must stay alive, and its work.
struct Run {
    std::vector<Touched> memory;
    std::function<void()> work;
};

inline Run unpack(Grid grid, const void* argument) {
    auto launch = *static_cast<const packing::Launch*>(argument);
    Run run;
    for (u32 row = 0; row < grid.rows; ++row) {
        const packing::Frame& frame = launch.frames[row];
        run.memory.push_back({frame.source, frame.bytes});
        run.memory.push_back({frame.target, (frame.last - frame.first) * frame.width});
    }
    run.work = [=] {
        for (u32 row = 0; row < grid.rows; ++row) {
            for (u32 thread = grid.columns * grid.threads; thread--;) {
                if (!packing::run_thread(launch.frames[row], thread) && launch.damaged) {
                    *launch.damaged = launch.first_number + row + 1;
                }
            }
        }
    };
    return run;
}

inline Run sum(Grid grid, const void* argument) {
    auto launch = *static_cast<const checksum::Launch*>(argument);
    Run run;
    for (u32 number = 0; number < launch.span_count; ++number) {
        const checksum::Span& span = launch.spans[number];
        run.memory.push_back({reinterpret_cast<const void*>(span.begin), span.end - span.begin});
    }
    run.work = [=] {
        checksum::Table table;
        for (u32 thread = grid.threads; thread--;) checksum::fill_table(table, thread);
        for (u32 tile = grid.columns; tile--;) {
            u32 sum = 0;
            for (u32 thread = grid.threads; thread--;) {
                sum ^= checksum::share_of_thread(launch, table, tile, thread);
            }
            launch.sums[tile] = sum;
        }
    };
    return run;
}

// The lowest and the highest word. A view may have gaps, but lies in one allocation.
inline Touched memory_of(const delta::View& view) {
    Touched touched{view.address, view.width};
    for (u32 i = 0; i < view.rank; ++i) {
        long long reach = view.dimensions[i].stride * (long long)(view.dimensions[i].count - 1);
        if (reach < 0) touched.address = static_cast<const u8*>(touched.address) + reach;
        touched.bytes += reach < 0 ? -reach : reach;
    }
    return touched;
}

inline std::vector<Touched> memory_of(delta::Kind kind, const delta::AnyTask& task) {
    using delta::Kind;
    if (kind == Kind::hash) return {memory_of(task.hash.view)};
    if (kind == Kind::copy) return {{task.copy.source, task.copy.vectors * sizeof(Words)}};
    if (kind == Kind::apply) {
        const delta::Block& block = task.apply.part.block;
        return {{block.source, block.bytes}, memory_of(task.apply.view)};
    }
    if (kind == Kind::plan || kind == Kind::write) {
        return {{task.code.changes, task.code.count * sizeof(delta::Change)}};
    }
    return {
        memory_of(task.compare.before), memory_of(task.compare.after), {task.compare.counts, 2}};
}

inline Run run_delta(Grid grid, const void* argument) {
    auto launch = *static_cast<const delta::Launch*>(argument);
    auto task_of = [=](u32 number) {
        delta::AnyTask task{};
        std::memcpy(&task, launch.tasks + u64(number) * launch.task_bytes, launch.task_bytes);
        return task;
    };
    Run run;
    for (u32 number = 0; number < grid.columns; ++number) {
        for (Touched it : memory_of(launch.kind, task_of(number))) run.memory.push_back(it);
    }
    run.work = [=] {
        for (u32 number = grid.columns; number--;) {
            delta::AnyTask task = task_of(number);
            delta::Sums sums{};
            for (u32 thread = grid.threads; thread--;) {
                sums.add(delta::run_thread<delta::task_threads>(launch.kind, &task, thread));
            }
            launch.sums[number] = sums;
        }
    };
    return run;
}

using Twin = Run (*)(Grid grid, const void* argument);

inline const std::map<std::string, Twin> kernels = {
    {"tensorlift_checksum", sum},
    {"tensorlift_delta", run_delta},
    {"tensorlift_unpack", unpack},
};

}  // namespace fake
