#include "layer/expert_mail.h"

#include <algorithm>
#include <vector>

#include "core/cuda_device.h"
#include "transports/nixl/courier.h"
#include "world/hosts.h"
#include "world/symmetric_memory.h"

namespace moe_ep::layer {
namespace {

world::Allocation room_for(int experts, Device device, size_t expert_bytes, Stream stream) {
  return {.device = device,
          .bytes = experts * expert_bytes,
          .stream = stream,
          .what = "the room for experts that move"};
}

class MappedMail final : public ExpertMail {
 public:
  MappedMail(world::Rendezvous& rendezvous, Device device, size_t expert_bytes)
      : rank_(rendezvous.rank()),
        device_(device),
        expert_bytes_(expert_bytes),
        inboxes_(std::make_shared<world::SymmetricMemory>(
            rendezvous,
            room_for(kInboxExperts, device, expert_bytes, rendezvous.bootstrap().stream))) {}

  [[nodiscard]] world::Buffer inbox() const override {
    return {inboxes_, inboxes_->peers()[rank_]};
  }

  void deliver(std::span<const Parcel> parcels, world::Rendezvous& rendezvous) override {
    for (const Parcel& parcel : parcels) {
      if (parcel.holder != rank_) continue;
      gpu::copy(device_, inboxes_->peers()[parcel.receiver] + parcel.place * expert_bytes_,
                parcel.weights, expert_bytes_, rendezvous.bootstrap().stream);
    }
  }

 private:
  int rank_;
  Device device_;
  size_t expert_bytes_;
  std::shared_ptr<world::SymmetricMemory> inboxes_;
};

/// An outbox for one expert follows the inbox. A parcel raises the flag of its place, with an even
/// epoch, and its receipt the same flag with the next.
class ProxiedMail final : public ExpertMail {
 public:
  ProxiedMail(world::Rendezvous& rendezvous, Device device, size_t expert_bytes)
      : device_(device),
        expert_bytes_(expert_bytes),
        courier_(rendezvous,
                 room_for(kInboxExperts + 1, device, expert_bytes, rendezvous.bootstrap().stream)),
        link_(courier_.link()) {}

  [[nodiscard]] world::Buffer inbox() const override { return inbox_; }

  void deliver(std::span<const Parcel> parcels, world::Rendezvous& rendezvous) override {
    const Stream stream = rendezvous.bootstrap().stream;
    const int rank = link_.own_rank;
    epoch_ += 2;
    std::vector<Parcel> outgoing;
    std::vector<Parcel> incoming;
    for (const Parcel& parcel : parcels) {
      if (parcel.holder == rank && parcel.receiver == rank) {
        copy_in(parcel, parcel.place, stream);
      } else if (parcel.holder == rank || parcel.receiver == rank) {
        (parcel.holder == rank ? outgoing : incoming).push_back(parcel);
      }
    }
    bool is_sending = false;
    rendezvous.wait_for("over the network, with experts that move", [&] {
      std::erase_if(incoming, [&](const Parcel& parcel) {
        if (!has_come(parcel.holder, parcel.place, epoch_)) return false;
        signal(parcel.holder, {}, parcel.place, epoch_ + 1);
        return true;
      });
      if (is_sending && has_come(outgoing.back().receiver, outgoing.back().place, epoch_ + 1)) {
        outgoing.pop_back();
        is_sending = false;
      }
      if (!outgoing.empty() && !std::exchange(is_sending, true)) {
        const Parcel& parcel = outgoing.back();
        copy_in(parcel, kInboxExperts, stream);
        signal(parcel.receiver,
               {kInboxExperts * expert_bytes_, parcel.place * expert_bytes_, expert_bytes_},
               parcel.place, epoch_);
      }
      courier_.proxy().wake();
      std::vector<int> awaited;
      if (is_sending) awaited.push_back(outgoing.back().receiver);
      for (const Parcel& parcel : incoming) awaited.push_back(parcel.holder);
      return awaited;
    });
  }

 private:
  void copy_in(const Parcel& parcel, int place, Stream stream) const {
    gpu::copy(device_, inbox_.get() + place * expert_bytes_, parcel.weights, expert_bytes_, stream);
  }

  void signal(int peer, const comm::Put& put, int place, uint32_t epoch) const {
    comm::put_and_signal(link_, link_.port_of(peer), put, place, epoch, 0);
  }

  [[nodiscard]] bool has_come(int peer, int place, uint32_t epoch) const {
    comm::Mailbox& mail = link_.channel.ports[link_.port_of(peer)].incoming;
    return comm::has_reached(comm::load_acquire(mail.flag(place, epoch)), epoch);
  }

  Device device_;
  size_t expert_bytes_;
  transports::nixl::Courier courier_;
  transports::nixl::Link link_;
  world::Buffer inbox_ = courier_.proxy().block();
  uint32_t epoch_ = 0;
};

}  // namespace

std::unique_ptr<ExpertMail> ExpertMail::make(world::Rendezvous& rendezvous, Device device,
                                             size_t expert_bytes) {
  if (world::Hosts::gather(rendezvous).count() == 1) {
    return std::make_unique<MappedMail>(rendezvous, device, expert_bytes);
  }
  return std::make_unique<ProxiedMail>(rendezvous, device, expert_bytes);
}

}  // namespace moe_ep::layer
