// An ordered map over items of a given cost: maps SUBJECT WORKERS IN_FLIGHT NANOSECONDS ITEMS.
#include <algorithm>
#include <optional>

#include <tbb/global_control.h>
#include <tbb/parallel_pipeline.h>
#include <tbb/task_arena.h>
#include <unhang.hpp>

#include "measure.hpp"

namespace {

/// Takes the same CPU time however it is scheduled, which a loop on the clock would not.
[[gnu::noinline]] Count compute(Count item, Count rounds) {
  Count state = item;
  for (Count round = 0; round < rounds; ++round) {
    state *= 6364136223846793005u;
    asm volatile("" : "+r"(state));
  }
  return 3 * item;
}

Count rounds_for(Count nanoseconds) {
  constexpr Count trial = 500'000;
  double fastest = 1e18;
  for (int repeat = 0; repeat < 10; ++repeat) {
    fastest = std::min(fastest, timed([] { compute(1, trial); }).wall);
  }
  return static_cast<Count>(static_cast<double>(nanoseconds * trial) / fastest);
}

struct Work {
  Count workers, in_flight, rounds, items;
};

template <class Consume>
void with_unhang(const Work& work, Consume consume) {
  unhang::Pool pool(work.workers);
  auto source = [next = Count{0}, end = work.items]() mutable {
    return next < end ? std::optional(next++) : std::nullopt;
  };
  const auto apply = [&](Count item) { return compute(item, work.rounds); };
  for (Count result : pool.map(apply, source, {work.in_flight})) consume(result);
}

template <class Consume>
void with_tbb(const Work& work, Consume consume) {
  const tbb::global_control threads(tbb::global_control::max_allowed_parallelism, work.workers);
  Count next = 0;
  const auto source = [&](tbb::flow_control& flow) {
    if (next == work.items) flow.stop();
    return next++;
  };
  const auto apply = [&](Count item) { return compute(item, work.rounds); };
  const auto in_order = tbb::filter_mode::serial_in_order;
  const auto stages = tbb::make_filter<void, Count>(in_order, source) &
                      tbb::make_filter<Count, Count>(tbb::filter_mode::parallel, apply) &
                      tbb::make_filter<Count, void>(in_order, consume);
  tbb::task_arena arena(static_cast<int>(work.workers));
  arena.execute([&] { tbb::parallel_pipeline(work.in_flight, stages); });
}

}  // namespace

int main(int argc, char** argv) {
  require(argc == 6, "usage: maps SUBJECT WORKERS IN_FLIGHT NANOSECONDS ITEMS");
  const Work work{std::stoull(argv[2]), std::stoull(argv[3]), rounds_for(std::stoull(argv[4])),
                  std::stoull(argv[5])};
  Count in_place = 0;
  const auto consume = [&](Count result) { in_place += result == 3 * in_place; };
  const bool is_ours = std::string(argv[1]) == "unhang";
  const Times times =
      timed([&] { is_ours ? with_unhang(work, consume) : with_tbb(work, consume); });
  require(in_place == work.items, "a result is missing or out of order");
  report(times, work.items);
}
