// A program has one state for each set of sizes. Those of one family share their vendors' handles, plans and scratch
// memory, which last until the family's last state ends. Its states must not run at the same time.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#pragma GCC visibility push(hidden)
namespace shoal {

// That of the state which is being started. Zero, which is what DaCe's own calls get, shares nothing.
inline thread_local uintptr_t family = 0;

template <class Plans> std::shared_ptr<Plans> of_family(Plans* (*create)(), void (*destroy)(Plans*)) {
  static std::mutex mutex;
  static std::map<uintptr_t, std::weak_ptr<Plans>> known;
  const std::lock_guard lock(mutex);
  for (auto at = known.begin(); at != known.end();) at = at->second.expired() ? known.erase(at) : std::next(at);
  std::shared_ptr<Plans> plans = known[family].lock();
  if (!plans) plans.reset(create(), destroy);
  if (family) known[family] = plans;
  return plans;
}

}  // namespace shoal
#pragma GCC visibility pop
