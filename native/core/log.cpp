#include "core/log.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cstring>
#include <system_error>

#include "core/crc32c.h"
#include "core/errors.h"
#include "core/text.h"

namespace hotrows {
namespace {

struct Header {
  char magic[4] = {'H', 'R', 'W', '1'};
  uint32_t checksum = 0;  // Of the rest of the header.
  // `synced` tells a reader which earlier records a power cut cannot have torn. `offset` keeps a
  // request's own bytes from passing for a header.
  uint64_t offset, synced, version, request_bytes;
  uint32_t request_checksum, blank_sectors;
};
static_assert(sizeof(Header) == 48);

// Counts the sectors whose share of a request at this offset is all zeros. A reader that finds more
// knows that some never reached the disk.
uint32_t count_blank(std::span<const std::byte> request, uint64_t offset) {
  constexpr size_t kSector = 512;
  static constexpr std::byte kZeros[kSector] = {};
  uint32_t count = 0;
  for (size_t at = 0, size; at < request.size(); at += size) {
    size = std::min(kSector - (offset + at) % kSector, request.size() - at);
    count += !memcmp(&request[at], kZeros, size);
  }
  return count;
}

// Returns errno, or 0.
int write_all(int fd, std::span<iovec> parts, uint64_t offset) {
  while (!parts.empty()) {
    ssize_t written = pwritev(fd, parts.data(), std::min<size_t>(parts.size(), UIO_MAXIOV), offset);
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) return written ? errno : EIO;
    offset += written;
    for (; !parts.empty() && size_t(written) >= parts[0].iov_len; parts = parts.subspan(1)) {
      written -= parts[0].iov_len;
    }
    if (parts.empty()) break;
    parts[0] = {static_cast<char*>(parts[0].iov_base) + written, parts[0].iov_len - written};
  }
  return 0;
}

}  // namespace

Log::~Log() {
  if (fd_ >= 0) close(fd_);
}

void Log::open(int fd, bool eager) {
  std::scoped_lock lock(appending_, flushing_);
  // A change of file is in the manifest by now, so it must not need a spare descriptor.
  const int own = fd_ < 0 ? fcntl(fd, F_DUPFD_CLOEXEC, 0) : dup3(fd, fd_, O_CLOEXEC);
  if (own < 0) throw StorageError(count_error("open", errno));
  fd_ = own;
  eager_ = eager;
  size_ = synced_ = lseek(fd_, 0, SEEK_END);
  ragged_ = lost_ = false;
  on_ = true;
}

void Log::append(std::span<Job* const> jobs) {
  constexpr const char* kRefused =
      "; nothing was written. Reads go on, and writes will once the disk has room and works";
  std::lock_guard lock(appending_);
  if (refusal_) throw StorageError(*refusal_ + "; nothing was written");
  if (lost_) throw StorageError(text("the server's disk failed to sync its log", kRefused));
  if (const int error = ragged_ ? cut_back() : 0) {
    throw StorageError(count_error("repair", error) + kRefused);
  }
  std::vector<Header> headers;
  headers.reserve(jobs.size());
  std::vector<iovec> parts;
  uint64_t end = size_;
  for (const Job* job : jobs) {
    Header& header = headers.emplace_back(
        Header{.offset = end,
               .synced = synced_,
               .version = job->version,
               .request_bytes = job->record.size(),
               .request_checksum = job->record_checksum,
               .blank_sectors = count_blank(job->record, end + sizeof(Header))});
    header.checksum =
        crc32c(std::as_bytes(std::span(&header, 1)).subspan(offsetof(Header, offset)));
    parts.push_back({&header, sizeof header});
    parts.push_back({const_cast<std::byte*>(job->record.data()), job->record.size()});
    end += sizeof header + job->record.size();
  }
  int error = write_all(fd_, parts, size_);
  if (!error && eager_) error = flush();
  if (error) {
    const std::string cause = count_error("write", error);
    if (!cut_back()) throw StorageError(cause + kRefused);
    throw OutcomeUnknown(cause +
                         ", nor take the write back; it applies if the server is restarted "
                         "before the disk works again, and otherwise does not");
  }
  if (eager_) synced_ = end;
  const uint64_t before = size_.exchange(end);
  std::lock_guard counting(counting_);
  stats_.bytes += end - before;
  stats_.records += jobs.size();
}

void Log::sync() {
  {
    std::lock_guard lock(appending_);
    if (const int error = ragged_ ? cut_back() : 0)
      throw StorageError(count_error("repair", error));
  }
  if (lost_) throw StorageError("the server's disk failed to sync its log");
  if (synced_ == size_) return;
  if (const int error = flush()) throw StorageError(count_error("sync", error));
}

int Log::flush() {
  std::lock_guard lock(flushing_);
  const uint64_t size = size_;
  const auto began = Clock::now();
  if (fdatasync(fd_)) {
    if (synced_ < size) lost_ = true;
    return errno;
  }
  if (!lost_) synced_ = size;
  std::lock_guard counting(counting_);
  stats_.flush_seconds.observe(std::chrono::duration<double>(Clock::now() - began).count());
  return 0;
}

int Log::cut_back() {
  const int error = ftruncate(fd_, size_) ? errno : flush();
  ragged_ = error;
  return error;
}

void Log::refuse(std::optional<std::string> cause) {
  std::lock_guard lock(appending_);
  refusal_ = std::move(cause);
}

std::string Log::count_error(const char* doing, int error) {
  std::string cause = std::generic_category().message(error);
  cause[0] = std::tolower(cause[0]);
  std::lock_guard lock(counting_);
  ++stats_.errors;
  return text("the server cannot ", doing, " its log: ", cause);
}

LogStats Log::stats() const {
  std::lock_guard lock(counting_);
  return stats_;
}

}  // namespace hotrows
