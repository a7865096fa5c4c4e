#include "request/catalog.h"

#include "base/errors.h"
#include "base/format.h"

namespace hotrows {

void check_name(const std::string& name, const std::string& what) {
  constexpr size_t kMaxLength = 128;
  constexpr char kAllowed[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_.-";
  if (name.empty() || name.size() > kMaxLength || name.find_first_not_of(kAllowed) != name.npos) {
    throw InvalidRequest(concat("bad ", what, " name ", quote(name), ": use 1 to ", kMaxLength,
                                " characters from A-Z a-z 0-9 _ . -"));
  }
}

void throw_table_not_found(const std::string& name, std::optional<uint64_t> op) {
  check_name(name, "table");
  throw NotFound(concat("there is no table ", quote(name)),
                 {.reason = "TABLE_NOT_FOUND",
                  .advice = "create it first, or see `hotrows status` for those that exist",
                  .table = name,
                  .op = op});
}

void Catalog::exchange(TableChanges& changes) {
  std::lock_guard lock(mutex_);
  for (auto& [name, table] : changes) {
    std::shared_ptr<Table>& current = tables_[name];
    current.swap(table);
    if (table) table->retired = true;
    if (!current) tables_.erase(name);
  }
}

std::vector<std::shared_ptr<Table>> Catalog::find(
    const Request& request, const std::function<bool(const std::string&)>& skip) const {
  std::vector<std::shared_ptr<Table>> tables;
  tables.reserve(request.table_count());
  std::lock_guard lock(mutex_);
  for (size_t op = 0; op < request.ops.size(); ++op) {
    for (const std::string& name : request.ops[op].tables()) {
      std::shared_ptr<Table>& table = tables.emplace_back();
      if (skip && skip(name)) continue;
      const auto found = tables_.find(name);
      if (found == tables_.end()) throw_table_not_found(name, op);
      table = found->second;
    }
  }
  return tables;
}

NewestTable Catalog::newest_table(const Request& request) const {
  NewestTable newest;
  std::lock_guard lock(mutex_);
  for (size_t op = 0; op < request.ops.size(); ++op) {
    for (const std::string& name : request.ops[op].tables()) {
      const auto found = tables_.find(name);
      if (found != tables_.end() && found->second->created_at > newest.created_at) {
        newest = {found->second->created_at, op, name};
      }
    }
  }
  return newest;
}

}  // namespace hotrows
