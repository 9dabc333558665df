// Threads that are stuck in different ways, each named after its way. It is built with many flags.
#include <alloca.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include <csignal>
#include <ctime>
#include <mutex>
#include <thread>

#define KEPT __attribute__((noinline))

static std::mutex held;
static volatile int sink;

namespace shop {

template <typename T>
struct Loader {
  __attribute__((always_inline)) inline void lock_shard() {
    held.lock();  // lock_shard
    sink = 1;
  }
  KEPT void next(T) {
    lock_shard();  // next
    sink = 2;
  }
};

// Leaves the records of calls that have returned where later frames have their locals.
KEPT void litter(int depth) {
  if (depth > 0) litter(depth - 1);
  sink = depth;
}

KEPT void read_shard() {
  char buffer[2000];
  int shard = open("shard", O_RDWR);
  sink = int(read(shard, buffer, sizeof buffer));  // read_shard
}

KEPT void on_the_stack(size_t size) {
  void* buffer = alloca(size);
  sink = int(read(open("shard", O_RDWR), buffer, size));  // on_the_stack
}

KEPT void recurse(int depth) {
  depth > 0 ? recurse(depth - 1) : void(pause());
  sink = depth;
}

KEPT void compute() {
  while (sink != -7) sink = 3;  // compute
}

// It is awake for a sixth of the time.
KEPT void poll_for_file() {
  for (timespec start, now;;) {
    clock_gettime(CLOCK_MONOTONIC, &start);
    do clock_gettime(CLOCK_MONOTONIC, &now);
    while (now.tv_sec == start.tv_sec && now.tv_nsec - start.tv_nsec < 2'000'000);
    sink = usleep(10'000);  // poll_for_file
  }
}

KEPT void handler(int) { sink = poll(nullptr, 0, -1); }

KEPT void work(char way) {
  litter(200);
  switch (way) {
    case 'l':
      Loader<int>().next(0);  // work
      break;
    case 'r':
      read_shard();
      break;
    case 'a':
      on_the_stack(size_t(3000 + sink));
      break;
    case 'b':
      on_the_stack(size_t(3016 + sink));
      break;
    case 'd':
      recurse(1000);
      break;
    case 'c':
      compute();
      break;
    case 'p':
      poll_for_file();
      break;
    case 'h':
      raise(SIGUSR1);
      break;
  }
  sink = 4;
}

}  // namespace shop

int main(int count, char** words) {
  held.lock();
  signal(SIGUSR1, shop::handler);
  for (int at = 1; at < count; at++) {
    if (words[at][0] == 'e') pthread_exit(nullptr);
    std::thread thread(shop::work, words[at][0]);
    pthread_setname_np(thread.native_handle(), words[at]);
    thread.detach();
  }
  sink = open("unopened", O_RDONLY);  // main
}
