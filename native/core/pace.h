// Tells whether a load is held up by its reads or by the link.
#pragma once

#include <cstddef>

namespace tensorlift {

class Pace {
public:
    bool reads_are_behind() const { return reads_are_behind_; }

    // Called as each copy starts, with the number of workers that still wait for an earlier one.
    void note(std::size_t waiting) {
        waiting_ += waiting;
        if (++copies_ < copies_per_verdict) return;
        double mean = static_cast<double>(waiting_) / copies_per_verdict;
        reads_are_behind_ = reads_are_behind_ ? mean <= many_waiting : mean < few_waiting;
        waiting_ = copies_ = 0;
    }

private:
    static constexpr std::size_t copies_per_verdict = 64;
    // They lie apart because the remedy, smaller chunks, itself makes more workers wait.
    static constexpr double few_waiting = 2, many_waiting = 3.3;

    std::size_t waiting_ = 0;
    std::size_t copies_ = 0;
    bool reads_are_behind_ = false;
};

}  // namespace tensorlift
