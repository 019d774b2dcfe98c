#include "layer/forecast.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "core/limits.h"
#include "layer/experts.h"
#include "layer/placement.h"
#include "layer/recipe.h"
#include "relay/relay.h"
#include "transports/fleet_state.h"

namespace moe_ep::layer {
namespace {

// Assumed, since one GPU cannot measure them. The first two are what pplx-kernels' README gives for
// an NCCL all-to-all of one token, less the time of its bytes.
constexpr double kNodeExchangeUs = 20;
constexpr double kNetworkExchangeUs = 75;
constexpr double kHostWaitUs = 20;
// From a kernel's signal to its peer's. The proxies add what proxy_bench measures on an H100.
// NIXL's notification follows a flush, so the network is crossed three times, at an assumed 3 us
// each.
constexpr double kProxyUs = 5.1 + 3 * 3;

// What the first tile of every SM needs: about a patch of full blocks.
constexpr double kFirstPulledRows = 1280;

/// What a layer would choose for these weights, by the code that it would choose with.
kernels::KernelSpec spec_of(const Scenario& scenario) {
  const auto& [fleet, config, deployment, calibration] = scenario;
  validate_config(fleet, config, 1);
  check_range("The number of GPUs", deployment.gpus, protocol::kMaxExperts);
  check_range("top_k", config.top_k, fleet.num_experts);
  check_range("tokens", deployment.tokens, fleet.max_tokens_per_rank);
  const int64_t hidden = fleet.token_hidden_size;
  const int64_t inner = config.intermediate_size;
  const int64_t parts = config.activation == ActivationKind::kRelu2 ? 1 : 2;
  const kernels::KernelSpec spec{
      .geometry = {.world_size = deployment.gpus,
                   .num_experts = static_cast<int>(fleet.num_experts),
                   .max_tokens = static_cast<int>(fleet.max_tokens_per_rank),
                   .top_k = static_cast<int>(config.top_k),
                   .hidden = static_cast<int>(hidden),
                   .intermediate = static_cast<int>(inner),
                   .spare_slots = padding_slots(fleet.num_experts, deployment.gpus)},
      .activation = config.activation,
      .has_biases = config.activation == ActivationKind::kSwigluOai};
  uint16_t unread = 0;  // A pack needs an address, though planning looks at its shapes alone.
  const WeightPack source{
      .w13 = dense_view(&unread, DType::kBFloat16, {}, {1, parts * inner, hidden}),
      .w2 = dense_view(&unread, DType::kBFloat16, {}, {1, hidden, inner})};
  return make_recipe(spec, source, WeightFormat::kBf16, config).spec;
}

std::string obstacle_of(const Scenario& scenario, const Path& path) {
  const Deployment& deployment = scenario.deployment;
  const bool is_peer = path && path->transport == TransportKind::kPeer;
  if (is_peer && deployment.gpus > deployment.gpus_per_node) {
    return "reaches the GPUs of one host only";
  }
  if (path && scenario.fleet.num_experts % deployment.gpus != 0) {
    return concat("needs a number of GPUs that divides the ", scenario.fleet.num_experts,
                  " experts");
  }
  if ((!path || is_peer) &&
      std::min(deployment.gpus, deployment.gpus_per_node) > protocol::kMaxRanks) {
    return concat("takes at most ", protocol::kMaxRanks, " ranks on a host");
  }
  if (deployment.gpus > comm::kMaxRanksInAll &&
      (!path || path->transport == TransportKind::kNixlEp)) {
    return concat("takes at most ", comm::kMaxRanksInAll, " ranks");
  }
  if (path && path->layout == DispatchLayout::kExpertMajor && scenario.config.top_k > 1 &&
      scenario.config.route_weighting != RouteWeighting::kInCombine) {
    return "weights the inputs only with a top-k of 1";
  }
  return {};
}

world::Hosts hosts_of(const Deployment& deployment) {
  std::vector<std::string> names(deployment.gpus);
  for (int rank = 0; std::string& name : names) name = concat(rank++ / deployment.gpus_per_node);
  return world::Hosts(names);
}

/// Times of the busiest rank, where each token picks its experts uniformly.
class Forecaster {
 public:
  Forecaster(const Scenario& scenario, const kernels::KernelSpec& spec)
      : card_(scenario.calibration),
        site_(scenario.deployment),
        sizes_(spec.geometry),
        expert_bytes_(static_cast<double>(kernels::packed_expert_bytes(spec))),
        row_flop_((spec.activation == ActivationKind::kRelu2 ? 4.0 : 6.0) * sizes_.hidden *
                  sizes_.intermediate),
        tokens_(static_cast<double>(site_.tokens)),
        result_bytes_(2.0 * sizes_.hidden) {
    const double ranks = site_.gpus;
    const double experts = sizes_.num_experts;
    const double local = sizes_.slots();
    // The largest of this many normal draws, in standard deviations. Within 0.08 for 2 to 256.
    const double luck = std::max(0.0, std::sqrt(2 * std::log(ranks)) - 0.55);
    const double hit = 1 - std::pow(1 - sizes_.top_k / experts, ranks * tokens_);
    experts_hit_ = std::min(local, local * hit + luck * std::sqrt(local * hit * (1 - hit)));
    const double mean = tokens_ * sizes_.top_k * (ranks * local / experts);
    routes_ = std::min(mean * site_.imbalance + luck * std::sqrt(mean * (1 - 1 / ranks)),
                       ranks * tokens_ * std::min<double>(sizes_.top_k, local));
    visitors_ = ranks * tokens_ * std::min(1.0, share_that_visits(sizes_.slots()) * routes_ / mean);
  }

