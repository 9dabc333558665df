// Named worker threads, for single jobs and for maps.
#pragma once

#include <optional>
#include <string>

#include <unhang/detail/hooks.hpp>
#include <unhang/job.hpp>
#include <unhang/map.hpp>

namespace unhang {

struct PoolOptions {
  std::size_t workers = 0;  ///< 0 is one for each usable core.
  std::string name = {};
  ThreadHook on_start = {};
  ThreadHook on_stop = {};
  std::optional<Duration> stop_timeout = {};  ///< How long the destructor waits: 1 s.
  bool cancel_on_failure = false;             ///< Drop its jobs when the training job fails.
};

/// The destructor's wait has a bound, and jobs that outlast it are still finished, at the latest at
/// exit. So a job must own what it uses, unless you `wait` for it.
class Pool {
 public:
  explicit Pool(const PoolOptions& options = {}) {
    detail::ThreadHooks hooks(options.on_start, options.on_stop);
    auto raw = detail::sized<unhang_pool_options>();
    raw.workers = options.workers;
    raw.name = detail::text_field(options.name);
    raw.hooks = hooks.native();
    raw.stop_timeout_ms = detail::limit_field(options.stop_timeout);
    raw.flags = options.cancel_on_failure ? UNHANG_CANCEL_ON_FAILURE : 0;
    handle_ = detail::create<Owner>(unhang_pool_new, &raw);
    hooks.hand_over();
  }

  template <class Count, class = std::enable_if_t<std::is_integral_v<Count>>>
  explicit Pool(Count workers, std::string name = {})
      : Pool(PoolOptions{detail::count_field(workers, "workers"), std::move(name)}) {}

  template <class Function>
  [[nodiscard]] auto submit(Function function) {
    using Task = detail::Task<Function>;
    auto task = std::make_unique<Task>(std::move(function));
    auto result = task->result;
    unhang_job* job = nullptr;
    start(std::move(task), &job);
    return Job<typename Task::Result>(detail::JobHandle(job), std::move(result));
  }

  /// As `submit`, when nobody wants the result. An exception is printed.
  template <class Function>
  void post(Function function) {
    start(std::make_unique<detail::Task<Function>>(std::move(function)), nullptr);
  }

  /// Calls `function` on each item of `source`, from several workers at once, and gives a Map of
  /// the results. `source` is a function that returns std::optional, an object with `next()`, or a
  /// range.
  template <class Function, class Source>
  [[nodiscard]] auto map(Function function, Source source, const MapOptions& options = {}) {
    return detail::make_map(native(), std::move(function), std::move(source), options);
  }

  /// Refuses new jobs and maps. Those that it has go on.
  void close() { detail::check(unhang_pool_close(native())); }

  /// Also drops the jobs that have not started, and cancels its maps.
  void cancel() { detail::check(unhang_pool_cancel(native())); }

  /// Whether its jobs were done in time, and its threads gone if it is closed.
  bool wait(Duration timeout = forever) {
    return detail::ended_in_time(unhang_pool_wait(native(), timeout.milliseconds()));
  }

  unhang_stats stats() const { return detail::stats_of(unhang_pool_stats, native()); }

  unhang_pool* native() const noexcept { return handle_.get(); }

 private:
  using Owner = detail::Handle<unhang_pool, unhang_pool_free>;

  template <class Task>
  void start(std::unique_ptr<Task> task, unhang_job** job) {
    detail::check(unhang_pool_submit(native(), Task::run, task.get(), detail::destroy<Task>, job));
    static_cast<void>(task.release());
  }

  Owner handle_;
};

/// This thread's index in its pool, if it is a pool's.
inline std::optional<std::size_t> worker_index() noexcept {
  const std::int64_t index = unhang_worker_index();
  if (index < 0) return std::nullopt;
  return static_cast<std::size_t>(index);
}

}  // namespace unhang
