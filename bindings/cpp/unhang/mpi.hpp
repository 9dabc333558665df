// The guard for an MPI job, with Open MPI or MPICH at any thread level. MPI_Finalize is called only
// after success, MPI_Abort only once no rank holds the exit, and both only on the caller's thread.
#pragma once

#include <mpi.h>

#include <cstdio>
#include <memory>
#include <thread>

#include <unhang.hpp>
#include <unhang/detail/mpi_cards.hpp>
#include <unhang/detail/mpi_finalize.hpp>
#include <unhang/detail/mpi_groups.hpp>

namespace unhang {
namespace detail {

/// The MPI side of one guard. The guard's hooks and its rendezvous share it.
class MpiState {
 public:
  MpiState(MPI_Comm comm, const Rank& rank) : cards(comm, *rank.world_size), groups(comm) {}

  /// Before the program's `clean`, which may free the communicator.
  void complete() {
    if (!has_failed && may_call_mpi()) cards.complete();
  }

  void finalize() const {
    if (has_failed || !may_call_mpi()) return;
    const int code = MPI_Finalize();
    // The work is done, and a program without the guard would not have looked at this.
    if (code != MPI_SUCCESS) {
      unhang_progress_print(
          ("unhang: MPI_Finalize returned error " + std::to_string(code)).c_str());
    }
  }

  void wait_for_other_groups() const {
    if (may_call_mpi()) groups.wait_for_their_sections();
  }

  /// The first rank to get here sets the job's status, so all give the same one.
  void abort() const {
    if (!may_call_mpi()) return;
    std::fflush(nullptr);
    MPI_Abort(MPI_COMM_WORLD, UNHANG_EXIT_FAILED);
  }

  MpiCardExchange cards;
  MpiGroups groups;
  /// A disabled guard runs `clean` after a failure too, where MPI_Finalize would hang.
  bool has_failed = false;

 private:
  /// exit() and std::terminate bring the hooks to any thread.
  bool may_call_mpi() const { return std::this_thread::get_id() == owner_ && !mpi_is_finalized(); }

  const std::thread::id owner_ = std::this_thread::get_id();
};

/// The first of these in a process is the one that ends MPI, in whichever library it is.
class MpiOwnership {
 public:
  MpiOwnership() {
    once(key(), [this] { is_owner_ = true; });
  }
  MpiOwnership(const MpiOwnership&) = delete;
  MpiOwnership& operator=(const MpiOwnership&) = delete;
  ~MpiOwnership() {
    if (!is_owner_) return;
    unhang_set_rendezvous_poll(nullptr, nullptr);
    // A collective cannot be cancelled, so its buffers have to outlive everything.
    if (state && state->cards.is_lent_to_mpi()) {
      unhang_keep_until_exit(new (std::nothrow) auto(state));
    }
    unhang_once_forget(key());
  }

  explicit operator bool() const noexcept { return is_owner_; }

  std::shared_ptr<MpiState> state;

 private:
  static const char* key() noexcept { return "unhang::mpi::run"; }

