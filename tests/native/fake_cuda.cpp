// A stand-in for libcuda.so.1 with two devices. Copies run late, on a thread of their stream, so a
// buffer that is reused or freed too early gives wrong bytes or a violation.
#include "fake_cuda.h"

#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "fake_kernels.h"

namespace {

using Lock = std::unique_lock<std::mutex>;
using Address = std::uintptr_t;
using Ranges = std::map<Address, std::size_t>;

constexpr int invalid_value = 1, invalid_device = 101, invalid_context = 201, not_ready = 600;
constexpr int already_registered = 712;
constexpr unsigned portable_flag = 1, read_only_flag = 8;
constexpr int populate_read = 22, populate_write = 23;  // For madvise.
constexpr std::size_t segment_bytes = 2 << 20, arena_bytes = std::size_t{64} << 30;
constexpr std::size_t large_copy_bytes = 2 << 20;
constexpr std::size_t inline_copy_bytes = 64 << 10;  // The real driver reads these itself.

struct Stream {
    int device;
    std::deque<std::function<void()>> queue{};
    long queued = 0, finished = 0;
    bool capturing = false;
    bool abandoned = false;  // By an earlier test.
};

struct Event {
    int device;
    Stream* stream = nullptr;
    long position = 0;
};

struct Fault {
    int skip, times, code;
};

struct Device {
    Ranges segments;
    Address next = 0, end = 0;
    Stream* default_stream = nullptr;
};

struct Module {
    Device* device;
    const char* ptx;
};

struct Function {
    Device* device;
    std::string name;
};

struct State {
    std::mutex mutex;
    std::condition_variable changed;
    Device devices[2];
    Ranges blocks, pinned, windows;  // Windows are pinned too.
    std::deque<std::vector<unsigned char>> mapped;
    std::deque<Module> modules;
    std::deque<Function> functions;
    std::vector<Stream*> streams;
    std::multiset<Address> in_use;  // Both ends of every pending copy.
    std::map<std::string, long> counts;
    std::map<std::string, Fault> faults;
    std::string violation;
    int copy_delay = 50;
    int inline_copies = 0;
    bool kernels_held = false;
    std::map<int, int> attributes;
    Address arena = 0;
};

State& state = *new State;
thread_local std::vector<Device*> contexts;
thread_local int capture_mode = 0;

int violate(const std::string& rule, int code = invalid_value) {
    if (state.violation.empty()) state.violation = rule;
    return code;
}

int current_device() { return static_cast<int>(contexts.back() - state.devices); }

int enter(const char* symbol, bool needs_context) {
    ++state.counts[symbol];
    if (needs_context && contexts.empty()) {
        return violate(std::string(symbol) + " without a context", invalid_context);
    }
    if (needs_context && capture_mode != 2) violate(std::string(symbol) + " could break a capture");
    auto fault = state.faults.find(symbol);
    if (fault == state.faults.end() || fault->second.skip-- > 0) return 0;
    return fault->second.times-- > 0 ? fault->second.code : 0;
}

#define ENTER(needs_context) \
    Lock lock(state.mutex);  \
    if (int code = enter(__func__, needs_context)) return code

Ranges::const_iterator holder(const Ranges& ranges, Address address, std::size_t bytes) {
    auto after = ranges.upper_bound(address);
    if (after == ranges.begin()) return ranges.end();
    --after;
    return address + bytes <= after->first + after->second ? after : ranges.end();
}

bool holds(const Ranges& ranges, Address address, std::size_t bytes) {
    return holder(ranges, address, bytes) != ranges.end();
}

void check_idle(Address address, std::size_t bytes, const char* rule) {
    auto use = state.in_use.lower_bound(address);
    if (use != state.in_use.end() && *use < address + bytes) violate(rule);
}

Stream* start_stream(int device) {
    auto* stream = new Stream{device};
    state.streams.push_back(stream);
    std::thread([stream] {
        Lock lock(state.mutex);
        while (true) {
            state.changed.wait(lock, [&] { return !stream->queue.empty(); });
            auto operation = std::move(stream->queue.front());
            stream->queue.pop_front();
            lock.unlock();
            operation();
            lock.lock();
            ++stream->finished;
            state.changed.notify_all();
        }
    }).detach();
    return stream;
}

Stream* resolve(Stream* stream) {
    if (stream) return stream;
    Stream*& fallback = contexts.back()->default_stream;
    return fallback ? fallback : fallback = start_stream(current_device());
}

void enqueue(Stream* stream, std::function<void()> operation) {
    stream->queue.push_back(std::move(operation));
    ++stream->queued;
    state.changed.notify_all();
}

// A real copy reads the pinned pages, and so survives a file that shrinks. Its bytes are then
// stale.
void copy_from_file(void* target, void* source, std::size_t bytes) {
    iovec to{target, bytes}, from{source, bytes};
    process_vm_readv(getpid(), &to, 1, &from, 1, 0);
}

int copy(Address device, Address host, std::size_t bytes, Stream* stream, bool to_device,
         Lock& lock) {
    if (!stream) return violate("a copy on the legacy stream");
    if (stream->device != current_device()) return violate("a stream of another context");
    if (!holds(contexts.back()->segments, device, bytes)) {
        return violate("a copy that is not inside one allocation of the current device");
    }
    if (!holds(state.blocks, device, 1) || !holds(state.blocks, device + bytes - 1, 1)) {
        return violate("a copy outside live tensors");
    }
    state.counts["copied_bytes"] += static_cast<long>(bytes);
    state.counts["large_copies"] += bytes > large_copy_bytes;
    auto* target = reinterpret_cast<void*>(to_device ? device : host);
    auto* source = reinterpret_cast<void*>(to_device ? host : device);
    bool from_window = holds(state.windows, host, 1);
    if (from_window && (!to_device || !holds(state.windows, host, bytes))) {
        return violate("a copy into a window, or past its end");
    }
    if (from_window && bytes <= inline_copy_bytes) violate("the CPU touches a window");
    if (from_window) state.counts["window_copied_bytes"] += static_cast<long>(bytes);
    bool corrupts = enter("a sound copy", false);
    auto move = [=] {
        from_window ? copy_from_file(target, source, bytes)
                    : void(std::memcpy(target, source, bytes));
        if (corrupts) static_cast<unsigned char*>(target)[bytes / 2] ^= 4;
    };
    if (state.inline_copies > 0) {
        --state.inline_copies;
        std::chrono::microseconds delay(state.copy_delay);
        lock.unlock();
        std::this_thread::sleep_for(delay);
        move();
        return 0;
    }
    ++state.counts["pending_copies"];
    auto uses = std::pair(state.in_use.insert(device), state.in_use.insert(host));
    enqueue(stream, [=, delay = state.copy_delay] {
        std::this_thread::sleep_for(std::chrono::microseconds(delay));
        move();
        Lock done(state.mutex);
        state.in_use.erase(uses.first);
        state.in_use.erase(uses.second);
        --state.counts["pending_copies"];
    });
    if (!holds(state.pinned, host, bytes)) {
        state.counts["unpinned_bytes"] += static_cast<long>(bytes);
        long position = stream->queued;
        state.changed.wait(lock, [&] { return stream->finished >= position; });
    }
    return 0;
}

bool reached(const Event& event) {
    return !event.stream || event.stream->finished >= event.position;
}

}  // namespace

