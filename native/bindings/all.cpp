// This file compiles all bindings as one unit, because separate units would spend most of their
// time compiling pybind11 again. A new source file in this folder must be listed here.
#include "bindings/arrays.cpp"
#include "bindings/buffer.cpp"
#include "bindings/compute.cpp"
#include "bindings/dense.cpp"
#include "bindings/dlpack.cpp"
#include "bindings/engine.cpp"
#include "bindings/lanes.cpp"
#include "bindings/messages.cpp"
#include "bindings/module.cpp"
#include "bindings/search.cpp"
#include "bindings/storage.cpp"
#include "bindings/tables.cpp"
