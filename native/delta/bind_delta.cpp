// The codec's Python binding. Its signatures are in src/tensorlift/_pump/_native.pyi.
#include "binding.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "delta/codec.h"

namespace nb = nanobind;

namespace tensorlift {
namespace {

using namespace delta;
template <class... Fields>
using Rows = std::vector<std::tuple<Fields...>>;

using Where = std::tuple<int, u64, std::size_t, std::vector<int>>;
using ViewRow = std::tuple<u64, u32, u64, Rows<u64, u64, long long>>;
using BlockRows = Rows<u64, u32, u32, u32>;

u8* at(u64 address) { return reinterpret_cast<u8*>(address); }

template <class Action>
auto run_on(const Where& where, Action action) {
    std::invoke_result_t<Action, Runner&> result;
    without_gil([&] {
        const auto& [gpu, stream, threads, cpus] = where;
        result = action(*(gpu < 0 ? host_runner(threads, cpus)
                                  : gpu_runner(gpu, reinterpret_cast<cuda::Stream>(stream))));
    });
    return result;
}

Described view_of(const ViewRow& row) {
    const auto& [address, width, first, dimensions] = row;
    Described view{at(address), first, width, {}};
    for (auto [count, step, stride] : dimensions) {
        view.dimensions.push_back({count, step, stride * width});
    }
    return view;
}

// They lie end to end.
std::vector<Block> blocks_of(u64 source, const BlockRows& rows) {
    std::vector<Block> blocks;
    for (auto [first, words, bytes, checksum] : rows) {
        blocks.push_back({at(source), first, words, bytes});
        source += bytes;
    }
    return blocks;
}

std::vector<u64> hash_rows(const Where& where, const std::vector<ViewRow>& rows) {
    std::vector<Described> views;
    for (const ViewRow& row : rows) views.push_back(view_of(row));
    return run_on(where, [&](Runner& runner) { return hash_views(runner, views); });
}

auto apply_rows(const Where& where, const std::vector<Rows<u64, BlockRows, ViewRow>>& rows) {
    std::vector<std::vector<Patch>> steps;
    for (const auto& step : rows) {
        auto& patches = steps.emplace_back();
        for (const auto& [source, blocks, view] : step) {
            patches.push_back({blocks_of(source, blocks), view_of(view)});
        }
    }
    return run_on(where, [&](Runner& runner) { return apply_steps(runner, steps); });
}

nb::list find_rows(const Where& where, const Rows<ViewRow, ViewRow, u64>& rows, u64 scratch,
                   u64 capacity) {
    std::vector<Comparison> comparisons;
    for (const auto& [before, after, most_changes] : rows) {
        comparisons.push_back({view_of(before), view_of(after), most_changes});
    }
    auto find = [&](Runner& runner) {
        return find_changes(runner, comparisons, at(scratch), capacity);
    };
    nb::list results;
    for (Found& it : run_on(where, find)) {
        BlockRows blocks;
        for (const Coded& c : it.blocks) blocks.emplace_back(c.first, c.words, c.bytes, c.checksum);
        std::vector<u8> bytes = std::move(it.bytes);  // Freed as soon as Python has its copy.
        nb::object found = nb::make_tuple(it.before, it.after, it.changes, blocks,
                                          nb::bytes(bytes.data(), bytes.size()));
        results.append(it.steady ? found : nb::none());
    }
    return results;
}

}  // namespace

void bind_delta(nb::module_& module) {
    module.def("hash_views", hash_rows);
    module.def("apply_steps", apply_rows);
    module.def("find_changes", find_rows);
    module.def("load_delta_kernel", [](int gpu) { without_gil([&] { delta::load_kernel(gpu); }); });
}

}  // namespace tensorlift
