// A guard's hooks, the program's and its engine's, as a list of unhang_hook.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <vector>

#include <unhang/error.hpp>

namespace unhang::detail {

/// What MPI or c10d adds to a guard. Its hooks run before or after the program's own.
struct Engine {
  std::function<void()> clean = {};
  std::function<void()> before_abort = {};
  std::function<void()> abort = {};
  const void* identity = nullptr;  ///< Hooks for what an outer guard has too are left to that one.
  std::function<unhang_status(const unhang_guard_options*, unhang_guard**)> enter =
      unhang_guard_new;
};

class HookList {
 public:
  /// Without an owner, only a plain function can be told to be the same as an outer guard's.
  void add(std::int64_t kind, const std::function<void()>& function, const void* owner = nullptr) {
    if (!function) return;
    unhang_hook hook{kind, run, &entries_.emplace_back(Entry{function, kind, this}), {}};
    hook.identity[0] = reinterpret_cast<std::uintptr_t>(owner);
#ifdef __cpp_rtti
    if (const auto* plain = function.target<void (*)()>()) {
      hook.identity[0] = reinterpret_cast<std::uintptr_t>(*plain);
    }
#endif
    raw_.push_back(hook);
  }

  /// The options' context is then this object, which must have been made with `new`.
  void lend_to(unhang_guard_options& options) noexcept {
    options.hooks = raw_.data();
    options.hook_count = raw_.size();
    options.context = this;
    options.release_context = destroy<HookList>;
  }

 private:
  struct Entry {
    std::function<void()> function;
    std::int64_t kind;
    HookList* list;
  };

  static unhang_status run(void* context) noexcept {
    const Entry& entry = *static_cast<Entry*>(context);
    // An engine is torn down only after success: MPI_Finalize could hang, and hide the error.
    if (entry.kind == UNHANG_HOOK_CLEAN && entry.list->has_thrown_) return UNHANG_OK;
    const unhang_status status = capture([&] { return entry.function(), UNHANG_OK; });
    if (status != UNHANG_OK) entry.list->has_thrown_ = true;
    return status;
  }

  std::deque<Entry> entries_;
  std::vector<unhang_hook> raw_;
  bool has_thrown_ = false;
};

}  // namespace unhang::detail
