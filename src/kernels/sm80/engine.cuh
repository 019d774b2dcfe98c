// How any GPU from sm_80 on moves and multiplies a tile: cp.async and mma.sync. See `Engine` in
// fused/concepts.cuh.
//
// 99 KB would hold only two stages with both slabs' weights. So the stages hold tokens alone, and
// weights pass through a ring of their own, one step of one slab to a bay.
#pragma once

#include <type_traits>

#include "kernels/fused/fused_moe.cuh"
#include "kernels/sm80/warp.cuh"

namespace moe_ep::kernels::sm80 {

using namespace fused;

/// Only 4-bit steps are small enough to reach this.
inline constexpr int kMostBays = 16;

struct Bays {
  ptx::Mbarrier full[kMostBays];   ///< By the weight warp's lanes.
  ptx::Mbarrier empty[kMostBays];  ///< By the compute warps.
  int count;
  int bytes;       ///< Of each.
  uint32_t start;  ///< They follow the stages.
};

/// Every encoding that meets one kind of activations. Which one is a run-time value.
template <class StepProducts>
struct AnyFormat {
  using Products = StepProducts;

  static constexpr ActivationFormat kActivation = Products::kActivation;
  static constexpr int kSlabStepBytes = 0;
  static constexpr int kMostTokens = kBlockTokens;
  static constexpr int kMostColumns = kMostTokens;
  static constexpr int kLeastCapacity = kMostTokens;
  static constexpr int kBlockStep = 16;
  static constexpr int kNarrowFc1Percent = kActivation == ActivationFormat::kFp8 ? 0 : 50;
  static constexpr bool kHasSlowHalves = false;
  static constexpr int kWindowSlabs = 0;
  static constexpr int kStageSteps = 1;
  static constexpr int kMostStages = 8;
  static constexpr bool kRowFactors = true;

  struct Bf16Scratch {
    Bays bays;
  };
  struct alignas(16) Fp8Scratch {
    float token_scales[kMostStages][kMostTokens];
    float maxima[2][kMostColumns / kBatchTokens][kComputeWarps][kWarpThreads];  ///< By tile entry.
    Bays bays;
  };
  using Scratch =
      std::conditional_t<kActivation == ActivationFormat::kFp8, Fp8Scratch, Bf16Scratch>;

  MOE_EP_HD static int stage_bytes(int tokens) {
    return round_up(larger(tokens, 1), 16) * kLineBytes;
  }
  MOE_EP_DEVICE static int scale_place(int token) { return token; }
};

/// A step's codes, and then its scales if it is in FP8 blocks.
MOE_EP_HD constexpr int bay_bytes(int step_bytes) { return step_bytes + kLineBytes; }

/// A place in a ring and the parity of its lap, in one register. The products leave no more.
struct RingPlace {
  uint32_t bits = 0;

  [[nodiscard]] MOE_EP_DEVICE int index() const { return static_cast<int>(bits / 2); }
  [[nodiscard]] MOE_EP_DEVICE uint32_t parity() const { return bits % 2; }
  MOE_EP_DEVICE void advance(int count) { bits = index() + 1 == count ? parity() ^ 1 : bits + 2; }
};

/// One role's place among the bays.
template <class Format>
class BayCursor {
 public:
  MOE_EP_DEVICE explicit BayCursor(const Params& /*params*/) {}

  MOE_EP_DEVICE void shape(bool /*scheduled*/) {}

  [[nodiscard]] MOE_EP_DEVICE uint32_t address() const {
    return bays().start + place_.index() * bays().bytes;
  }
  [[nodiscard]] MOE_EP_DEVICE PackedStep step() const {
    const auto* codes = static_cast<const std::byte*>(__cvta_shared_to_generic(address()));
    return {codes, reinterpret_cast<const float*>(codes + kOperandStepBytes)};
  }

  MOE_EP_DEVICE void wait_empty() const { bays().empty[place_.index()].wait(place_.parity() ^ 1); }
  MOE_EP_DEVICE void wait_full() const { bays().full[place_.index()].wait(place_.parity()); }

  /// These two move on to the next bay.
  MOE_EP_DEVICE void fill() {
    bays().full[place_.index()].arrive_after_copies();
    advance();
  }
  MOE_EP_DEVICE void release() {
    __syncwarp();
    if (lane_id() == 0) bays().empty[place_.index()].arrive();
    advance();
  }

  /// For the other warpgroup's slab. A warp that skipped a phase could mistake its parity.
  MOE_EP_DEVICE void pass() {
    wait_full();
    release();
  }

 private:
  MOE_EP_DEVICE static Bays& bays() { return control_block<Format>().scratch.bays; }

  MOE_EP_DEVICE void advance() { place_.advance(bays().count); }

  RingPlace place_;
};

/// A compute warp's place among the stages and the bays.
template <class Format>
struct ProductCursor {
  MOE_EP_DEVICE explicit ProductCursor(const Params& params) : bays(params) {}

