// The training data. A file is taken as bytes, so any encoding and any line ending will do.
#pragma once

#include <unhang/once.hpp>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

constexpr std::size_t batch_size = 32;
constexpr std::size_t context_length = 8;

struct Example {
  std::array<unsigned char, context_length> context;
  unsigned char next;
};
using Batch = std::vector<Example>;
using Offsets = std::array<std::size_t, batch_size>;

// Numbers the bytes that occur in the text.
struct Vocabulary {
  std::array<unsigned char, 256> token{};
  std::size_t size = 0;
};

// An endless source of places to read from, different on each rank.
class Sampler {
 public:
  Sampler(std::size_t corpus_size, int rank)
      : random_(static_cast<unsigned>(rank)), offset_(0, corpus_size - 1) {}

  std::optional<Offsets> next() {
    Offsets offsets;
    for (std::size_t& offset : offsets) offset = offset_(random_);
    return offsets;
  }

 private:
  std::mt19937_64 random_;
  std::uniform_int_distribution<std::size_t> offset_;
};

class Corpus {
 public:
  explicit Corpus(const std::string& path) : path_(path) {
    const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "rb"),
                                                               std::fclose);
    char block[1 << 16];
    while (const std::size_t count = file ? std::fread(block, 1, sizeof block, file.get()) : 0) {
      text_.insert(text_.end(), block, block + count);
    }
    if (!file || std::ferror(file.get()) != 0) {
      throw std::runtime_error("cannot read '" + path + "': " + std::strerror(errno));
    }
    if (text_.empty()) throw std::runtime_error("'" + path + "' is empty; give a file of text");
  }

  ~Corpus() { unhang::forget_once(key()); }

  std::size_t size() const { return text_.size(); }

  // The workers and the model all ask for this at start-up. One builds it, and the others wait.
  const Vocabulary& vocabulary() {
    unhang::once(key(), [this] {
      std::array<bool, 256> occurs{};
      for (const unsigned char byte : text_) occurs[byte] = true;
      for (std::size_t byte = 0; byte < occurs.size(); ++byte) {
        if (occurs[byte]) vocabulary_.token[byte] = static_cast<unsigned char>(vocabulary_.size++);
      }
    });
    return vocabulary_;
  }

  // The text wraps round, so that even a very short one has examples.
  Batch gather(const Offsets& offsets) {
    const auto& token = vocabulary().token;
    Batch batch;
    for (std::size_t at : offsets) {
      Example& example = batch.emplace_back();
      for (unsigned char& seen : example.context) seen = token[text_[at++ % size()]];
      example.next = token[text_[at % size()]];
    }
    return batch;
  }

 private:
  std::string key() const { return "vocabulary of " + path_; }

  std::string path_;
  std::vector<unsigned char> text_;
  Vocabulary vocabulary_;
};
