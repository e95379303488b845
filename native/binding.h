// What the files of the Python binding share.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <exception>

namespace tensorlift {

// nanobind's own guard aborts the process when a daemon thread returns during shutdown: Python
// ends such a thread by unwinding its stack, through frames that may not throw. We park it.
template <class Action>
void without_gil(Action action) {
    std::exception_ptr thrown;
    PyThreadState* thread = PyEval_SaveThread();
    try {
        action();
    } catch (...) {
        thrown = std::current_exception();
    }
    try {
        PyEval_RestoreThread(thread);
    } catch (...) {
        while (true) pause();
    }
    if (thrown) std::rethrow_exception(thrown);
}

void bind_delta(nanobind::module_& module);
void bind_packing(nanobind::module_& module);

}  // namespace tensorlift
