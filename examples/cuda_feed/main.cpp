// Three workers fill pinned slots side by side, and the trainer gets the batches on the GPU, in
// order.
#include <cstdint>
#include <iostream>
#include <numeric>
#include <vector>

#include <unhang/cuda.hpp>
#include <unhang/pool.hpp>

#include "model.hpp"

constexpr int device = 0;
constexpr std::size_t most_tokens = 1 << 16;

std::size_t tokens_in(std::uint32_t step) { return most_tokens - step * 100; }

int main() {
  if (unhang::cuda::device_count() == 0) {
    std::cout << "no GPU: " << unhang_last_error() << "\n";
    return 0;
  }
  Model model(device);
  std::vector<std::uint32_t> steps(100);
  std::iota(steps.begin(), steps.end(), 0);

  // One slot more than the map has in flight, for the batch that the trainer holds.
  constexpr std::size_t in_flight = 3;
  unhang::cuda::Feed feed(device, most_tokens * sizeof(std::uint32_t), {in_flight + 1, "tokens"});
  unhang::Pool pool(3);
  const auto load = [&](std::uint32_t step) {
    unhang::cuda::Slot slot = feed.acquire().value();
    auto* tokens = slot.data<std::uint32_t>();
    std::iota(tokens, tokens + tokens_in(step), step);
    return slot.send(tokens_in(step) * sizeof *tokens, step);
  };

  std::uint32_t step = 0;
  for (unhang::cuda::Batch& batch : pool.map(load, steps, {in_flight})) {
    const auto* tokens = batch.data<std::uint32_t>(model.stream());
    std::vector<std::uint32_t> expected(tokens_in(step));
    std::iota(expected.begin(), expected.end(), step);
    if (batch.tag() != step++ || model.read(tokens, batch.bytes() / sizeof *tokens) != expected) {
      std::cerr << "batch " << batch.tag() << " is wrong\n";
      return 1;
    }
  }
  std::cout << step << " batches arrived whole and in order\n";
}
