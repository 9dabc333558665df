// One function given to a pool, and its result. If the function throws or never runs, the queues
// whose producers it captured fail with that reason.
#pragma once

#include <memory>
#include <optional>
#include <type_traits>

#include <unhang/duration.hpp>
#include <unhang/error.hpp>
#include <unhang/queue.hpp>

namespace unhang {
namespace detail {

using JobHandle = Handle<unhang_job, unhang_job_free>;

template <class Result>
using ResultSlot = std::optional<std::conditional_t<std::is_void_v<Result>, bool, Result>>;

template <class Function>
class Task {
 public:
  using Result = std::decay_t<std::invoke_result_t<Function&>>;

  explicit Task(Function function) : function_(std::move(function)) {}

  ~Task() {
    if (!function_) return;
    try {
      throw Cancelled("the job that held the producer was cancelled before it ran");
    } catch (...) {
      abandon(std::current_exception());
    }
  }

  static unhang_status run(void* context) noexcept {
    auto& task = *static_cast<Task*>(context);
    try {
      if constexpr (std::is_void_v<Result>) {
        (*task.function_)();
      } else {
        task.result->emplace((*task.function_)());
      }
      task.function_.reset();
      return UNHANG_OK;
    } catch (...) {
      task.abandon(std::current_exception());
      return set_error(std::current_exception());
    }
  }

  const std::shared_ptr<ResultSlot<Result>> result = std::make_shared<ResultSlot<Result>>();

 private:
  void abandon(const std::exception_ptr& reason) noexcept {
    try {
      throw JobAbandoned{reason};
    } catch (const JobAbandoned&) {
      function_.reset();
    }
  }

  std::optional<Function> function_;
};

}  // namespace detail

/// Made by Pool::submit. Destroying it neither waits for the function nor cancels it.
template <class Result>
class Job {
 public:
  Job(detail::JobHandle handle, std::shared_ptr<detail::ResultSlot<Result>> result) noexcept
      : handle_(std::move(handle)), result_(std::move(result)) {}

  /// Moves the result out, so call it once. Throws the function's own exception, or else Cancelled,
  /// PeerFailed or TimedOut.
  Result get(Duration timeout = forever) {
    detail::check(unhang_job_wait(native(), timeout.milliseconds()));
    if constexpr (!std::is_void_v<Result>) {
      if (!*result_) throw Error(UNHANG_INVALID, "get: this job's result has been taken already");
      Result result = std::move(**result_);
      result_->reset();
      return result;
    }
  }

  /// Whether it finished in time. Throws as `get` does, but for TimedOut.
  bool wait(Duration timeout = forever) {
    return detail::ended_in_time(unhang_job_wait(native(), timeout.milliseconds()));
  }

  /// A job that has not started never will. One that has can ask `unhang::cancelled()`.
  void cancel() { detail::check(unhang_job_cancel(native())); }

  unhang_job* native() const noexcept { return handle_.get(); }

 private:
  detail::JobHandle handle_;
  std::shared_ptr<detail::ResultSlot<Result>> result_;
};

}  // namespace unhang
