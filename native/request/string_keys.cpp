#include "request/string_keys.h"

#include "base/errors.h"

namespace hotrows {
namespace {

constexpr int64_t kAbsentString = KeyDictionary::kAbsent;

void find_absent_strings(Op& op) {
  Op::Strings& strings = *op.strings;
  const KeyDictionary& dictionary = op.table->dictionary();
  dictionary.find(strings.texts, strings.hashes, strings.keys);
  if (!strings.padding) return;
  // Kernels know padding by its key, so an absent padding string needs a key of its own.
  const int64_t stored = dictionary.find(*strings.padding);
  op.selection.padding = stored == kAbsentString ? KeyDictionary::kAbsentPadding : stored;
  for (uint32_t i = 0; i < op.selection.count; ++i) {
    if (strings.texts[i] == *strings.padding) strings.keys[i] = op.selection.padding;
  }
}

}  // namespace

void find_string_keys(Op& op) {
  // The revision is read first, so that any change during the lookup makes it out of date.
  op.strings->revision = op.table->dictionary().revision();
  std::fill_n(op.strings->keys, op.selection.count, kAbsentString);
  find_absent_strings(op);
}

void refresh_string_keys(Op& op) {
  const KeyDictionary::Revision before = op.strings->revision;
  const KeyDictionary::Revision now = op.table->dictionary().revision();
  if (now.additions == before.additions) return;
  // After an erasure, a new string may have reused the erased entry and therefore its key. In that
  // case all strings are looked up again, and not only those that were absent.
  now.erasures == before.erasures ? find_absent_strings(op) : find_string_keys(op);
}

bool StringChanges::plan(std::span<Job* const> jobs) {
  changes_.clear();
  for (Job* job : jobs) {
    for (Op& op : job->ops) {
      if (op.strings) changes_.push_back({job, &op});
    }
  }
  return !changes_.empty();
}

void StringChanges::add() try {
  for (auto& [job, op, added, deleted] : changes_) {
    find_string_keys(*op);
    const Op::Strings& strings = *op->strings;
    if (op->adds_keys()) {
      op->table->dictionary().add(strings.texts, strings.hashes, strings.keys, added,
                                  job->withdrawn);
    }
    for (uint32_t i = 0; op->kind == OpKind::kDelete && i < op->selection.count; ++i) {
      if (strings.keys[i] != kAbsentString) deleted.push_back(i);
    }
  }
} catch (const std::bad_alloc&) {
  throw OutOfMemory("the host has no memory for this write's keys",
                    {.advice = "delete some, or drop a table"});
}

void StringChanges::undo() {
  for (const auto& [job, op, added, deleted] : changes_) {
    op->table->dictionary().erase(op->strings->texts, op->strings->hashes, added);
  }
}

bool StringChanges::has_erasures() const {
  return std::ranges::any_of(changes_,
                             [](const DictionaryEdit& c) { return !c.to_erase().empty(); });
}

void StringChanges::erase() {
  for (const DictionaryEdit& change : changes_) {
    const Op::Strings& strings = *change.op->strings;
    change.op->table->dictionary().erase(strings.texts, strings.hashes, change.to_erase());
  }
}

}  // namespace hotrows
