// The lifeline's rendezvous over MPI: one nonblocking all-gather of the ranks' cards.
//
// Only the thread that made it calls MPI. Nobody waits long for a late rank: the gather is then
// completed from later steps. An MPI error costs the lifeline, never the job.
#pragma once

#include <mpi.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <string>
#include <thread>
#include <vector>

#include <unhang/rendezvous.hpp>

namespace unhang::detail {

inline std::string mpi_error_text(const char* call, int code) {
  char text[MPI_MAX_ERROR_STRING] = "";
  int length = 0;
  MPI_Error_string(code, text, &length);
  return std::string(call) + " failed: " + text;
}

inline bool mpi_is_finalized() noexcept {
  int is_finalized = 0;
  MPI_Finalized(&is_finalized);
  return is_finalized != 0;
}

/// Makes errors on a communicator return, and then puts the program's own handler back.
class MpiErrorsReturn {
 public:
  explicit MpiErrorsReturn(MPI_Comm comm) noexcept : comm_(comm) {
    if (MPI_Comm_get_errhandler(comm_, &earlier_) != MPI_SUCCESS) earlier_ = MPI_ERRHANDLER_NULL;
    if (earlier_ != MPI_ERRHANDLER_NULL) MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN);
  }
  MpiErrorsReturn(const MpiErrorsReturn&) = delete;
  MpiErrorsReturn& operator=(const MpiErrorsReturn&) = delete;
  ~MpiErrorsReturn() {
    if (earlier_ == MPI_ERRHANDLER_NULL) return;
    MPI_Comm_set_errhandler(comm_, earlier_);
    MPI_Errhandler_free(&earlier_);
  }

 private:
  MPI_Comm comm_;
  MPI_Errhandler earlier_ = MPI_ERRHANDLER_NULL;
};

class MpiCardExchange {
 public:
  MpiCardExchange(MPI_Comm comm, int world_size)
      : comm_(comm), gathered_(static_cast<std::size_t>(world_size)) {}

  /// Starts the gather, unless it has been started. Every rank must, even with an empty card.
  void start(const std::string& card) noexcept {
    if (std::exchange(is_started_, true)) return;
    card.copy(mine_.data(), mine_.size() - 1);
    const MpiErrorsReturn scope(comm_);
    const int code = MPI_Iallgather(mine_.data(), UNHANG_CARD_CAPACITY, MPI_CHAR, gathered_.data(),
                                    UNHANG_CARD_CAPACITY, MPI_CHAR, comm_, &request_);
    if (code != MPI_SUCCESS) return settle("MPI_Iallgather", code);
    unhang_set_rendezvous_poll([](void* self) { static_cast<MpiCardExchange*>(self)->poll(); },
                               this);
  }

  /// Gives the other ranks a moment to arrive.
  void wait_briefly(std::chrono::milliseconds limit) {
    const auto end = std::chrono::steady_clock::now() + limit;
    for (poll(); is_pending() && std::chrono::steady_clock::now() < end; poll()) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }

  void poll() noexcept {
    if (!is_pending() || mpi_is_finalized()) return;
    const MpiErrorsReturn scope(comm_);
    int is_done = 0;
    const int code = MPI_Test(&request_, &is_done, MPI_STATUS_IGNORE);
    if (code != MPI_SUCCESS || is_done != 0) settle("MPI_Test", code);
  }

  /// MPI_Finalize allows no pending request, and has to wait for the late rank anyway.
  void complete() noexcept {
    if (!is_pending()) return;
    const MpiErrorsReturn scope(comm_);
    settle("MPI_Wait", MPI_Wait(&request_, MPI_STATUS_IGNORE));
  }

  /// Whether MPI may still write into this object.
  bool is_lent_to_mpi() const noexcept { return is_started_ && state_ != State::done; }

  /// For any thread; makes no MPI call.
  std::optional<std::string> lookup(int rank) const {
    const State state = state_;
    if (state == State::pending) return std::nullopt;
    if (state == State::failed) throw std::runtime_error(mpi_error_);
    const std::string& card = cards_.at(static_cast<std::size_t>(rank));
    if (card.empty()) return std::nullopt;
    return card;
  }

 private:
  enum class State { pending, done, failed };
  using Card = std::array<char, UNHANG_CARD_CAPACITY>;

  bool is_pending() const noexcept { return is_started_ && state_ == State::pending; }

  void settle(const char* call, int code) noexcept {
    unhang_set_rendezvous_poll(nullptr, nullptr);
    State outcome = State::failed;
    try {
      if (code == MPI_SUCCESS) {
        for (const Card& card : gathered_) {
          cards_.emplace_back(card.begin(), std::find(card.begin(), card.end(), '\0'));
        }
        std::vector<Card>().swap(gathered_);
        outcome = State::done;
      } else {
        mpi_error_ = mpi_error_text(call, code);
        unhang_progress_print(("unhang: no lifeline, as " + mpi_error_).c_str());
      }
    } catch (const std::bad_alloc&) {
      // The job goes on without a lifeline.
    }
    state_ = outcome;
  }

  MPI_Comm comm_;
  MPI_Request request_ = MPI_REQUEST_NULL;
  bool is_started_ = false;
  Card mine_{};
  std::vector<Card> gathered_;
  // Written before `state_` leaves `pending`, and only read afterwards.
  std::vector<std::string> cards_;
  std::string mpi_error_;
  std::atomic<State> state_{State::pending};
};

}  // namespace unhang::detail
