// Tables by name, where any thread can find them without Python.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "core/table.h"

namespace hotrows {

// Throws InvalidRequest for a name that no table may have.
void check_table_name(const std::string& name);
// Throws the error for a name that no table has.
[[noreturn]] void refuse_table(const std::string& name);

// Jobs share ownership, so a table that is dropped lives until those already checked have run.
class Catalog {
 public:
  void add(std::shared_ptr<Table> table);
  void remove(const std::string& name);
  // The table of each op, all as of one moment.
  std::vector<std::shared_ptr<Table>> find(const Request& request) const;

 private:
  const std::shared_ptr<Table>& at(const std::string& name) const;

  mutable std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Table>> tables_;
};

}  // namespace hotrows