  MOE_EP_DEVICE void shape(bool /*scheduled*/) {}
  MOE_EP_DEVICE void wait_full() const {
    control_block<Format>().full[stage.index()].wait(stage.parity());
  }
  MOE_EP_DEVICE static void release(int index) { RingCursor<Format>::release(index); }
  MOE_EP_DEVICE void advance() { stage.advance(control_block<Format>().stages); }

  RingPlace stage;
  BayCursor<Format> bays;
};

/// Pulls rows through registers, which the portable kernel does not take from its loaders.
template <class Format>
struct DirectPuller {
  static constexpr int kLeastBytes = 0;

  MOE_EP_DEVICE explicit DirectPuller(const Params& /*params*/) {}

  MOE_EP_DEVICE static void copy(const Params& params, const Tile& block, protocol::Range tokens) {
    copy_directly<Format, WarpTeam, 4>(params.job.call, block, tokens);
  }
};

template <class Format>
struct Engine {
  using WeightCursor = BayCursor<Format>;
  using Cursor = ProductCursor<Format>;
  using Puller = DirectPuller<Format>;
  using Copier = DirectCopier;

  static constexpr bool kCopiesInBulk = false;
  static constexpr bool kWarmsUp = false;
  static constexpr bool kFp8 = Format::kActivation == ActivationFormat::kFp8;

  MOE_EP_DEVICE static void init_barriers() {
    Bays& bays = control_block<Format>().scratch.bays;
    if (thread_id() < kMostBays) {
      bays.full[thread_id()].init(kWarpThreads);
      bays.empty[thread_id()].init(kComputeWarps);
    }
  }
  MOE_EP_DEVICE static void begin_loading() {}
  MOE_EP_DEVICE static void begin_tiles() {}

  /// Tokens reach at least as far ahead as a whole tile's weights, and get what the bays leave.
  MOE_EP_DEVICE static void shape_ring(const Params& params, int room) {
    Control<Format>& control = control_block<Format>();
    const int stage = Format::stage_bytes(control.work.schedule.most_tokens);
    const int bay = bay_bytes(params.job.weight_layout.matrices[0].step_bytes);
    const int least_stages = smaller(room / (2 * bay + stage) + 1, Format::kMostStages);
    const int bays = smaller((room - least_stages * stage) / bay, kMostBays);
    control.stage_bytes = stage;
    control.stages = smaller((room - bays * bay) / stage, Format::kMostStages);
    control.scratch.bays.count = bays;
    control.scratch.bays.bytes = bay;
    control.scratch.bays.start =
        ptx::shared_address(&control) + params.ring_offset + control.stages * stage;
  }

  /// Loads a tile's weights, and returns the next ticket.
  MOE_EP_DEVICE static int load_tile_weights(const Params& params, const Tile& tile,
                                             WeightCursor& bays, int /*later*/) {
    const Job& job = params.job;
    const MatrixLayout& matrix = job.weight_layout.of(tile.phase);
    const int own = lane_id() * kChunkBytes;
    const int steps = matrix.steps;
    const int step_bytes = matrix.step_bytes;
    const std::byte* codes = job.weights_of(tile) + matrix.codes_at(tile.first_slab, 0) + own;
    const std::byte* scales = job.weights_of(tile) + matrix.scales_at(tile.first_slab, 0);
    int ticket = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      if (step == steps - 1 && own == 0) {
        ticket = protocol::take_ticket(job.call.counters().tile_ticket);
      }
#pragma unroll 1
      for (int slab = 0; slab < tile.slabs; ++slab) {
        const std::byte* from = codes + slab * steps * step_bytes;
        const uint32_t to = bays.address() + own;
        bays.wait_empty();
        __syncwarp();
        if constexpr (kInPlace<Format>) {
          gather_step(in_place(params).weights.of(tile.phase), tile.expert, tile.first_slab + slab,
                      step, bays.address());
        } else if (step_bytes == kOperandStepBytes) {
          copy_lines<kOperandStepBytes>(to, from);
          if (kFp8 && own == 0) ptx::copy_16(to + kOperandStepBytes, scales + slab * kScaleBytes);
        } else if (!kFp8 && step_bytes == sizeof(TwelveBitStep)) {
          copy_expanded<sizeof(TwelveBitStep::codes)>(to, from, step_bytes - own);
        } else if (kFp8 || step_bytes == sizeof(ByteStep)) {
          copy_expanded<sizeof(Fp8Step::codes)>(to, from, step_bytes - own);
        } else {
          copy_expanded<sizeof(Bf16Step<4>::codes)>(to, from, step_bytes - own);
        }
        bays.fill();
      }
      codes += step_bytes;
      scales += matrix.slabs * kScaleBytes;
    }
    return ticket;
  }

