// A data-parallel trainer: a byte-level language model on any text file, with its gradients
// averaged by MPI_Allreduce.
//
//   mpirun -n 4 mpi_trainer book.txt
//   mpirun -n 4 mpi_trainer book.txt --oom-rank 2 --oom-step 50              # ends, and says why
//   mpirun -n 4 mpi_trainer book.txt --oom-rank 2 --oom-step 50 --no-guard   # hangs in silence

#include <unhang/mpi.hpp>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <memory>

#include "corpus.hpp"
#include "model.hpp"
#include "options.hpp"

namespace {

constexpr int usage_error = 2;

void average(float* values, std::size_t count, int ranks) {
  MPI_Allreduce(MPI_IN_PLACE, values, static_cast<int>(count), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  for (std::size_t i = 0; i < count; ++i) values[i] /= static_cast<float>(ranks);
}

void run_out_of_memory(Model& model, int rank) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  std::printf("rank %d asks for a petabyte (Unix time %.3f)\n", rank, now.count());
  std::fflush(stdout);
  model.reserve_workspace(std::size_t{1} << 50);
}

void train(const Options& options, const std::shared_ptr<Corpus>& corpus) {
  const unhang::Rank place = unhang::mpi::rank(MPI_COMM_WORLD);
  const int ranks = *place.world_size;

  // One thread draws offsets, and two turn them into batches. The source is endless: however this
  // function ends, the destructors stop all three. The workers own what they use.
  unhang::Pool pool(2, "batches");
  auto batches = pool.map([corpus](const Offsets& offsets) { return corpus->gather(offsets); },
                          unhang::prefetch(Sampler(corpus->size(), place.rank), 4));

  Model model(corpus->vocabulary().size);
  unhang::Progress bar("training", options.steps);  // Only rank 0 draws it.
  int step = 0;
  for (const Batch& batch : batches) {
    if (place.rank == options.oom_rank && step == options.oom_step) {
      run_out_of_memory(model, place.rank);
    }

    float loss = model.compute_gradients(batch);
    average(model.gradients().data(), model.gradients().size(), ranks);
    model.update();
    ++step;
    bar.add();

    if (step == 1 || step % 50 == 0 || step == options.steps) {
      average(&loss, 1, ranks);
      char line[64];
      std::snprintf(line, sizeof line, "step %d: loss %.3f", step, loss);
      if (place.rank == 0) unhang::print(line);
    }
    // This throws once another rank has failed, and is false on all ranks at once after SIGUSR1.
    if (!unhang::step() || step == options.steps) break;
  }

  if (place.rank == 0 && !options.checkpoint.empty()) {
    const auto section = unhang::protect();  // No failure elsewhere cuts this file short.
    model.save(options.checkpoint);
  }
}

// The usual way. A rank that throws waits in MPI_Finalize for ranks that wait for it in
// MPI_Allreduce, and never gets as far as printing its error.
int train_without_guard(const Options& options, const std::shared_ptr<Corpus>& corpus) {
  struct Session {
    ~Session() { MPI_Finalize(); }
  };
  try {
    const Session session;
    train(options, corpus);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "mpi_trainer: %s\n", error.what());
    return 1;
  }
}

// Whether any rank has a complaint. Only the first of them is printed.
bool any_rank_complains(const std::string& complaint) {
  const unhang::Rank place = unhang::mpi::rank(MPI_COMM_WORLD);
  int first = complaint.empty() ? *place.world_size : place.rank;
  MPI_Allreduce(MPI_IN_PLACE, &first, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
  if (first == place.rank) std::fprintf(stderr, "mpi_trainer: %s\n", complaint.c_str());
  return first < *place.world_size;
}

}  // namespace

int main(int argc, char** argv) {
  int thread_level = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &thread_level);
  const unhang::Rank place = unhang::mpi::rank(MPI_COMM_WORLD);

  Options options;
  std::shared_ptr<Corpus> corpus;
  std::string complaint;
  try {
    options = parse_options(argc, argv, *place.world_size);
    if (!options.wants_help) corpus = std::make_shared<Corpus>(options.text);
  } catch (const std::exception& error) {
    complaint = error.what();
  }
  if (options.wants_help && place.rank == 0) std::puts(usage);
  if (any_rank_complains(complaint) || options.wants_help) {
    MPI_Finalize();
    return options.wants_help ? 0 : usage_error;
  }

  if (!options.use_guard) return train_without_guard(options, corpus);

  unhang::GuardOptions guard_options;
  guard_options.stop_signals = {SIGUSR1};
  return unhang::mpi::run(MPI_COMM_WORLD, guard_options,
                          [&](unhang::Guard&) { train(options, corpus); });
}
