// Finds random changes, damages their blocks, and applies them between exact allocations, both as
// the CPU does and as a GPU's threads do.
#include <cstdio>
#include <cstdlib>
#include <random>

#include "delta/codec.h"

using namespace tensorlift;
using namespace tensorlift::delta;
using Bytes = std::vector<u8>;

#define REQUIRE(condition) \
    if (!(condition)) return std::fprintf(stderr, "round %d: %s\n", round, #condition), 1

class Twin final : public Runner {
    void launch(const Launch& launch, std::size_t tasks) override {
        for (std::size_t i = 0; i < tasks; ++i) {
            const u8* task = launch.tasks + i * launch.task_bytes;
            for (u32 thread = task_threads; thread--;) {
                launch.sums[i].add(run_thread<task_threads>(launch.kind, task, thread));
            }
        }
    }
    void wait() override {}
    const u8* fetch(const u8* source, u64) override { return source; }
    bool needs_alignment() const override { return true; }
};

int main(int, char** arguments) {
    std::mt19937_64 random(1);
    auto below = [&](u64 limit) { return random() % limit; };
    std::unique_ptr<Runner> runners[] = {host_runner(3, {}), std::make_unique<Twin>()};
    int refused = 0, accepted = 0;
    for (int round = 0; round < std::atoi(arguments[1]); ++round) {
        u32 width = 1 << below(3);
        u64 rows = 1 + below(6), columns = 1 + below(round % 500 ? 500 : 100000);
        u64 step = columns + below(2) * below(1 << below(29)), first = below(2) * below(1ull << 40);
        bool transposed = below(3) == 0;
        auto view = [&](Bytes& memory, u64 count) {
            long long along = transposed ? count * width : width;
            long long down = transposed ? width : columns * width;
            return Described{
                memory.data(), first, width, {{count, step, down}, {columns, 1, along}}};
        };
        Bytes before(rows * columns * width);
        for (u8& byte : before) byte = u8(random());
        Bytes after = before;
        for (u64 i = 1 + (after.size() >> below(8)); i--;) after[below(after.size())] += 1;

        Found found[2];
        for (int i = 0; i < 2; ++i) {
            Bytes scratch(17 * rows * columns + rows * columns / 120 + 128);
            found[i] = find_changes(*runners[i], {{view(before, rows), view(after, rows), ~0ull}},
                                    scratch.data(), scratch.size())[0];
            REQUIRE(hash_views(*runners[i], {view(after, rows)})[0] == found[i].after);
        }
        REQUIRE(found[0].bytes == found[1].bytes && found[0].blocks.size() == 1);

        Bytes bytes = found[0].bytes;
        u64 faults = below(4), words = found[0].blocks[0].words;
        for (u64 fault = 0; fault < faults && bytes.size() >= 4; ++fault) {
            u64 at = below(bytes.size() - 3);
            if (below(2)) at = at % 40 / 4 * 4;
            u32 word = load<u32>(&bytes[at]);
            u32 choices[] = {0, ~0u, word + 1, word - 1, word + 128, u32(random())};
            store(&bytes[at], choices[below(6)]);
            if (below(8) == 0)
                bytes = Bytes(bytes.begin(), bytes.begin() + 1 + below(bytes.size()));
            if (below(4) == 0) words = below(2) ? 0xFFFFFFFF : 1 + below(words);
        }
        Block block{bytes.data(), first, u32(words), u32(bytes.size())};

        u64 held = faults ? 1 + below(rows) : rows;
        Bytes results[2];
        Applied applied[2];
        for (int i = 0; i < 2; ++i) {
            results[i] = Bytes(before.begin(), before.begin() + held * columns * width);
            applied[i] = apply_steps(*runners[i], {{{{block}, view(results[i], held)}}})[0][0];
        }
        bool sound = applied[0].has_value();
        REQUIRE(applied[0] == applied[1]);
        REQUIRE(!sound || results[0] == results[1]);
        REQUIRE(faults ||
                (sound && results[0] == after && found[0].before + *applied[0] == found[0].after));
        ++(sound ? accepted : refused);
    }
    std::printf("{\"accepted\": %d, \"refused\": %d}\n", accepted, refused);
}
