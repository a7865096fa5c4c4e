#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace hotrows {

// Strings, end to end.
class Texts {
 public:
  void add(std::string_view text) { ends_.push_back((bytes_ += text).size()); }
  size_t size() const { return ends_.size(); }
  std::string_view operator[](size_t i) const {
    const size_t start = i ? ends_[i - 1] : 0;
    return std::string_view(bytes_).substr(start, ends_[i] - start);
  }
  const std::string& bytes() const { return bytes_; }
  const std::vector<size_t>& ends() const { return ends_; }

 private:
  std::string bytes_;
  std::vector<size_t> ends_;
};

}  // namespace hotrows
