// Byte accounting for one pool of memory, and meters that measure it. No torch in here.
#pragma once

#include <cstdint>
#include <memory_resource>
#include <optional>
#include <thread>
#include <unordered_map>
#include <vector>

namespace trainer_rank {

class Meter;

// What a meter has seen. Every figure is relative to the level at which it opened.
struct Reading {
  int64_t current_bytes = 0;
  int64_t peak_bytes = 0;
  // The highest `current_bytes` since the last `reset_child`.
  int64_t child_peak_bytes = 0;
  // Only blocks allocated inside the meter: releasing an older block does not lower these.
  int64_t own_bytes = 0;
  int64_t own_peak_bytes = 0;
  // The part of `own_bytes` that neither the meter's opener nor a worker allocated, and its highest
  // value since the last `reset_child`.
  int64_t other_threads_bytes = 0;
  int64_t other_threads_child_peak_bytes = 0;
  // How many allocations of the opener or a worker have failed, and what `own_bytes` would have
  // been if the latest had succeeded. Other threads' failures are in neither.
  int64_t failures = 0;
  int64_t failed_peak_bytes = 0;
};

// Every method of Ledger and Meter may be called from any thread, and in a forked child. They
// take one lock and call nothing but malloc under it, so an allocator may call them under its own.
class Ledger {
 public:
  Ledger() = default;
  Ledger(const Ledger&) = delete;
  Ledger& operator=(const Ledger&) = delete;

  // Returns false, and records only a failure, if the block would take a meter past its limit.
  // A worker is a thread that computes on behalf of others, as OpenMP's and autograd's do. Every
  // meter takes a worker's blocks for its opener's.
  bool allocate(uintptr_t address, int64_t bytes, bool by_worker = false);

  // Records that the device could not give a block of this size.
  void fail(int64_t bytes, bool by_worker = false);

  // `bytes_if_unknown` is the size to use for a block that predates the ledger.
  void release(uintptr_t address, int64_t bytes_if_unknown = 0);

  // Moves the level of a pool whose blocks have no identity.
  void shift(int64_t bytes);

  // The bytes of all live blocks, less those of released blocks that predate the ledger.
  int64_t level_bytes() const;

  // What the calling thread can still allocate under the tightest open limit, if there is one.
  std::optional<int64_t> headroom_bytes() const;

 private:
  friend class Meter;

  struct Block {
    int64_t bytes;
    uint64_t serial;
    std::thread::id thread;  // that allocated it, or none for a worker
  };

  std::optional<int64_t> headroom_while_locked() const;
  void fail_while_locked(int64_t bytes, bool by_worker);
  void publish(const Block& change);

  // Pooled, so that small nodes do not break up the heap that CPU tensors come from.
  std::pmr::unsynchronized_pool_resource nodes_;
  std::pmr::unordered_map<uintptr_t, Block> blocks_{&nodes_};
  std::vector<Meter*> meters_;
  int64_t level_bytes_ = 0;
  uint64_t next_serial_ = 1;  // 0 marks a block older than every meter
};

// Measures a ledger from construction until `close` or destruction, and stays readable afterwards.
// Meters are independent: they nest, overlap and close in any order. The ledger must outlive them.
class Meter {
 public:
  // With `record`, the meter also keeps the sequence of its own allocations and releases. With
  // `limit_this_thread`, only the opener is ever refused, and other threads' blocks do not count.
  explicit Meter(Ledger& ledger, std::optional<int64_t> limit_bytes = {}, bool record = false,
                 bool limit_this_thread = false);
  ~Meter();
  Meter(const Meter&) = delete;
  Meter& operator=(const Meter&) = delete;

  Reading read() const;
  void reset_child();
  void close();

  // Recorded sizes in order: positive for an allocation, negative for its release.
  std::vector<int64_t> events() const;
  int64_t event_count() const;

  // The indices of the events whose blocks come from a thread that took no part in the opener's
  // work, such as a data loader's. A thread takes part if a recorded block passes between it and
  // the opener, or another that takes part: one of them allocates it, and the other releases it.
  std::vector<int64_t> unrelated_events() const;

 private:
  friend class Ledger;

  void record(const Ledger::Block& change);
  bool takes_part(std::thread::id thread) const;

  Ledger& ledger_;
  const std::optional<int64_t> limit_bytes_;
  const bool record_;
  const bool limit_this_thread_;
  const std::thread::id thread_ = std::this_thread::get_id();
  uint64_t first_serial_ = 0;
  bool open_ = true;
  Reading reading_;
  std::vector<Ledger::Block> events_;
  std::vector<std::thread::id> partners_{thread_};  // the threads that take part
};

}  // namespace trainer_rank
