#include "layer/slots.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <string>
#include <utility>

#include "core/cuda_device.h"
#include "core/text.h"
#include "protocol/slots.h"

namespace moe_ep::layer {

using protocol::Choices;
using protocol::PlacementTable;

namespace {

std::string brief(std::span<const int32_t> experts) {
  constexpr size_t kMostShown = 16;
  const auto shown = experts.first(std::min(experts.size(), kMostShown));
  return concat("[", join(shown), shown.size() < experts.size() ? ", ...]" : "]");
}

void require_an_id_for_each(const WeightPack& weights) {
  const std::vector<int32_t>& ids = weights.expert_ids;
  if (std::ssize(ids) == weights.w13.shape[0] && std::ranges::min(ids) >= -1) return;
  refuse("expert_ids is ", brief(ids), ", but the weights have ", weights.w13.shape[0],
         " experts. Pass an id for each, or -1 for an empty slot.");
}

}  // namespace

Slots::Slots(const protocol::Geometry& geometry, int rank, Device device, Stream stream,
             int first_expert, int shared)
    : geometry_(geometry),
      rank_(rank),
      device_(device),
      placement_(first_placement()),
      first_expert_(first_expert),
      shared_(shared),
      contents_(geometry.slots()),
      load_(geometry.num_experts),
      table_offset_(
          round_up((geometry.slots() + shared) * sizeof(uint64_t), alignof(PlacementTable))) {
  for (int slot = 0; slot < geometry.slots(); ++slot) contents_[slot] = {placement_[rank][slot]};
  const size_t zeroed = table_offset_ + sizeof(PlacementTable);
  memory_ = world::allocate({device, zeroed + (geometry.num_experts + shared) * sizeof(Choices),
                             zeroed, stream, "the placement"});
  if (geometry.spare_slots > 0 || geometry.absent_ranks > 0 ||
      (shared > 0 && geometry.world_size > 1))
    upload(stream);
}

ExpertRange Slots::first_share(int rank) const {
  return share_of(geometry_.num_experts, geometry_.world_size + geometry_.absent_ranks, rank);
}

Placement Slots::first_placement() const {
  Placement placement(geometry_.world_size, std::vector<int32_t>(geometry_.slots(), -1));
  for (int holder = 0; holder < geometry_.world_size; ++holder) {
    const auto [first, count] = first_share(holder);
    std::iota(placement[holder].begin(), placement[holder].begin() + count, first);
  }
  return placement;
}

std::vector<int> Slots::inherit(const Slots& earlier, int shift) {
  std::vector<int> sources(contents_.size(), -1);
  for (int slot = 0; slot < first_share(rank_).count; ++slot) {
    const int expert = placement_[rank_][slot] + shift;
    const auto source = std::ranges::find_if(earlier.contents_, [&](const Content& content) {
      return content.expert == expert && !content.is_open && !content.is_outdated;
    });
    if (expert >= 0 && source != earlier.contents_.end()) {
      sources[slot] = static_cast<int>(source - earlier.contents_.begin());
    } else {
      contents_[slot] = {};
    }
  }
  find_first_stale();
  for (int i = 0; i < shared_; ++i) sources.push_back(earlier.geometry_.slots() + i);
  return sources;
}

bool Slots::is_stale(int slot) const {
  const int32_t expert = placement_[rank_][slot];
  return expert >= 0 && (expert != contents_[slot].expert || contents_[slot].is_outdated);
}

std::vector<int> Slots::stale() const {
  std::vector<int> slots;
  for (int slot = 0; slot < std::ssize(contents_); ++slot) {
    if (is_stale(slot)) slots.push_back(slot);
  }
  return slots;
}

void Slots::find_first_stale() {
  const std::vector<int> slots = stale();
  first_stale_ = slots.empty() ? -1 : slots.front();
}

void Slots::require_settled() const {
  if (is_settled_) return;
  refuse("rebalance failed on rank ", rank_, " before it learnt whether the other ranks had moved ",
         "their experts. No weights are lost. Call rebalance again on every rank.");
}

void Slots::set_settled(bool is_settled, Stream stream) {
  is_settled_ = is_settled;
  upload_header(stream);
}

void Slots::require_weights() const {
  require_settled();
  if (has_stale()) {
    const int32_t held = contents_[first_stale_].expert;
    if (contents_[first_stale_].is_outdated) {
      refuse("Slot ", first_stale_, " of rank ", rank_, " holds old weights of expert ", held,
             ", as the last update had only as many experts as the rank's first share. Call ",
             "update_weights with all that the rank serves: ", brief(own_experts()), ".");
    }
    refuse("Slot ", first_stale_, " of rank ", rank_, " has been given expert ",
           own_experts()[first_stale_], ", but ",
           held < 0 ? "not its weights" : concat("holds the weights of expert ", held),
           ". Call update_weights for it", held < 0 ? "." : ", or set_placement.");
  }
}

void Slots::bind(kernels::Batch& batch) {
  require_weights();
  for (size_t slot = 0; has_open_ && slot < contents_.size(); ++slot) {
    if (placement_[rank_][slot] >= 0) contents_[slot].is_open = false;
  }
  has_open_ = is_newly_placed_ = false;
  renewed_.clear();
  batch.placement = reinterpret_cast<const PlacementTable*>(table());
  batch.served = served();
}

void Slots::place(const Placement& placement, Stream stream) {
  collect(stream);
  placement_ = placement;
  renewed_.clear();
  is_newly_placed_ = true;
  for (size_t slot = 0; slot < contents_.size(); ++slot) {
    // Weights that are out of use would miss later updates, so they cannot come back.
    const int32_t expert = placement_[rank_][slot];
    contents_[slot] = {contents_[slot].is_open || contents_[slot].expert == expert ? expert : -1};
  }
  find_first_stale();
  upload(stream);
}

void Slots::place_filled(const Placement& placement, Stream stream) {
  collect(stream);
  demands_ids_ |= placement != placement_;
  placement_ = placement;
  renewed_.clear();
  for (size_t slot = 0; slot < contents_.size(); ++slot)
    contents_[slot] = {placement_[rank_][slot]};
  find_first_stale();
  is_settled_ = true;
  upload(stream);
}

void Slots::upload(Stream stream) {
  std::vector<std::vector<uint16_t>> holders(geometry_.num_experts + shared_);
  uint16_t slot = 0;
  for (int holder = 0; holder < geometry_.world_size; ++holder) {
    for (const int32_t expert : placement_[holder]) {
      if (expert >= 0) holders[expert].push_back(slot);
      ++slot;
    }
    for (int i = 0; i < shared_; ++i, ++slot) {
      if (holder == rank_) holders[geometry_.num_experts + i].push_back(slot);
    }
  }
  std::vector<Choices> choices(holders.size());
  for (size_t expert = 0; expert < holders.size(); ++expert) {
    if (holders[expert].empty()) holders[expert].push_back(protocol::kNoSlot);
    for (size_t turn = 0; turn < Choices::kCount; ++turn) {
      choices[expert].slots[turn] = holders[expert][turn % holders[expert].size()];
    }
  }
  gpu::copy(device_, table() + sizeof(PlacementTable), choices.data(),
            choices.size() * sizeof(Choices), stream);
  upload_header(stream);
  is_placed_ = true;
}

void Slots::upload_header(Stream stream) {
  const int stale_slot = is_settled_ ? first_stale_ : 0;
  const PlacementTable header{.in_use = 1, .stale_slot = static_cast<uint32_t>(stale_slot + 1)};
  gpu::copy(device_, table(), &header, sizeof(header), stream);
}

std::vector<int> Slots::choose_for(std::span<const int> slots, int64_t experts) const {
  const int count = geometry_.slots();
  if (slots.empty()) {
    if (experts != count && experts != std::max(1, first_share(rank_).count)) {
      refuse("The weights have ", experts, " experts, but this rank has ", count,
             " slots. Pass an expert for each, or say which slots they go to.");
    }
    std::vector<int> first(experts);
    std::iota(first.begin(), first.end(), 0);
    return first;
  }
  if (std::ssize(slots) != experts) {
    refuse("slots has ", slots.size(), " entries, but the weights have ", experts,
           " experts. Name a slot for each.");
  }
  for (const int slot : slots) {
    if (slot < 0 || slot >= count || std::ranges::count(slots, slot) > 1) {
      refuse("slots holds ", slot, ". Name slots from 0 to ", count - 1, ", each at most once.");
    }
  }
  return {slots.begin(), slots.end()};
}

std::vector<int32_t> Slots::own_experts() const {
  std::vector<int32_t> experts = placement_[rank_];
  for (int32_t& expert : experts) expert += expert < 0 ? 0 : first_expert_;
  return experts;
}

void Slots::refuse_padding(const WeightPack& weights) const {
  const auto [first, count] = first_share(rank_);
  const int64_t experts = weights.w13.shape[0];
  if (count == first_share(0).count || count == 0 || experts <= count ||
      placement_ != first_placement())
    return;
  refuse("The weights have ", experts,
         " experts and no expert_ids, but the ranks' shares are uneven, ", "and this one's is ",
         first, " to ", first + count - 1, ". Pass those, and for any more give ",
         "the pack expert_ids, with -1 for an empty slot.");
}

void Slots::require_in_order(const WeightPack& weights) const {
  const std::vector<int32_t>& ids = weights.expert_ids;
  if (ids.empty()) return refuse_padding(weights);
  require_an_id_for_each(weights);
  std::vector<int32_t> own = own_experts();
  own.resize(ids.size(), -1);
  if (ids == own) return;
  refuse("The weights are those of experts ", brief(ids), ", but this rank serves ", brief(own),
         ". Load them with this rank's rank and world_size. To run them under other ids, pass a ",
         "pack without expert_ids.");
}

std::vector<int> Slots::find(std::span<const int32_t> experts) const {
  const std::vector<int32_t> own = own_experts();
  const std::string misfit = concat("The weights are those of experts ", brief(experts),
                                    ", but this rank's slots are for ", brief(own));
  constexpr int32_t kTaken = -2;
  std::vector<int32_t> left = own;
  std::vector<int> slots;
  bool fills_gaps = true;
  for (const int32_t expert : experts) {
    const auto place = std::ranges::find(left, expert);
    if (place == left.end()) {
      refuse(misfit, ". Load those experts, each once",
             may_move() ? "; for a placement that is yet to be set, pass slots." : ".");
    }
    *place = kTaken;
    slots.push_back(static_cast<int>(place - left.begin()));
    fills_gaps &= is_stale(slots.back());
  }
  // Otherwise a new checkpoint would leave the replicas with the old one's weights.
  if (!fills_gaps && std::ranges::max(left) >= 0) {
    refuse(misfit, ", so the rest would keep their old weights. Load them all, or pass slots.");
  }
  return slots;
}

std::vector<int> Slots::choose(std::span<const int> slots, const WeightPack& weights,
                               bool was_captured) const {
  require_settled();
  const std::vector<int32_t>& ids = weights.expert_ids;
  const auto is_empty = [](int32_t expert) { return expert < 0; };
  if (weights.w13.shape[0] == 0 && slots.empty() &&
      std::ranges::all_of(placement_[rank_], is_empty))
    return {};
  if (ids.empty() && slots.empty() && demands_ids_ && placement_ != first_placement()) {
    refuse("The weights have no expert_ids, but rebalance has moved experts or a saved state has ",
           "restored them, and this rank now serves ", brief(own_experts()),
           ". Pass those, with expert_ids or slots.");
  }
  if (ids.empty() && slots.empty()) refuse_padding(weights);
  if (ids.empty()) return choose_for(slots, weights.w13.shape[0]);
  require_an_id_for_each(weights);
  if (slots.empty()) return find(ids);
  std::vector<int> chosen = choose_for(slots, weights.w13.shape[0]);
  const std::vector<int32_t> own = own_experts();
  for (size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] == own[chosen[i]]) continue;
    if (!may_move()) {
      refuse("slots puts expert ", ids[i], " in slot ", chosen[i], ", which is for expert ",
             own[chosen[i]], ", and a split layer's experts do not move. To run it under that id, ",
             "pass a pack without expert_ids.");
    }
    if (was_captured && !is_placed_) {  // Its replays do not read the table.
      refuse("slots puts expert ", ids[i], " in slot ", chosen[i], ", which is for expert ",
             own[chosen[i]], ", and a graph has captured the layer. Call set_placement first.");
    }
    if (ids[i] >= geometry_.num_experts) {
      refuse("expert_ids holds ", ids[i], ", but num_experts is ", geometry_.num_experts,
             ". Pass experts of this layer.");
    }
  }
  return chosen;
}

