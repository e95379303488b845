// Random jobs from several threads, with cancellations and driver faults, for the sanitizers.
// Usage: stress SCRATCH_FILE ROUNDS
#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <string>
#include <thread>

#include "core/crc32c.h"
#include "core/job.h"
#include "fake_cuda.h"
#include "fake_kernels.h"

using namespace tensorlift;
using Random = std::mt19937_64;

namespace {

constexpr std::size_t file_bytes = (3 << 20) + 123;
std::vector<std::byte> content(file_bytes);
std::atomic<int> completed{0}, failed{0}, cancelled{0}, refused{0}, direct{0};

void require(bool holds, const char* claim) {
    if (holds) return;
    std::fprintf(stderr, "not true: %s\n", claim);
    std::abort();
}

// Host tensors come from malloc, so that AddressSanitizer sees one byte too many.
struct Tensor {
    Tensor(int ordinal, std::uint64_t from, std::size_t size)
        : on_gpu(ordinal >= 0),
          offset(from),
          bytes(size),
          data(on_gpu ? fake_allocate(ordinal, size) : std::malloc(size)) {}
    ~Tensor() { on_gpu ? fake_free(data) : std::free(data); }
    Tensor(const Tensor&) = delete;

    Copy copy() const { return {offset, bytes, reinterpret_cast<std::uint64_t>(data), bytes}; }

