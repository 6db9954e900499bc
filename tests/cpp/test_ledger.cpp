#include <latch>
#include <memory>
#include <thread>
#include <vector>

#include "check.h"
#include "memory/ledger.h"

using trainer_rank::Ledger;
using trainer_rank::Meter;

TEST(reset_child_keeps_the_global_maximum) {
  Ledger ledger;
  Meter meter(ledger);
  ledger.allocate(1, 100);
  ledger.allocate(2, 900);
  ledger.release(2);
  meter.reset_child();
  CHECK(meter.read().child_peak_bytes == 100);
  ledger.allocate(3, 50);
  CHECK(meter.read().child_peak_bytes == 150);
  CHECK(meter.read().peak_bytes == 1000);
}

TEST(releasing_an_older_block_lowers_the_level_but_not_the_own_peak) {
  Ledger ledger;
  ledger.allocate(1, 500);
  Meter meter(ledger, {}, true);
  ledger.allocate(2, 100);
  ledger.release(1);
  ledger.release(77, 40);
  ledger.allocate(1, 200);
  ledger.release(2);
  CHECK(meter.read().current_bytes == -340);
  CHECK(meter.read().peak_bytes == 100);
  CHECK(meter.read().own_bytes == 200);
  CHECK(meter.read().own_peak_bytes == 300);
  CHECK((meter.events() == std::vector<int64_t>{100, 200, -100}));
}

TEST(a_limit_on_one_thread_neither_counts_nor_refuses_the_others) {
  Ledger ledger;
  Meter meter(ledger, 100, false, true);
  bool allowed = false;
  std::thread([&] { allowed = ledger.allocate(1, 500); }).join();
  CHECK(allowed);
  CHECK(ledger.allocate(2, 100));
  ledger.release(1);
  CHECK(!ledger.allocate(3, 1));
}

TEST(a_workers_blocks_are_the_openers) {
  Ledger ledger;
  Meter meter(ledger, 100, true, true);
  std::thread([&] { ledger.allocate(1, 500, true); }).join();
  CHECK(meter.read().other_threads_child_peak_bytes == 0);
  CHECK(meter.unrelated_events().empty());
  CHECK(!ledger.allocate(2, 1));
}

TEST(a_thread_is_unrelated_until_a_recorded_block_passes_between_it_and_the_opener) {
  Ledger ledger;
  std::latch older_made(1), opened(1);
  std::thread other([&] {
    ledger.allocate(1, 7);
    older_made.count_down();
    opened.wait();
    ledger.allocate(3, 30);
    ledger.release(3);
    ledger.allocate(4, 40);
  });
  older_made.wait();
  Meter meter(ledger, {}, true);
  ledger.allocate(2, 20);
  opened.count_down();
  other.join();
  ledger.release(1);
  CHECK((meter.unrelated_events() == std::vector<int64_t>{1, 2, 3}));
  ledger.release(4);
  CHECK(meter.unrelated_events().empty());
}

TEST(other_threads_blocks_are_counted_apart_whoever_frees_them) {
  Ledger ledger;
  Meter meter(ledger);
  ledger.allocate(1, 10);
  std::thread([&] { ledger.allocate(2, 500); }).join();
  CHECK(meter.read().other_threads_bytes == 500);
  ledger.release(2);
  CHECK(meter.read().other_threads_bytes == 0);
  CHECK(meter.read().other_threads_child_peak_bytes == 500);
  meter.reset_child();
  CHECK(meter.read().other_threads_child_peak_bytes == 0);
}

TEST(a_failure_shows_the_level_that_was_wanted) {
  Ledger ledger;
  Meter meter(ledger, 100);
  ledger.allocate(1, 60);
  CHECK(meter.read().failed_peak_bytes == 0);
  CHECK(!ledger.allocate(2, 70));
  CHECK(meter.read().failed_peak_bytes == 130);
  ledger.fail(1000);
  CHECK(meter.read().failed_peak_bytes == 1060);
  CHECK(meter.read().peak_bytes == 60);
}

TEST(a_meter_sees_the_failures_of_its_opener_and_of_workers_only) {
  Ledger ledger;
  Meter meter(ledger, 100);
  std::thread([&] {
    ledger.fail(1000);
    ledger.allocate(1, 200);
  }).join();
  CHECK(meter.read().failures == 0);
  CHECK(meter.read().failed_peak_bytes == 0);
  std::thread([&] { ledger.fail(70, true); }).join();
  ledger.fail(30);
  CHECK(meter.read().failures == 2);
  CHECK(meter.read().failed_peak_bytes == 30);
}

TEST(the_level_needs_no_meter) {
  Ledger ledger;
  ledger.allocate(1, 100);
  ledger.allocate(2, 20);
  ledger.release(1);
  CHECK(ledger.level_bytes() == 20);
}

TEST(meters_close_in_any_order_and_stay_readable) {
  Ledger ledger;
  Meter first(ledger);
  ledger.allocate(1, 10);
  Meter second(ledger);
  auto third = std::make_unique<Meter>(ledger);
  ledger.allocate(2, 20);
  first.close();
  first.close();
  third.reset();
  ledger.allocate(3, 40);
  CHECK(first.read().peak_bytes == 30);
  CHECK(second.read().peak_bytes == 60);
}

TEST(the_tightest_limit_refuses_and_counts_nothing) {
  Ledger ledger;
  CHECK(!ledger.headroom_bytes());
  Meter loose(ledger, 1000);
  Meter tight(ledger, 100);
  CHECK(ledger.allocate(1, 100));
  CHECK(!ledger.allocate(2, 1));
  CHECK(loose.read().peak_bytes == 100);
  tight.close();
  CHECK(ledger.headroom_bytes() == 900);
}

TEST(counters_are_64_bit) {
  Ledger ledger;
  Meter meter(ledger);
  ledger.allocate(1, int64_t{5} << 32);
  ledger.shift(int64_t{1} << 33);
  CHECK(meter.read().peak_bytes == int64_t{7} << 32);
}

TEST(threads_lose_no_bytes_while_meters_come_and_go) {
  Ledger ledger;
  Meter meter(ledger);
  std::vector<std::thread> threads;
  for (uintptr_t thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&ledger, thread] {
      for (uintptr_t i = 0; i < 20000; ++i) {
        ledger.allocate(4 * i + thread, 8);
        if (i % 2) ledger.release(4 * i + thread);
      }
    });
  }
  for (int i = 0; i < 20000; ++i) Meter(ledger).reset_child();
  for (auto& thread : threads) thread.join();
  CHECK(meter.read().current_bytes == 4 * 10000 * 8);
}
