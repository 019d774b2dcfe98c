#include "relay/relay.h"

#include <algorithm>
#include <numeric>
#include <type_traits>

#include "core/arena.h"
#include "core/cuda_device.h"
#include "relay/call.h"

namespace moe_ep::relay {
namespace {

constexpr size_t kReadyBytes = comm::kMaxRanks * sizeof(uint64_t);

struct TableBytes {
  size_t zeroed;
  size_t all;
};

/// Points `tables` into `memory`, which may be null to learn the size.
TableBytes place_tables(Tables& tables, const protocol::Geometry& whole,
                        const protocol::Geometry& host, std::byte* memory) {
  Arena arena;
  const auto take = [&]<class T>(T*& table, size_t count) {
    const size_t offset = arena.take(count * sizeof(T));
    table = memory == nullptr ? nullptr : reinterpret_cast<T*>(memory + offset);
  };
  const Plan& plan = tables.plan;
  const size_t tokens = whole.max_tokens;
  const size_t rows = host.max_tokens;
  const size_t routes = round_up<size_t>(rows * host.top_k, protocol::kGroupRoutes);
  take(tables.counters, 1);
  take(tables.masked_relays, 1);
  take(tables.tickets, 1);
  take(tables.host_rounds, 1);
  take(tables.counts, static_cast<size_t>(plan.depth) * tables.relays);
  take(tables.own_counts, plan.rounds);
  take(tables.arrivals, tables.sources);
  take(tables.segments, tables.sources + 1);
  const size_t zeroed = arena.size();
  take(tables.addresses, whole.world_size);
  take(tables.partners, tables.relays + tables.sources);
  take(tables.mates, host.world_size);
  take(tables.ready_flags, host.world_size);
  take(tables.places, tokens * plan.token_places);
  take(tables.own_records, tokens * plan.own_record.bytes);
  take(tables.own_results, (tokens * plan.token_results + rows) * plan.result_bytes);
  take(tables.row_map, rows + 1);
  take(tables.x, rows * whole.hidden);
  take(tables.ids, routes);
  take(tables.weights, routes);
  take(tables.first_results, rows);
  return {zeroed, arena.size()};
}

Tables sized_tables(const Plan& plan, const Partners& partners) {
  Tables tables;
  tables.plan = plan;
  tables.relays = static_cast<int>(partners.relays.size());
  tables.sources = static_cast<int>(partners.sources.size());
  return tables;
}

int index_in(const std::vector<int>& ranks, int rank) {
  return static_cast<int>(std::ranges::find(ranks, rank) - ranks.begin());
}

std::vector<Address> list_addresses(const world::Hosts& hosts, int world_size,
                                    const Partners& partners) {
  std::vector<Address> addresses;
  for (int rank = 0; rank < world_size; ++rank) {
    const auto is_its_mate = [&](int relay) { return hosts.host_of(relay) == hosts.host_of(rank); };
    const auto first = std::ranges::find_if(partners.relays, is_its_mate);
    addresses.push_back(
        {static_cast<int16_t>(hosts.local_rank(rank)),
         static_cast<int16_t>(first - partners.relays.begin()),
         static_cast<int16_t>(std::ranges::count_if(partners.relays, is_its_mate))});
  }
  return addresses;
}

}  // namespace

Footprint footprint_of(const protocol::Geometry& geometry, const Plan& plan,
                       const world::Hosts& hosts, int rank) {
  Tables tables = sized_tables(plan, Partners(hosts, rank, geometry.masks_ranks));
  const protocol::Geometry host = geometry_on(hosts.host_of(rank), geometry, plan, hosts);
  return {place_tables(tables, geometry, host, nullptr).all,
          tables.records_offset(tables.relays + tables.sources, 0)};
}

kernels::KernelSpec Relay::spec_on_host(kernels::KernelSpec spec, const world::Hosts& hosts) {
  const Plan plan(spec.geometry, spec.batch_invariant, hosts);
  spec.geometry = geometry_on(hosts.host_of(spec.rank), spec.geometry, plan, hosts);
  spec.rank = hosts.local_rank(spec.rank);
  return spec;
}

Relay::Relay(world::Rendezvous& rendezvous, world::Rendezvous& among_mates,
             const kernels::KernelSpec& spec, const world::Hosts& hosts, comm::Failure& failure)
    : device_(spec.device),
      hosts_(hosts),
      gate_(rendezvous.bootstrap(), spec.device, spec.geometry.masks_ranks),
      shared_(among_mates, {spec.device, kReadyBytes, kReadyBytes, rendezvous.bootstrap().stream,
                            "the buffers for other hosts"}) {
  const protocol::Geometry& whole = spec.geometry;
  const Stream stream = rendezvous.bootstrap().stream;
  const Partners partners(hosts, spec.rank, whole.masks_ranks);
  tables_ = sized_tables(Plan(whole, spec.batch_invariant, hosts), partners);
  footprint_ = footprint_of(whole, tables_.plan, hosts, spec.rank);
  const auto request = [&](size_t bytes) {
    return world::Allocation{
        device_, bytes, 0, stream, "the buffers for other hosts", "Lower max_tokens_per_rank."};
  };
  memory_ = world::allocate(request(footprint_.tables));
  const protocol::Geometry host = spec_on_host(spec, hosts).geometry;
  zeroed_ = place_tables(tables_, whole, host, memory_.get()).zeroed;
  report_ = world::allocate_mapped_host(device_, sizeof(comm::RankSet));
  tables_.reported_mask = reinterpret_cast<comm::RankSet*>(report_.get());

  std::vector<int> ports;
  std::vector<Partner> listed;
  const auto list = [&](int rank, bool is_relay) {
    if (index_in(ports, rank) == std::ssize(ports)) ports.push_back(rank);
    const Partners theirs(hosts, rank, whole.masks_ranks);
    const int there =
        is_relay ? static_cast<int>(theirs.relays.size()) + index_in(theirs.sources, spec.rank)
                 : index_in(theirs.relays, spec.rank);
    listed.push_back({rank, index_in(ports, rank), there});
  };
  for (const int rank : partners.relays) list(rank, true);
  for (const int rank : partners.sources) list(rank, false);
  std::vector<int32_t> identity(host.max_tokens + 1);
  std::iota(identity.begin() + 1, identity.end(), 0);
  const std::vector<int>& mates = hosts.members(hosts.host_of(spec.rank));
  const auto upload = [&]<class T>(const T* table, const std::vector<T>& values) {
    gpu::copy(device_, static_cast<void*>(const_cast<T*>(table)),
              static_cast<const void*>(values.data()), values.size() * sizeof(T), stream);
  };
  upload(tables_.addresses, list_addresses(hosts, whole.world_size, partners));
  upload(tables_.partners, listed);
  upload(tables_.mates, mates);
  std::vector<uint64_t*> ready_flags;
  for (std::byte* block : shared_.peers())
    ready_flags.push_back(reinterpret_cast<uint64_t*>(block));
  own_ready_flags_ = ready_flags[hosts.local_rank(spec.rank)];
  upload(tables_.ready_flags, ready_flags);
  upload(tables_.row_map, identity);
  reset_counters(stream);

  proxy_ = std::make_unique<transports::nixl::Proxy>(
      rendezvous, transports::nixl::ProxySpec{request(footprint_.boxes), ports, &failure,
                                              tables_.reported_mask, mates});
  tables_.channel = proxy_->channel();
}

std::unique_ptr<kernels::Kernel> Relay::make_kernel(const kernels::KernelSpec& spec) {
  return relay::make_kernel(spec, spec_on_host(spec, hosts_), tables_, *proxy_, gate_);
}

void Relay::reset_counters(Stream stream) {
  const std::vector<std::byte> zeros(zeroed_);
  gpu::copy(device_, memory_.get(), zeros.data(), zeros.size(), stream);
  gpu::copy(device_, own_ready_flags_, zeros.data(), kReadyBytes, stream);
  protocol::Counters fresh{};
  fresh.has_placements = 1;
  fresh.masked = masked();
  gpu::copy(device_, tables_.counters, &fresh, sizeof(fresh), stream);
}

void Relay::set_masked(comm::RankSet masked, Stream stream) {
  gpu::copy(device_, &tables_.counters->masked, &masked, sizeof(masked), stream);
  comm::store_after_fence(*tables_.reported_mask, masked);
}

void Relay::restart(world::Rendezvous& rendezvous) {
  reset_counters(rendezvous.bootstrap().stream);
  proxy_->start(rendezvous);
  world::LaunchGate::reset(rendezvous.bootstrap());
}

size_t Relay::bytes() const {
  const bool on_host = device_.type == DeviceType::kCuda && !proxy_->network().uses_device_memory;
  return footprint_.tables + (on_host ? 0 : footprint_.boxes);
}

}  // namespace moe_ep::relay
