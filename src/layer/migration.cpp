#include "layer/migration.h"

#include <algorithm>
#include <cerrno>
#include <memory>
#include <numeric>
#include <utility>

#include "core/cuda_device.h"
#include "core/text.h"
#include "layer/expert_mail.h"
#include "layer/placement.h"

namespace moe_ep::layer {
namespace {

/// The slots of a rank that receive an expert, in the order of its inbox.
std::vector<size_t> arrivals(std::span<const int32_t> now, std::span<const int32_t> next) {
  std::vector<size_t> slots;
  for (size_t slot = 0; slot < now.size(); ++slot) {
    if (next[slot] >= 0 && next[slot] != now[slot]) slots.push_back(slot);
  }
  return slots;
}

/// An expert comes from its first holder after the receiver, which spreads the work over replicas.
std::vector<Parcel> parcels_for(const Placement& next, const Migration::Site& site) {
  const Placement& now = site.slots.placement();
  const int ranks = static_cast<int>(now.size());
  std::vector<Parcel> parcels;
  for (int receiver = 0; receiver < ranks; ++receiver) {
    for (int place = 0; const size_t slot : arrivals(now[receiver], next[receiver])) {
      const auto slot_on = [&](int rank) {
        return std::ranges::find(now[rank], next[receiver][slot]) - now[rank].begin();
      };
      int holder = receiver;
      while (slot_on(holder) == std::ssize(now[holder])) holder = (holder + 1) % ranks;
      parcels.push_back(
          {holder, receiver, place++, site.experts + (slot_on(holder) * site.expert_bytes)});
    }
  }
  return parcels;
}

[[noreturn]] void throw_called_off() {
  throw TransportError("rebalance", ECANCELED,
                       "another rank stopped waiting for the experts to move. No weights are "
                       "lost. Call rebalance again on every rank.",
                       kPeerFailed);
}

}  // namespace

void Migration::settle(world::Rendezvous& rendezvous, const Site& site) {
  if (open_ && open_->is_decided) take_step(site);
  // A rank with an open step names both placements.
  const std::string taken = digest(site.slots.placement());
  const std::string open = open_ ? digest(open_->next) : taken;
  std::vector<std::pair<std::string, std::string>> views;
  for (const std::string& text : rendezvous.all_gather(concat(taken, " ", open), "its placement")) {
    views.emplace_back(text.substr(0, text.find(' ')), text.substr(text.find(' ') + 1));
  }
  const auto outcome = [&](const auto& view) {
    const auto took = [&](const auto& other) { return other.first == view.second; };
    return std::ranges::any_of(views, took) ? view.second : view.first;
  };
  for (size_t rank = 0; rank < views.size(); ++rank) {
    if (outcome(views[rank]) == outcome(views.front())) continue;
    refuse("Ranks 0 and ", rank, " have different placements, as after a set_placement that ",
           "failed. Call set_placement again on every rank.");
  }
  if (!open_) return;
  outcome(views[site.rank]) == open ? take_step(site) : drop_step(site);
}

int Migration::move_to(const Placement& target, world::Rendezvous& rendezvous, const Site& site) {
  Placement next = step_towards(site.slots.placement(), target, kInboxExperts);
  if (next == site.slots.placement()) return 0;
  const auto mail = ExpertMail::make(rendezvous, site.device, site.expert_bytes);
  const world::Buffer inbox = mail->inbox();
  const std::string name = rendezvous.all_gather(world::random_token(), "its inbox").front();
  int moved = 0;
  for (int step = 0; next != site.slots.placement(); ++step) {
    if (step > 0) rendezvous.barrier("that its inbox is free");
    const std::vector<Parcel> parcels = parcels_for(next, site);
    mail->deliver(parcels, rendezvous);
    moved += static_cast<int>(parcels.size());
    vote(concat("moe_ep/v2/migration/", name, "/", step, "/"), {next, inbox}, rendezvous, site);
    take_step(site);
    next = step_towards(next, target, kInboxExperts);
  }
  return moved;
}

// Returns if the step is to be taken. A rank that stops waiting calls the step off, and then looks
// at the votes again. Any rank reads "off" after it has seen all votes. So if a vote is still
// missing in that second look, no rank can take the step, and this one can go on serving.
void Migration::vote(const std::string& key, OpenStep step, world::Rendezvous& rendezvous,
                     const Site& site) {
  Store& store = *rendezvous.bootstrap().store;
  std::vector<int> awaited(rendezvous.world_size());
  std::iota(awaited.begin(), awaited.end(), 0);
  const auto missing = [&] {
    std::erase_if(awaited, [&](int rank) { return store.get(concat(key, rank)).has_value(); });
    return awaited;
  };
  if (store.get(key + "off")) throw_called_off();
  open_ = std::move(step);
  site.slots.set_settled(false, site.stream);
  try {
    store.set(concat(key, site.rank), "yes");
    rendezvous.wait_for("that it has sent its experts", missing);
  } catch (...) {
    store.set(key + "off", "yes");
    if (!missing().empty()) drop_step(site);
    throw;
  }
  if (store.get(key + "off")) throw_called_off();
}

void Migration::take_step(const Site& site) {
  OpenStep& step = open_.value();
  step.is_decided = true;  // Slots that are half written cannot go back.
  const std::byte* from = step.inbox.get();
  for (const size_t slot : arrivals(site.slots.placement()[site.rank], step.next[site.rank])) {
    gpu::copy(site.device, site.experts + (slot * site.expert_bytes), from, site.expert_bytes,
              site.stream);
    from += site.expert_bytes;
  }
  site.slots.place_filled(step.next, site.stream);
  open_.reset();
}

void Migration::drop_step(const Site& site) {
  site.slots.set_settled(true, site.stream);
  open_.reset();
}

}  // namespace moe_ep::layer