  /// Loads a tile's tokens that lie in order and swizzled.
  template <class Team>
  MOE_EP_DEVICE static void copy_block(const Params& params, const BlockBuffer& buffer,
                                       const Tile& tile, RingCursor<Format>& ring) {
    const Call& call = params.job.call;
    const int thread = Team::index();
    const int tokens = tile.tokens;
    const std::byte* lines = codes_at(call, buffer, tile, 0);
    const float* scales = scales_at(call, buffer, tile, 0);
#pragma unroll 1
    for (int step = 0; step < buffer.lines; ++step, ring.advance()) {
      ring.wait_empty();
#pragma unroll 1
      for (int byte = thread * kChunkBytes; byte < tokens * kLineBytes;
           byte += Team::size() * kChunkBytes) {
        ptx::copy_16(ring.tokens() + byte, lines + byte);
      }
      if constexpr (kFp8) {
        float* to = control_block<Format>().scratch.token_scales[ring.stage()];
#pragma unroll
        for (int first = 0; first < Format::kMostTokens; first += Team::size()) {
          const int token = first + thread;
          ptx::copy_4(ptx::shared_address(to + token), scales + token, token < tokens);
        }
      }
      ring.template arrive_after_copies<Team>();
      lines += tokens * kLineBytes;
      scales += tokens;
    }
  }

  template <class Emulator>
  MOE_EP_DEVICE static void run_tile(const Params& params, const TileEntry<Format>& entry,
                                     Cursor& ring) {
    const WeightLayout& layout = params.job.weight_layout;
    const Tile& tile = entry.tile;
    // The products leave few registers, so the loop reads all that it can again where it needs it.
    const auto group = [] { return thread_id() / kGroupThreads; };
    Sums sums = {};
#pragma unroll 1
    for (int left = layout.of(tile.phase).steps; left > 0; --left) {
      if (group() == 1) ring.bays.pass();
      if (group() < tile.slabs) {
        const int thread = thread_id() % kGroupThreads;
        Warp warp;
        typename Format::Products products;
        ring.bays.wait_full();
        __syncwarp();
        PackedStep step = ring.bays.step();
        step.pool =
            layout.of(tile.phase).pool(params.job.weights_of(tile), tile.first_slab + group());
        products.load(warp, kInPlace<Format> ? kInPlaceEncoding : layout.encoding, step, thread);
        ring.bays.release();
        if (group() + 1 < tile.slabs) ring.bays.pass();
        ring.wait_full();
        __syncwarp();
        products.add_to(sums, warp, tokens_in(params, ring.stage.index(), tile.tokens), thread);
      } else {
        ring.wait_full();
      }
      ring.release(ring.stage.index());
      ring.advance();
    }
    store_column_tile<Emulator>(params, entry, sums, Seat::here().group < tile.slabs);
  }

 private:
  using TwelveBitStep = encodings::Bf16In12Bits::Step;

  static constexpr Encoding kInPlaceEncoding =
      kFp8 ? kEncodingOf<encodings::E4m3Blocks> : Encoding::kBf16;
  static constexpr int kScaleBytes = kScalesPerStep * sizeof(float);
  static constexpr int kCopyBytes = kWarpThreads * kChunkBytes;
  static_assert(sizeof(Fp8Step::scales) <= kCopyBytes && sizeof(Bf16Step<4>::scales) <= kCopyBytes);
  static_assert(sizeof(ByteStep::codes) == sizeof(Fp8Step::codes));

  /// Both addresses are of this lane's first chunk.
  template <int kBytes>
  MOE_EP_DEVICE static void copy_lines(uint32_t to, const std::byte* from) {
#pragma unroll
    for (int byte = 0; byte < kBytes; byte += kCopyBytes) ptx::copy_16(to + byte, from + byte);
  }

  /// Likewise. The scales follow the codes, and are one copy at most.
  template <int kCodeBytes>
  MOE_EP_DEVICE static void copy_expanded(uint32_t to, const std::byte* from, int bytes_left) {
    copy_lines<kCodeBytes>(to, from);
    if (kCodeBytes < bytes_left) ptx::copy_16(to + kCodeBytes, from + kCodeBytes);
  }

  /// A step of weights in place, with its scales. Eight lanes copy each line.
  MOE_EP_DEVICE static void gather_step(const StoredMatrix& matrix, int expert, int slab, int step,
                                        uint32_t to) {
    const int lane = lane_id();
#pragma unroll
    for (int first = 0; first < kSlabRows; first += 4) {
      const int line = first + lane / 8;
      const StoredChunk chunk = matrix.chunk<Format::kStorage>(expert, slab, step, line, lane % 8);
      ptx::copy_16(to + line * kLineBytes + swizzled(line, lane % 8 * kChunkBytes), chunk.address,
                   chunk.is_padding ? 0 : kChunkBytes, true);
    }
    if (kFp8 && lane < kScalesPerStep) {
      const StoredScale scale = matrix.scale(expert, slab, lane);
      ptx::copy_4(to + kOperandStepBytes + lane * sizeof(float),
                  scale.address + step * scale.stride);
    }
  }

  MOE_EP_DEVICE static TokenStep tokens_in(const Params& params, int stage, int count) {
    const Control<Format>& control = control_block<Format>();
    const std::byte* lines = reinterpret_cast<const std::byte*>(&control) +
                             (params.ring_offset + stage * control.stage_bytes);
    if constexpr (kFp8) {
      return {lines, control.scratch.token_scales[stage], count};
    } else {
      return {lines, nullptr, count};
    }
  }
};

}  // namespace moe_ep::kernels::sm80