extern "C" {

int cuInit(unsigned) {
    ENTER(false);
    return 0;
}

int cuGetErrorName(int code, const char** name) {
    *name = code == 2     ? "CUDA_ERROR_OUT_OF_MEMORY"
            : code == 34  ? "CUDA_ERROR_STUB_LIBRARY"
            : code == 700 ? "CUDA_ERROR_ILLEGAL_ADDRESS"
                          : nullptr;
    return *name ? 0 : invalid_value;
}

int cuDeviceGet(int* device, int ordinal) {
    ENTER(false);
    *device = ordinal;
    return ordinal < 2 ? 0 : invalid_device;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
    ENTER(false);
    *value = state.attributes[attribute];
    return device < 2 ? 0 : invalid_device;
}

int cuDevicePrimaryCtxRetain(Device** context, int device) {
    ENTER(false);
    *context = &state.devices[device];
    return 0;
}

int cuCtxPushCurrent_v2(Device* context) {
    ENTER(false);
    contexts.push_back(context);
    return 0;
}

int cuCtxPopCurrent_v2(Device** context) {
    Lock lock(state.mutex);
    if (contexts.empty()) return violate("a pop without a push", invalid_context);
    *context = contexts.back();
    contexts.pop_back();
    return 0;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
    std::swap(*mode, capture_mode);
    return 0;
}

int cuStreamCreate(Stream** stream, unsigned flags) {
    ENTER(true);
    if (flags != 1) violate("a stream that synchronises with the legacy stream");
    *stream = start_stream(current_device());
    return 0;
}

int cuStreamCreateWithPriority(Stream** stream, unsigned flags, int) {
    return cuStreamCreate(stream, flags);
}

int cuStreamQuery(Stream* stream) {
    ENTER(true);
    stream = resolve(stream);
    if (stream->capturing) return violate("a query of a capturing stream");
    return stream->finished == stream->queued ? 0 : not_ready;
}

int cuStreamSynchronize(Stream* stream) {
    ENTER(true);
    stream = resolve(stream);
    long position = stream->queued;
    state.changed.wait(lock, [&] { return stream->finished >= position; });
    return 0;
}

int cuStreamIsCapturing(Stream* stream, int* status) {
    ENTER(true);
    *status = resolve(stream)->capturing;
    return 0;
}

int cuEventCreate(Event** event, unsigned) {
    ENTER(true);
    *event = new Event{current_device()};
    ++state.counts["live_events"];
    return 0;
}

int cuEventRecord(Event* event, Stream* stream) {
    ENTER(true);
    stream = resolve(stream);
    if (event->device != stream->device) return violate("an event on another context's stream");
    *event = {event->device, stream, stream->queued};
    return 0;
}

int cuEventQuery(Event* event) {
    ENTER(true);
    return reached(*event) ? 0 : not_ready;
}

int cuEventDestroy_v2(Event* event) {
    ENTER(false);
    delete event;
    --state.counts["live_events"];
    return 0;
}

int cuMemHostRegister_v2(void* memory, std::size_t bytes, unsigned flags) {
    bool read_only = flags & read_only_flag;
    Lock lock(state.mutex);
    if (int code = enter(read_only ? "cuMemHostRegister_v2 read-only" : __func__, true))
        return code;
    auto address = reinterpret_cast<Address>(memory);
    if (!read_only && !(flags & portable_flag)) violate("a ring pinned for one context only");
    auto next = state.pinned.lower_bound(address);
    if (holds(state.pinned, address, 1) ||
        (next != state.pinned.end() && next->first < address + bytes)) {
        return violate("pinned twice", already_registered);
    }
    // The real driver takes a file's pages only as read-only, and only those that exist.
    int populate = read_only ? populate_read : populate_write;
    if (madvise(memory, bytes, populate) != 0) return invalid_value;
    state.pinned[address] = bytes;
    if (read_only) state.windows[address] = bytes;
    long& total = state.counts[read_only ? "window_bytes" : "pinned_bytes"];
    total += static_cast<long>(bytes);
    if (read_only)
        state.counts["peak_window_bytes"] = std::max(state.counts["peak_window_bytes"], total);
    return 0;
}

int cuMemHostUnregister(void* address) {
    ENTER(true);
    auto range = state.pinned.find(reinterpret_cast<Address>(address));
    if (range == state.pinned.end()) return violate("unpinning memory that is not pinned");
    check_idle(range->first, range->second, "unpinning under a pending copy");
    bool window = state.windows.erase(range->first);
    state.counts[window ? "window_bytes" : "pinned_bytes"] -= static_cast<long>(range->second);
    state.pinned.erase(range);
    // As measured on the real driver, it waits for all work that has been queued.
    for (Stream* stream : window ? state.streams : std::vector<Stream*>()) {
        long position = stream->queued;
        state.changed.wait(lock, [&] { return stream->abandoned || stream->finished >= position; });
    }
    return 0;
}

int cuMemGetAddressRange_v2(Address* base, std::size_t* bytes, Address address) {
    ENTER(true);
    auto segment = holder(contexts.back()->segments, address, 1);
    if (segment == contexts.back()->segments.end()) return invalid_value;
    *base = segment->first;
    *bytes = segment->second;
    return 0;
}

int cuMemcpyHtoDAsync_v2(Address target, const void* source, std::size_t bytes, Stream* stream) {
    ENTER(true);
    return copy(target, reinterpret_cast<Address>(source), bytes, stream, true, lock);
}

int cuMemcpyDtoHAsync_v2(void* target, Address source, std::size_t bytes, Stream* stream) {
    ENTER(true);
    return copy(source, reinterpret_cast<Address>(target), bytes, stream, false, lock);
}

int cuMemHostAlloc(void** memory, std::size_t bytes, unsigned flags) {
    ENTER(true);
    if (flags != 2) violate("host memory that the GPU cannot write to");
    *memory = state.mapped.emplace_back(bytes, 0xA5).data();
    return 0;
}

int cuMemHostGetDevicePointer_v2(Address* address, void* memory, unsigned) {
    ENTER(true);
    *address = reinterpret_cast<Address>(memory);
    return 0;
}

int cuModuleLoadData(Module** module, const char* ptx) {
    ENTER(true);
    *module = &state.modules.emplace_back(Module{contexts.back(), ptx});
    return 0;
}

int cuModuleGetFunction(Function** function, Module* module, const char* name) {
    ENTER(true);
    std::string entry = std::string(".entry ") + name + "(";
    if (!std::strstr(module->ptx, entry.c_str()) || !fake::kernels.count(name)) {
        return violate("an unknown function");
    }
    *function = &state.functions.emplace_back(Function{module->device, name});
    return 0;
}

int cuLaunchKernel(Function* function, unsigned columns, unsigned rows, unsigned, unsigned threads,
                   unsigned, unsigned, unsigned, Stream* stream, void** arguments, void**) {
    ENTER(true);
    if (int code = enter(function->name.c_str(), true)) return code;
    stream = resolve(stream);
    if (function->device != contexts.back() || stream->device != current_device()) {
        return violate("a function or a stream of another context");
    }
    if (!columns || !rows || rows > 65535 || threads > 1024) return violate("a bad grid");
    fake::Run run = fake::kernels.at(function->name)({columns, rows, threads}, arguments[0]);
    std::vector<std::multiset<Address>::iterator> uses;
    for (auto [pointer, bytes] : run.memory) {
        auto address = reinterpret_cast<Address>(pointer);
        if (!holds(state.blocks, address, bytes) || !holds(contexts.back()->segments, address, 1)) {
            return violate("a kernel outside live tensors of its device");
        }
        uses.push_back(state.in_use.insert(address));
    }
    ++state.counts["pending_copies"];
    enqueue(stream, [=, delay = state.copy_delay] {
        std::this_thread::sleep_for(std::chrono::microseconds(delay));
        for (Lock held(state.mutex); state.kernels_held;) state.changed.wait(held);
        run.work();
        Lock done(state.mutex);
        for (auto use : uses) state.in_use.erase(use);
        --state.counts["pending_copies"];
    });
    return 0;
}

void* fake_allocate(int ordinal, std::size_t bytes) {
    Lock lock(state.mutex);
    if (!state.arena) {
        state.arena =
            reinterpret_cast<Address>(mmap(nullptr, arena_bytes, PROT_READ | PROT_WRITE,
                                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
        state.arena = (state.arena + 65535) / 65536 * 65536;
    }
    Device& device = state.devices[ordinal];
    std::size_t rounded = (bytes + 511) / 512 * 512;
    if (device.next + rounded > device.end) {
        std::size_t length = (rounded + segment_bytes - 1) / segment_bytes * segment_bytes;
        device.segments[state.arena] = length;
        device.next = state.arena;
        device.end = state.arena += length;
    }
    Address address = device.next;
    device.next += rounded;
    state.blocks[address] = bytes;
    state.counts["live_bytes"] += static_cast<long>(bytes);
    lock.unlock();
    return std::memset(reinterpret_cast<void*>(address), 0xA5, bytes);
}

void fake_free(void* address) {
    Lock lock(state.mutex);
    auto block = state.blocks.find(reinterpret_cast<Address>(address));
    check_idle(block->first, block->second, "a tensor freed under a pending copy");
    state.counts["live_bytes"] -= static_cast<long>(block->second);
    // Addresses are never reused, so every page that no live block touches is given up.
    Address begin = block->first / 65536 * 65536, end = block->first + block->second + 65535;
    auto next = state.blocks.erase(block);
    if (next != state.blocks.end()) end = std::min(end, next->first);
    if (next != state.blocks.begin()) {
        begin = std::max(begin, std::prev(next)->first + std::prev(next)->second);
    }
    begin = (begin + 65535) / 65536 * 65536;
    end = end / 65536 * 65536;
    if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_DONTNEED);
}

void* fake_new_stream(int device) {
    Lock lock(state.mutex);
    return start_stream(device);
}

void fake_fill_later(void* stream, void* address, std::size_t bytes, int milliseconds) {
    Lock lock(state.mutex);
    enqueue(static_cast<Stream*>(stream), [=] {
        std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
        if (bytes) std::memset(address, 0x5A, bytes);
    });
}

void fake_set_capturing(void* stream, int capturing) {
    Lock lock(state.mutex);
    static_cast<Stream*>(stream)->capturing = capturing;
}

void fake_fail(const char* symbol, int skip, int times, int code) {
    Lock lock(state.mutex);
    state.faults[symbol] = {skip, times, code};
}

void fake_set_copy_delay(int microseconds) {
    Lock lock(state.mutex);
    state.copy_delay = microseconds;
}

void fake_set_inline_copies(int count) {
    Lock lock(state.mutex);
    state.inline_copies = count;
}

void fake_hold_kernels(int held) {
    Lock lock(state.mutex);
    state.kernels_held = held;
    state.changed.notify_all();
}

void fake_set_attribute(int attribute, int value) {
    Lock lock(state.mutex);
    state.attributes[attribute] = value;
}

void fake_reset() {
    Lock lock(state.mutex);
    for (Stream* stream : state.streams) stream->abandoned = stream->finished < stream->queued;
    state.faults.clear();
    state.attributes.clear();
    state.violation.clear();
    state.copy_delay = 50;
    state.inline_copies = 0;
    state.kernels_held = false;
    state.changed.notify_all();
    for (auto& [name, count] : state.counts) {
        if (name.rfind("cu", 0) == 0 || name == "copied_bytes" || name == "unpinned_bytes" ||
            name == "large_copies" || name == "peak_window_bytes" || name == "window_copied_bytes")
            count = 0;
    }
    for (const auto& [name, twin] : fake::kernels) state.counts[name] = 0;
}

long fake_count(const char* name) {
    Lock lock(state.mutex);
    return state.counts[name];
}

const char* fake_violation() {
    Lock lock(state.mutex);
    return state.violation.empty() ? nullptr : state.violation.c_str();
}

}  // extern "C"
