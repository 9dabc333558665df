// Per-thread set-up and clean-up, as unhang_thread_hooks.
#pragma once

#include <functional>

#include <unhang/error.hpp>

namespace unhang {

/// Runs on a worker thread, with that worker's index.
using ThreadHook = std::function<void(std::size_t)>;

namespace detail {

/// Owns the hooks until `hand_over`, which follows the call that took them.
class ThreadHooks {
 public:
  ThreadHooks(const ThreadHook& on_start, const ThreadHook& on_stop)
      : pair_(new Pair{on_start, on_stop}) {
    raw_.start = start;
    raw_.stop = stop;
    raw_.context = pair_.get();
    raw_.release_context = destroy<Pair>;
  }

  const unhang_thread_hooks* native() const noexcept { return &raw_; }
  void hand_over() noexcept { static_cast<void>(pair_.release()); }

 private:
  struct Pair {
    ThreadHook on_start;
    ThreadHook on_stop;
  };

  static unhang_status start(std::size_t index, void* context) noexcept {
    return capture([&] {
      if (auto& hook = static_cast<Pair*>(context)->on_start) hook(index);
      return UNHANG_OK;
    });
  }

  static void stop(std::size_t index, void* context) noexcept {
    try {
      if (auto& hook = static_cast<Pair*>(context)->on_stop) hook(index);
    } catch (...) {
      unhang_progress_print("unhang: a worker's on_stop hook failed:");
      unhang_progress_print(Description(std::current_exception()).c_str());
    }
  }

  std::unique_ptr<Pair> pair_;
  unhang_thread_hooks raw_ = sized<unhang_thread_hooks>();
};

}  // namespace detail
}  // namespace unhang
