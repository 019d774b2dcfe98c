// What the bindings of the split path share.
#pragma once

#include <memory>
#include <mutex>

#include "bindings.h"
#include "moe_ep/fleet.h"

namespace moe_ep::python {

/// From the record in core/comm/options.py.
[[nodiscard]] FleetOptions to_fleet_options(nb::handle options);

/// A `_core.Received`, whose properties are DLPack capsules that keep the fleet's memory alive.
[[nodiscard]] nb::object to_python(Received received);

/// Calls into objects that are for one thread at a time, without the GIL: the rank that a call
/// waits for may be another Python thread. Copies share the lock.
class Turns {
 public:
  template <class Call>
  auto take(const Call& call) const {
    const nb::gil_scoped_release unlocked;
    const std::scoped_lock lock(*mutex_);
    return call();
  }

 private:
  std::shared_ptr<std::mutex> mutex_ = std::make_shared<std::mutex>();
};

}  // namespace moe_ep::python
