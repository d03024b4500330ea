#include "pytap/exits.h"

namespace lockstep::pytap {
namespace {

// One for each calling convention: sys.exit takes no keywords, and os._exit does.
template <typename... Keywords>
class WatchedExit {
 public:
  static void watch(PyObject* function, PyObject* callback) {
    constexpr int kFlags = METH_FASTCALL | (sizeof...(Keywords) == 0 ? 0 : METH_KEYWORDS);
    // Something else has taken its place, or this Python calls it in another way. Less is then reported.
    if (PyCFunction_CheckExact(function) == 0 || PyCFunction_GET_FLAGS(function) != kFlags) return;
    PyMethodDef*& in_use = reinterpret_cast<PyCFunctionObject*>(function)->m_ml;
    definition = *in_use;
    original = reinterpret_cast<decltype(original)>(reinterpret_cast<void (*)()>(definition.ml_meth));
    definition.ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call));
    before = Py_NewRef(callback);
    in_use = &definition;
  }

 private:
  static PyObject* call(PyObject* module, PyObject* const* arguments, Py_ssize_t count,
                        Keywords... keywords) {
    const bool has_status = count > 0 || ((keywords != nullptr) || ...);
    PyObject* result = PyObject_CallOneArg(before, has_status ? arguments[0] : Py_None);
    // Only a signal's handler raises there, unless Python is shutting down or out of stack.
    if (result == nullptr && PyErr_ExceptionMatches(PyExc_Exception) == 0 && sizeof...(Keywords) == 0)
      return nullptr;
    if (result == nullptr) PyErr_Clear();
    Py_XDECREF(result);
    return original(module, arguments, count, keywords...);
  }

  static inline PyMethodDef definition;
  static inline PyObject* (*original)(PyObject*, PyObject* const*, Py_ssize_t, Keywords...);
  static inline PyObject* before;
};

}  // namespace

PyObject* watch_exits(PyObject* /*module*/, PyObject* arguments) {
  PyObject* exit = nullptr;
  PyObject* before_exit = nullptr;
  PyObject* sudden_exit = nullptr;
  PyObject* before_sudden_exit = nullptr;
  if (PyArg_ParseTuple(arguments, "OOOO", &exit, &before_exit, &sudden_exit, &before_sudden_exit) == 0)
    return nullptr;
  WatchedExit<>::watch(exit, before_exit);
  WatchedExit<PyObject*>::watch(sudden_exit, before_sudden_exit);
  Py_RETURN_NONE;
}

}  // namespace lockstep::pytap
