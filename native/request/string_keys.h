// Turns the strings of ops into their keys in a table's KeyDictionary.
//
// A string enters the dictionary before the write that adds it applies, and leaves after the write
// that deletes it has applied. So the dictionary always has every string that the index has.
#pragma once

#include "request/job.h"

namespace hotrows {

// Gives each of the op's strings its present key, or KeyDictionary::kAbsent.
void find_string_keys(Op& op);
// Does so again for a read that is about to start, if strings have been added since its check.
void refresh_string_keys(Op& op);

// The changes that a batch of writes makes to dictionaries. Its calls come in this order, and all
// but `plan` and `has_erasures` are slow.
class StringChanges {
 public:
  // Returns whether any op has strings.
  bool plan(std::span<Job* const> jobs);
  // Gives every string its key, and adds those that are new. Throws OutOfMemory.
  void add();
  // For a batch that will not apply, in place of the two below.
  void undo();
  // After the batch has applied. The strings of deletes and of failed jobs are to be erased.
  bool has_erasures() const;
  void erase();

 private:
  struct Change {
    const Job* job;
    Op* op;
    std::vector<uint32_t> added = {}, deleted = {};  // Positions in the op.

    std::span<const uint32_t> to_erase() const { return job->failed() ? added : deleted; }
  };

  std::vector<Change> changes_;
};

}  // namespace hotrows
