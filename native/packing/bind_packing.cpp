// The codec's Python binding. Its signatures are in src/tensorlift/_pump/_native.pyi.
#include "binding.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <numeric>

#include "failure.h"
#include "packing/codec.h"

namespace nb = nanobind;

namespace tensorlift {
namespace {

using namespace packing;
using Cpus = std::vector<int>;
// The fields of a `Run`, in its order.
using Row = std::tuple<u64, u64, std::vector<u32>, u64, u32, u64, u64, u64, u64>;

u8* at(u64 address) { return reinterpret_cast<u8*>(address); }

// Returns the number of a damaged row.
template <class Decoder>
Damage unpack_rows(const std::vector<Row>& rows, Decoder decode) {
    std::vector<Frame> frames;
    std::vector<std::size_t> ends;
    for (const auto& [source, bytes, sizes, values, width, first, last, target, room] : rows) {
        add_frames({at(source), bytes, sizes, values, width, first, last, at(target), room},
                   frames);
        ends.push_back(frames.size());
    }
    Damage damage;
    without_gil([&] { damage = decode(frames); });
    if (!damage) return damage;
    return std::upper_bound(ends.begin(), ends.end(), *damage) - ends.begin();
}

}  // namespace

void bind_packing(nb::module_& module) {
    module.def("measure_frames", [](u64 source, u64 values, u32 width, u64 threads, Cpus cpus) {
        std::vector<u32> sizes;
        without_gil([&] { sizes = measure(at(source), values, width, {threads, cpus}); });
        return sizes;
    });
    module.def("pack_frames", [](u64 source, u64 values, u32 width, const std::vector<u32>& sizes,
                                 u64 target, u64 room, u64 threads, Cpus cpus) {
        if (std::accumulate(sizes.begin(), sizes.end(), u64{0}) > room) {
            throw misuse("the frames do not fit their memory");
        }
        bool same = false;
        without_gil(
            [&] { same = pack(at(source), values, width, sizes, at(target), {threads, cpus}); });
        return same;
    });
    module.def("unpack_on_host", [](const std::vector<Row>& rows, u64 threads, Cpus cpus) {
        return unpack_rows(rows, [&](const auto& frames) {
            return unpack_on_host(frames, {threads, cpus}, true);
        });
    });
    module.def("unpack_on_gpu", [](const std::vector<Row>& rows, int gpu, u64 stream, bool wait) {
        return unpack_rows(rows, [&](const auto& frames) {
            return unpack_on_gpu(frames, gpu, reinterpret_cast<cuda::Stream>(stream), wait);
        });
    });
    module.def("load_kernel", [](int gpu) { without_gil([&] { load_kernel(gpu); }); });
}

}  // namespace tensorlift
