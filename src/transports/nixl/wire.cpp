// The wire of `nixl_ep`: short steps on the stream signal and wait, and the proxy moves the bytes.
#include "transports/wire.h"

#include <vector>

#include "core/cuda_device.h"
#include "transports/launcher.h"
#include "transports/nixl/proxy.h"
#include "transports/nixl/steps.h"
#include "world/gpu_sharing.h"
#include "world/interruption.h"
#include "world/launch_gate.h"
#include "world/waiting.h"

namespace moe_ep::transports {
namespace {

using nixl::WireStep;

class NixlWire final : public Wire {
 public:
  NixlWire(world::Rendezvous& rendezvous, const WireSpec& spec)
      : spec_(spec),
        launcher_(spec.device),
        gate_(rendezvous.bootstrap(), spec.device, spec.options.masks_ranks),
        epochs_(world::allocate({spec.device, rendezvous.world_size() * sizeof(uint32_t),
                                 rendezvous.world_size() * sizeof(uint32_t),
                                 rendezvous.bootstrap().stream, "the fleet"})),
        proxy_(rendezvous, {{spec.device, 2 * spec.bytes, 0, rendezvous.bootstrap().stream,
                             "the fleet's outbox and inbox", "Lower max_tokens_per_rank."},
                            nixl::all_but(rendezvous.rank(), rendezvous.world_size()),
                            spec.failure,
                            &spec.failure->masked}),
        step_{.link = {rendezvous.rank(), proxy_.channel(), spec.failure, spec.failed},
              .world_size = rendezvous.world_size(),
              .epochs = reinterpret_cast<uint32_t*>(epochs_.get()),
              .masked = spec.options.masks_ranks ? spec.masked : nullptr,
              .stride = spec.bytes / rendezvous.world_size(),
              .timeout_ns = static_cast<uint64_t>(spec.options.timeout_s * 1e9)} {}

  [[nodiscard]] std::byte* own_boxes() const override { return proxy_.channel().block; }

  bool restart(world::Rendezvous& rendezvous) override {
    proxy_.stop();
    const std::vector<uint32_t> zeros(step_.world_size);
    gpu::copy(spec_.device, step_.epochs, zeros.data(), zeros.size() * sizeof(uint32_t),
              rendezvous.bootstrap().stream);
    proxy_.start(rendezvous);
    world::LaunchGate::reset(rendezvous.bootstrap());
    return true;
  }

  void await_outbox(comm::Awaited step, Stream stream) override {
    proxy_.wake();
    step_.awaited = step;
    WireStep wait = step_;
    if (step == comm::Awaited::kRouting) wait.awaited = comm::Awaited::kReading;
    launch(wait, WireStep::Kind::kAwaitAnswers, stream);
  }

  void begin(const Exchange& exchange, Stream stream) override {
    WireStep send = step_;
    send.header_bytes = exchange.header_bytes;
    send.record_bytes = exchange.record_bytes;
    send.records = exchange.records;
    launch(send, WireStep::Kind::kSend, stream);
    proxy_.wake();
  }

  void finish(Stream stream) override {
    receive(stream, [] {});
  }

  // The gate covers the answer too, since the peers' next wait for it passes no gate.
  void receive(Stream stream, const std::function<void()>& read) override {
    gate_.around(stream, spec_.options.timeout_s, [&](uint64_t timeout_ns) {
      WireStep wait = step_;
      wait.timeout_ns = timeout_ns;
      launch(wait, WireStep::Kind::kAwaitBoxes, stream);
      read();
      launch(step_, WireStep::Kind::kAnswer, stream);
      proxy_.wake();
    });
  }

  void synchronize(Stream stream) override { world::await_stream(spec_.device, stream); }

 private:
  void launch(WireStep step, WireStep::Kind kind, Stream stream) const {
    step.kind = kind;
    const int rank = step.link.own_rank;
    const world::Interruption interruption(
        [&] { comm::record_failure(step.link, {comm::Awaited::kNothing, rank, rank}, 0, 0); });
    launcher_.run(step, stream);
    interruption.rethrow();
  }

  WireSpec spec_;
  Launcher launcher_;
  world::LaunchGate gate_;
  world::Buffer epochs_;
  nixl::Proxy proxy_;
  WireStep step_;
};

}  // namespace

std::unique_ptr<Wire> make_nixl_wire(world::Rendezvous& rendezvous, const WireSpec& spec) {
  world::refuse_sharing_by_default(rendezvous, spec.device);
  return std::make_unique<NixlWire>(rendezvous, spec);
}

}  // namespace moe_ep::transports