  void time_mega(Forecast& result) const {
    time_on_host(result, protocol::make_layout(sizes_), site_.tokens, tokens_, site_.gpus);
  }

  /// Follows the order of relay/call.cpp, on ranks that are all alike. Transfers leave one at a
  /// time. `forecaster_of(tokens)` gives that of a round.
  template <class ForecasterOf>
  void time_across_hosts(Forecast& result, const relay::Plan& plan, const world::Hosts& hosts,
                         ForecasterOf forecaster_of) const {
    const relay::Schedule schedule = plan.schedule(static_cast<int>(site_.tokens));
    const auto visits = [&](int host) {
      int experts = 0;
      for (const int rank : hosts.members(host)) {
        experts += share_of(sizes_.num_experts, site_.gpus, rank).count;
      }
      return share_that_visits(experts);
    };
    const auto sources_on = [&](int host) {
      return static_cast<int>(
          relay::Partners(hosts, hosts.members(host).front(), false).sources.size());
    };
    const auto relayed_on = [&](int host) { return sources_on(host) * visits(host); };
    const int last = hosts.count() - 1;
    double sent = 0;
    for (int host = 0; host < last; ++host) sent += visits(host);
    // The last host has the fewest ranks to relay, and the first the most experts.
    const int busiest = relayed_on(0) > relayed_on(last) ? 0 : last;
    const double relayed = relayed_on(busiest);
    result.dispatch_network_bytes = sent * tokens_ * plan.record.bytes;
    result.combine_network_bytes = sent * tokens_ * result_bytes_;
    const double crossing = tokens_ * std::max(sent, relayed);
    result.dispatch_link_us = crossing * plan.record.bytes / site_.network_rate;
    result.combine_link_us = crossing * result_bytes_ / site_.network_rate;

    double network_us = 0;                             // When it is free.
    std::vector<double> arrivals_us(schedule.chunks);  // Of the records, and then of the results.
    const auto transfer = [&](int chunk, double link_us) {
      network_us = std::max(network_us, result.us()) + link_us / schedule.chunks;
      arrivals_us[chunk] = network_us + kProxyUs;
    };
    const auto wait_us = [&](int chunk) { return std::max(0.0, arrivals_us[chunk] - result.us()); };
    // A stage costs a barrier's time, and its bytes read and written.
    const auto stage_us = [&](double bytes) { return card_.meeting_us + bytes / card_.copy_rate; };
    const double each = tokens_ / schedule.chunks;
    const auto sum = [&](int chunk) {
      result.combine_us += wait_us(chunk) + stage_us(each * result_bytes_ * (2 + sent));
    };

    const protocol::Geometry host = relay::geometry_on(0, sizes_, plan, hosts);
    for (int round = 0; round < schedule.rounds; ++round) {
      for (int chunk = schedule.sent_by(round - 1); chunk < schedule.sent_by(round); ++chunk) {
        if (chunk >= relay::kDepth) sum(chunk - relay::kDepth);
        result.dispatch_us +=
            stage_us(each * (result_bytes_ + sent * plan.record.bytes)) + stage_us(0);
        transfer(chunk, result.dispatch_link_us);
      }
      const int chunk = round - schedule.lead;
      const bool relays = chunk >= 0 && chunk < schedule.chunks;
      const double others = relays ? each * relayed : 0;
      const protocol::Range own = schedule.own(round);
      const double rows = (own.end - own.begin) * visits(busiest) + others;
      // Its rows are staged if the fused kernel has room for many.
      Forecast on_host;
      forecaster_of(std::max(1, schedule.load(round, 1.0 * host.world_size / site_.gpus)))
          .time_on_host(on_host, protocol::make_layout(host), host.max_tokens, rows,
                        host.world_size);
      result.dispatch_us +=
          (relays ? wait_us(chunk) : 0) + stage_us(2 * rows * result_bytes_) + on_host.dispatch_us;
      result.experts_us += on_host.experts_us;
      result.combine_us += on_host.combine_us + stage_us(0);
      if (!plan.sums_into_box(schedule, round, sources_on(busiest))) {
        result.combine_us += stage_us(2 * others * result_bytes_);
      }
      if (relays) transfer(chunk, result.combine_link_us);
    }
    result.combine_us += (plan.rounds - schedule.rounds) * card_.meeting_us;
    for (int chunk = std::max(schedule.chunks - relay::kDepth, 0); chunk < schedule.chunks;
         ++chunk) {
      sum(chunk);
    }
  }

