// The expert-parallel MoE layer whose forward is one kernel launch per rank.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "moe_ep/config.h"
#include "moe_ep/faults.h"
#include "moe_ep/placement.h"
#include "moe_ep/tensor.h"
#include "moe_ep/timeline.h"
#include "moe_ep/tuning.h"
#include "moe_ep/weights.h"
#include "moe_ep/world.h"

namespace moe_ep {

class CallLock;

/// What a layer runs, and the memory that it takes on its device.
struct LayerInfo {
  std::string kernel;  ///< Such as "sm90_fp8_block" or "cpu_bf16".
  Device device;
  WeightFormat weight_format = WeightFormat::kBf16;
  ActivationFormat activation_format = ActivationFormat::kBf16;
  ActivationKind activation = ActivationKind::kSwiglu;
  int workers = 0;                 ///< SMs on the GPU, threads on the CPU.
  Knobs knobs;                     ///< Those that are not left to the kernel.
  int shared_slots = 0;            ///< Those that the shared expert fills.
  size_t packed_weight_bytes = 0;  ///< This rank's experts in the kernel's layout.
  size_t workspace_bytes = 0;      ///< Shared with like layers.
  size_t peak_build_bytes = 0;     ///< The most that construction held at once, the source aside.

  int hosts = 1;
  std::string network;  ///< With several hosts: how rows travel between them, and why.

  // How the weights in use differ from those given. An error is the relative L2 change of this
  // rank's worst matrix, and 0 for an exact step.
  double conversion_error = 0;     ///< From converting them to `weight_format`.
  double packing_error = 0;        ///< From folding MXFP8's scales, or rounding INT4 to bf16.
  std::vector<std::string> notes;  ///< A sentence for each such step.
  std::string
      warning;  ///< Empty, or why the layer takes a slower path than its format's usual one.
};

struct RebalanceOptions {
  std::optional<std::vector<int64_t>> load;  ///< [E], the same on all ranks. Empty: their counts.
  double tolerance = kUsualTolerance;
};

/// What `rebalance` did. An imbalance is the busiest rank's share of the load over the mean.
struct Rebalancing {
  int moved = 0;  ///< The slots, of all ranks, that received another expert.
  double imbalance_before = 1;
  double imbalance_after = 1;
};

/// Experts as a layer holds them, bit for bit. Those of several ranks can be merged.
struct SavedWeights {
  std::string layout;                     ///< A version, the format, the sizes and the formula.
  std::map<int32_t, TensorView> experts;  ///< By id: dense uint8 [bytes].
  std::vector<Tensor> tensors;            ///< What those view, unless the caller keeps it.
};

/// What each expert of `weights` would take in a layer's packed copy. Reads no values. MXFP8 takes
/// more if its scales turn out not to fold.
[[nodiscard]] size_t packed_expert_bytes(const FleetParams& fleet, const WeightPack& weights,
                                         const MegaConfig& config);

/// The slots that a shared expert, a pack of one, would fill in a layer of these routed experts:
/// its width over theirs. 0 if it needs a layer of its own, as it would be rounded further there,
/// has another formula, or has no room beside `config.top_k` routes. Reads no values.
[[nodiscard]] int shared_expert_slots(const Bootstrap& bootstrap, const FleetParams& fleet,
                                      const WeightPack& weights, const MegaConfig& config,
                                      const WeightPack& shared);

/// One rank's part of a layer. Every rank builds its layers, and calls them, in the same order.
/// Ranks that call different layers all fail. Threads take turns at a layer, and a forked process
/// is refused.
class MegaLayer {
 public:
  /// Collective. If any rank's arguments are bad, or differ from the others', every rank throws.
  /// The layer keeps its own copy of the weights.
  ///
  /// Every rank runs a `shared` expert on its own tokens. Its n `shared_expert_slots` have the ids
  /// E to E + n - 1, so a token takes it by n more routes, which `top_k` counts. Placements, the
  /// load, and the functions that update, save and read weights know only the routed experts.
  MegaLayer(const Bootstrap& bootstrap, const FleetParams& fleet, const WeightPack& weights,
            const MegaConfig& config, const WeightPack* shared = nullptr);

  /// The half of construction that needs no other rank: it validates, and packs the weights. The
  /// bootstrap need not be able to reach the other ranks yet. Call `connect` before `forward`.
  [[nodiscard]] static MegaLayer prepare(const Bootstrap& bootstrap, const FleetParams& fleet,
                                         const WeightPack& weights, const MegaConfig& config,
                                         const WeightPack* shared = nullptr);

