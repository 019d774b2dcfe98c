// Carries experts into other ranks' inboxes, for a migration.
#pragma once

#include <memory>
#include <span>

#include "world/buffer.h"
#include "world/rendezvous.h"

namespace moe_ep::layer {

inline constexpr int kInboxExperts = 2;

struct Parcel {
  int holder;
  int receiver;
  int place;                 ///< In the receiver's inbox.
  const std::byte* weights;  ///< On the holder alone.
};

class ExpertMail {
 public:
  /// Collective. It uses shared memory on one host, and the network across several.
  [[nodiscard]] static std::unique_ptr<ExpertMail> make(world::Rendezvous& rendezvous,
                                                        Device device, size_t expert_bytes);

  ExpertMail() = default;
  ExpertMail(const ExpertMail&) = delete;
  ExpertMail& operator=(const ExpertMail&) = delete;
  virtual ~ExpertMail() = default;

  /// It may outlive this.
  [[nodiscard]] virtual world::Buffer inbox() const = 0;

  /// Every rank passes all ranks' parcels. Once all have returned, the inboxes are full.
  virtual void deliver(std::span<const Parcel> parcels, world::Rendezvous& rendezvous) = 0;
};

}  // namespace moe_ep::layer
