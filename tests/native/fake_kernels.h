// The kernels that the fake driver knows. Each runs its own code, one thread after the other.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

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

using Twin = Run (*)(Grid grid, const void* argument);

inline const std::map<std::string, Twin> kernels = {
    {"tensorlift_unpack", unpack},
};

}  // namespace fake
