// A guard on a part of MPI_COMM_WORLD, beside other groups that MPI_Abort would end too.
//
// The other ranks may have no guard, so nothing here is a collective or a message to them. Those
// that have one leave their section server's address with MPI's name service.
#pragma once

#include <mpi.h>

#include <numeric>
#include <string>
#include <vector>

#include <unhang/detail/mpi_cards.hpp>

namespace unhang::detail {

class MpiGroups {
 public:
  explicit MpiGroups(MPI_Comm comm) {
    MPI_Group ours, world;
    MPI_Comm_group(comm, &ours);
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    members_ = translate(ours, world);
    const std::vector<int> ours_by_world_rank = translate(world, ours);
    for (std::size_t rank = 0; rank < ours_by_world_rank.size(); ++rank) {
      if (ours_by_world_rank[rank] == MPI_UNDEFINED) outsiders_.push_back(static_cast<int>(rank));
    }
    MPI_Group_free(&ours);
    MPI_Group_free(&world);
  }

  bool has_outsiders() const noexcept { return !outsiders_.empty(); }

  /// What the ranks are numbered within. It is empty if their numbers are those of MPI_COMM_WORLD.
  std::string scope() const {
    std::string ranks;
    std::size_t first = 0;
    for (std::size_t last = 0; last < members_.size(); ++last) {
      if (members_[last] == MPI_UNDEFINED) return "a communicator that reaches past MPI_COMM_WORLD";
      if (last + 1 < members_.size() && members_[last + 1] == members_[last] + 1) continue;
      if (first == 0 && last + 1 == members_.size() && !has_outsiders()) return "";
      ranks += (first == 0 ? "" : ", ") + std::to_string(members_[first]);
      if (last > first) ranks += "-" + std::to_string(members_[last]);
      first = last + 1;
      if (ranks.size() > 60 && first < members_.size()) {
        ranks += ", ...";
        break;
      }
    }
    const char* const noun = members_.size() == 1 ? "rank " : "ranks ";
    return std::string("a communicator of ") + noun + ranks + " of MPI_COMM_WORLD";
  }

  /// Lets the other groups see this rank's sections. If that cannot be, the job goes on without.
  void announce(const std::string& network_interface) {
    unhang_section_server* server = nullptr;
    if (unhang_section_server_new(text_field(network_interface), &server) != UNHANG_OK) return;
    server_.reset(server);
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    const std::string address = read_text(unhang_section_server_address, server);
    const NameErrorsReturn scope;
    MPI_Publish_name(name_of(rank).c_str(), MPI_INFO_NULL, address.c_str());
  }

  /// For `on_failure`. One rank that waits holds the rest, so only the one that failed does.
  void wait_for_their_sections() const {
    const auto cause = cause_of(nullptr);
    if (!server_ || !cause || !cause->is_local) return;
    std::vector<std::string> found;
    for (const int rank : outsiders_) {
      const NameErrorsReturn scope;
      char address[MPI_MAX_PORT_NAME] = "";
      if (MPI_Lookup_name(name_of(rank).c_str(), MPI_INFO_NULL, address) != MPI_SUCCESS) continue;
      if (address[0] != '\0') found.emplace_back(address);
    }
    std::vector<const char*> addresses;
    for (const std::string& address : found) addresses.push_back(address.c_str());
    check(unhang_section_server_wait(server_.get(), addresses.data(), addresses.size()));
  }

 private:
  /// MPI 3 raises the name service's errors on the first, and MPI 4 on the second.
  struct NameErrorsReturn {
    MpiErrorsReturn world{MPI_COMM_WORLD};
    MpiErrorsReturn self{MPI_COMM_SELF};
  };

  static std::string name_of(int rank) { return "unhang-sections-" + std::to_string(rank); }

  static std::vector<int> translate(MPI_Group from, MPI_Group to) {
    int size = 0;
    MPI_Group_size(from, &size);
    std::vector<int> ranks(static_cast<std::size_t>(size)), translated(ranks.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    MPI_Group_translate_ranks(from, size, ranks.data(), to, translated.data());
    return translated;
  }

  std::vector<int> members_;  // Their ranks in MPI_COMM_WORLD.
  std::vector<int> outsiders_;
  Handle<unhang_section_server, unhang_section_server_free> server_;
};

}  // namespace unhang::detail
