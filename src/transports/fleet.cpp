#include "moe_ep/fleet.h"

#include <utility>

#include "core/text.h"
#include "transports/fleet_state.h"
#include "world/agreement.h"

namespace moe_ep {
namespace {

using transports::FleetState;
using transports::Half;
using transports::HandleState;

HandleState& alive(const std::unique_ptr<HandleState>& state, const char* function) {
  if (!state) refuse(function, " was called on a destroyed handle. Create a new one.");
  return *state;
}

Half first_half(const HandleState& state) { return state.stages ? Half::kSend : Half::kBoth; }

// The fleet keeps any error, and throws it from its next call.
void destroy_quietly(Handle& handle) noexcept {
  try {
    handle.destroy();
  } catch (...) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace

Handle::Handle(std::unique_ptr<HandleState> state) : state_(std::move(state)) {}
Handle::Handle(Handle&&) noexcept = default;
Handle::~Handle() { destroy_quietly(*this); }

Handle& Handle::operator=(Handle&& other) noexcept {
  if (this == &other) return *this;
  destroy_quietly(*this);
  state_ = std::move(other.state_);
  return *this;
}

Received Handle::dispatch(const TensorView& tokens, Stream stream) {
  HandleState& self = alive(state_, "dispatch");
  self.fleet->dispatch(self, tokens, first_half(self), stream);
  return self.fleet->received(self);
}

void Handle::dispatch_send_only(const TensorView& tokens, Stream stream) {
  HandleState& self = alive(state_, "dispatch_send_only");
  self.fleet->dispatch(self, tokens, Half::kSend, stream);
}

Received Handle::dispatch_recv_only(Stream stream) {
  HandleState& self = alive(state_, "dispatch_recv_only");
  self.fleet->require_alive("dispatch_recv_only");
  if (self.staged != HandleState::Staged::kDispatch) {
    refuse("dispatch_recv_only was called with no dispatch under way. Call dispatch_send_only ",
           "on this handle first.");
  }
  self.fleet->complete(self, stream);
  return self.fleet->received(self);
}

void Handle::combine(const TensorView& results, const TensorView& output, Stream stream) {
  HandleState& self = alive(state_, "combine");
  self.fleet->combine(self, results, output, first_half(self), stream);
}

void Handle::complete(Stream stream) {
  HandleState& self = alive(state_, "complete");
  self.fleet->complete(self, stream);
}

void Handle::destroy() {
  const std::unique_ptr<HandleState> self = std::move(state_);
  if (!self || self->staged == HandleState::Staged::kNothing || self->fleet->is_destroyed()) return;
  self->fleet->complete(*self, self->staged_stream);
}

Fleet::Fleet(const Bootstrap& bootstrap, const FleetParams& params, Device device,
             const FleetOptions& options) {
  world::Rendezvous::run(bootstrap, transports::kConstruction, [&](world::Rendezvous& rendezvous) {
    gpu::require_device(device);
    const gpu::DeviceGuard guard(device);
    FleetState::agree(rendezvous, params, device, options);
    state_ = std::make_shared<FleetState>(rendezvous, params, device, options);
  });
}

void Fleet::abandon(const Bootstrap& bootstrap, std::string_view reason) noexcept {
  world::abandon(bootstrap, transports::kConstruction, reason);
}

Handle Fleet::create_handle(const TensorView& topk_ids, const HandleOptions& options) {
  auto state = std::make_unique<HandleState>(state_->begin(topk_ids, options));
  state->fleet = state_;
  return Handle(std::move(state));
}

void Fleet::check(Stream stream) { state_->check(stream); }

FaultMask& Fleet::faults() { return state_->faults(); }

size_t Fleet::bytes() const { return state_->bytes(); }

void Fleet::destroy() { state_->destroy(); }

}  // namespace moe_ep