  /// The collective half of construction. The rank and world size are those given to `prepare`.
  /// Unlike the constructor, it throws if some ranks could fold their MXFP8 scales and others not.
  void connect(const Bootstrap& bootstrap);

  /// Moves the layer to another group, in which it is collective: there, new ranks construct
  /// theirs. It waits for no rank of the old group, and a refusal changes nothing. The placement,
  /// the mask and the load start anew, and graphs that hold the layer must be captured again.
  ///
  /// Experts that the rank holds already are kept. Returns the slots of the others, which need
  /// `update_weights` before the next call. A `capacity` replaces the config's.
  std::vector<int> update_topology(const Bootstrap& bootstrap, std::optional<int> capacity = {});

  /// Takes the place of construction, or of `connect`, on a rank that cannot build its layer, so
  /// that the other ranks throw with `reason` instead of waiting. Throws nothing itself.
  static void abandon(const Bootstrap& bootstrap, std::string_view reason) noexcept;

  MegaLayer(MegaLayer&&) noexcept;
  MegaLayer& operator=(MegaLayer&&) noexcept;
  MegaLayer(const MegaLayer&) = delete;
  MegaLayer& operator=(const MegaLayer&) = delete;
  ~MegaLayer();

  /// Collective. `hidden_states` and `output` are bf16 [T, H] and aligned to 16 bytes; `topk_ids`
  /// is int32 or int64 [T, K], and `topk_weights` float32 [T, K]. All are dense and on the layer's
  /// device, and `output` overlaps no input. T may be 0 and may differ between ranks.
  ///
  /// On the GPU it queues one kernel on `stream`, with no allocation and no wait for the device,
  /// and can be captured in a graph. On the CPU it returns when `output` is ready.
  ///
  /// If a peer stays silent past the deadline or calls another layer, `output` is NaN, and the
  /// error is a TransportError. A token with an id out of range is NaN, and the error is a
  /// RoutingError. On the CPU the call itself throws these. On a GPU the next `forward`, `check`,
  /// `raise_recorded_errors` or `destroy` does. A `forward` that throws RoutingError has been made.
  ///
  /// Without `Emulation::quantize_input`, `hidden_states` holds codes and `extras` their scales.
  void forward(const TensorView& hidden_states, const TensorView& topk_ids,
               const TensorView& topk_weights, const TensorView& output, Stream stream = nullptr,
               const CallExtras& extras = {});

  /// Waits for this layer's queued calls and for `stream` (where graphs that hold the layer were
  /// replayed). Then does as `raise_recorded_errors`.
  void check(Stream stream = nullptr);

  /// Throws TransportError if a call has failed, as every `forward` does until `resynchronize`, or
  /// else RoutingError, once, if an expert id was out of range. It only reads host memory, and so
  /// sees the calls that have run by now.
  void raise_recorded_errors();

  /// Collective over all ranks, masked ones too. Puts the layers that share this one's workspace in
  /// step again, after any failure. Their weights and graphs stay valid, and no rank stays masked.
  /// It waits for queued calls and for the bootstrap's stream. A peer that makes another call
  /// instead gets a TransportError at once, and can then call this.
  void resynchronize(const Bootstrap& bootstrap);

  /// For a wrapper that refuses a call before it reaches `forward`, which counts its own refusals.
  /// Ranks that differ both in that count and in their calls of `update_weights` fail.
  void count_refusal(Stream stream = nullptr);

  /// For profiling: `forward` and `check`, with a record of this rank's work and waits. The other
  /// ranks may call either `trace` or `forward`. It allocates and waits, so it cannot be captured.
  /// It takes no `CallExtras`.
  [[nodiscard]] Timeline trace(const TensorView& hidden_states, const TensorView& topk_ids,
                               const TensorView& topk_weights, const TensorView& output,
                               Stream stream = nullptr, const TraceOptions& options = {});

  /// Replaces the knobs of later calls. Not collective. A graph keeps those of its capture.
  void set_knobs(const Knobs& knobs);

  /// Collective. Times `forward` with these arguments under other knobs, starting from the present
  /// ones, and keeps the fastest. It waits, so it cannot be captured. Empty, with nothing changed,
  /// if no rank has tokens.
  std::optional<Tuning> tune(const Bootstrap& bootstrap, const TensorView& hidden_states,
                             const TensorView& topk_ids, const TensorView& topk_weights,
                             const TensorView& output, Stream stream = nullptr,
                             const CallExtras& extras = {}, const TuneOptions& options = {});

