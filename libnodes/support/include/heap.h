// Recycles the large temporaries that DaCe allocates during a call, such as those whose size depends on data. The C
// library would map fresh pages for each. They are given back once the program has no state left.
#pragma once

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <new>
#include <type_traits>

#pragma GCC visibility push(hidden)
namespace shoal {

class Heap {
 public:
  static constexpr size_t alignment = 256, smallest = 64 << 10;

  void* take(size_t bytes) {
    const std::lock_guard lock(mutex_);
    auto found = free_.lower_bound(bytes);
    if (found == free_.end()) {  // A new block replaces one, so there are never more than were in use at once.
      if (!free_.empty()) release(std::prev(free_.end()));
      const size_t room = (bytes + bytes / 4) / alignment * alignment;
      found = free_.emplace(room, ::operator new(room, std::align_val_t(alignment)));
    }
    void* block = found->second;
    used_.emplace(block, found->first), free_.erase(found);
    if (const char* mode = std::getenv("SHOAL_CHECK"); mode && *mode && *mode != '0') std::memset(block, 0xff, bytes);
    return block;
  }

  // False if the block is not one of its own.
  bool give_back(void* block) {
    const std::lock_guard lock(mutex_);
    const auto entry = used_.extract(block);
    if (entry) free_.emplace(entry.mapped(), block);
    return bool(entry);
  }

  void count_states(int change) {
    const std::lock_guard lock(mutex_);
    for (states_ += change; states_ == 0 && !free_.empty();) release(free_.begin());
  }

 private:
  void release(std::multimap<size_t, void*>::iterator at) { ::operator delete(at->second, std::align_val_t(alignment)), free_.erase(at); }

  std::mutex mutex_;
  std::multimap<size_t, void*> free_;
  std::map<void*, size_t> used_;
  int states_ = 0;
};

inline Heap heap;

// These two take the place of DaCe's. The address alone shows most small blocks to be DaCe's, with no lock.
template <class T> __attribute__((noinline, malloc)) T* aligned_new_array(size_t count, size_t alignment) {
  const bool is_large = count >= Heap::smallest / sizeof(T) && count <= (size_t(1) << 56) / sizeof(T);
  if (is_large && alignment <= Heap::alignment && std::is_trivially_destructible_v<T>) return static_cast<T*>(heap.take(count * sizeof(T)));
  return dace::aligned_new_array<T>(count, alignment);
}

template <class T> __attribute__((noinline)) void aligned_delete_array(T* block, size_t alignment) {
  if (reinterpret_cast<size_t>(block) % Heap::alignment || !heap.give_back(block)) dace::aligned_delete_array(block, alignment);
}

}  // namespace shoal
#pragma GCC visibility pop
