// One initialisation for each key, with no global lock held while it runs.
#pragma once

#include <string>

#include <unhang/duration.hpp>
#include <unhang/error.hpp>

namespace unhang {

/// Runs `initialise` on this thread, unless it has succeeded for `key` before, or waits for the
/// thread that is running it. Its exception is thrown here, and the next caller tries again. Keys
/// may nest; a cycle throws an Error that names them.
template <class Function>
void once(const std::string& key, Function initialise, Duration timeout = forever) {
  const auto run = [](void* context) noexcept {
    return detail::capture([&] {
      (*static_cast<Function*>(context))();
      return UNHANG_OK;
    });
  };
  detail::check(unhang_once(key.c_str(), run, &initialise, timeout.milliseconds()));
}

/// Lets the key be initialised again.
inline void forget_once(const std::string& key) { detail::check(unhang_once_forget(key.c_str())); }

}  // namespace unhang