  /// Nothing overlaps. A launch of the experts walks `launch_rows` of the fleet's rows.
  void time_split(Forecast& result, const transports::FleetShape& shape, int launch_rows) const {
    const double rows = shape.by_expert() ? routes_ : visitors_;
    result.experts_us = split_experts_us(shape, launch_rows);
    const transports::Columns row = transports::columns_of(shape, sizes_.top_k, 2 * shape.hidden);
    const double row_bytes =
        row.values.bytes + row.scales.bytes + row.ids.bytes + row.weights.bytes;
    const TransportKind transport = result.path->transport;
    const bool whole_slots = transport == TransportKind::kNcclEp && result.graphs;
    const double sent = whole_slots ? shape.bucket_rows() : rows;
    const double returned =
        sent * (whole_slots ? std::min(sizes_.top_k, shape.local_buckets()) : 1);
    // `nixl_ep` reaches even the ranks of its own host through the network.
    const auto wire_us = [&](double bytes) {
      if (transport != TransportKind::kNixlEp) return link_us(bytes);
      return bytes * (site_.gpus - 1) / site_.gpus / site_.network_rate;
    };
    result.dispatch_link_us = wire_us(sent * row_bytes);
    result.combine_link_us = wire_us(returned * result_bytes_);

    // `waits` are those of the host, each of which stalls the GPU.
    const auto step_us = [&](double bytes, double on_links, int exchanges, int waits) {
      const double copy_us = (tokens_ * result_bytes_ + bytes) / card_.copy_rate;
      if (transport == TransportKind::kPeer || site_.gpus == 1) {  // One rank uses no wire.
        const int meetings = site_.gpus == 1 ? 0 : 2;
        return card_.step_us + meetings * card_.meeting_us + std::max(copy_us, on_links);
      }
      // Rows are copied once more, between a slot and their place.
      double latency_us = site_.gpus > site_.gpus_per_node ? kNetworkExchangeUs : kNodeExchangeUs;
      if (transport == TransportKind::kNixlEp) latency_us = kProxyUs + 4 * card_.meeting_us;
      return 2 * card_.step_us + copy_us + 2 * bytes / card_.copy_rate + on_links +
             exchanges * latency_us + waits * kHostWaitUs;
    };
    const int counts_first = result.graphs ? 0 : 1;
    result.dispatch_us =
        step_us(rows * row_bytes, result.dispatch_link_us, 1 + counts_first, counts_first);
    result.combine_us = step_us(rows * result_bytes_, result.combine_link_us, 1, 0);
  }

