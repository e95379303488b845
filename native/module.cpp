// The Python binding. Its signatures are in src/tensorlift/_pump/_native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <exception>

#include "binding.h"
#include "core/crc32c.h"
#include "core/job.h"
#include "cuda/pinning.h"
#include "os/page_cache.h"

namespace nb = nanobind;
using namespace tensorlift;

namespace {

// Holds an object's buffer, so that it can be neither freed nor resized.
class Borrowed {
public:
    Borrowed(nb::handle object, int flags) {
        if (PyObject_GetBuffer(object.ptr(), &view_, flags) != 0) throw nb::python_error();
    }
    ~Borrowed() { PyBuffer_Release(&view_); }
    Borrowed(const Borrowed&) = delete;

    std::byte* data() const { return static_cast<std::byte*>(view_.buf); }
    bool writable() const { return !view_.readonly; }
    std::size_t size() const { return static_cast<std::size_t>(view_.len); }

private:
    Py_buffer view_;
};

struct FileHandle {
    std::shared_ptr<File> get() const {
        if (!file) throw nb::value_error("the file is closed");
        return file;
    }

    std::shared_ptr<Borrowed> memory;
    std::shared_ptr<File> file;
};

// The job is the last member, so it drains before the memory that it touches is let go, however
// Python comes to drop the handle.
struct JobHandle {
    explicit JobHandle(Settings settings) : job(settings) {}

    // What a table needs until it is complete.
    struct Owners {
        nb::object tensors;
        std::shared_ptr<Borrowed> file;
    };

    std::deque<Owners> owners;
    std::size_t released = 0;
    Job job;
};

struct RouteHandle {
    RouteHandle(std::uint64_t cap_bytes, bool always, bool yielding)
        : route(std::make_shared<DirectRoute>(cap_bytes, always, yielding)) {}
    RouteHandle(const RouteHandle&) = delete;
    ~RouteHandle() { close(); }

    void close() {
        if (&pump == &Pump::instance()) return pump.end_route(*route);
        // In a forked child the windows are not there, and the driver must not be called.
        new std::shared_ptr<DirectRoute>(route);
    }

