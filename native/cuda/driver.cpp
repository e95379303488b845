// The CUDA driver, bound at run time so that building and importing need no CUDA.
#include "cuda/driver.h"

#include <dlfcn.h>

#include <string>

#include "failure.h"

namespace tensorlift::cuda {
namespace {

Failure failed(const Driver& api, Result result, const char* call) {
    const char* name = nullptr;
    if (api.cuGetErrorName(result, &name) != success || !name) name = "an unknown error";
    return {Failure::Kind::driver,
            std::string(call) + " gave " + name + " (" + std::to_string(result) + ")"};
}

Driver bind() {
    // The framework has allocated on the GPU, so its driver is loaded. NOLOAD takes that one and
    // never brings in another from a search path.
    void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (!library) throw Failure{Failure::Kind::driver, "this process has not loaded libcuda.so.1"};

    Driver api{};
#define TENSORLIFT_BIND(name, parameters)                                   \
    api.name = reinterpret_cast<decltype(api.name)>(dlsym(library, #name)); \
    if (!api.name) throw Failure{Failure::Kind::driver, "libcuda.so.1 has no " #name};
    TENSORLIFT_DRIVER_SYMBOLS(TENSORLIFT_BIND)
#undef TENSORLIFT_BIND

    // A stub library has every symbol and fails here.
    if (Result result = api.cuInit(0); result != success) throw failed(api, result, "cuInit");
    return api;
}

}  // namespace

const Driver& driver() {
    static const Driver api = bind();
    return api;
}

void check(Result result, const char* call) {
    if (result != success) throw failed(driver(), result, call);
}

}  // namespace tensorlift::cuda
