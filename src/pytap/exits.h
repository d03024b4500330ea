// Has sys.exit and os._exit tell of themselves.
#pragma once

#include <Python.h>

namespace lockstep::pytap {

/// Takes each of the two, and after each a function to call first with the status. The builtins stay the same
/// objects, so they pickle as before, and names that were imported earlier are covered too.
PyObject* watch_exits(PyObject* module, PyObject* arguments);

}  // namespace lockstep::pytap