 private:
  /// Of the tokens, to have a route to any of this many experts.
  [[nodiscard]] double share_that_visits(int experts) const {
    double missed = 1;
    for (int choice = 0; choice < sizes_.top_k; ++choice) {
      missed *= std::max(0.0, 1 - 1.0 * experts / (sizes_.num_experts - choice));
    }
    return 1 - missed;
  }

  /// A call of the fused kernel on `mates` ranks, which has room for `batch` tokens and uses
  /// `used`.
  ///
  /// The GEMMs wait for all pushed rows, or for the first that are pulled. The rest travel beside
  /// them, and share each direction of the link with the results.
  void time_on_host(Forecast& result, const protocol::Layout& layout, int64_t batch, double used,
                    int mates) const {
    result.experts_us = kernel_us(routes_);
    if (mates == 1) return;
    const auto mates_us = [&](double bytes) {
      return bytes * (mates - 1) / mates / site_.link_rate;
    };
    const bool scaled = sizes_.activation_format == ActivationFormat::kFp8;
    const bool pulls = batch > layout.push_tokens;
    const double row_bytes = layout.row_bytes + (scaled ? 4.0 * layout.row_lines : 0);
    const double rows = pulls ? routes_ : visitors_;
    const double awaited_bytes = row_bytes * (pulls ? std::min(rows, kFirstPulledRows) : rows);
    const double staged_bytes = pulls ? used * (result_bytes_ + row_bytes) : 0;
    result.dispatch_link_us = mates_us(rows * row_bytes);
    result.combine_link_us = mates_us(routes_ * result_bytes_);
    result.dispatch_us = card_.mega_sync_us + staged_bytes / card_.copy_rate +
                         std::max(mates_us(awaited_bytes), awaited_bytes / card_.copy_rate);
    const double hidden_us =
        result.dispatch_link_us - mates_us(awaited_bytes) + result.combine_link_us;
    result.combine_us = beside(result.experts_us, hidden_us) - result.experts_us;
  }

  [[nodiscard]] double beside(double first, double second) const {
    const double longer = std::max(first, second);
    const double share = std::min(first, second) / longer;
    return longer * std::pow(1 + std::pow(share, card_.overlap), 1 / card_.overlap);
  }

  [[nodiscard]] double kernel_us(double routes) const {
    const double experts = std::min(experts_hit_, routes);
    const double rows = routes + card_.padding_rows * experts;
    return card_.launch_us + routes * result_bytes_ / card_.result_rate +
           beside(experts * expert_bytes_ / card_.read_rate, rows * row_flop_ / card_.flop_rate);
  }

  [[nodiscard]] double split_experts_us(const transports::FleetShape& shape,
                                        int launch_rows) const {
    // Sorted results are only written here. Combine sums them.
    if (shape.by_expert()) {
      return kernel_us(routes_) - routes_ * result_bytes_ / card_.result_rate / 2;
    }
    // Each launch that has rows reads the weights again.
    const double launches = ceil_div(shape.bucket_rows(), launch_rows);
    const double busy = std::ceil(visitors_ / launch_rows);
    return busy * kernel_us(routes_ / busy) + (launches - busy) * card_.launch_us;
  }

  /// For bytes spread evenly over all ranks, this one included. Both kinds of link work at once.
  [[nodiscard]] double link_us(double bytes) const {
    const int fullest = std::min(site_.gpus, site_.gpus_per_node);
    const int emptiest = (site_.gpus - 1) % site_.gpus_per_node + 1;
    return bytes / site_.gpus *
           std::max((fullest - 1) / site_.link_rate, (site_.gpus - emptiest) / site_.network_rate);
  }

