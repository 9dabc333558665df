// Predicts the next byte from the last few: embeddings, one tanh layer and a softmax, trained by
// Adam. Every rank starts from the same weights and applies the same gradients, so they stay equal.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <random>
#include <string>
#include <vector>

#include "corpus.hpp"

class Model {
 public:
  explicit Model(std::size_t tokens)
      : tokens_(tokens),
        hidden_{tokens * embedding_width, input_width, hidden_width},
        output_{hidden_.end(), hidden_width, tokens},
        weights_(output_.end()),
        gradients_(weights_.size()),
        mean_(weights_.size()),
        variance_(weights_.size()) {
    std::mt19937 random(1);
    std::normal_distribution<float> initial(0.0f, 0.1f);
    for (float& weight : weights_) weight = initial(random);
  }

  // Returns the batch's mean loss, in nats a byte.
  float compute_gradients(const Batch& batch) {
    std::fill(gradients_.begin(), gradients_.end(), 0.0f);
    const float share = 1.0f / static_cast<float>(batch.size());
    float loss = 0;
    for (const Example& example : batch) loss += share * learn_from(example, share);
    return loss;
  }

  std::vector<float>& gradients() { return gradients_; }

  void update() {
    constexpr float rate = 0.01f, mean_decay = 0.9f, variance_decay = 0.999f;
    const auto updates = static_cast<float>(++updates_);
    const float size = rate * std::sqrt(1 - std::pow(variance_decay, updates)) /
                       (1 - std::pow(mean_decay, updates));
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      mean_[i] += (1 - mean_decay) * (gradients_[i] - mean_[i]);
      variance_[i] += (1 - variance_decay) * (gradients_[i] * gradients_[i] - variance_[i]);
      weights_[i] -= size * mean_[i] / (std::sqrt(variance_[i]) + 1e-8f);
    }
  }

  void reserve_workspace(std::size_t bytes) { workspace_.reserve(bytes); }

  // The weights as raw floats. The file is replaced whole or not at all.
  void save(const std::string& path) const {
    const std::string partial = path + ".partial";
    std::ofstream file(partial, std::ios::binary);
    file.write(reinterpret_cast<const char*>(weights_.data()),
               static_cast<std::streamsize>(weights_.size() * sizeof(float)));
    file.close();
    if (!file || std::rename(partial.c_str(), path.c_str()) != 0) {
      throw std::runtime_error("cannot write '" + path + "': " + std::strerror(errno));
    }
  }

 private:
  static constexpr std::size_t embedding_width = 12;
  static constexpr std::size_t input_width = context_length * embedding_width;
  static constexpr std::size_t hidden_width = 64;

  // A place in the weights: one row for each input, and a last one of biases.
  struct Layer {
    std::size_t start, inputs, outputs;
    std::size_t row(std::size_t input) const { return start + input * outputs; }
    std::size_t end() const { return row(inputs + 1); }
  };

  void forward(const Layer& layer, const float* in, float* out) const {
    std::copy_n(&weights_[layer.row(layer.inputs)], layer.outputs, out);
    for (std::size_t i = 0; i < layer.inputs; ++i) {
      const float* row = &weights_[layer.row(i)];
      for (std::size_t o = 0; o < layer.outputs; ++o) out[o] += in[i] * row[o];
    }
  }

  void backward(const Layer& layer, const float* in, const float* out_error, float* in_error) {
    for (std::size_t i = 0; i < layer.inputs; ++i) {
      const float* row = &weights_[layer.row(i)];
      float* row_gradient = &gradients_[layer.row(i)];
      float error = 0;
      for (std::size_t o = 0; o < layer.outputs; ++o) {
        row_gradient[o] += in[i] * out_error[o];
        error += row[o] * out_error[o];
      }
      in_error[i] = error;
    }
    float* bias_gradient = &gradients_[layer.row(layer.inputs)];
    for (std::size_t o = 0; o < layer.outputs; ++o) bias_gradient[o] += out_error[o];
  }

  float learn_from(const Example& example, float share) {
    const auto embedding = [&](std::size_t i) {
      return example.context[i / embedding_width] * embedding_width + i % embedding_width;
    };
    float input[input_width], hidden[hidden_width], scores[256];
    for (std::size_t i = 0; i < input_width; ++i) input[i] = weights_[embedding(i)];
    forward(hidden_, input, hidden);
    for (float& value : hidden) value = std::tanh(value);
    forward(output_, hidden, scores);

    const float highest = *std::max_element(scores, scores + tokens_);
    const float right_score = scores[example.next] - highest;
    float total = 0;
    for (std::size_t t = 0; t < tokens_; ++t) total += scores[t] = std::exp(scores[t] - highest);
    for (std::size_t t = 0; t < tokens_; ++t) scores[t] *= share / total;
    scores[example.next] -= share;

    float hidden_error[hidden_width], input_error[input_width];
    backward(output_, hidden, scores, hidden_error);
    for (std::size_t h = 0; h < hidden_width; ++h) hidden_error[h] *= 1 - hidden[h] * hidden[h];
    backward(hidden_, input, hidden_error, input_error);
    for (std::size_t i = 0; i < input_width; ++i) gradients_[embedding(i)] += input_error[i];
    return std::log(total) - right_score;
  }

  std::size_t tokens_;
  Layer hidden_, output_;
  std::vector<float> weights_, gradients_, mean_, variance_;
  std::vector<char> workspace_;
  int updates_ = 0;
};
