// This file binds the operations that the Store uses to save and restore tables, the log and write
// ids.
#include <fcntl.h>
#include <pybind11/numpy.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/crc32c.h"
#include "bindings/checkpoints.h"
#include "engine/table_transfer.h"
#include "memory/host_memory.h"

namespace hotrows::bindings {
namespace {

template <class T>
using Flat = py::array_t<T, py::array::c_style>;

template <class T>
std::span<const T> span_of(const Flat<T>& array) {
  return {array.data(), static_cast<size_t>(array.size())};
}

// Returns a NumPy array that views memory held by `owner`. The owner is later freed without the
// GIL.
template <class T, class Owner>
Flat<T> array_of(const void* data, size_t count, std::unique_ptr<Owner> owner) {
  const py::capsule capsule(owner.release(), [](void* held) {
    py::gil_scoped_release unlocked;
    delete static_cast<Owner*>(held);
  });
  return Flat<T>(count, static_cast<const T*>(data), capsule);
}

template <class T, class Container>
Flat<T> array_of(Container values) {
  auto owner = std::make_unique<Container>(std::move(values));
  const void* data = owner->data();
  const size_t count = owner->size();
  return array_of<T>(data, count, std::move(owner));
}

py::object host_array(std::shared_ptr<Engine> engine, size_t bytes) {
  // Checking the host's free memory and mapping pages would take longer than a small copy.
  if (bytes <= size_t{64} << 10) return Flat<uint8_t>(bytes);
  auto owner = std::make_unique<std::pair<std::shared_ptr<Engine>, Memory>>(engine, nullptr);
  {
    py::gil_scoped_release unlocked;
    owner->second = allocate_for_copies(engine->backend(), bytes);
  }
  const std::byte* data = owner->second.get();
  return data ? py::object(array_of<uint8_t>(data, bytes, std::move(owner))) : py::none();
}

// Copies several parts of tables in one call, so that blocked writes do not also wait for the GIL
// between copies.
void download_all(Engine& engine,
                  std::vector<std::tuple<TableHandle*, int, size_t, Flat<uint8_t>>>& copies,
                  double timeout) {
  std::vector<std::span<std::byte>> spans;
  for (auto& [handle, part, at, to] : copies) {
    spans.push_back(std::as_writable_bytes(std::span(to.mutable_data(), to.size())));
  }
  const auto deadline = deadline_after(timeout);
  py::gil_scoped_release unlocked;
  for (size_t i = 0; const auto& [handle, part, at, to] : copies) {
    download(engine.backend(), *handle->table, static_cast<TablePart>(part), at, spans[i++],
             deadline);
  }
}

uint64_t wait_for_frozen(Engine& engine, const std::vector<TableHandle*>& handles, double timeout) {
  std::vector<const Table*> tables;
  for (const TableHandle* handle : handles) tables.push_back(handle->table.get());
  return engine.wait_for_frozen(std::move(tables), timeout);
}

py::tuple keys_in(const Flat<uint8_t>& index, size_t slots_used) {
  const std::span cells(reinterpret_cast<const IndexCell*>(index.data()),
                        index.size() / sizeof(IndexCell));
  auto [keys, slots] = unlocked([&] { return list_keys(cells, slots_used); });
  return py::make_tuple(array_of<int64_t>(std::move(keys)), array_of<uint32_t>(std::move(slots)));
}

// Returns the strings of these keys as three arrays: their concatenated bytes, the end of each and,
// if `sorted`, the original position of each. Creating Python strings would hold the GIL too long.
py::tuple strings_of(const TableHandle&, const Flat<int64_t>& keys, bool sorted) {
  const auto wanted = span_of(keys);
  StringList texts = unlocked([&] {
    StringList all;
    for (int64_t key : wanted) all.add(KeyDictionary::text_of(key));
    return all;
  });
  auto order = unlocked([&] { return sorted ? sort_strings(texts) : std::vector<uint32_t>(); });
  auto [bytes, ends] = std::move(texts).release();
  return py::make_tuple(array_of<uint8_t>(std::move(bytes)), array_of<int64_t>(std::move(ends)),
                        array_of<uint32_t>(std::move(order)));
}

// Returns a checkpoint that calls `check`, unless that is None. `check` must outlive it.
Checkpoint calling(const py::object& check) {
  return with_gil([&check] {
    if (!check.is_none()) check();
  });
}

void reserve_capacity(const TableHandle& handle, uint64_t keys, bool state,
                      const py::object& check) {
  py::gil_scoped_release unlocked;
  Table& table = *handle.table;
  try {
    table.stage({keys, state}, /*overallocate=*/false, calling(check));
    table.commit();
  } catch (...) {
    table.clean_up();
    throw;
  }
  table.clean_up();
}

// Returns the sizes that are needed to copy a table. No write to the table may run meanwhile.
py::dict extent(const TableHandle& handle) {
  const Table& table = *handle.table;
  return py::dict(
      "slots"_a = table.slots_used(), "row_stride"_a = table.shape().row_bytes(),
      "state_stride"_a = table.state().data ? table.state().per_slot * sizeof(float) : 0,
      "index_bytes"_a = table.index().cell_count * sizeof(IndexCell));
}

// Returns, for each page of a file, whether it may be in the page cache. If Linux does not say,
// every page is reported as cached.
Flat<uint8_t> cached_pages(int fd, size_t bytes) {
  const size_t page = sysconf(_SC_PAGESIZE);
  std::vector<uint8_t> cached((bytes + page - 1) / page);
  void* mapping = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, fd, 0);
  const bool known = mapping != MAP_FAILED && !mincore(mapping, bytes, cached.data());
  if (mapping != MAP_FAILED) munmap(mapping, bytes);
  for (uint8_t& flags : cached) flags = known ? flags & 1 : 1;
  return array_of<uint8_t>(std::move(cached));
}

// Returns each file's inode, size and modification time in nanoseconds, or None if it does not
// exist. One call covers all files, because there may be thousands and the GIL may be contended.
auto file_states(int directory, const std::vector<std::string>& names) {
  std::vector<std::optional<std::tuple<uint64_t, uint64_t, int64_t>>> states(names.size());
  const int error = unlocked([&] {
    for (size_t i = 0; i < names.size(); ++i) {
      struct stat found;
      if (!fstatat(directory, names[i].c_str(), &found, 0)) {
        const int64_t changed = found.st_mtim.tv_sec * 1'000'000'000 + found.st_mtim.tv_nsec;
        states[i].emplace(found.st_ino, found.st_size, changed);
      } else if (errno != ENOENT) {
        return errno;
      }
    }
    return 0;
  });
  if (!error) return states;
  errno = error;
  PyErr_SetFromErrno(PyExc_OSError);
  throw py::error_already_set();
}

void bind_transfers(py::module_& module, EngineClass& engine, TableClass& table) {
  module.def("keys_in", keys_in);
  engine.def("host_array", host_array).def("download", download_all);
  engine.def("wait_for_frozen", wait_for_frozen, Unlocked());
  table.def("extent", extent)
      .def("strings_of", strings_of)
      .def(
          "keep_erased_strings",
          [](TableHandle& t, bool keep) { t.table->dictionary().keep_erased(keep); }, Unlocked())
      .def("reserve_capacity", reserve_capacity, "keys"_a, "state"_a, "check"_a = py::none())
      .def("set_steps", [](TableHandle& t, uint64_t steps) { t.table->set_steps(steps); })
      .def("upload",
           [](TableHandle& t, int part, size_t at, const Flat<uint8_t>& from) {
             const auto bytes = std::as_bytes(span_of(from));
             unlocked([&] { upload(t.engine->backend(), *t.table, TablePart(part), at, bytes); });
           })
      .def(
          "insert_keys",
          [](TableHandle& t, const Flat<int64_t>& array, const py::object& check) {
            const auto keys = span_of(array);
            unlocked([&] { insert_keys(t.engine->backend(), *t.table, keys, calling(check)); });
          },
          "keys"_a, "check"_a = py::none())
      .def(
          "insert_strings",
          [](TableHandle& t, const Flat<uint8_t>& data, const Flat<int64_t>& array,
             const py::object& check) {
            const std::string_view bytes(reinterpret_cast<const char*>(data.data()), data.size());
            const auto ends = span_of(array);
            unlocked([&] {
              insert_strings(t.engine->backend(), *t.table, bytes, ends, calling(check));
            });
          },
          "data"_a, "ends"_a, "check"_a = py::none());
}

void open_log(Engine& engine, int directory, std::string name, int fd, bool sync_each_append) {
  engine.log().open(directory, std::move(name), fd, sync_each_append);
}

void bind_log(EngineClass& engine) {
  engine.def("open_log", open_log, Unlocked());
  engine.def("record_synced_length", [](Engine& e) { e.log().record_synced_length(); }, Unlocked());
  engine.def("find_damaged_log", [](Engine& e) { return e.log().find_damage(); }, Unlocked());
  engine.def("sync_log", [](Engine& e) { e.log().sync(); }, Unlocked());
  engine.def(
      "reject_writes",
      [](Engine& e, std::optional<std::string> cause) { e.log().reject(std::move(cause)); },
      Unlocked());
  engine.def_property_readonly("logging", [](Engine& e) { return e.log().enabled(); })
      .def_property_readonly("log_size", [](Engine& e) { return e.log().size(); })
      .def_property_readonly("log_lost", [](Engine& e) { return e.log().sync_failed(); })
      .def("log_stats",
           [](Engine& e) {
             const WriteLogStats stats = e.log().stats();
             return py::make_tuple(histogram_tuple(stats.flush_seconds), stats.bytes, stats.records,
                                   stats.errors);
           })
      .def("save_write_ids",
           [](Engine& e, uint64_t version) {
             auto saved = unlocked([&] { return e.write_dedup().save(version); });
             return py::make_tuple(array_of<uint8_t>(std::move(saved.records)),
                                   saved.forgotten_ages);
           })
      .def("restore_write_ids", [](Engine& e, uint64_t epoch, const Flat<uint8_t>& records,
                                   WriteDedup::ForgottenAges forgotten_ages) {
        e.write_dedup().restore(epoch, std::as_bytes(span_of(records)), forgotten_ages);
      });
}

}  // namespace

void bind_storage(py::module_& module, EngineClass& engine, TableClass& table) {
  bind_transfers(module, engine, table);
  bind_log(engine);
  module.def("cached_pages", cached_pages);
  module.def("file_states", file_states);
  module.def(
      "host_free_bytes", [](const std::string& root) { return host_memory(root).free; },
      py::arg("root") = "/");
  module.def("join_crc32c", join_crc32c);
  module.def("crc32c", [](const py::buffer& buffer) {
    const py::buffer_info info = buffer.request();
    if (info.ndim != 1 || (info.size > 1 && info.strides[0] != 1))
      throw py::type_error("not bytes");
    const auto released = unlock_for(info.size);
    return crc32c({static_cast<const std::byte*>(info.ptr), static_cast<size_t>(info.size)});
  });
  // Writes a range of a file to the disk and waits for it. Returns errno, or 0 on success.
  module.def(
      "write_back",
      [](int fd, uint64_t at, uint64_t bytes) {
        const auto how = SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
        return sync_file_range(fd, at, bytes, how) ? errno : 0;
      },
      Unlocked());
}

}  // namespace hotrows::bindings
