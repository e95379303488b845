// The pump's steps for checksums on a GPU. A kernel sums the bytes where they landed, by either
// route, and only then do they count as finished. No copy and no slot waits for it.
#include <thread>
#include <utility>

#include "core/crc32c.h"
#include "core/pump.h"

namespace tensorlift {
namespace {

constexpr std::chrono::microseconds sums_nap{30};
// The sums of a small job take less time than a nap does.
constexpr int eager_looks = 50;

std::unique_ptr<GpuSums> launch_sums(const Chunk& landed) {
    std::vector<GpuSums::Range> ranges;
    for (const Piece& piece : landed.pieces) ranges.push_back({piece.address, piece.bytes});
    Gpu::Scope scope(*landed.batch->gpu());
    return std::make_unique<GpuSums>(*landed.batch->gpu(), std::move(ranges));
}

// Once the kernel has ended, gives each piece its share and lets go of the kernel.
void take_sums_if_ended(Summing& summing, int looks) {
    Gpu::Scope scope(*summing.landed.batch->gpu());
    while (!summing.sums->ended()) {
        if (--looks == 0) return;
    }
    auto piece = summing.landed.pieces.begin();
    for (std::uint32_t own : summing.sums->checksums()) {
        piece->checksum_share = crc32c_share(own, piece->bytes_after);
        ++piece;
    }
    summing.sums.reset();
}

}  // namespace

void Pump::start_sums(Work& work, Lock& lock) {
    Summing summing{pop_front(work.unsummed), nullptr};
    const Chunk& landed = summing.landed;
    if (unlocked(work, landed.batch->number, landed.offset, lock,
                 [&] { summing.sums = launch_sums(landed); })) {
        work.summing.push_back(std::move(summing));
    }
}

// An idle worker naps once, so that it soon turns to other work.
void Pump::collect_sums(Work& work, Lock& lock, bool idle) {
    while (!work.summing.empty() && !driver_is_busy_) {
        Summing summing = pop_front(work.summing);
        const Chunk& landed = summing.landed;
        bool asked = unlocked(work, landed.batch->number, landed.offset, lock, [&] {
            take_sums_if_ended(summing, idle && landed.bytes <= small_job_bytes ? eager_looks : 1);
            if (summing.sums && idle) std::this_thread::sleep_for(sums_nap);
        });
        if (asked && summing.sums) return work.summing.push_front(std::move(summing));
        if (asked) finish(work, landed);
    }
}

}  // namespace tensorlift
