#include "comm/recovery.h"

#include <algorithm>
#include <vector>

#include "comm/failure.h"
#include "core/cuda_device.h"
#include "core/text.h"

namespace moe_ep::comm {

LikeLayers::LikeLayers(world::Rendezvous& rendezvous)
    : rank_(rendezvous.rank()),
      world_size_(rendezvous.world_size()),
      name_(rendezvous.all_gather(world::random_token(), "a name for its buffers").front()) {}

// Ranks destroy their layers at different times, so an id may be free on only some.
LayerId LikeLayers::enrol(world::Rendezvous& rendezvous) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(taken_, [](const auto& entry) { return entry.second.expired(); });
  uint32_t id = kFirstLayer;
  for (bool agreed = false; !agreed;) {
    while (taken_.contains(id)) ++id;
    const std::vector<std::string> offers = rendezvous.all_gather(concat(id), "its layer's id");
    agreed = std::ranges::count(offers, offers.front()) == std::ssize(offers);
    for (const std::string& offer : offers) id = std::max<uint32_t>(id, std::stoul(offer));
  }
  if (id >= kWeightsInPlace) {
    refuse("The group has ", kWeightsInPlace - 1, " layers of these sizes, which is the most. ",
           "Destroy some on every rank.");
  }
  LayerId held = std::make_shared<const uint32_t>(id);
  taken_[id] = held;
  return held;
}

void LikeLayers::resynchronize(const Bootstrap& bootstrap, double timeout_s,
                               const std::function<void()>& settle,
                               const std::function<void(world::Rendezvous&)>& restart) const {
  Bootstrap patient = bootstrap;
  patient.timeout_s += timeout_s;
  const auto meet = [&](world::Rendezvous& rendezvous) {
    if (bootstrap.rank != rank_ || bootstrap.world_size != world_size_) {
      refuse("resynchronize was given rank ", bootstrap.rank, " of ", bootstrap.world_size,
             ", but this is rank ", rank_, " of ", world_size_, ". Pass the group's bootstrap.");
    }
    settle();
    const std::vector<std::string> names =
        rendezvous.all_gather(name_, "that its calls have ended");
    if (std::ranges::count(names, name_) != std::ssize(names)) {
      refuse("The ranks called resynchronize on layers or fleets that share no buffers. Call it ",
             "on the same ones, in the same order, on every rank.");
    }
    restart(rendezvous);
  };
  // A peer that has made another collective call gets an error from that, and then comes here.
  for (;;) {
    try {
      return world::Rendezvous::run(patient, "resynchronize", meet);
    } catch (const TransportError& error) {
      if (error.function() != "resynchronize" || error.code_name() != kMismatch) throw;
    }
  }
}

void History::store(Device device, uint32_t* word, Stream stream) const {
  // A prime, as a sync of all weights often makes a multiple of 256 updates.
  constexpr uint64_t kModulus = 251;
  const auto bits = static_cast<uint32_t>(refusals % kModulus << kRefusalsShift |
                                          updates % kModulus << kUpdatesShift);
  gpu::copy(device, word, &bits, sizeof(bits), stream);
}

void announce_restart(Device device, std::span<std::byte* const> blocks, int rank, RankSet masked,
                      const uint32_t* finished_epoch, int flags, Stream stream) {
  uint32_t epoch = 0;
  gpu::copy(device, &epoch, finished_epoch, sizeof(epoch), stream);
  const uint64_t word = flag_word(++epoch, kRestartStamp);
  for (int peer = 0; peer < std::ssize(blocks); ++peer) {
    if (peer == rank || holds(masked, peer)) continue;
    for (int index = 0; index < flags; ++index) {
      uint64_t& flag = reinterpret_cast<Mailbox*>(blocks[peer])[rank].flag(index, epoch);
      if (device.type == DeviceType::kCpu) {
        store_after_fence(flag, word);
      } else {
        gpu::copy(device, &flag, &word, sizeof(word), stream);
      }
    }
  }
}

}  // namespace moe_ep::comm
