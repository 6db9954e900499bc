#include "memory/ledger.h"

#include <pthread.h>

#include <algorithm>
#include <mutex>

namespace trainer_rank {
namespace {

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

bool Ledger::allocate(uintptr_t address, int64_t bytes) {
  const std::lock_guard lock(ledger_mutex());
  if (bytes > headroom_while_locked().value_or(bytes)) {
    fail_while_locked(bytes);
    return false;
  }
  publish(blocks_[address] = {bytes, next_serial_++, std::this_thread::get_id()});
  return true;
}

void Ledger::fail(int64_t bytes) {
  const std::lock_guard lock(ledger_mutex());
  fail_while_locked(bytes);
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

std::optional<int64_t> Ledger::headroom_bytes() const {
  const std::lock_guard lock(ledger_mutex());
  return headroom_while_locked();
}

std::optional<int64_t> Ledger::headroom_while_locked() const {
  std::optional<int64_t> tightest;
  for (const Meter* meter : meters_) {
    if (!meter->limit_bytes_) continue;
    if (meter->limit_this_thread_ && meter->thread_ != std::this_thread::get_id()) continue;
    const int64_t room = *meter->limit_bytes_ - meter->reading_.current_bytes;
    tightest = std::min(room, tightest.value_or(room));
  }
  return tightest;
}

void Ledger::fail_while_locked(int64_t bytes) {
  constexpr int64_t beyond_any_device = int64_t{1} << 56;  // so that the sum cannot overflow
  for (Meter* meter : meters_) {
    meter->reading_.failed_peak_bytes =
        meter->reading_.own_bytes + std::min(bytes, beyond_any_device);
  }
}

void Ledger::publish(const Block& change) {
  const auto [bytes, serial, thread] = change;
  for (Meter* meter : meters_) {
    Reading& reading = meter->reading_;
    reading.current_bytes += bytes;
    reading.peak_bytes = std::max(reading.peak_bytes, reading.current_bytes);
    reading.child_peak_bytes = std::max(reading.child_peak_bytes, reading.current_bytes);
    if (serial < meter->first_serial_) continue;
    reading.own_bytes += bytes;
    reading.own_peak_bytes = std::max(reading.own_peak_bytes, reading.own_bytes);
    if (thread != meter->thread_) {
      reading.other_threads_bytes += bytes;
      reading.other_threads_child_peak_bytes =
          std::max(reading.other_threads_child_peak_bytes, reading.other_threads_bytes);
    }
    if (meter->record_) meter->events_.push_back(bytes);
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
  return events_;
}

int64_t Meter::event_count() const {
  const std::lock_guard lock(ledger_mutex());
  return static_cast<int64_t>(events_.size());
}

}  // namespace trainer_rank
