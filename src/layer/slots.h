// Which expert each of a layer's slots holds, and how many routes each has served.
#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <vector>

#include "kernels/kernel.h"
#include "moe_ep/placement.h"
#include "moe_ep/weights.h"
#include "world/buffer.h"

namespace moe_ep::layer {

/// The layer's device must be current, and no call of the layer under way, except in `bind`.
class Slots {
 public:
  Slots() = default;

  /// Each rank starts with its share of the experts, in order, and then its spare slots.
  /// The split path's experts are numbered from 0 in `geometry`, and from `first_expert` in packs.
  /// Only the table and `inherit` know of the `shared` slots that follow a rank's others.
  Slots(const protocol::Geometry& geometry, int rank, Device device, Stream stream,
        int first_expert = 0, int shared = 0);

  /// For new slots: the slot of `earlier` that holds each one's expert, or -1, which leaves it
  /// stale. `shift` turns an id here into one there.
  [[nodiscard]] std::vector<int> inherit(const Slots& earlier, int shift);

  /// Those that do not hold the weights of the expert that the placement gives them.
  [[nodiscard]] std::vector<int> stale() const;
  [[nodiscard]] bool has_stale() const { return first_stale_ >= 0; }

  /// Throws ConfigError if a slot is stale, or the slots are unsettled.
  void require_weights() const;

  /// Does as `require_weights`. A graph's replay learns that from the table.
  void bind(kernels::Batch& batch);

  /// The slots whose experts change become stale.
  void place(const Placement& placement, Stream stream);

  /// For slots that already hold the placement's weights. Settles them.
  void place_filled(const Placement& placement, Stream stream);

  /// Slots are unsettled while the other ranks may have another placement. Calls then fail.
  void set_settled(bool is_settled, Stream stream);
  void require_settled() const;

  /// By slot, and numbered as in packs.
  [[nodiscard]] std::vector<int32_t> own_experts() const;

  [[nodiscard]] bool is_placed() const { return is_placed_; }
  [[nodiscard]] const Placement& placement() const { return placement_; }

  /// Throws ConfigError if the pack names other experts than those of this rank's first slots.
  void require_in_order(const WeightPack& weights) const;

  /// The slots that a pack's experts go to: `slots` once it is checked, or else those that the
  /// placement gives the experts that it names, or else the first.
  [[nodiscard]] std::vector<int> choose(std::span<const int> slots, const WeightPack& weights,
                                        bool was_captured = false) const;
  /// Comes before `mark_written`. True if all the rank's experts have now been written since its
  /// last call, in however many steps. That is an update, which ranks in step make equally often.
  /// The writes that follow a new placement are none, since only some ranks need them.
  [[nodiscard]] bool renew(std::span<const int> slots);
  void mark_written(std::span<const int> slots, const WeightPack& weights, Stream stream);

  /// Comes before `renew`, for a pack that was meant to be all of the rank's experts. If it is an
  /// update, the slots that it misses become stale, as they would go on with older weights.
  void outdate_others(std::span<const int> slots);

  /// The layer is about to fill stale slots by itself, so its caller may not know what they hold.
  void demand_ids() { demands_ids_ |= has_stale(); }

  /// By expert.
  [[nodiscard]] std::vector<int64_t> load(bool reset, Stream stream);

 private:
  struct Content {
    int32_t expert = -1;  ///< Whose weights the slot holds.

    /// They came without an id, and no call has used them, so they may be the next placement's.
    bool is_open = false;
    bool is_outdated = false;
  };

  [[nodiscard]] bool may_move() const { return !geometry_.rows.are_received; }
  [[nodiscard]] ExpertRange first_share(int rank) const;
  [[nodiscard]] Placement first_placement() const;
  [[nodiscard]] bool is_stale(int slot) const;
  /// A bare pack that fills a smaller share's slots may have been cut from padded experts, and
  /// would then start at the wrong one.
  void refuse_padding(const WeightPack& weights) const;
  [[nodiscard]] std::vector<int> choose_for(std::span<const int> slots, int64_t experts) const;
  [[nodiscard]] std::vector<int> find(std::span<const int32_t> experts) const;
  void find_first_stale();
  void upload(Stream stream);
  void upload_header(Stream stream);
  void collect(Stream stream);
  [[nodiscard]] uint64_t* served() const { return reinterpret_cast<uint64_t*>(memory_.get()); }
  [[nodiscard]] std::byte* table() const { return memory_.get() + table_offset_; }

  protocol::Geometry geometry_;
  int rank_ = 0;
  Device device_;
  Placement placement_;
  bool is_placed_ = false;  ///< Whether calls have to read the table.
  bool is_settled_ = true;
  bool demands_ids_ = false;
  int first_expert_ = 0;
  int shared_ = 0;
  std::vector<Content> contents_;
  int first_stale_ = -1;
  bool has_open_ = false;
  std::set<int> renewed_;
  bool is_newly_placed_ = false;
  std::vector<int64_t> load_;  ///< What has been taken from the device's counts.
  size_t table_offset_ = 0;
  world::Buffer memory_;
};

}  // namespace moe_ep::layer
