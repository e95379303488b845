// The kernels that the fake driver knows. Each runs its own code, one thread after the other.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "checksum/kernel.h"
#include "cuda/kernel.h"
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

using Twin = Run (*)(Grid grid, const void* argument);

inline const std::map<std::string, Twin> kernels = {
    {"tensorlift_checksum", sum},
    {"tensorlift_unpack", unpack},
};

}  // namespace fake
