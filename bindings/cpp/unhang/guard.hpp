// The guard round a process group's life. It leaves by one of two paths: `clean` after success, or
// the report, `on_failure` and `abort` under a deadline after a failure.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <unhang/detail/guard_hooks.hpp>
#include <unhang/detail/terminate.hpp>
#include <unhang/duration.hpp>
#include <unhang/error.hpp>
#include <unhang/rank.hpp>
#include <unhang/rendezvous.hpp>
#include <unhang/section.hpp>

namespace unhang {

enum class OnDeadline : std::int32_t {
  exit = UNHANG_ON_DEADLINE_EXIT,
  report = UNHANG_ON_DEADLINE_REPORT,
};

/// What is left empty comes from its UNHANG_ variable, or else is the default.
struct GuardOptions {
  std::function<void()> clean = {};       ///< After success: destroy, finalize.
  std::function<void()> abort = {};       ///< After a failure, once no rank holds the exit.
  std::function<void()> on_failure = {};  ///< Before `abort`, protected: an emergency save.

  std::optional<Duration> grace = {};
  std::optional<Duration> deadline = {};
  std::optional<Duration> protect_limit = {};
  std::optional<Duration> stall_report = {};
  std::optional<Duration> stall_timeout = {};
  std::optional<Duration> finish_report = {};
  std::optional<Duration> finish_timeout = {};
  std::optional<Duration> join = {};
  std::optional<Duration> unreachable = {};
  std::optional<OnDeadline> on_deadline = {};

  std::vector<std::int32_t> stop_signals = {};
  std::optional<Rank> rank = {};
  std::optional<Rendezvous> rendezvous = {};
  std::string rendezvous_directory = {};
  std::string network_interface = {};
  std::string ports = {};  ///< Such as "20000-20100".
  std::string report_path = {};
  /// Runs `on_failure` on another thread if the trainer has not noticed a failure within its grace.
  bool save_when_stuck = false;
};

namespace detail {

inline bool should_go_on(unhang_status status) {
  if (status != UNHANG_STOP) check(status);
  return status == UNHANG_OK;
}

}  // namespace detail

/// Prefer `unhang::run`: a destructor can see that an exception is passing, but not its text.
class Guard {
 public:
  explicit Guard(const GuardOptions& options = {}) : Guard(options, detail::Engine()) {}

  Guard(const GuardOptions& options, const detail::Engine& engine) {
    auto hooks = std::make_unique<detail::HookList>();
    hooks->add(UNHANG_HOOK_CLEAN, options.clean);
    hooks->add(UNHANG_HOOK_CLEAN, engine.clean, engine.identity);
    hooks->add(UNHANG_HOOK_ON_FAILURE, options.on_failure);
    hooks->add(UNHANG_HOOK_ABORT, engine.before_abort);
    hooks->add(UNHANG_HOOK_ABORT, options.abort);
    hooks->add(UNHANG_HOOK_ABORT, engine.abort, engine.identity);
    const detail::RankField rank(options.rank);
    detail::RendezvousField rendezvous(options.rendezvous);

    unhang_guard_options raw = settings(options);
    hooks->lend_to(raw);
    if (options.save_when_stuck) raw.flags |= UNHANG_GUARD_SAVE_WHEN_STUCK;
    raw.rank = rank.native();
    raw.rendezvous = rendezvous.native();
    handle_ = detail::create<Owner>(engine.enter, &raw);
    static_cast<void>(hooks.release());
    rendezvous.hand_over();
    detail::catch_terminate();
  }

  Guard(Guard&& other) noexcept : handle_(std::move(other.handle_)), has_left_(other.has_left_) {}
  Guard& operator=(Guard&&) = delete;

  /// Takes the failure path while an exception is passing. Otherwise it is `finish`, and throws as
  /// that does, so that a failed job never ends with status 0.
  ~Guard() noexcept(false) {
    if (!handle_ || has_left_) return;
    if (std::uncaught_exceptions() > exceptions_at_birth_) {
      unhang_guard_fail(native(), "an exception left the guard (unhang::run would show its text)");
    } else {
      finish();
    }
  }

