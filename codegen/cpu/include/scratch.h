// Memory that a kernel needs only while it runs.
#pragma once

#include <stdint.h>
#include <stdlib.h>

namespace fxcast {

// Each thread keeps its blocks for the next kernel. The system would take large ones back, and each
// of their pages would then fault again.
class Scratch {
  static constexpr int kKept = 4;
  static constexpr int64_t kLargestKept = 16 << 20;

  struct Block {
    int8_t* bytes = nullptr;
    int64_t size = 0;

    ~Block() { free(bytes); }

    int8_t* with_room_for(int64_t wanted) {
      if (wanted > size || !bytes) {
        free(bytes);
        size = wanted / 64 * 64 + 64;
        if (!(bytes = static_cast<int8_t*>(aligned_alloc(64, size)))) abort();
      }
      return bytes;
    }
  };

  struct Stack {
    Block kept[kKept];
    int in_use = 0;
  };

  static Stack& stack() {
    static thread_local Stack of_this_thread;
    return of_this_thread;
  }

  int8_t* taken(int64_t size) {
    const int at = stack().in_use++;
    return (at < kKept && size <= kLargestKept ? stack().kept[at] : own).with_room_for(size);
  }

  Block own;

 public:
  int8_t* const bytes;

  explicit Scratch(int64_t size) : bytes(taken(size)) {}
  ~Scratch() { --stack().in_use; }
};

}  // namespace fxcast
