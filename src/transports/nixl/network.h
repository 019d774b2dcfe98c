// Chooses the network that a group's proxies use, and the memory that they send from.
#pragma once

#include <string>

#include "world/rendezvous.h"

namespace moe_ep::transports::nixl {

struct Network {
  std::string ucx_settings;  ///< NAME=VALUE,... UCX's own variables override these.
  std::string adapters;      ///< As "mlx5_0, mlx5_1". If there are any, UCX uses no other device.
  bool uses_device_memory = false;
  std::string description;  ///< Sentences that say both, and why.
};

/// For a value of UCX_TLS.
[[nodiscard]] bool leaves_out_rdma(std::string transports);

/// Collective. All ranks choose the same kind of network and of memory.
[[nodiscard]] Network choose_network(world::Rendezvous& rendezvous, Device device);

}  // namespace moe_ep::transports::nixl
