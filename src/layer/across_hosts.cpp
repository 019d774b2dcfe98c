#include "layer/across_hosts.h"

#include <tuple>

#include "core/cuda_device.h"
#include "core/text.h"
#include "moe_ep/libraries.h"
#include "world/gpu_sharing.h"

namespace moe_ep::layer {

void require_supported_on(const world::Hosts& hosts, const kernels::KernelSpec& spec) {
  for (int host = 0; host < hosts.count(); ++host) {
    const std::vector<int>& members = hosts.members(host);
    if (std::ssize(members) <= protocol::kMaxRanks) continue;
    refuse("world_size puts ", members.size(), " ranks on the host of rank ", members.front(),
           ", but a host takes at most ", protocol::kMaxRanks, ". Use fewer, or more hosts.");
  }
  if (hosts.count() == 1) return;
  const std::string cause = concat(", but ranks 0 and ", hosts.members(1).front(),
                                   " are on different hosts, where that is not supported. ");
  if (spec.emulation.prequantized) {
    refuse("quantize_input is False", cause, "Pass tokens in bf16, with quantize_input=True.");
  }
  if (spec.emulation.combine != CombineRounding::kNone && spec.batch_invariant) {
    refuse("batch_invariant is set together with a combine in ", spec.emulation.combine, cause,
           "Drop one of the two.");
  }
}

Workspace::Acquired AcrossHosts::acquire(world::Rendezvous& rendezvous,
                                         const kernels::KernelSpec& spec,
                                         const world::Hosts& hosts) {
  world::LaunchGate::reset(rendezvous.bootstrap());
  static world::Pool<std::tuple<Device, protocol::Geometry, bool, world::Hosts>, AcrossHosts> pool;
  const auto [item, reused] =
      pool.acquire(rendezvous, {spec.device, spec.geometry, spec.batch_invariant, hosts}, [&] {
        if (const LibraryStatus nixl = probe(Library::kNixl); !nixl.available) {
          throw NotBuiltError(concat("Ranks 0 and ", hosts.members(1).front(), " are on different ",
                                     "hosts, which takes NIXL: `pip install \"moe-ep[hosts]\"`. ",
                                     nixl.detail));
        }
        if (spec.device.type == DeviceType::kCuda) {
          world::refuse_sharing_by_default(rendezvous, spec.device);
        }
        world::Rendezvous mates = rendezvous.among(hosts.members(hosts.host_of(spec.rank)));
        return std::make_shared<AcrossHosts>(rendezvous, mates, spec, hosts);
      });
  return {item, reused};
}

AcrossHosts::AcrossHosts(world::Rendezvous& rendezvous, world::Rendezvous& mates,
                         const kernels::KernelSpec& spec, const world::Hosts& hosts)
    : Workspace(mates, relay::Relay::spec_on_host(spec, hosts)),
      rank_(spec.rank),
      workers_(world::share_of_device(rendezvous, spec.device)),
      all_layers_(rendezvous),
      relay_(rendezvous, mates, spec, hosts, failure_.get()) {
  failure_.set_mates(hosts.members(hosts.host_of(rank_)));
  if (!spec.geometry.masks_ranks) return;
  masks_.emplace(
      rendezvous, device_, lock_,
      world::MaskBook::Access{.read =
                                  [this](Stream stream) {
                                    wait(stream);
                                    return relay_.masked();
                                  },
                              .write =
                                  [this](uint64_t masked, Stream stream) {
                                    mask_access().write(0, stream);
                                    relay_.set_masked(masked, stream);
                                  },
                              .restart = [this](world::Rendezvous& all) { restart_all(all); }});
}

void AcrossHosts::count(uint64_t comm::History::* events, Stream stream) {
  if (gpu::is_capturing(device_, stream)) return;
  const auto turn = lock_.take("forward");
  ++(history_.*events);
  order_.before_call(stream);
  history_.store(device_, &counters()->history, stream);
}

void AcrossHosts::resynchronize(const Bootstrap& bootstrap, double timeout_s) {
  const auto turn = lock_.take("resynchronize");
  const auto settle = [&] {
    gpu::refuse_capture("resynchronize", device_, bootstrap.stream);
    wait(bootstrap.stream);
    if (failure_.is_recorded()) return;
    // The proxy tells the other hosts of what is recorded.
    const int local_rank = relay_.hosts().local_rank(rank_);
    if (geometry_.world_size > 1) return announce_restart(local_rank, bootstrap.stream);
    const uint32_t failed = 1;
    gpu::copy(device_, &counters()->failed, &failed, sizeof(failed), bootstrap.stream);
    failure_.record_restart(local_rank);
  };
  all_layers_.resynchronize(bootstrap, timeout_s, settle, [&](world::Rendezvous& rendezvous) {
    masks_ ? masks_->restart(rendezvous) : restart_all(rendezvous);
  });
}

void AcrossHosts::restart_all(world::Rendezvous& rendezvous) {
  relay_.proxy().stop();
  world::Rendezvous mates = rendezvous.among(relay_.hosts().members(relay_.hosts().host_of(rank_)));
  restart(mates);
  relay_.restart(rendezvous);
}

bool AcrossHosts::is_reusable() const { return Workspace::is_reusable() && relay_.masked() == 0; }

}  // namespace moe_ep::layer