    bool on_gpu;
    std::uint64_t offset;
    std::size_t bytes;
    void* data;
};

std::vector<Copy> random_table(Random& random, int ordinal, std::deque<Tensor>& tensors) {
    std::vector<Copy> table;
    std::uint64_t offset = random() % file_bytes;
    for (auto rows = random() % 12; rows > 0 && offset < file_bytes; --rows) {
        std::uint64_t sizes[] = {1 + random() % 100, 512 * (1 + random() % 64),
                                 1 + random() % 900'000};
        std::uint64_t bytes = std::min(sizes[random() % 3], file_bytes - offset);
        table.push_back(tensors.emplace_back(ordinal, offset, bytes).copy());
        offset += bytes + (random() % 4 ? 0 : random() % 5000);
    }
    return table;
}

void load_once(Random& random, const char* path, void* stream) {
    auto file = random() % 4 ? std::make_shared<File>(open(path, O_RDONLY), file_bytes)
                             : std::make_shared<File>(content.data(), file_bytes);
    std::deque<Tensor> tensors;
    // With many threads and slots to spare, workers await their own copies out of order.
    bool roomy = random() % 3 == 0;
    // Ending before or after the job, with a cap that makes rounds.
    struct Route {
        ~Route() { end(); }
        void end() const {
            if (direct) Pump::instance().end_route(*direct);
        }
        std::shared_ptr<DirectRoute> direct;
    } route;
    if (random() % 2) {
        route.direct =
            std::make_shared<DirectRoute>((256 << 10) << random() % 7, true, random() % 4 == 0);
    }
    bool summing = random() % 4 == 0;
    Job job({roomy ? 9 + random() % 8 : 1 + random() % 12, least_chunk_bytes * (1 + random() % 8),
             roomy ? 24 : 1 + random() % 6, summing, route.direct});
    std::size_t batches = 1 + random() % 4;
    std::vector<std::uint32_t> sums;
    try {
        if (random() % 4 == 0) job.prepare(0);
        for (std::size_t batch = 0; batch < batches; ++batch) {
            int ordinal = static_cast<int>(random() % 3) - 1;
            auto table = random_table(random, ordinal, tensors);
            bool busy = ordinal == 0 && random() % 3 == 0;
            if (busy) fake_fill_later(stream, nullptr, 0, 1);
            job.add(file, table, static_cast<Access>(random() % 3), ordinal,
                    busy ? static_cast<cuda::Stream>(stream) : nullptr);
        }
        file.reset();
        if (random() % 10 == 0) route.end();
        if (random() % 5 == 0) {
            job.wait(batches, std::chrono::microseconds(random() % 500));
            ++cancelled;
            return;
        }
        while (!job.wait(batches, std::chrono::milliseconds(5))) job.finished_bytes();
        for (std::size_t batch = 0; summing && batch < batches; ++batch) {
            for (std::uint32_t sum : job.checksums(batch)) sums.push_back(sum);
        }
    } catch (const Failure& failure) {
        require(failure.kind == Failure::Kind::driver, "only injected faults fail a job");
        ++failed;
        return;
    }
    for (const Tensor& tensor : tensors) {
        require(std::memcmp(tensor.data, &content[tensor.offset], tensor.bytes) == 0,
                "bytes match");
    }
    for (std::size_t row = 0; summing && row < tensors.size(); ++row) {
        require(sums.at(row) == crc32c(&content[tensors[row].offset], tensors[row].bytes),
                "a load's checksums match");
    }
    ++completed;
    direct += route.direct && Pump::instance().copied_bytes(*route.direct) > 0;
}

// Loads part of a random grid of runs, and compares it with a plain walk over that grid.
void gather_once(Random& random, const char* path) {
    std::uint64_t runs[] = {1ull << random() % 4, 1 + random() % 3000, 1 + random() % 300'000};
    std::uint64_t run = runs[random() % 3];
    std::vector<std::uint64_t> numbers, starts = {0};
    for (std::uint64_t extent = run, levels = 1 + random() % 3; levels > 0; --levels) {
        std::uint64_t gaps[] = {random() % 9, random() % 9000, random() % 300'000};
        std::uint64_t stride = extent + gaps[random() % 3];
        std::uint64_t most = std::min(1 + (file_bytes - extent) / stride, 9000 / starts.size());
        std::uint64_t count = 1 + random() % most;
        for (std::size_t at = 0, inner = starts.size(); at < (count - 1) * inner; ++at) {
            starts.push_back(starts[at] + stride);
        }
        extent += (count - 1) * stride;
        numbers.insert(numbers.begin(), {count, stride});
    }
    std::uint64_t offset = random() % (file_bytes - starts.back() - run + 1);
    std::vector<std::byte> expected;
    for (std::uint64_t start : starts) {
        expected.insert(expected.end(), &content[offset + start],
                        content.data() + offset + start + run);
    }
    std::uint64_t first = random() % 2 ? 0 : random() % expected.size();
    std::uint64_t bytes = expected.size() - first;
    if (random() % 2) bytes = 1 + random() % bytes;
    numbers.insert(numbers.begin(), {first, run});

    auto file = random() % 4 ? std::make_shared<File>(open(path, O_RDONLY), file_bytes)
                             : std::make_shared<File>(content.data(), file_bytes);
    int ordinal = static_cast<int>(random() % 2) - 1;
    Tensor tensor(ordinal, offset, bytes);
    try {
        Job job({1 + random() % 6, least_chunk_bytes << random() % 7, 1 + random() % 6});
        job.add(file, {tensor.copy()}, static_cast<Access>(random() % 3), ordinal, nullptr,
                {{0, Pattern(numbers)}});
        while (!job.wait(1, std::chrono::milliseconds(5))) job.finished_bytes();
    } catch (const Failure& failure) {
        require(failure.kind == Failure::Kind::driver, "only injected faults fail a gather");
        return;
    }
    require(std::memcmp(tensor.data, &expected[first], bytes) == 0, "gathered bytes match");
}

// Saves random stretches with checksums, loads them back with checksums, and compares.
void round_trip_once(Random& random, const std::string& path) {
    int ordinal = static_cast<int>(random() % 3) - 1;
    std::deque<Tensor> tensors;
    std::vector<Copy> table = random_table(random, ordinal, tensors);
    std::vector<std::uint32_t> expected;
    for (Tensor& tensor : tensors) {
        std::memcpy(tensor.data, &content[tensor.offset], tensor.bytes);
        expected.push_back(crc32c_portable(&content[tensor.offset], tensor.bytes));
    }
    auto file =
        std::make_shared<File>(open(path.c_str(), O_RDWR | O_CREAT | O_TRUNC, 0600), file_bytes);
    try {
        for (auto access : {3 + random() % 2, random() % 3}) {
            Job job({1 + random() % 6, least_chunk_bytes << random() % 7, 1 + random() % 6, true});
            job.add(file, table, static_cast<Access>(access), ordinal, nullptr);
            if (random() % 10 == 0) return;
            while (!job.wait(1, std::chrono::milliseconds(5))) job.finished_bytes();
            require(job.checksums(0) == expected, "checksums match");
            for (Tensor& tensor : tensors) {
                require(std::memcmp(tensor.data, &content[tensor.offset], tensor.bytes) == 0,
                        "bytes match");
                if (access >= 3) std::memset(tensor.data, 0, tensor.bytes);
            }
        }
    } catch (const Failure& failure) {
        require(failure.kind == Failure::Kind::driver, "only injected faults fail a job");
    }
}

void run_caller(unsigned seed, const char* path, int rounds) {
    const char* fallible[] = {"cuMemcpyHtoDAsync_v2",    "cuMemcpyDtoHAsync_v2",
                              "cuEventRecord",           "cuStreamIsCapturing",
                              "cuEventCreate",           "cuEventQuery",
                              "cuMemHostRegister_v2",    "cuStreamQuery",
                              "cuMemGetAddressRange_v2", "cuMemHostRegister_v2 read-only",
                              "tensorlift_checksum"};
    Random random(seed);
    void* stream = fake_new_stream(0);
    for (int round = 0; round < rounds; ++round) {
        if (random() % 8 == 0)
            fake_fail(fallible[random() % std::size(fallible)], random() % 5, 1, 700);
        if (random() % 10 == 0) Pump::instance().release();
        load_once(random, path, stream);
        gather_once(random, path);
        if (round % 5 == 0) round_trip_once(random, path + std::to_string(seed));
    }
}

void check_checksums(Random& random) {
    require(crc32c_portable(reinterpret_cast<const std::byte*>("123456789"), 9) == 0xE3069283,
            "the check value");
    for (std::size_t round = 0; round < 600; ++round) {
        const std::byte* data = &content[random() % 64];
        std::size_t bytes = round < 400 ? round : random() % 20'000;
        std::uint32_t expected = crc32c_portable(data, bytes);
        require(crc32c(data, bytes) == expected && crc32c_without_vectors(data, bytes) == expected,
                "every way to sum agrees");
    }
}

// The kernel's code on memory from malloc, where AddressSanitizer sees one byte too many.
void check_kernel_bounds(Random& random) {
    for (std::size_t round = 1; round < 300; ++round) {
        std::size_t before = random() % 16, bytes = round < 100 ? round : 1 + random() % 200'000;
        Tensor tensor(-1, 0, before + bytes);
        checksum::Launch launch{};
        std::uint32_t sums[2];
        launch.sums = sums;
        std::uint64_t begin = tensor.copy().address + before;
        launch.spans[launch.span_count++] = {begin, begin + bytes, 0};
        fake::sum({2, 1, checksum::threads_per_tile}, &launch).work();
    }
}

void check_bounds() {
    auto file = std::make_shared<File>(content.data(), file_bytes);
    Tensor tensor(-1, 0, 16);
    std::uint64_t address = tensor.copy().address;
    std::vector<Copy> outside = {
        {file_bytes - 15, 16, address, 16}, {~0ull, 16, address, 16}, {0, 17, address, 16},
        {1, ~0ull, address, ~0ull},         {0, 16, 0, 16},           {0, 16, ~0ull - 4, 16}};
    for (const Copy& copy : outside) {
        try {
            Job({1, least_chunk_bytes, 0}).add(file, {copy}, Access::read, -1, nullptr);
        } catch (const Failure& failure) {
            refused += failure.kind == Failure::Kind::misuse;
        }
    }
    require(refused == static_cast<int>(outside.size()), "copies out of bounds are refused");

    std::vector<std::vector<std::uint64_t>> bad_patterns = {
        {0, 8},       {0, 0, 2, 8},          {0, 8, 2, 7},
        {1, 8, 2, 8}, {0, 8, 2, file_bytes}, {0, 8, 3, 1ull << 63}};
    refused = 0;
    for (const auto& numbers : bad_patterns) {
        try {
            Job({1, least_chunk_bytes, 0})
                .add(file, {tensor.copy()}, Access::read, -1, nullptr, {{0, Pattern(numbers)}});
        } catch (const Failure& failure) {
            refused += failure.kind == Failure::Kind::misuse;
        }
    }
    require(refused == static_cast<int>(bad_patterns.size()), "bad patterns are refused");
}

}  // namespace

int main(int, char** arguments) {
    Random random(0);
    for (std::byte& byte : content) byte = static_cast<std::byte>(random());
    int descriptor = open(arguments[1], O_WRONLY | O_CREAT, 0600);
    require(write(descriptor, content.data(), file_bytes) == file_bytes, "the file is written");
    close(descriptor);

    check_bounds();
    check_checksums(random);
    check_kernel_bounds(random);
    std::vector<std::thread> callers;
    for (unsigned seed = 1; seed <= 6; ++seed) {
        callers.emplace_back(run_caller, seed, arguments[1], std::atoi(arguments[2]));
    }
    for (std::thread& caller : callers) caller.join();
    Pump::instance().release();

    require(direct > 10, "jobs take the direct route");
    require(fake_count("tensorlift_checksum") > 100, "the GPU sums");
    const char* violation = fake_violation();
    require(!violation, violation ? violation : "");
    for (const char* left :
         {"pinned_bytes", "window_bytes", "live_events", "live_bytes", "pending_copies"}) {
        require(fake_count(left) == 0, left);
    }
    std::printf("{\"completed\": %d, \"failed\": %d, \"cancelled\": %d}\n", completed.load(),
                failed.load(), cancelled.load());
}
