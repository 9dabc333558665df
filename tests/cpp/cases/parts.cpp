// Once, rank and progress.
#include <cstdlib>

#include "checks.hpp"

TEST(racing_threads_build_nested_singletons_once) {
  Counter arrived{}, built{};
  std::vector<std::thread> threads;
  for (int i = 0; i < 16; ++i) {
    threads.emplace_back([&] {
      count(&arrived);
      unhang::once("context", [&] {
        await_count(&arrived, 16);
        unhang::once("logger", [&] { count(&built); });
        count(&built);
      });
      CHECK(counted(&built) == 2);
    });
  }
  for (auto& thread : threads) thread.join();
}

TEST(a_failed_initialiser_throws_and_lets_the_next_caller_try) {
  CHECK(THROWN(ShardError, unhang::once("index", [] { throw ShardError(2); })).shard == 2);
  int runs = 0;
  for (int i = 0; i < 2; ++i) unhang::once("index", [&] { ++runs; });
  CHECK(runs == 1);
}

TEST(a_cycle_across_threads_names_its_keys) {
  Counter inside{}, cycles{};
  const auto nest = [&](const char* outer, const char* inner) {
    try {
      unhang::once(outer, [&] {
        count(&inside);
        await_count(&inside, 2);
        unhang::once(inner, [] {});
      });
    } catch (const unhang::Error& error) {
      CHECK(error.status() == UNHANG_CYCLE);
      CHECK_CONTAINS(error.what(), "hen");
      CHECK_CONTAINS(error.what(), "egg");
      count(&cycles);
    }
  };
  std::thread thread(nest, "hen", "egg");
  nest("egg", "hen");
  thread.join();
  CHECK(counted(&cycles) >= 1);
}

TEST(the_rank_comes_from_the_launcher) {
  CHECK(unhang::rank().rank == 0 && unhang::rank().world_size == 1);
  setenv("RANK", " 3 ", 1);
  CHECK(unhang::rank().rank == 3 && !unhang::rank().world_size);
  setenv("WORLD_SIZE", "eight", 1);
  CHECK_CONTAINS(THROWN(unhang::Error, unhang::rank()).what(), "WORLD_SIZE");
}

TEST(a_bar_counts_on_ranks_that_do_not_draw) {
  unhang::ProgressOptions options{"epoch", 10, 4};
  options.rank = unhang::Rank{1, 2};
  unhang::Progress bar(options);
  bar.add();
  bar.add(2);
  CHECK(!bar.is_shown() && bar.count() == 7);
  CHECK(unhang::Progress("epoch").is_shown());
}
