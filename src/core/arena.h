// Lays out buffers within one allocation.
#pragma once

#include <cstddef>

#include "core/host_device.h"

namespace moe_ep {

class Arena {
 public:
  /// Returns an offset, which is a multiple of 256.
  size_t take(size_t bytes) {
    const size_t offset = size_;
    size_ += round_up<size_t>(bytes, 256);
    return offset;
  }
  [[nodiscard]] size_t size() const { return size_; }

 private:
  size_t size_ = 0;
};

}  // namespace moe_ep
