// Tables by name, where any thread can find them without Python.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "request/write_id.h"
#include "table/table.h"

namespace hotrows {

// Throws InvalidRequest for a name that breaks the rules for tables, which other things share.
// `of` says what it is the name of: a table, a model, a release or a cluster.
void check_name(const std::string& name, const std::string& what);
// Throws the error for a name that no table has.
[[noreturn]] void throw_table_not_found(const std::string& name, std::optional<uint64_t> op = {});

// For each name, its new table, or null for none.
using TableChanges = std::map<std::string, std::shared_ptr<Table>>;

// Jobs share ownership, so a table that is dropped lives until those already checked are gone.
class Catalog {
 public:
  // All at one moment. Leaves the old tables in `changes`, since freeing them can take a while.
  void exchange(TableChanges& changes);
  // The table of each op, all as of one moment.
  std::vector<std::shared_ptr<Table>> find(const Request& request) const;
  // Returns the one that was made last among those of the request's tables that exist.
  NewestTable newest_table(const Request& request) const;

 private:
  mutable std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Table>> tables_;
};

}  // namespace hotrows
