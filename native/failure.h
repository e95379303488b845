// The one exception that native code throws.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace tensorlift {

// Why work stopped. It holds facts only: Python knows the paths and names, and words the message.
struct Failure {
    enum class Kind { system, end_of_file, driver, misuse, exiting };

    Kind kind;
    std::string detail;
    int error_number = 0;
    std::size_t batch = 0;
    std::uint64_t offset = 0;  // In the batch's file.
};

inline Failure system_failure(const char* call, int error_number, std::uint64_t offset = 0) {
    return {Failure::Kind::system, call, error_number, 0, offset};
}

inline Failure misuse(const char* detail) { return {Failure::Kind::misuse, detail}; }

}  // namespace tensorlift
