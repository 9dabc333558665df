// The C++ guard: every way of leaving it. test_cpp_guard.py judges these scenarios.
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <fstream>

#include "checks.hpp"

namespace {

void say(const char* word) {
  std::puts(word);
  std::fflush(stdout);
}

unhang::GuardOptions telling_hooks() {
  unhang::GuardOptions options;
  options.clean = [] { say("clean"); };
  options.abort = [] { say("abort"); };
  options.on_failure = [] { say("on_failure"); };
  return options;
}

struct Hanger {
  ~Hanger() { say("hanging"), block_for_ever(); }
};

// Two ranks that meet in files, through the callbacks. Rank 1 fails once rank 0 is ready.
template <class Body>
int beside_a_failing_rank(Body body, unhang::GuardOptions options = {}) {
  const std::string folder = std::getenv("CARDS");
  const bool is_child = fork() == 0;
  options.rank = unhang::Rank{is_child ? 1 : 0, 2};
  if (is_child || !options.grace) options.grace = 20s;
  options.rendezvous = {[=](const std::string& card) {
                          std::ofstream(folder + (is_child ? "/1" : "/0")) << card << '\n';
                        },
                        [=](int rank) -> std::optional<std::string> {
                          std::ifstream file(folder + "/" + std::to_string(rank));
                          std::string card;
                          if (!std::getline(file, card) || file.eof()) return std::nullopt;
                          return card;
                        }};
  const int status = unhang::run(options, [&](unhang::Guard& guard) {
    CHECK(guard.wait_for_lifeline(20s));
    if (!is_child) return body(guard, [&] { std::ofstream(folder + "/ready"); });
    while (access((folder + "/ready").c_str(), F_OK) != 0) usleep(1000);
    for (int step = 0; step < 3; ++step) guard.step();
    throw ShardError(1);
  });
  if (is_child) _exit(status);
  return status;
}

template <class Wait>
void expect_peer_failed(Wait wait) {
  const auto error = thrown_by<unhang::PeerFailed>(wait);
  const unhang::Cause& cause = error.cause();
  CHECK(cause.rank == 1 && cause.step == 3 && !cause.is_local && !cause.host.empty());
  CHECK_CONTAINS(cause.message.c_str(), "corrupt shard");
  CHECK_CONTAINS(error.what(), "rank 1");
  throw error;
}

}  // namespace

SCENARIO(run_to_the_end) {
  CHECK(unhang::step());
  const auto outside = unhang::protect();
  return unhang::run(telling_hooks(), [](unhang::Guard& guard) {
    guard.label("eval");
    const auto section = guard.protect({1h});
    THROWN(ShardError, throw ShardError(0));
    CHECK(guard.step() && unhang::step() && !guard.cause());
  });
}

SCENARIO(leave_the_scope) {
  unhang::Guard guard(telling_hooks());
  const unhang::Guard moved(std::move(guard));
  return 0;
}

SCENARIO(exit_with_zero) {
  const unhang::Guard guard(telling_hooks());
  std::exit(0);
}

SCENARIO(stop_on_a_signal) {
  auto options = telling_hooks();
  options.stop_signals = {SIGUSR1};
  return unhang::run(options, [](unhang::Guard& guard) {
    CHECK(guard.step());
    std::raise(SIGUSR1);
    while (guard.step()) continue;
  });
}

SCENARIO(throw_in_run) {
  return unhang::run(telling_hooks(), [](unhang::Guard& guard) {
    guard.step();
    const auto section = guard.protect();
    try {
      throw ShardError(3);
    } catch (...) {
      std::throw_with_nested(std::logic_error("epoch 2"));
    }
  });
}

SCENARIO(throw_a_string_in_run) {
  return unhang::run(telling_hooks(), [](unhang::Guard&) { throw "a bare string"; });
}

SCENARIO(throw_a_number_in_run) {
  return unhang::run(telling_hooks(), [](unhang::Guard&) { throw 42; });
}

SCENARIO(return_a_status_from_run) {
  return unhang::run(telling_hooks(), [](unhang::Guard&) { return 5; });
}

SCENARIO(throw_in_clean) {
  auto options = telling_hooks();
  options.clean = [] { throw ShardError(0); };
  try {
    const unhang::Guard guard(options);
  } catch (const ShardError&) {
    return 6;
  }
  return 0;
}

SCENARIO(hang_while_unwinding) {
  auto options = telling_hooks();
  options.deadline = 1s;
  return unhang::run(options, [](unhang::Guard&) {
    const Hanger hanger;
    throw ShardError(0);
  });
}

