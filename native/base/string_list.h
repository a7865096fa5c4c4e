// This header defines a compact list of strings.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace hotrows {

// A `StringList` stores strings back to back in one buffer.
class StringList {
 public:
  void add(std::string_view text) { ends_.push_back((bytes_ += text).size()); }
  void add_all(std::span<const std::string_view> texts) {
    size_t end = bytes_.size(), total = end;
    for (std::string_view text : texts) total += text.size();
    bytes_.resize(total);
    ends_.reserve(ends_.size() + texts.size());
    for (std::string_view text : texts)
      ends_.push_back(end += text.copy(&bytes_[end], text.size()));
  }
  size_t size() const { return ends_.size(); }
  std::string_view operator[](size_t i) const {
    const size_t start = i ? ends_[i - 1] : 0;
    return {bytes_.data() + start, ends_[i] - start};
  }
  // Moves out the buffer and the offset at which each string ends.
  std::pair<std::string, std::vector<size_t>> release() && {
    return {std::move(bytes_), std::move(ends_)};
  }

 private:
  std::string bytes_;
  std::vector<size_t> ends_;
};

}  // namespace hotrows