  // The next eight wait for queued calls and for their stream. They change the layer in place, so
  // graphs that hold it follow.

  /// Not collective. Writes the experts of `weights` to `slots`, or without these to the rank's
  /// first slots, of which they must fill its share or all. They are converted as construction
  /// would. A refusal changes nothing.
  void update_weights(const WeightPack& weights, std::span<const int> slots = {},
                      Stream stream = nullptr);

  /// Likewise for the shared expert, in the format and the width that it was built with.
  void update_shared_expert(const WeightPack& shared, Stream stream = nullptr);

  /// Collective: all ranks pass the same, between the same two calls. Callers keep their expert
  /// ids. A slot whose expert changes needs `update_weights`, just before or after; until then
  /// `forward` refuses. Without `spare_slots` or `masks_ranks`, the first must precede any capture.
  void set_placement(const Bootstrap& bootstrap, const Placement& placement);

  /// Collective, between the same two calls. Sums the ranks' `expert_load`, revises the placement
  /// as `plan_placement` does, moves the experts' weights between the ranks, and resets the counts.
  /// It needs room for two more experts. Without `spare_slots` or `masks_ranks`, the first must
  /// precede any capture.
  ///
  /// If it throws, no weights are lost, and the ranks share a whole placement, perhaps one part of
  /// the way. A rank that cannot tell which refuses its calls until all ranks call this again.
  Rebalancing rebalance(const Bootstrap& bootstrap, const RebalanceOptions& options = {});

  /// Not collective. A copy of this rank's experts in host memory.
  [[nodiscard]] SavedWeights save_weights(Stream stream = nullptr);

  /// Not collective. Takes the experts that the placement gives this rank, from the host or from
  /// the layer's device, and ignores others. A refusal changes nothing.
  void load_weights(const SavedWeights& saved, Stream stream = nullptr);

  /// Not collective. The weights that the layer computes with, in host memory, for the experts in
  /// `slots`, or without these for all of this rank's. The pack names its experts. It is in the
  /// layer's format, or float32 for bf16 and the MX formats.
  [[nodiscard]] OwnedWeightPack read_weights(std::span<const int> slots = {},
                                             Stream stream = nullptr);

  /// Not collective, and before any capture. Moves the packed weights into `storage`, dense uint8
  /// [slots, bytes] on the layer's device, and frees the layer's own. The caller keeps it alive.
  /// A shared expert's slots come last. Each row is a whole expert, and calls read whatever the
  /// rows hold then.
  void move_weights_into(const TensorView& storage, Stream stream = nullptr);

  /// For each of the E experts, the routes that this rank has computed since the last reset.
  [[nodiscard]] std::vector<int64_t> expert_load(bool reset = false, Stream stream = nullptr);

  /// Whether later calls add to `expert_load`, as they do at first. A graph keeps the choice of its
  /// capture.
  void count_load(bool counts);

  /// Makes a lone rank's later short calls programmatic dependent launches, which overlap the end
  /// of the kernel before them, such as a `BlockRouter`'s. They touch no memory until that has
  /// ended.
  void launch_early(bool early);

  [[nodiscard]] Placement placement() const;

  /// Like layers share it. Valid until `destroy`. Throws FaultToleranceUnsupportedError without
  /// `masks_ranks`.
  [[nodiscard]] FaultMask& faults();

  [[nodiscard]] LayerInfo describe() const;

  /// False after `prepare` until `connect`, and after `destroy`.
  [[nodiscard]] bool connected() const;

  /// Waits for this layer's queued calls and frees its memory. Not collective; repeatable. Graphs
  /// that hold the layer must have finished, and must not be replayed afterwards. It then
  /// throws any recorded error that nothing has thrown yet, which the destructor prints instead.
  void destroy();

 private:
  struct State;

  explicit MegaLayer(std::unique_ptr<State> state);
  [[nodiscard]] State& state(const char* function) const;
  [[nodiscard]] std::unique_lock<std::recursive_mutex> take_turn(const char* function) const;

  /// `forward`, without its report of errors.
  void launch(const TensorView& hidden_states, const TensorView& topk_ids,
              const TensorView& topk_weights, const TensorView& output, Stream stream,
              const CallExtras& extras);

  std::shared_ptr<CallLock> lock_;
  std::unique_ptr<State> state_;
};

}  // namespace moe_ep