  bool is_owner_ = false;
};

inline Engine mpi_engine(const std::shared_ptr<MpiState>& state) {
  Engine engine;
  engine.before_clean = [state] { state->complete(); };
  engine.clean = [state] { state->finalize(); };
  engine.abort = [state] { state->abort(); };
  if (state->groups.has_outsiders())
    engine.on_failure = [state] { state->wait_for_other_groups(); };
  engine.flags = UNHANG_GUARD_ABORT_ENDS_JOB;
  engine.scope = state->groups.scope();
  return engine;
}

inline GuardOptions with_mpi(GuardOptions options, const std::shared_ptr<MpiState>& state) {
  // MPI_Finalize also waits for the ranks outside the communicator, which may work on for hours.
  if (state->groups.has_outsiders()) {
    options.finish_report = options.finish_report.value_or(forever);
    options.finish_timeout = options.finish_timeout.value_or(forever);
    if (unhang_guard_disabled() == 0) state->groups.announce(options.network_interface);
  } else {
    finalize_together();
  }
  if (options.rendezvous || !options.rendezvous_directory.empty()) return options;

  const std::chrono::milliseconds patience(
      std::min<std::int64_t>(options.join.value_or(forever).milliseconds(), 2000));
  options.rendezvous = Rendezvous{[state, patience](const std::string& card) {
                                    state->cards.start(card);
                                    if (!card.empty()) state->cards.wait_briefly(patience);
                                  },
                                  [state](int rank) { return state->cards.lookup(rank); }};
  return options;
}

}  // namespace detail

namespace mpi {

/// This process's place in `comm`. The local rank is the launcher's, where that can be trusted.
inline Rank rank(MPI_Comm comm) {
  int is_initialized = 0;
  MPI_Initialized(&is_initialized);
  if (is_initialized == 0 || detail::mpi_is_finalized()) {
    throw Error(UNHANG_INVALID, "MPI is not running; call MPI_Init first, and MPI_Finalize never");
  }
  if (comm == MPI_COMM_NULL) {
    throw Error(UNHANG_INVALID, "the communicator is MPI_COMM_NULL; pass MPI_COMM_WORLD");
  }
  int is_between_groups = 0;
  MPI_Comm_test_inter(comm, &is_between_groups);
  if (is_between_groups != 0) {
    throw Error(UNHANG_INVALID,
                "an intercommunicator has no single numbering of its ranks; pass what "
                "MPI_Intercomm_merge gives");
  }
  int number = 0;
  int size = 1;
  MPI_Comm_rank(comm, &number);
  MPI_Comm_size(comm, &size);
  Rank place{number, size};
  auto launched = detail::sized<unhang_rank_info>();
  if (unhang_rank_detect(&launched) == UNHANG_OK && launched.rank == number &&
      launched.world_size == size && launched.local_rank != UNHANG_UNKNOWN) {
    place.local_rank = launched.local_rank;
  }
  return place;
}

/// `unhang::run` for an MPI job. Every rank of `comm` calls it after MPI_Init, as it would a
/// collective, and `comm` must last until `options.clean`, which may free it.
///
/// After success it runs `options.clean`, then MPI_Finalize, and returns 0. After a failure it runs
/// `options.on_failure` and `options.abort`, then MPI_Abort with UNHANG_EXIT_FAILED, which does not
/// return. Where MPI cannot be aborted, it returns what `unhang::run` does. Inside another
/// `mpi::run` it leaves MPI to that one.
template <class Body>
[[nodiscard]] int run(MPI_Comm comm, GuardOptions options, Body body) {
  detail::MpiOwnership ownership;
  if (!ownership) return unhang::run(options, std::move(body));

  std::shared_ptr<detail::MpiState>& state = ownership.state;
  std::optional<Guard> guard;
  try {
    const Rank place = rank(comm);
    const bool meets_over_mpi = !options.rendezvous && options.rendezvous_directory.empty();
    options.rank = place;
    state = std::make_shared<detail::MpiState>(comm, place);
    guard.emplace(detail::with_mpi(std::move(options), state), detail::mpi_engine(state));
    // The other ranks count on this collective even if this one has no card to give.
    if (meets_over_mpi) state->cards.start("");
  } catch (...) {
    const int status = detail::print_failure(std::current_exception());
    if (state) state->abort();
    return status;
  }

  auto watched = [&](Guard& active) {
    // Not a catch: that would keep the exception from being reported before it unwinds.
    struct Verdict {
      bool& has_failed;
      int status = UNHANG_EXIT_FAILED;
      ~Verdict() { has_failed = status != 0; }
    } verdict{state->has_failed};
    return verdict.status = detail::status_of(body, active);
  };
  return detail::run_body(*guard, watched);
}

template <class Body>
[[nodiscard]] int run(MPI_Comm comm, Body body) {
  return run(comm, GuardOptions{}, std::move(body));
}

}  // namespace mpi
}  // namespace unhang
