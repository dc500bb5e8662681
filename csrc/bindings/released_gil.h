#pragma once

#include <Python.h>
#include <unistd.h>

namespace stoker {

// Releases the GIL for its lifetime.
//
// Python ends a thread that asks for the GIL while the interpreter is exiting, by unwinding its
// stack, and unwinding through C++ bindings aborts the process. Such a thread sleeps here instead.
class ReleasedGil {
 public:
  ReleasedGil() : state_(PyEval_SaveThread()) {}
  ReleasedGil(const ReleasedGil&) = delete;
  ~ReleasedGil() { take_back(state_); }

 private:
  struct SleepIfUnwound {
    bool returned = false;
    ~SleepIfUnwound() {
      while (!returned) pause();
    }
  };

  // Inlined into the destructor, which may not throw, the guard could be optimised away.
  __attribute__((noinline)) static void take_back(PyThreadState* state) {
    SleepIfUnwound guard;
    PyEval_RestoreThread(state);
    guard.returned = true;
  }

  PyThreadState* state_;
};

}  // namespace stoker
