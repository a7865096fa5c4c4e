// This file declares the catalog, in which any thread can look up tables by name without the GIL.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "request/write_id.h"
#include "table/table.h"

namespace hotrows {

// Throws InvalidRequest if `name` breaks the naming rules. `what` says what is being named: a
// table, a model, a release or a cluster.
void check_name(const std::string& name, const std::string& what);
// Throws NotFound for a missing table, or InvalidRequest if `name` is not a valid name.
[[noreturn]] void throw_table_not_found(const std::string& name, std::optional<uint64_t> op = {});

// This maps each name to its new table, or to null if the table is to be dropped.
using TableChanges = std::map<std::string, std::shared_ptr<Table>>;

// A `Catalog` maps names to the live tables. Jobs share ownership of their tables, so a dropped
// table stays in memory until the jobs that were validated against it are destroyed.
class Catalog {
 public:
  // Applies all the changes atomically. The old tables are returned in `changes`, because freeing
  // them can be slow and should happen outside the lock.
  void exchange(TableChanges& changes);
  // Returns the tables of each op in turn. All are looked up under one lock, so no switch comes
  // between them. A table for which `skip` returns true is null, and need not exist.
  std::vector<std::shared_ptr<Table>> find(
      const Request& request, const std::function<bool(const std::string&)>& skip = {}) const;
  // Returns the most recently created of the request's tables, ignoring names that do not exist.
  NewestTable newest_table(const Request& request) const;

 private:
  mutable std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Table>> tables_;
};

}  // namespace hotrows
