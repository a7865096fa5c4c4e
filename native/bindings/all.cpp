// The bindings are one unit, since most of each file's time would go on compiling pybind11 again.
// CMake's own unity build names files by absolute path, which defeats ccache.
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
