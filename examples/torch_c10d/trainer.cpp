// A libtorch trainer on Gloo, under the guard. Start it with `torchrun --no-python`, or by hand
// with RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. With --fail, the last rank throws at step 5,
// with an all-reduce in flight that the others never join: unguarded, the job hangs and prints
// nothing.

#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <unhang/c10d.hpp>

namespace {

std::string variable(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

c10::intrusive_ptr<c10d::Store> connect(const unhang::Rank& place) {
  c10d::TCPStoreOptions options;
  options.port = std::stoi(variable("MASTER_PORT", "29500"));
  options.numWorkers = *place.world_size;
  options.isServer = place.rank == 0 && variable("TORCHELASTIC_USE_AGENT_STORE", "") != "True";
  return c10::make_intrusive<c10d::TCPStore>(variable("MASTER_ADDR", "127.0.0.1"), options);
}

c10::intrusive_ptr<c10d::Store> under(const std::string& prefix,
                                      const c10::intrusive_ptr<c10d::Store>& store) {
  return c10::make_intrusive<c10d::PrefixStore>(prefix, store);
}

c10::intrusive_ptr<c10d::Backend> make_group(const c10::intrusive_ptr<c10d::Store>& store,
                                             const unhang::Rank& place) {
  using Gloo = c10d::ProcessGroupGloo;
  const std::string interface = variable("GLOO_SOCKET_IFNAME", "");
  const auto options = Gloo::Options::create();
  options->devices = {interface.empty() ? Gloo::createDefaultDevice()
                                        : Gloo::createDeviceForInterface(interface)};
  // Gloo, unlike the guard, must not meet the keys of an earlier attempt.
  const std::string attempt = variable("TORCHELASTIC_RESTART_COUNT", "0");
  return c10::make_intrusive<Gloo>(under(attempt == "0" ? "cpu/" : attempt, store), place.rank,
                                   *place.world_size, options);
}

}  // namespace

int main(int argc, char** argv) {
  const unhang::Rank place = unhang::rank();
  const int ranks = place.world_size.value();
  const bool fails = argc > 1 && std::string(argv[1]) == "--fail" && place.rank == ranks - 1;
  const auto store = connect(place);
  // These are the prefixes of init_process_group and new_group, so other ranks may be Python's.
  const auto world_store = under("0/", under("default_pg", store));
  const auto world = make_group(world_store, place);
  const auto gradients = make_group(under("1/", world_store), place);

  return unhang::c10d::run(store, world, [&](unhang::Guard& guard) {
    // Each rank pulls the weight towards its own number, so together they reach the mean.
    at::Tensor weight = at::zeros({1});
    for (int step = 0; step < 20 && guard.step(); ++step) {
      std::vector<at::Tensor> gradient{weight.sub(at::full({1}, place.rank))};
      if (fails && step == 5) {
        world->allreduce(gradient);
        throw std::runtime_error("out of memory");
      }
      gradients->allreduce(gradient)->wait();
      weight.sub_(gradient[0], 0.5 / ranks);
    }
    std::printf("rank %d: weight %.3f\n", place.rank, weight.item<double>());
  });
}
