// Asks a running job where every rank is, as the `unhang status` command does.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include <unhang/error.hpp>

namespace unhang {

struct StatusOptions {
  /// A rank or a launcher on this host. 0 is the caller's own job.
  std::int64_t pid = 0;
  /// Adds the native frames of running threads on this host, which are sent a signal.
  bool native = false;
  /// From 1 to 600 s: samples every rank for this long, to find a slow one. The caller's own job
  /// can be sampled only from another thread than the main one.
  std::chrono::milliseconds sample{0};
};

/// Where every rank was when the job was asked.
class Answer {
 public:
  /// For a person. Unless `full`, libraries' frames are folded.
  std::string text(bool full = false) const {
    return write(full ? UNHANG_FORM_FULL_TEXT : UNHANG_FORM_TEXT);
  }
  std::string json() const { return write(UNHANG_FORM_JSON); }
  std::string svg() const { return write(UNHANG_FORM_SVG); }

 private:
  using Handle = detail::Handle<unhang_answer, unhang_answer_free>;
  friend Answer status(const StatusOptions& options);

  explicit Answer(const unhang_ask_options& options)
      : handle_(detail::create<Handle>(unhang_ask, &options)) {}

  std::string write(std::int32_t form) const {
    const auto fill = [form](const unhang_answer* answer, auto... place) {
      return unhang_answer_write(answer, form, place...);
    };
    return detail::read_text(fill, handle_.get());
  }

  Handle handle_;
};

/// One rank may call it alone. It waits a few seconds for a rank that does not answer.
inline Answer status(const StatusOptions& options = {}) {
  auto raw = detail::sized<unhang_ask_options>();
  raw.pid = options.pid;
  raw.native = options.native;
  raw.sample_ms = options.sample.count();
  return Answer(raw);
}

}  // namespace unhang
