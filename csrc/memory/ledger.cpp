#include "memory/ledger.h"

#include <pthread.h>

#include <algorithm>
#include <mutex>

namespace trainer_rank {
namespace {

const std::thread::id worker{};

// Leaked, because tensors are still freed after static destructors have run. Held across fork(),
// so that a child never inherits it locked by a thread that the child does not have.
std::mutex& ledger_mutex() {
  static std::mutex* const mutex = [] {
    const auto unlock = [] { ledger_mutex().unlock(); };
    pthread_atfork([] { ledger_mutex().lock(); }, unlock, unlock);
    return new std::mutex;
  }();
  return *mutex;
}

}  // namespace

bool Ledger::allocate(uintptr_t address, int64_t bytes, bool by_worker) {
  const std::lock_guard lock(ledger_mutex());
  if (bytes > headroom_while_locked().value_or(bytes)) {
    fail_while_locked(bytes, by_worker);
    return false;
  }
  const std::thread::id thread = by_worker ? worker : std::this_thread::get_id();
  publish(blocks_[address] = {bytes, next_serial_++, thread});
  return true;
}

void Ledger::fail(int64_t bytes, bool by_worker) {
  const std::lock_guard lock(ledger_mutex());
  fail_while_locked(bytes, by_worker);
}

void Ledger::release(uintptr_t address, int64_t bytes_if_unknown) {
  const std::lock_guard lock(ledger_mutex());
  const auto node = blocks_.extract(address);
  const Block block = node ? node.mapped() : Block{bytes_if_unknown, 0, {}};
  publish({-block.bytes, block.serial, block.thread});
}

void Ledger::shift(int64_t bytes) {
  const std::lock_guard lock(ledger_mutex());
  publish({bytes, 0, {}});
}

int64_t Ledger::level_bytes() const {
  const std::lock_guard lock(ledger_mutex());
  return level_bytes_;
}

std::optional<int64_t> Ledger::headroom_bytes() const {
  const std::lock_guard lock(ledger_mutex());
  return headroom_while_locked();
}

std::optional<int64_t> Ledger::headroom_while_locked() const {
  std::optional<int64_t> tightest;
  for (const Meter* meter : meters_) {
    if (!meter->limit_bytes_) continue;
    int64_t left = *meter->limit_bytes_ - meter->reading_.current_bytes;
    if (meter->limit_this_thread_) {
      if (meter->thread_ != std::this_thread::get_id()) continue;
      left += meter->reading_.other_threads_bytes;
    }
    tightest = std::min(left, tightest.value_or(left));
  }
  return tightest;
}

void Ledger::fail_while_locked(int64_t bytes, bool by_worker) {
  constexpr int64_t beyond_any_device = int64_t{1} << 56;  // so that the sum cannot overflow
  for (Meter* meter : meters_) {
    if (!by_worker && meter->thread_ != std::this_thread::get_id()) continue;
    ++meter->reading_.failures;
    meter->reading_.failed_peak_bytes =
        meter->reading_.own_bytes + std::min(bytes, beyond_any_device);
  }
}

void Ledger::publish(const Block& change) {
  const auto [bytes, serial, thread] = change;
  level_bytes_ += bytes;
  for (Meter* meter : meters_) {
    Reading& reading = meter->reading_;
    reading.current_bytes += bytes;
    reading.peak_bytes = std::max(reading.peak_bytes, reading.current_bytes);
    reading.child_peak_bytes = std::max(reading.child_peak_bytes, reading.current_bytes);
    if (serial < meter->first_serial_) continue;
    reading.own_bytes += bytes;
    reading.own_peak_bytes = std::max(reading.own_peak_bytes, reading.own_bytes);
    if (thread != meter->thread_ && thread != worker) {
      reading.other_threads_bytes += bytes;
      reading.other_threads_child_peak_bytes =
          std::max(reading.other_threads_child_peak_bytes, reading.other_threads_bytes);
    }
    if (meter->record_) meter->record(change);
  }
}

Meter::Meter(Ledger& ledger, std::optional<int64_t> limit_bytes, bool record,
             bool limit_this_thread)
    : ledger_(ledger),
      limit_bytes_(limit_bytes),
      record_(record),
      limit_this_thread_(limit_this_thread) {
  const std::lock_guard lock(ledger_mutex());
  first_serial_ = ledger_.next_serial_;
  ledger_.meters_.push_back(this);
}

Meter::~Meter() { close(); }

Reading Meter::read() const {
  const std::lock_guard lock(ledger_mutex());
  return reading_;
}

void Meter::reset_child() {
  const std::lock_guard lock(ledger_mutex());
  if (!open_) return;
  reading_.child_peak_bytes = reading_.current_bytes;
  reading_.other_threads_child_peak_bytes = reading_.other_threads_bytes;
}

void Meter::close() {
  const std::lock_guard lock(ledger_mutex());
  if (!open_) return;
  open_ = false;
  auto& meters = ledger_.meters_;
  meters.erase(std::find(meters.begin(), meters.end(), this));
}

std::vector<int64_t> Meter::events() const {
  const std::lock_guard lock(ledger_mutex());
  std::vector<int64_t> sizes;
  for (const Ledger::Block& event : events_) sizes.push_back(event.bytes);
  return sizes;
}

int64_t Meter::event_count() const {
  const std::lock_guard lock(ledger_mutex());
  return static_cast<int64_t>(events_.size());
}

std::vector<int64_t> Meter::unrelated_events() const {
  const std::lock_guard lock(ledger_mutex());
  std::vector<int64_t> indices;
  for (size_t index = 0; index < events_.size(); ++index) {
    const std::thread::id thread = events_[index].thread;
    if (thread != worker && !takes_part(thread)) indices.push_back(static_cast<int64_t>(index));
  }
  return indices;
}

void Meter::record(const Ledger::Block& change) {
  events_.push_back(change);
  const std::thread::id owner = change.thread, caller = std::this_thread::get_id();
  if (owner != worker && takes_part(owner) != takes_part(caller)) {
    partners_.push_back(takes_part(owner) ? caller : owner);
  }
}

bool Meter::takes_part(std::thread::id thread) const {
  return std::find(partners_.begin(), partners_.end(), thread) != partners_.end();
}

}  // namespace trainer_rank