  Calibration card_;
  Deployment site_;
  protocol::Geometry sizes_;
  double expert_bytes_;
  double row_flop_;
  double tokens_;
  double result_bytes_;  ///< Of a bf16 row.
  double experts_hit_;
  double routes_;    ///< Pairs of a token and one of the rank's experts.
  double visitors_;  ///< Tokens with at least one such route.
};

}  // namespace

Forecast forecast(const Scenario& scenario, const Path& path) {
  const kernels::KernelSpec spec = spec_of(scenario);
  const Deployment& deployment = scenario.deployment;
  Forecast result{.path = path, .obstacle = obstacle_of(scenario, path)};
  if (!result.obstacle.empty()) return result;

  result.graphs = !path || path->transport != TransportKind::kNcclEp ||
                  path->layout != DispatchLayout::kHighThroughput;
  const Forecaster forecaster(scenario, spec);
  protocol::Geometry geometry = spec.geometry;
  const auto bytes_of = [](const protocol::Geometry& own) {
    const kernels::WorkspaceSize workspace = kernels::workspace_size(own);
    return workspace.shared + workspace.local;
  };
  if (path) {
    FleetOptions options = *path;
    if (geometry.activation_format == ActivationFormat::kFp8) options.format = DispatchFormat::kFp8;
    const auto shape = transports::shape_of(scenario.fleet, options, deployment.gpus);
    narrow_to_experts(geometry, shape);
    result.fleet_bytes = transports::fleet_bytes(shape, options);
    forecaster.time_split(result, shape, geometry.max_tokens);
  } else if (deployment.gpus <= deployment.gpus_per_node) {
    forecaster.time_mega(result);
  } else {
    const world::Hosts hosts = hosts_of(deployment);
    const relay::Plan plan(geometry, /*batch_invariant=*/false, hosts);
    forecaster.time_across_hosts(result, plan, hosts, [&](int tokens) {
      Scenario round = scenario;
      round.deployment.tokens = tokens;
      return Forecaster(round, spec);
    });
    // The last host may be smaller, so that its ranks relay for more. But the first's may pull.
    for (const int host : {0, hosts.count() - 1}) {
      const auto footprint =
          relay::footprint_of(geometry, plan, hosts, hosts.members(host).front());
      result.workspace_bytes = std::max(
          result.workspace_bytes, footprint.tables + footprint.boxes +
                                      bytes_of(relay::geometry_on(host, geometry, plan, hosts)));
    }
  }
  if (result.workspace_bytes == 0) result.workspace_bytes = bytes_of(geometry);
  result.packed_weight_bytes = geometry.slots() * kernels::packed_expert_bytes(spec);
  result.total_bytes =
      deployment.layers * result.packed_weight_bytes + result.workspace_bytes + result.fleet_bytes;
  const double room = deployment.memory_bytes - deployment.other_weight_bytes -
                      static_cast<double>(result.total_bytes);
  result.fits = room >= 0;
  result.kv_cache_bytes = result.fits ? static_cast<size_t>(room) : 0;
  return result;
}

std::vector<Forecast> rank_paths(const Scenario& scenario) {
  using enum TransportKind;
  using enum DispatchLayout;
  std::vector<Forecast> all{forecast(scenario, std::nullopt)};
  const auto standing = [](const Forecast& each) {
    return std::tuple(!each.obstacle.empty(), !each.fits, each.us());
  };
  for (const TransportKind transport : {kPeer, kNcclEp, kNixlEp}) {
    for (const DispatchLayout layout : {kExpertMajor, kRankMajor, kHighThroughput}) {
      const Forecast next =
          forecast(scenario, FleetOptions{.transport = transport, .layout = layout});
      all.insert(std::ranges::upper_bound(all, standing(next), {}, standing), next);
    }
  }
  return all;
}

}  // namespace moe_ep::layer
