// What the native benchmarks share. A run prints nanoseconds of wall and CPU time for each item,
// and then the process's peak memory in KiB.
#pragma once

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <ctime>
#include <fstream>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

using Count = std::uint64_t;

struct Times {
  double wall = 0;
  double cpu = 0;

  static Times now() { return {read(CLOCK_MONOTONIC), read(CLOCK_PROCESS_CPUTIME_ID)}; }

  void add_since(Times start, Times end = now()) {
    wall += end.wall - start.wall;
    cpu += end.cpu - start.cpu;
  }

 private:
  static double read(clockid_t clock) {
    timespec time{};
    clock_gettime(clock, &time);
    return static_cast<double>(time.tv_sec) * 1e9 + static_cast<double>(time.tv_nsec);
  }
};

template <class Work>
Times timed(Work work) {
  Times total;
  const Times start = Times::now();
  work();
  total.add_since(start);
  return total;
}

inline void require(bool holds, const std::string& what) {
  if (!holds) throw std::runtime_error(what);
}

inline void join_all(std::vector<std::thread>& threads) {
  for (auto& thread : threads) thread.join();
}

inline void report(Times total, Count items) {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") continue;
  status >> word;
  const auto count = static_cast<double>(items);
  std::printf("%f %f %s\n", total.wall / count, total.cpu / count, word.c_str());
}