    Pump& pump = Pump::instance();
    std::shared_ptr<DirectRoute> route;
};

using PatternNumbers = std::map<std::size_t, std::vector<std::uint64_t>>;

Patterns patterns_of(const PatternNumbers& numbers) { return {numbers.begin(), numbers.end()}; }

const char* kind_name(Failure::Kind kind) {
    switch (kind) {
        case Failure::Kind::system: return "system";
        case Failure::Kind::end_of_file: return "end_of_file";
        case Failure::Kind::driver: return "driver";
        case Failure::Kind::misuse: return "misuse";
        case Failure::Kind::exiting: return "exiting";
    }
    return "";
}

void bind_failure(nb::module_& module) {
    PyObject* type = PyErr_NewException("tensorlift._pump._native.Failure", nullptr, nullptr);
    module.attr("Failure") = nb::handle(type);
    nb::register_exception_translator(
        [](const std::exception_ptr& thrown, void* payload) {
            try {
                std::rethrow_exception(thrown);
            } catch (const Failure& failure) {
                nb::tuple facts =
                    nb::make_tuple(kind_name(failure.kind), failure.detail.c_str(),
                                   failure.error_number, failure.batch, failure.offset);
                PyErr_SetObject(static_cast<PyObject*>(payload), facts.ptr());
            }
        },
        type);
}

void read_into(const FileHandle& self, std::uint64_t offset, nb::handle target,
               const std::vector<std::uint64_t>& numbers) {
    FileHandle held{self.memory, self.get()};
    File& file = *held.file;
    Borrowed memory(target, PyBUF_WRITABLE);
    without_gil([&] {
        if (numbers.empty()) {
            file.check_range(offset, memory.size());
            return file.read(offset, memory.data(), memory.size());
        }
        Pattern pattern(numbers);
        pattern.check(file, offset, memory.size());
        Scratch scratch;
        gather(file, Access::read, offset, pattern, pattern.first(), memory.data(), memory.size(),
               scratch);
    });
}

auto map_privately(const FileHandle& self) {
    auto file = self.get();
    std::unique_ptr<Mapping> mapping = file->map_privately();
    void* data = mapping->data();
    nb::capsule owner(mapping.release(),
                      [](void* held) noexcept { delete static_cast<Mapping*>(held); });
    return nb::ndarray<nb::numpy, std::uint8_t, nb::ndim<1>>(data, {file->size()}, owner);
}

void bind_file(nb::module_& module) {
    nb::class_<FileHandle>(module, "File")
        .def_static("adopt",
                    [](int descriptor, std::uint64_t size) {
                        return FileHandle{nullptr, std::make_shared<File>(descriptor, size)};
                    })
        .def_static("in_memory",
                    [](nb::handle content, std::uint64_t begin) {
                        auto memory = std::make_shared<Borrowed>(content, PyBUF_SIMPLE);
                        return FileHandle{
                            memory, std::make_shared<File>(memory->data(), memory->size(), begin)};
                    })
        .def_static("at_address",
                    [](std::uintptr_t address, std::uint64_t size) {
                        auto memory = reinterpret_cast<std::byte*>(address);
                        return FileHandle{nullptr, std::make_shared<File>(memory, size)};
                    })
        .def("fileno", [](const FileHandle& self) { return self.get()->descriptor(); })
        .def("reserve",
             [](const FileHandle& self) { without_gil([file = self.get()] { file->reserve(); }); })
        .def("read_into", read_into)
        .def("map_privately", map_privately)
        .def("cached_share", [](const FileHandle& self) { return cached_share(*self.get()); })
        .def("read_into_cache",
             [](const FileHandle& self, std::uint64_t offset, std::uint64_t bytes) {
                 without_gil([&, file = self.get()] { read_into_cache(*file, offset, bytes); });
             })
        .def("can_bypass_cache",
             [](const FileHandle& self) { return self.get()->bypass_alignment() != 0; })
        .def("close", [](FileHandle& self) { self = {}; });
}

void add(JobHandle& self, const FileHandle& file, nb::handle rows, int how, int ordinal,
         std::uintptr_t stream, nb::object owner, const PatternNumbers& numbers) {
    auto access = static_cast<Access>(how);
    Borrowed memory(rows, PyBUF_SIMPLE);
    if (memory.size() % sizeof(Copy)) throw misuse("the table ends inside a row");
    std::vector<Copy> table(memory.size() / sizeof(Copy));
    if (!table.empty()) std::memcpy(table.data(), memory.data(), memory.size());

    std::shared_ptr<File> shared = file.get();
    bool writing = access == Access::write || access == Access::write_through;
    if (writing && file.memory && !file.memory->writable()) throw misuse("the file is read-only");
    self.owners.push_back({std::move(owner), file.memory});
    without_gil([&] {
        self.job.add(shared, table, access, ordinal, reinterpret_cast<cuda::Stream>(stream),
                     patterns_of(numbers));
    });
}

bool wait_for(JobHandle& self, std::size_t batches, long microseconds) {
    bool done = false;
    without_gil([&] { done = self.job.wait(batches, std::chrono::microseconds(microseconds)); });
    for (; done && self.released < batches; ++self.released) self.owners.pop_front();
    return done;
}

void bind_direct_route(nb::module_& module) {
    nb::class_<RouteHandle>(module, "DirectRoute")
        .def(nb::init<std::uint64_t, bool, bool>())
        .def("copied_bytes",
             [](RouteHandle& self) { return Pump::instance().copied_bytes(*self.route); })
        .def("close", [](RouteHandle& self) { without_gil([&] { self.close(); }); });
    module.def("pin_and_unpin",
               [](const FileHandle& file, std::uint64_t offset, std::uint64_t bytes, int gpu) {
                   without_gil([&, shared = file.get()] {
                       Window(*shared, offset, bytes).pin(Gpu::get(gpu));
                   });
               });
    module.def("take_peak_pinned_bytes", Window::take_peak_bytes);
}

void bind_job(nb::module_& module) {
    nb::class_<JobHandle>(module, "Job")
        .def(
            "__init__",
            [](JobHandle* self, std::size_t threads, std::size_t chunk_bytes, std::size_t slots,
               const std::vector<int>& cpus, bool checksums, const RouteHandle* direct) {
                new (self) JobHandle({threads, chunk_bytes, slots, checksums,
                                      direct ? direct->route : nullptr, cpus});
            },
            nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
        .def("add", add)
        .def("prepare",
             [](JobHandle& self, int gpu) { without_gil([&] { self.job.prepare(gpu); }); })
        .def("start", [](JobHandle& self) { without_gil([&] { self.job.start(); }); })
        .def("wait", wait_for)
        .def("checksums",
             [](JobHandle& self, std::size_t batch) {
                 std::vector<std::uint32_t> sums;
                 without_gil([&] { sums = self.job.checksums(batch); });
                 return sums;
             })
        .def("finished_bytes", [](JobHandle& self) { return self.job.finished_bytes(); })
        .def("close", [](JobHandle& self) {
            without_gil([&] { self.job.close(); });
            self.owners.clear();
        });
}

}  // namespace

NB_MODULE(_native, module) {
    // Daemon threads and unclosed checkpoints rightly hold handles at exit.
    nb::set_leak_warnings(false);
    bind_failure(module);
    bind_file(module);
    bind_direct_route(module);
    bind_job(module);
    bind_packing(module);
    bind_delta(module);
    module.def("address_of", [](nb::handle memory) {
        return reinterpret_cast<std::uintptr_t>(Borrowed(memory, PyBUF_SIMPLE).data());
    });
    module.def("prefer_huge_pages", prefer_huge_pages);
    module.def("crc32c_share", crc32c_share);
    module.def("crc32c", [](nb::handle content) {
        Borrowed memory(content, PyBUF_SIMPLE);
        return crc32c(memory.data(), memory.size());
    });
    module.def("bind_gpu", [](int ordinal) { without_gil([&] { Gpu::get(ordinal); }); });
    module.def("pin", [](nb::handle content, int gpu) {
        Borrowed memory(content, PyBUF_WRITABLE);
        without_gil([&] { pin_host_memory(memory.data(), memory.size(), Gpu::get(gpu)); });
    });
    module.def("unpin", [](nb::handle content, int gpu) {
        Borrowed memory(content, PyBUF_WRITABLE);
        without_gil([&] { unpin_host_memory(memory.data(), Gpu::get(gpu)); });
    });
    module.def("release", [] { without_gil([] { Pump::instance().release(); }); });
    module.def("stop_for_exit", [] { without_gil([] { Pump::instance().stop_for_exit(); }); });
}