SCENARIO(hang_in_what) {
  struct Endless : std::exception {
    const char* what() const noexcept override { return say("hanging"), block_for_ever(), ""; }
  };
  auto options = telling_hooks();
  options.deadline = 300ms;
  return unhang::run(options, [](unhang::Guard&) { throw Endless(); });
}

SCENARIO(nest_one_function) {
  unhang::GuardOptions options;
  options.clean = +[] { say("clean"); };
  return unhang::run(options, [&](unhang::Guard&) { return unhang::run(options, [](auto&) {}); });
}

SCENARIO(step_after_failing) {
  return unhang::run(telling_hooks(), [](unhang::Guard& guard) {
    CHECK(unhang::run([](unhang::Guard&) { throw ShardError(0); }) == 1);
    CHECK(THROWN(unhang::PeerFailed, guard.step()).cause().is_local);
  });
}

SCENARIO(unwind_through_the_guard_and_retry) {
  auto options = telling_hooks();
  options.deadline = 1s;
  thrown_by<ShardError>([&] {
    const unhang::Guard guard(options);
    throw ShardError(0);
  });
  const unhang::Guard second_try(options);
  std::this_thread::sleep_for(1500ms);
  return 0;
}

SCENARIO(fail_and_disarm) {
  auto options = telling_hooks();
  options.deadline = 1s;
  unhang::Guard guard(options);
  guard.fail("bad batch");
  CHECK(guard.cause()->is_local);
  guard.disarm();
  std::this_thread::sleep_for(1500ms);
  return 0;
}

SCENARIO(uncaught_exception) {
  unhang::Guard guard(telling_hooks());
  const auto section = guard.protect();  // Never unwound, and it must not hold the exit.
  throw ShardError(0);
}

SCENARIO(uncaught_exception_on_another_thread) {
  std::set_terminate([] { say("own handler"), _exit(9); });
  const unhang::Guard guard(telling_hooks());
  std::thread([] { throw ShardError(0); }).join();
  return 0;
}

SCENARIO(terminate_with_no_exception) {
  const unhang::Guard guard(telling_hooks());
  std::terminate();
}

SCENARIO(terminate_after_the_guard) {
  unhang::Guard(telling_hooks()).finish();
  throw ShardError(0);
}

SCENARIO(background_save_holds_the_abort) {
  static unhang::Pool saver(1);
  static Counter failed;
  auto options = telling_hooks();
  options.on_failure = [] { say("on_failure"), count(&failed); };
  return unhang::run(options, [](unhang::Guard& guard) {
    unhang::ProtectOptions background;
    background.background = true;
    saver.post([section = guard.protect(background)] {
      await_count(&failed, 1);
      std::this_thread::sleep_for(200ms);
      say("saved");
    });
    throw ShardError(0);
  });
}

SCENARIO(adopted_child_dies_with_its_rank) {
  const pid_t child = fork();
  if (child == 0) alarm(60), block_for_ever();  // It holds the test's pipes open while it lives.
  unhang::Guard guard;
  CHECK(THROWN(unhang::Error, guard.adopt(-1)).status() == UNHANG_INVALID);
  guard.adopt(child);
  std::raise(SIGKILL);
  return 0;
}

SCENARIO(peer_fails_during_steps) {
  return beside_a_failing_rank([](unhang::Guard& guard, auto announce) {
    announce();
    expect_peer_failed([&] {
      while (guard.step()) std::this_thread::yield();
    });
  });
}

SCENARIO(peer_fails_during_a_wait) {
  return beside_a_failing_rank([](unhang::Guard&, auto announce) {
    auto queue = unhang::make_queue<int>();
    auto starved = unhang::prefetch(unhang::prefetch(std::move(queue.consumer)));
    announce();
    expect_peer_failed([&] { starved.next(); });
  });
}

SCENARIO(peer_fails_while_this_rank_is_stuck) {
  unhang::GuardOptions options;
  options.grace = 100ms;
  options.save_when_stuck = true;
  options.on_failure = [] { say(gettid() == getpid() ? "on the trainer" : "on another thread"); };
  return beside_a_failing_rank([](unhang::Guard&, auto announce) { announce(), block_for_ever(); },
                               options);
}

SCENARIO(peer_failure_is_uncaught) {
  return beside_a_failing_rank([](unhang::Guard& guard, auto announce) {
    announce();
    std::thread([&] {
      while (guard.step()) std::this_thread::yield();
    }).join();
  });
}
