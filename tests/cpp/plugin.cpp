// A library with hidden symbols, which plugin_host.cpp and mpi_job.cpp load and unload.
#include <unistd.h>

#include <cstdio>
#include <thread>

#include <unhang.hpp>
#ifdef WITH_MPI
#include <unhang/mpi.hpp>
#endif

namespace {

[[maybe_unused]] unhang::GuardOptions telling_hooks() {
  unhang::GuardOptions options;
  options.clean = [] { std::puts("clean"); };
  options.abort = [] { std::puts("abort"); };
  return options;
}

struct Loud {
  ~Loud() { std::puts("released"); }
};

}  // namespace

#define ENTRY(name) extern "C" [[gnu::visibility("default")]] void name([[maybe_unused]] void* data)

#ifdef WITH_MPI

ENTRY(run_on_mpi) {
  *static_cast<int*>(data) = unhang::mpi::run(MPI_COMM_WORLD, [](auto& guard) { guard.step(); });
}

#else

ENTRY(run_well) {
  static_cast<void>(unhang::run(telling_hooks(), [](unhang::Guard&) {}));
}

ENTRY(run_and_fail) {
  static_cast<void>(unhang::run(telling_hooks(), [](unhang::Guard&) { throw "bad shard"; }));
}

ENTRY(leave_a_guard_open) { *static_cast<void**>(data) = new unhang::Guard(telling_hooks()); }

ENTRY(throw_uncaught) {
  std::thread([] { throw std::length_error("from the plugin"); }).join();
}

ENTRY(save_once_readable) {
  unhang::PoolOptions options;
  options.workers = 1;
  options.stop_timeout = unhang::no_wait;
  options.on_stop = [](std::size_t) {};
  unhang::Pool(options).post([pipe = *static_cast<int*>(data)] {
    char byte;
    if (read(pipe, &byte, 1) == 1) std::puts("saved");
  });
}

ENTRY(fill_a_queue) {
  auto queue = unhang::make_queue<std::unique_ptr<Loud> >();
  static_cast<void>(queue.producer.put(std::make_unique<Loud>()));
  unhang_consumer_clone(queue.consumer.native(), static_cast<unhang_consumer**>(data));
}

ENTRY(only_ask) { static_cast<void>(unhang::cancelled()); }

ENTRY(keep_a_pool) {
  static Loud destroyed_last;
  static unhang::Pool pool(1);
  pool.submit([] { return 0; }).get();
}

ENTRY(keep_a_queue) {
  static Loud destroyed_last;
  static auto queue = unhang::make_queue<std::unique_ptr<Loud> >();
  static_cast<void>(queue.producer.put(std::make_unique<Loud>()));
}

ENTRY(leave_an_error) {
  unhang_set_error_detail("why", "test", new Loud, [](void* it) { delete static_cast<Loud*>(it); });
}

ENTRY(destroy_a_producer) { delete static_cast<unhang::Producer<int>*>(data); }

#endif
