#include "executor/write_log.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <system_error>

#include "base/crc32c.h"
#include "base/errors.h"
#include "base/format.h"

namespace hotrows {
namespace {

// A `SyncedLength` records, with a checksum, how many bytes of the log are known to be on disk.
struct SyncedLength {
  uint64_t bytes;
  uint32_t checksum, zeros;
};

SyncedLength checksummed(uint64_t bytes) {
  return {bytes, crc32c(std::as_bytes(std::span(&bytes, 1))), 0};
}

// A `FileHeader` is the start of a log file.
struct FileHeader {
  char identity[16];
  // The two copies are rewritten alternately, so one is always intact after a crash or in a
  // concurrent copy of the file.
  SyncedLength synced[2];
};
static_assert(sizeof(FileHeader) == 48);

// A `RecordHeader` precedes each serialised WriteRequest in the log.
struct RecordHeader {
  char magic[4] = {'H', 'R', 'W', '1'};
  uint32_t checksum = 0;  // This covers the rest of the header.
  // `synced` tells a reader which earlier records were already on disk, and so cannot have been
  // torn by a power cut. `offset` prevents bytes inside a request from being mistaken for a header.
  uint64_t offset, synced, version, request_bytes;
  uint32_t request_checksum, blank_sectors;
};
static_assert(sizeof(RecordHeader) == 48);

// Counts the disk sectors in which a request written at `offset` has only zeros. A reader that
// finds more such sectors knows that some never reached the disk.
uint32_t count_blank_sectors(std::span<const std::byte> request, uint64_t offset) {
  constexpr size_t kSector = 512;
  static constexpr std::byte kZeros[kSector] = {};
  uint32_t count = 0;
  for (size_t at = 0, size; at < request.size(); at += size) {
    size = std::min(kSector - (offset + at) % kSector, request.size() - at);
    count += !memcmp(&request[at], kZeros, size);
  }
  return count;
}

// Writes all the parts at `offset`. Returns errno, or 0 on success.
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

// Reads up to `size` bytes. The result is shorter if the file ends first or cannot be read.
std::string read_at(int fd, uint64_t offset, size_t size) {
  std::string bytes(size, '\0');
  ssize_t count;
  do count = pread(fd, bytes.data(), size, offset);
  while (count < 0 && errno == EINTR);
  bytes.resize(std::max<ssize_t>(count, 0));
  return bytes;
}

// Returns a file's inode, link count and size. Unlike stat, it does not ask for timestamps, which
// would make NFS flush the file first.
std::optional<struct statx> stat_file(int directory, const std::string& name) {
  struct statx found;
  if (statx(directory, name.c_str(), 0, STATX_INO | STATX_NLINK | STATX_SIZE, &found))
    return std::nullopt;
  return found;
}

}  // namespace

WriteLog::~WriteLog() {
  if (directory_ >= 0) close(directory_);
  if (fd_ >= 0) close(fd_);
}

void WriteLog::open(int directory, std::string name, int fd, bool sync_each_append) {
  std::scoped_lock lock(append_mutex_, flush_mutex_);
  // The directory is reopened because a duplicated descriptor would share the caller's lock on it,
  // and would keep that lock in a forked child.
  if (directory_ < 0) directory_ = openat(directory, ".", O_PATH | O_CLOEXEC);
  if (directory_ < 0) throw StorageError(count_error("open", errno));
  // When the log changes file, the manifest already names the new file, so the change must not fail
  // for lack of a free descriptor. dup3 reuses the old one.
  const int own = fd_ < 0 ? fcntl(fd, F_DUPFD_CLOEXEC, 0) : dup3(fd, fd_, O_CLOEXEC);
  if (own < 0) throw StorageError(count_error("open", errno));
  fd_ = own;
  sync_each_append_ = sync_each_append;
  size_ = synced_ = lseek(fd_, 0, SEEK_END);
  has_partial_append_ = sync_failed_ = false;
  // Each append also reads the file, and O_NOATIME avoids an inode update for that. Failure is
  // harmless.
  fcntl(fd_, F_SETFL, O_NOATIME);
  name_ = std::move(name);
  const auto found = stat_file(directory_, name_);
  inode_ = found ? found->stx_ino : 0;
  FileHeader header{};
  damaged_ = pread(fd_, &header, sizeof header, 0) != ssize_t{sizeof header};
  identity_ = {0, std::string(header.identity, sizeof header.identity)};
  tail_ = {};
  for (uint64_t end = size_, start; end > sizeof header; end = start) {
    start = end - std::min<uint64_t>(end - sizeof header, 1 << 16);
    const std::string bytes = read_at(fd_, start, end - start);
    if (sample_tail(std::as_bytes(std::span(bytes)), start)) break;
  }
  for (size_t i = 0; i < recorded_.size(); ++i) {
    const SyncedLength& length = header.synced[i];
    recorded_[i] = length.checksum == checksummed(length.bytes).checksum ? length.bytes : 0;
  }
  recorded_at_ = {};
  enabled_ = true;
}

// Saves a copy of the last block of `bytes` that is not all zeros, and returns whether there is
// one. The copy detects a file that was truncated and then extended again, as our own next append
// would do, because the block then reads as zeros.
bool WriteLog::sample_tail(std::span<const std::byte> bytes, uint64_t offset) {
  constexpr size_t kBlock = 256;
  static constexpr std::byte kZeros[kBlock] = {};
  for (size_t end = bytes.size(), size; end > 0; end -= size) {
    size = std::min(kBlock, end);
    const std::byte* block = &bytes[end - size];
    if (!memcmp(block, kZeros, size)) continue;
    tail_.offset = offset + end - size;
    tail_.bytes.assign(reinterpret_cast<const char*>(block), size);
    return true;
  }
  return false;
}

// Returns whether the log's name still refers to our file, with the expected size and sampled
// bytes.
bool WriteLog::is_intact(uint64_t size) const {
  const auto matches = [&](const Sample& sample) {
    return read_at(fd_, sample.offset, sample.bytes.size()) == sample.bytes;
  };
  const auto found = stat_file(directory_, name_);
  if (!found || found->stx_ino != inode_) return false;
  if (has_partial_append_ ? found->stx_size < size : found->stx_size != size) return false;
  return matches(identity_) && matches(tail_);
}

std::optional<std::string> WriteLog::find_damage() {
  std::lock_guard lock(append_mutex_);
  if (enabled_ && (damaged_ || !is_intact(size_))) mark_damaged();
  return damaged_ ? std::optional(name_) : std::nullopt;
}

// Stops appends to a log that something else has changed. If the file was replaced by an older
// copy, that copy is valid in itself and a restart would accept it as complete. So this writes the
// true length into whichever file has the log's name, as a safeguard until the manifest records the
// length. The attempt may fail, for example if the file is gone. The next snapshot repairs the
// damage in either case.
void WriteLog::mark_damaged() {
  damaged_ = true;
  const auto found = stat_file(directory_, name_);
  if (!found) return;
  const bool hard_link = found->stx_ino != inode_ && found->stx_nlink > 1;
  constexpr int kFlags = O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;
  const int fd = hard_link ? -1 : openat(directory_, name_.c_str(), kFlags);
  if (fd < 0) {
    // A link may point to a backup, which must not be modified. A link to a file that is too short
    // is removed instead, because a restart also rejects a missing log.
    const bool is_link = hard_link || errno == ELOOP;
    if (is_link && found->stx_size < size_) unlinkat(directory_, name_.c_str(), 0);
    return;
  }
  SyncedLength lengths[] = {checksummed(size_), checksummed(size_)};
  iovec part{lengths, sizeof lengths};
  if (!write_all(fd, {&part, 1}, offsetof(FileHeader, synced))) fdatasync(fd);
  close(fd);
}

void WriteLog::record_synced_length() {
  std::lock_guard lock(append_mutex_);
  if (const int error = write_synced_length()) {
    throw StorageError(count_error("write the header of", error));
  }
}

int WriteLog::write_synced_length() {
  const size_t older = recorded_[1] < recorded_[0];
  SyncedLength length = checksummed(synced_);
  if (!enabled_ || damaged_ || length.bytes <= recorded_[older]) return 0;
  iovec part{&length, sizeof length};
  const uint64_t offset = offsetof(FileHeader, synced) + older * sizeof length;
  const int error = write_all(fd_, {&part, 1}, offset);
  recorded_[older] = error ? 0 : length.bytes;
  recorded_at_ = Clock::now();
  return error;
}

void WriteLog::append(std::span<Job* const> jobs) {
  constexpr const char* kRejected =
      "; nothing was written. Reads go on, and writes will once the disk has room and works";
  constexpr const char* kOutcomeUnknown =
      "; it applies if the server is restarted before the disk works again, and otherwise does not";
  const auto damage = [&] {
    return concat("the server has lost its file ", name_,
                  ", and takes no writes until a snapshot ends");
  };
  std::lock_guard lock(append_mutex_);
  if (rejection_cause_) throw StorageError(*rejection_cause_ + "; nothing was written");
  if (damaged_) throw StorageError(damage() + "; nothing was written");
  if (sync_failed_)
    throw StorageError(concat("the server's disk failed to sync its log", kRejected));
  if (const int error = has_partial_append_ ? truncate_to_size() : 0) {
    throw StorageError(count_error("repair", error) + kRejected);
  }
  std::vector<RecordHeader> headers;
  headers.reserve(jobs.size());
  std::vector<iovec> parts;
  uint64_t end = size_;
  for (const Job* job : jobs) {
    RecordHeader& header = headers.emplace_back(RecordHeader{
        .offset = end,
        .synced = synced_,
        .version = job->version,
        .request_bytes = job->record.size(),
        .request_checksum = job->record_checksum,
        .blank_sectors = count_blank_sectors(job->record, end + sizeof(RecordHeader))});
    header.checksum =
        crc32c(std::as_bytes(std::span(&header, 1)).subspan(offsetof(RecordHeader, offset)));
    parts.push_back({&header, sizeof header});
    parts.push_back({const_cast<std::byte*>(job->record.data()), job->record.size()});
    end += sizeof header + job->record.size();
  }
  int error = write_all(fd_, parts, size_);
  if (!error && sync_each_append_) error = flush();
  if (error) {
    const std::string cause = count_error("write", error);
    if (!truncate_to_size()) throw StorageError(cause + kRejected);
    throw OutcomeUnknown(cause + ", nor take the write back" + kOutcomeUnknown);
  }
  // This check comes last, so that it detects damage done at any time before the writes are
  // acknowledged.
  if (!is_intact(end)) {
    mark_damaged();
    if (!truncate_to_size()) throw StorageError(damage() + "; nothing was written");
    throw OutcomeUnknown(damage() + ", and it cannot take the write back" + kOutcomeUnknown);
  }
  sample_tail(jobs.back()->record, end - jobs.back()->record.size());
  if (sync_each_append_) synced_ = end;
  // The header is updated only at intervals, because it gives the next sync a second page to write.
  // If the update fails, the writes are still safe, and the next `record_synced_length` reports the
  // error.
  constexpr std::chrono::milliseconds kHeaderUpdateInterval(20);
  if (sync_each_append_ && Clock::now() - recorded_at_ > kHeaderUpdateInterval)
    write_synced_length();
  const uint64_t before = size_.exchange(end);
  std::lock_guard stats_lock(stats_mutex_);
  stats_.bytes += end - before;
  stats_.records += jobs.size();
}

void WriteLog::sync() {
  {
    std::lock_guard lock(append_mutex_);
    if (const int error = has_partial_append_ ? truncate_to_size() : 0)
      throw StorageError(count_error("repair", error));
  }
  if (sync_failed_) throw StorageError("the server's disk failed to sync its log");
  if (synced_ == size_) return;
  if (const int error = flush()) throw StorageError(count_error("sync", error));
}

int WriteLog::flush() {
  std::lock_guard lock(flush_mutex_);
  const uint64_t size = size_;
  const auto began = Clock::now();
  if (fdatasync(fd_)) {
    if (synced_ < size) sync_failed_ = true;
    return errno;
  }
  if (!sync_failed_) synced_ = size;
  std::lock_guard stats_lock(stats_mutex_);
  stats_.flush_seconds.observe(to_seconds(Clock::now() - began));
  return 0;
}

int WriteLog::truncate_to_size() {
  const int error = ftruncate(fd_, size_) ? errno : flush();
  has_partial_append_ = error;
  return error;
}

void WriteLog::reject(std::optional<std::string> cause) {
  std::lock_guard lock(append_mutex_);
  rejection_cause_ = std::move(cause);
}

std::string WriteLog::count_error(const char* doing, int error) {
  std::string cause = std::generic_category().message(error);
  cause[0] = std::tolower(cause[0]);
  std::lock_guard lock(stats_mutex_);
  ++stats_.errors;
  return concat("the server cannot ", doing, " its log: ", cause);
}

WriteLogStats WriteLog::stats() const {
  std::lock_guard lock(stats_mutex_);
  return stats_;
}

}  // namespace hotrows
