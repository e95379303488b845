// Kernels that the library embeds as PTX, and the host memory that they write their results to.
// Both are kept for the life of the process: freeing either would wait for all work on the GPU.
#include "cuda/kernel.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

namespace tensorlift {
namespace {

constexpr std::size_t least_words = 2048;
// Each allocation has a high fixed cost, and holds the driver's lock.
constexpr std::size_t words_per_allocation = 64 << 10;

}  // namespace

cuda::Function Kernel::load(const Gpu& gpu) const {
    static auto& functions = *new std::map<std::pair<const Gpu*, const Kernel*>, cuda::Function>;
    static std::mutex mutex;
    std::lock_guard lock(mutex);
    cuda::Function& function = functions[{&gpu, this}];
    if (!function) {
        cuda::Module module = nullptr;
        TENSORLIFT_CUDA(cuModuleLoadData, &module, ptx);
        TENSORLIFT_CUDA(cuModuleGetFunction, &function, module, name);
    }
    return function;
}

// The free places of one size, for one GPU.
struct MappedWords::Pool {
    static Pool& of(const Gpu& gpu, std::size_t count) {
        std::size_t words = least_words;
        while (words < count) words *= 2;
        static auto& pools = *new std::map<std::pair<const Gpu*, std::size_t>, Pool>;
        static std::mutex mutex;
        std::lock_guard lock(mutex);
        return pools.try_emplace({&gpu, words}, words).first->second;
    }

    explicit Pool(std::size_t words_each) : words(words_each) {}

    void grow() {
        std::size_t total = std::max(words, words_per_allocation);
        void* on_host = nullptr;
        cuda::Address on_gpu = 0;
        TENSORLIFT_CUDA(cuMemHostAlloc, &on_host, total * sizeof(std::uint32_t),
                        cuda::host_alloc_device_map);
        TENSORLIFT_CUDA(cuMemHostGetDevicePointer_v2, &on_gpu, on_host, 0);
        for (std::size_t at = 0; at < total; at += words) {
            free.push_back({static_cast<std::uint32_t*>(on_host) + at,
                            reinterpret_cast<std::uint32_t*>(on_gpu) + at});
        }
    }

    const std::size_t words;
    std::mutex mutex;
    std::vector<Place> free;
};

MappedWords::MappedWords(const Gpu& gpu, std::size_t count) : pool_(Pool::of(gpu, count)) {
    std::lock_guard lock(pool_.mutex);
    if (pool_.free.empty()) pool_.grow();
    place_ = pool_.free.back();
    pool_.free.pop_back();
    std::fill_n(place_.on_host, count, 0);
}

MappedWords::~MappedWords() {
    std::lock_guard lock(pool_.mutex);
    pool_.free.push_back(place_);
}

}  // namespace tensorlift
