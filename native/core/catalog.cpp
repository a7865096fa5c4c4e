#include "core/catalog.h"

#include <algorithm>

#include "core/errors.h"
#include "core/text.h"

namespace hotrows {

void check_table_name(const std::string& name) {
  constexpr size_t kLongest = 128;
  const auto allowed = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_' ||
           c == '.' || c == '-';
  };
  if (name.empty() || name.size() > kLongest || !std::ranges::all_of(name, allowed)) {
    throw InvalidRequest(text("bad table name ", quote(name), ": use 1 to ", kLongest,
                              " characters from A-Z a-z 0-9 _ . -"));
  }
}

void refuse_table(const std::string& name) {
  check_table_name(name);
  throw NotFound(text("there is no table ", quote(name),
                      "; create it first, or see `hotrows status` for those that exist"));
}

void Catalog::add(std::shared_ptr<Table> table) {
  std::lock_guard lock(mutex_);
  if (!tables_.emplace(table->name(), table).second) {
    throw Conflict(text("table ", quote(table->name()), " already exists"));
  }
}

void Catalog::remove(const std::string& name) {
  std::shared_ptr<Table> removed;  // Freed after the lock is released: that can take a while.
  std::lock_guard lock(mutex_);
  removed = at(name);
  tables_.erase(name);
}

std::vector<std::shared_ptr<Table>> Catalog::find(const Request& request) const {
  std::vector<std::shared_ptr<Table>> tables;
  tables.reserve(request.ops.size());
  std::lock_guard lock(mutex_);
  for (const OpRequest& op : request.ops) tables.push_back(at(op.table));
  return tables;
}

const std::shared_ptr<Table>& Catalog::at(const std::string& name) const {
  if (const auto found = tables_.find(name); found != tables_.end()) return found->second;
  refuse_table(name);
}

}  // namespace hotrows