void Slots::outdate_others(std::span<const int> slots) {
  if (is_newly_placed_ || has_stale()) return;
  for (int slot = 0; slot < std::ssize(contents_); ++slot) {
    contents_[slot].is_outdated = placement_[rank_][slot] >= 0 && !renewed_.contains(slot) &&
                                  std::ranges::count(slots, slot) == 0;
  }
}

bool Slots::renew(std::span<const int> slots) {
  is_newly_placed_ |= has_stale() && !contents_[first_stale_].is_outdated;
  renewed_.insert(slots.begin(), slots.end());
  for (int slot = 0; slot < std::ssize(contents_); ++slot) {
    if (placement_[rank_][slot] >= 0 && !renewed_.contains(slot)) return false;
  }
  renewed_.clear();
  return !std::exchange(is_newly_placed_, false);
}

void Slots::mark_written(std::span<const int> slots, const WeightPack& weights, Stream stream) {
  // A pack that fills a stale slot is for the present placement.
  const bool is_open =
      may_move() && std::ranges::none_of(slots, [&](int slot) { return is_stale(slot); });
  for (size_t i = 0; i < slots.size(); ++i) {
    const int slot = slots[i];
    contents_[slot] = weights.expert_ids.empty() ? Content{placement_[rank_][slot], is_open}
                                                 : Content{weights.expert_ids[i] - first_expert_};
  }
  has_open_ = true;
  find_first_stale();
  if (is_placed_) upload_header(stream);
}

void Slots::collect(Stream stream) {
  std::vector<uint64_t> counts(contents_.size());
  const size_t bytes = counts.size() * sizeof(uint64_t);
  gpu::copy(device_, counts.data(), served(), bytes, stream);
  for (size_t slot = 0; slot < counts.size(); ++slot) {
    const int32_t expert = placement_[rank_][slot];
    const uint64_t count = std::exchange(counts[slot], 0);
    if (expert >= 0) load_[expert] += static_cast<int64_t>(count);
  }
  gpu::copy(device_, served(), counts.data(), bytes, stream);
}

std::vector<int64_t> Slots::load(bool reset, Stream stream) {
  collect(stream);
  return reset ? std::exchange(load_, std::vector<int64_t>(load_.size())) : load_;
}

}  // namespace moe_ep::layer
