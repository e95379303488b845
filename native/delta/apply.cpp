// Hashing views, and applying blocks.
#include <algorithm>

#include "delta/arrange.h"

namespace tensorlift::delta {
namespace {

constexpr u64 hash_task_words = 1 << 20;
// Real changes take about 10 bits, so this is a little under one group for each of a GPU's threads.
constexpr u32 share_bytes = 40 << 10;

u32 shares_of(const Block& block) { return block.bytes / share_bytes + 1; }

// The sums of one launch, and whom each belongs to.
struct Results {
    std::vector<Sums> sums;
    std::vector<std::size_t> owners;

    std::vector<Sums> by_owner(std::size_t count) const {
        std::vector<Sums> totals(count);
        for (std::size_t i = 0; i < sums.size(); ++i) totals[owners[i]].add(sums[i]);
        return totals;
    }
};

}  // namespace

std::vector<u64> hash_views(Runner& runner, const std::vector<Described>& views) {
    std::vector<HashTask> tasks;
    Results results;
    for (std::size_t number = 0; number < views.size(); ++number) {
        View view = in_memory_order(in_index_order(runner, views[number]));
        for (u64 at = 0, words = words_of(view); at < words; at += hash_task_words) {
            tasks.push_back({view, at, std::min(words, at + hash_task_words)});
            results.owners.push_back(number);
        }
    }
    runner.queue(Kind::hash, tasks, results.sums);
    runner.wait();
    std::vector<u64> hashes;
    for (const Sums& sums : results.by_owner(views.size())) hashes.push_back(sums.after);
    return hashes;
}

std::vector<std::vector<Applied>> apply_steps(Runner& runner,
                                              const std::vector<std::vector<Patch>>& steps) {
    std::vector<View> views;  // All are arranged first, so that a refusal comes before any write.
    for (const auto& patches : steps) {
        for (const Patch& patch : patches) views.push_back(in_index_order(runner, patch.view));
    }
    auto next_view = views.begin();
    std::vector<Results> results(steps.size());
    std::vector<ApplyTask> tasks;
    for (std::size_t step = 0; step < steps.size(); ++step) {
        tasks.clear();
        for (std::size_t number = 0; number < steps[step].size(); ++number) {
            const View& view = *next_view++;
            if (!words_of(view)) continue;
            u64 last = index_at(view, words_of(view) - 1);
            for (const Block& block : steps[step][number].blocks) {
                if (block.first > last || block.first + block.words <= view.first) continue;
                for (u32 share = 0, shares = shares_of(block); share < shares; ++share) {
                    tasks.push_back({{block, share, shares}, view, last});
                    results[step].owners.push_back(number);
                }
            }
        }
        runner.queue(Kind::apply, tasks, results[step].sums);
    }
    runner.wait();
    std::vector<std::vector<Applied>> applied(steps.size());
    for (std::size_t step = 0; step < steps.size(); ++step) {
        for (const Sums& sums : results[step].by_owner(steps[step].size())) {
            applied[step].push_back(sums.count ? Applied() : sums.after - sums.before);
        }
    }
    return applied;
}

}  // namespace tensorlift::delta
