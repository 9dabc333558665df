// The trainer's command line.
#pragma once

#include <charconv>
#include <stdexcept>
#include <string>
#include <vector>

inline constexpr char usage[] =
    "usage: mpi_trainer TEXT_FILE [--steps N] [--checkpoint FILE] [--oom-rank R] [--oom-step S] "
    "[--no-guard]";

struct Options {
  std::string text;
  std::string checkpoint;
  int steps = 300;
  int oom_rank = -1;  // This rank runs out of memory...
  int oom_step = -1;  // ...after this many steps.
  bool use_guard = true;
  bool wants_help = false;
};

inline int parse_number(const std::string& flag, const std::string& text, int least, int most) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || number < least || number > most) {
    throw std::invalid_argument(flag + " is '" + text + "'; give a whole number from " +
                                std::to_string(least) + " to " + std::to_string(most));
  }
  return number;
}

inline Options parse_options(int argc, char** argv, int ranks) {
  constexpr int most_steps = 1'000'000'000;
  Options options;
  for (int i = 1; i < argc; ++i) {
    const std::string word = argv[i];
    const std::string flag = word.substr(0, word.find('='));
    const auto value = [&]() -> std::string {
      if (flag != word) return word.substr(flag.size() + 1);
      if (++i == argc) throw std::invalid_argument(flag + " needs a value; " + usage);
      return argv[i];
    };
    if (flag == "--steps") {
      options.steps = parse_number(flag, value(), 1, most_steps);
    } else if (flag == "--oom-rank") {
      options.oom_rank = parse_number(flag, value(), 0, ranks - 1);
    } else if (flag == "--oom-step") {
      options.oom_step = parse_number(flag, value(), 0, most_steps);
    } else if (flag == "--checkpoint") {
      options.checkpoint = value();
    } else if (word == "--no-guard") {
      options.use_guard = false;
    } else if (word == "--help" || word == "-h") {
      options.wants_help = true;
      return options;
    } else if (word.rfind("--", 0) == 0 || !options.text.empty()) {
      throw std::invalid_argument("did not expect '" + word + "'; " + usage);
    } else {
      options.text = word;
    }
  }
  if (options.text.empty()) throw std::invalid_argument(std::string("no text file; ") + usage);
  if (options.oom_step >= options.steps) {
    throw std::invalid_argument("--oom-step is " + std::to_string(options.oom_step) +
                                "; it must be below --steps, " + std::to_string(options.steps));
  }
  // Either flag alone asks for the fault.
  if (options.oom_step >= 0 && options.oom_rank < 0) options.oom_rank = ranks - 1;
  if (options.oom_rank >= 0 && options.oom_step < 0) options.oom_step = options.steps / 2;
  return options;
}
