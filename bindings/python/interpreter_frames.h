// Walks the calling thread's Python frames without the GIL and without creating frame objects.
//
// The public API needs both, which would cost more than a simulated operator. A thread's frames
// change only when that thread runs Python, so reading them from a call it made is safe. This is
// the one file that knows CPython's frame layout.
#pragma once

#include <Python.h>

#if PY_VERSION_HEX >= 0x030F0000
#error "This Python's frame layout is unknown: npu-dryrun supports Python 3.10 to 3.14."
#elif PY_VERSION_HEX >= 0x030B0000
#define Py_BUILD_CORE
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#else
#include <internal/pycore_frame.h>
#endif
#undef Py_BUILD_CORE
#else
#include <frameobject.h>
#endif

#include <cstdint>

namespace dryrun::python {

class InterpreterFrame {
 public:
  // False if the thread is not running Python.
  static InterpreterFrame Innermost() {
    const PyThreadState* thread = PyGILState_GetThisThreadState();
    if (thread == nullptr) return InterpreterFrame(nullptr);
#if PY_VERSION_HEX >= 0x030D0000
    return InterpreterFrame(thread->current_frame);
#elif PY_VERSION_HEX >= 0x030B0000
    return InterpreterFrame(thread->cframe->current_frame);
#else
    return InterpreterFrame(thread->frame);
#endif
  }

  explicit operator bool() const { return frame_ != nullptr; }

#if PY_VERSION_HEX >= 0x030B0000
  InterpreterFrame Caller() const { return InterpreterFrame(frame_->previous); }

  PyCodeObject* code() const {
#if PY_VERSION_HEX >= 0x030D0000
    return reinterpret_cast<PyCodeObject*>(AsObject(frame_->f_executable));
#else
    return frame_->f_code;
#endif
  }

  // In bytes, as PyCode_Addr2Line wants it.
  int offset() const {
#if PY_VERSION_HEX >= 0x030D0000
    const auto* instruction = reinterpret_cast<const char*>(frame_->instr_ptr);
#else
    const auto* instruction = reinterpret_cast<const char*>(frame_->prev_instr);
#endif
    return static_cast<int>(instruction - static_cast<const char*>(code()->co_code_adaptive));
  }
#else
  InterpreterFrame Caller() const { return InterpreterFrame(frame_->f_back); }
  PyCodeObject* code() const { return frame_->f_code; }
  int offset() const { return frame_->f_lasti * 2; }
#endif

  // A method's `self`.
  PyObject* first_argument() const {
#if PY_VERSION_HEX >= 0x030B0000
    PyObject* argument = AsObject(frame_->localsplus[0]);
#else
    PyObject* argument = frame_->f_localsplus[0];
#endif
    return argument != nullptr && PyCell_Check(argument) ? PyCell_GET(argument) : argument;
  }

 private:
#if PY_VERSION_HEX >= 0x030B0000
  using Native = _PyInterpreterFrame;
#else
  using Native = PyFrameObject;
#endif

  explicit InterpreterFrame(const Native* frame) : frame_(frame) {
#if PY_VERSION_HEX >= 0x030E0000
    while (frame_ != nullptr && frame_->owner >= FRAME_OWNED_BY_INTERPRETER) {
      frame_ = frame_->previous;
    }
#elif PY_VERSION_HEX >= 0x030C0000
    while (frame_ != nullptr && frame_->owner == FRAME_OWNED_BY_CSTACK) frame_ = frame_->previous;
#endif
  }

#if PY_VERSION_HEX >= 0x030E0000
  // The low bits of a stack reference are tags.
  static PyObject* AsObject(_PyStackRef reference) {
    return reinterpret_cast<PyObject*>(reference.bits & ~uintptr_t{3});
  }
#else
  static PyObject* AsObject(PyObject* object) { return object; }
#endif

  const Native* frame_;
};

}  // namespace dryrun::python
