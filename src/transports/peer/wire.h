// Carries the slots of wired/steps.h through shared memory.
//
// `peer` takes this way when it masks ranks. Its usual one lays the rows of all sources side by
// side, where a masked rank that woke late would write over those of the others.
#pragma once

#include "transports/peer/steps.h"
#include "transports/transport.h"
#include "transports/wire.h"
#include "world/launch_gate.h"
#include "world/symmetric_memory.h"

namespace moe_ep::transports::peer {

/// Steps write straight into their slot of each rank's inbox, so an exchange is only a meeting.
class SharedWire final : public Wire {
 public:
  /// Collective.
  SharedWire(world::Rendezvous& rendezvous, const TransportSpec& spec, size_t slot_bytes);

  [[nodiscard]] std::byte* inbox() const { return link_.blocks.of(link_.rank) + kInbox; }

  /// This rank's slot in each rank's inbox.
  [[nodiscard]] Blocks own_slots() const;

  [[nodiscard]] bool is_queued() const override { return true; }
  void prepare(Stream stream) override { meet(Awaited::kRouting, Half::kBoth, stream); }
  void begin(const Exchange& /*exchange*/, Stream stream) override {
    meet(Awaited::kRows, Half::kSend, stream);
  }
  void finish(Stream stream) override { meet(Awaited::kRows, Half::kReceive, stream); }
  void synchronize(Stream stream) override { gpu::synchronize(spec_.device, stream); }
  void restart(world::Rendezvous& rendezvous) override;

 private:
  static constexpr size_t kEpoch = protocol::kMaxRanks * sizeof(Mailbox);
  static constexpr size_t kInbox = kEpoch + 256;

  void meet(Awaited step, Half half, Stream stream);

  TransportSpec spec_;
  size_t slot_bytes_;
  world::SymmetricMemory memory_;
  Link link_;
  Launcher launcher_;
  world::LaunchGate gate_;
};

}  // namespace moe_ep::transports::peer