  /// Counts one step. False at the agreed stop step. Throws PeerFailed.
  bool step() { return detail::should_go_on(unhang_guard_step(native())); }

  /// `auto section = guard.protect();`
  Section protect(const ProtectOptions& options = {}) { return Section(native(), options); }

  /// Says where this rank is, for the stall report. An empty label clears it.
  void label(const std::string& label) {
    detail::check(unhang_guard_set_label(native(), label.c_str()));
  }

  /// This child of the process will die with it, even if the process is killed with SIGKILL.
  void adopt(std::int64_t pid) { detail::check(unhang_guard_adopt(native(), pid)); }

  /// Ends the deadline, for a program that has handled the failure and goes on.
  void disarm() { detail::check(unhang_guard_disarm(native())); }

  /// Sets up the lifeline, for a guard that was entered before the ranks could meet.
  void connect(const Rank& rank, const Rendezvous& rendezvous) {
    const detail::RankField raw_rank(rank);
    detail::RendezvousField raw_rendezvous(rendezvous);
    detail::check(unhang_guard_connect(native(), raw_rank.native(), raw_rendezvous.native()));
    raw_rendezvous.hand_over();
  }

  /// Whether every rank joined the lifeline in time. If there can be none, an Error says why.
  bool wait_for_lifeline(Duration timeout) {
    return detail::ended_in_time(unhang_guard_lifeline(native(), timeout.milliseconds()));
  }

  /// The success path. Throws `clean`'s exception, or PeerFailed, after the failure path.
  void finish() {
    has_left_ = true;
    const unhang_status status = unhang_guard_finish(native());
    // A forked child that returns from main says nothing about the job.
    if (status != UNHANG_FORKED) detail::check(status);
  }

  /// The failure path. It leaves the deadline armed.
  void fail(const std::string& message, int exit_status = 0) noexcept {
    fail_with(message.c_str(), exit_status);
  }

  void fail(const std::exception_ptr& exception) noexcept {
    if (!exception) return fail_with(nullptr, 0);
    has_left_ = true;
    detail::fail_with_exception(native(), exception);
  }

  /// The job's first failure, if there has been one.
  std::optional<Cause> cause() const { return detail::cause_of(native()); }

  unhang_guard* native() const noexcept { return handle_.get(); }

 private:
  using Owner = detail::Handle<unhang_guard, unhang_guard_free>;

  static unhang_guard_options settings(const GuardOptions& options) noexcept {
    auto raw = detail::sized<unhang_guard_options>();
    raw.grace_ms = detail::limit_field(options.grace);
    raw.deadline_ms = detail::limit_field(options.deadline);
    raw.protect_ms = detail::limit_field(options.protect_limit);
    raw.stall_report_ms = detail::limit_field(options.stall_report);
    raw.stall_timeout_ms = detail::limit_field(options.stall_timeout);
    raw.finish_report_ms = detail::limit_field(options.finish_report);
    raw.finish_timeout_ms = detail::limit_field(options.finish_timeout);
    raw.join_ms = detail::limit_field(options.join);
    raw.unreachable_ms = detail::limit_field(options.unreachable);
    if (options.on_deadline) raw.on_deadline = static_cast<std::int32_t>(*options.on_deadline);
    raw.stop_signals = options.stop_signals.data();
    raw.stop_signal_count = options.stop_signals.size();
    raw.rendezvous_directory = detail::text_field(options.rendezvous_directory);
    raw.network_interface = detail::text_field(options.network_interface);
    raw.ports = detail::text_field(options.ports);
    raw.report_path = detail::text_field(options.report_path);
    return raw;
  }

  void fail_with(const char* message, int exit_status) noexcept {
    has_left_ = true;
    detail::fail_guard(native(), message, exit_status);
  }

  Owner handle_;
  bool has_left_ = false;
  int exceptions_at_birth_ = std::uncaught_exceptions();
};

/// Guard::step on the active guard. True without one.
inline bool step() { return detail::should_go_on(unhang_step()); }

/// Guard::label on the active guard. It does nothing without one.
inline void label(const std::string& label) { detail::check(unhang_set_label(label.c_str())); }

}  // namespace unhang
