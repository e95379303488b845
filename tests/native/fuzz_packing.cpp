// Packs random values, damages the frames, and runs all three decoders between exact allocations.
#include <cstdio>
#include <cstdlib>
#include <random>

#include "packing/codec.h"
#include "packing/kernel.h"

using namespace tensorlift;
using namespace tensorlift::packing;
using Bytes = std::vector<u8>;

#define REQUIRE(condition) \
    if (!(condition)) return std::fprintf(stderr, "round %d: %s\n", round, #condition), 1

int main(int, char** arguments) {
    std::mt19937_64 random(1);
    auto below = [&](u64 limit) { return random() % limit; };
    const Threads threads{3, {}};
    int refused = 0, accepted = 0;
    for (int round = 0; round < std::atoi(arguments[1]); ++round) {
        u32 width = below(2) ? 2 : 4;
        u64 values = 1 + below(round % 1000 ? 5000 : 7 * frame_values), spread = 1 << below(9);
        Bytes plain(values * width);
        for (u8& byte : plain) byte = u8(random());
        for (u64 i = 0; i < values; ++i) {
            u8* top = &plain[(i + 1) * width - 2];
            store(top, u16((load<u16>(top) & 0x807F) | u8(120 + below(spread)) << 7));
        }
        std::vector<u32> sizes = measure(plain.data(), values, width, threads);
        u64 bytes = 0;
        for (u32 size : sizes) bytes += size;
        Bytes packed(bytes);
        REQUIRE(pack(plain.data(), values, width, sizes, packed.data(), threads));

        u64 faults = below(4);
        for (u64 fault = 0; fault < faults; ++fault) {
            u64 at = below(below(2) ? blocks_at(1024) + rests_at : bytes - 3);
            if (below(3) == 0) at = table_bytes + 4 * below(5);
            u32 word = load<u32>(&packed[at]);
            u32 choices[] = {0, ~0u, word + 1, word - 1, word + 16, u32(random())};
            store(&packed[at], choices[below(6)]);
        }

        u64 first = below(2) * below(values), last = values - below(2) * below(values - first);
        Bytes results[3];
        bool sound[3] = {true, true, true};
        for (int decoder = 0; decoder < 3; ++decoder) {
            Bytes& out = results[decoder] = Bytes((last - first) * width);
            std::vector<Frame> frames;
            add_frames(
                {packed.data(), bytes, sizes, values, width, first, last, out.data(), out.size()},
                frames);
            if (decoder < 2) {
                sound[decoder] = !unpack_on_host(frames, threads, decoder);
                continue;
            }
            for (const Frame& frame : frames) {
                for (u32 i = 0; i < threads_per_frame; ++i) sound[2] &= run_thread(frame, i);
            }
        }
        REQUIRE(sound[0] == sound[1] && sound[1] == sound[2]);
        REQUIRE(!sound[0] || (results[0] == results[1] && results[1] == results[2]));
        REQUIRE(faults || (sound[0] && results[0] == Bytes(plain.begin() + first * width,
                                                           plain.begin() + last * width)));
        ++(sound[0] ? accepted : refused);
    }
    std::printf("{\"accepted\": %d, \"refused\": %d}\n", accepted, refused);
}
