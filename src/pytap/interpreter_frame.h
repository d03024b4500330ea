// The fields of CPython's frames, which differ in every version. The public API makes frame objects,
// which needs the GIL.
#pragma once

#include <Python.h>

#include <cstdint>

#ifdef Py_GIL_DISABLED
#error "the tap does not support free-threaded Python"
#endif

#if PY_VERSION_HEX < 0x030b0000
#include <frameobject.h>
#else
#define Py_BUILD_CORE 1
#if PY_VERSION_HEX >= 0x030e0000
#include <internal/pycore_interpframe_structs.h>
#else
#include <internal/pycore_frame.h>
#endif
#undef Py_BUILD_CORE
#endif

namespace lockstep::pytap {

#if PY_VERSION_HEX < 0x030b0000

using InterpreterFrame = PyFrameObject;

inline InterpreterFrame* innermost_frame(const PyThreadState& thread) {
  return thread.frame;
}
inline InterpreterFrame* outer_frame(InterpreterFrame* frame) {
  return frame->f_back;
}
inline PyCodeObject* code_of(InterpreterFrame* frame) {
  return frame->f_code;
}
inline int byte_offset_of(InterpreterFrame* frame) {
  return frame->f_lasti * 2;
}
inline std::uint64_t instruction_of(InterpreterFrame* frame) {
  return reinterpret_cast<std::uintptr_t>(frame->f_code) ^ static_cast<std::uint64_t>(frame->f_lasti) << 47U;
}

#else

using InterpreterFrame = _PyInterpreterFrame;

inline InterpreterFrame* innermost_frame(const PyThreadState& thread) {
#if PY_VERSION_HEX >= 0x030d0000
  return thread.current_frame;
#else
  return thread.cframe == nullptr ? nullptr : thread.cframe->current_frame;
#endif
}

inline InterpreterFrame* outer_frame(InterpreterFrame* frame) {
  return frame->previous;
}

/// Null for the frames that the interpreter keeps for itself.
inline PyCodeObject* code_of(InterpreterFrame* frame) {
#if PY_VERSION_HEX >= 0x030e0000
  if (frame->owner >= FRAME_OWNED_BY_INTERPRETER) return nullptr;
  auto* executable = reinterpret_cast<PyObject*>(frame->f_executable.bits & ~std::uintptr_t{3});
#elif PY_VERSION_HEX >= 0x030c0000
  if (frame->owner == FRAME_OWNED_BY_CSTACK) return nullptr;
#endif
#if PY_VERSION_HEX < 0x030d0000
  return frame->f_code;
#else
#if PY_VERSION_HEX < 0x030e0000
  PyObject* executable = frame->f_executable;
#endif
  return executable != nullptr && PyCode_Check(executable) ? reinterpret_cast<PyCodeObject*>(executable)
                                                           : nullptr;
#endif
}

/// The address of the instruction that is running, which lies within the code object.
inline std::uint64_t instruction_of(InterpreterFrame* frame) {
#if PY_VERSION_HEX >= 0x030d0000
  return reinterpret_cast<std::uintptr_t>(frame->instr_ptr);
#else
  return reinterpret_cast<std::uintptr_t>(frame->prev_instr);
#endif
}

inline int byte_offset_of(InterpreterFrame* frame) {
  return static_cast<int>(instruction_of(frame) -
                          reinterpret_cast<std::uintptr_t>(code_of(frame)->co_code_adaptive));
}

#endif

}  // namespace lockstep::pytap
