// What the C++ tests share.
#pragma once

#include <unhang.hpp>

#include <thread>

#include "harness.h"

using namespace std::chrono_literals;

struct ShardError : std::runtime_error {
  explicit ShardError(int number) : std::runtime_error("corrupt shard"), shard(number) {}
  int shard;
};

// Runs `body`, and returns the exception that it must throw.
template <class Exception, class Body>
Exception thrown_by(Body body) {
  try {
    body();
  } catch (const Exception& exception) {
    return exception;
  }
  harness_fail(__FILE__, __LINE__, __PRETTY_FUNCTION__);
}

#define THROWN(Exception, ...) thrown_by<Exception>([&] { static_cast<void>(__VA_ARGS__); })

// A move-only item that does not fit in a pointer.
struct Parcel {
  explicit Parcel(int value) : number(std::make_unique<int>(value)) {}
  std::unique_ptr<int> number;
  std::string note = "long enough to be kept on the heap";
};

// 0, 1, 2 and so on for ever, or until it throws.
struct Numbers {
  std::optional<int> next() {
    if (at == bad) throw ShardError(at);
    return at++;
  }
  int bad = -1;
  int at = 0;
};
