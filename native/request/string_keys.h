// This file translates the string ids of ops to integer keys, using each table's KeyDictionary.
//
// A string is added to the dictionary before the write that inserts it applies, and is erased after
// the write that deletes it has applied. The dictionary therefore always contains every string that
// is in the index.
#pragma once

#include "request/job.h"

namespace hotrows {

// Sets the key of each of the op's strings to its current key, or to KeyDictionary::kAbsent.
void find_string_keys(Op& op);
// Updates the keys of a read that is about to start, if strings were added since it was validated.
void refresh_string_keys(Op& op);

// `StringChanges` makes the changes to key dictionaries that one batch of writes needs. Call its
// methods in the order below. All except `plan` and `has_erasures` can be slow.
class StringChanges {
 public:
  // Collects the batch's ops that have string keys, and returns whether there are any.
  bool plan(std::span<Job* const> jobs);
  // Looks up the key of every string, and adds the new strings. Throws OutOfMemory.
  void add();
  // Removes the added strings of a batch that will not apply. It replaces the two calls below.
  void undo();
  // After the batch has applied, these erase the deleted strings and those that failed jobs added.
  bool has_erasures() const;
  void erase();

 private:
  // A `DictionaryEdit` records which of one op's strings were added to the dictionary or are being
  // deleted.
  struct DictionaryEdit {
    const Job* job;
    Op* op;
    std::vector<uint32_t> added = {}, deleted = {};  // These are positions among the op's ids.

    std::span<const uint32_t> to_erase() const { return job->failed() ? added : deleted; }
  };

  std::vector<DictionaryEdit> changes_;
};

}  // namespace hotrows
