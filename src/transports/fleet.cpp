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

/// A live handle's state, and its fleet's turn.
std::pair<HandleState&, CallLock::Turn> enter(const std::unique_ptr<HandleState>& state,
                                              const char* function) {
  if (!state) refuse(function, " was called on a destroyed handle. Create a new one.");
  return {*state, state->fleet->take_turn(function)};
}

Half first_half(const HandleState& state) { return state.stages ? Half::kSend : Half::kBoth; }

void destroy_quietly(Handle& handle) noexcept {
  comm::print_error([&] { handle.destroy(); });
}

// A bad id is raised once its round is over. Any sooner would keep the rank from its combine.
void begin_round(HandleState& state, const TensorView& tokens, Half half, Stream stream) {
  state.fleet->require_alive("dispatch");
  state.fleet->bad_id().before_call();
  state.fleet->dispatch(state, tokens, half, stream);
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
  const auto [self, turn] = enter(state_, "dispatch");
  begin_round(self, tokens, first_half(self), stream);
  return self.fleet->received(self);
}

void Handle::dispatch_send_only(const TensorView& tokens, Stream stream) {
  const auto [self, turn] = enter(state_, "dispatch_send_only");
  begin_round(self, tokens, Half::kSend, stream);
}

Received Handle::dispatch_recv_only(Stream stream) {
  const auto [self, turn] = enter(state_, "dispatch_recv_only");
  self.fleet->require_alive("dispatch_recv_only");
  if (self.staged != HandleState::Staged::kDispatch) {
    refuse("dispatch_recv_only was called with no dispatch under way. Call dispatch_send_only ",
           "on this handle first.");
  }
  self.fleet->complete(self, stream);
  return self.fleet->received(self);
}

void Handle::combine(const TensorView& results, const TensorView& output, Stream stream) {
  const auto [self, turn] = enter(state_, "combine");
  self.fleet->combine(self, results, output, first_half(self), stream);
  if (!self.stages) self.fleet->bad_id().after_call();
}

void Handle::complete(Stream stream) {
  const auto [self, turn] = enter(state_, "complete");
  const bool ends_round = self.staged == HandleState::Staged::kCombine;
  self.fleet->complete(self, stream);
  if (ends_round) self.fleet->bad_id().after_call();
}

void Handle::destroy() {
  const std::unique_ptr<HandleState> self = std::move(state_);
  if (!self || self->staged == HandleState::Staged::kNothing) return;
  const auto turn = self->fleet->take_turn("destroy");
  if (!self->fleet->is_destroyed()) self->fleet->complete(*self, self->staged_stream);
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
  world::abandon(bootstrap, reason);
}

Handle Fleet::create_handle(const TensorView& topk_ids, const HandleOptions& options) {
  const auto turn = state_->take_turn("create_handle");
  auto state = std::make_unique<HandleState>(state_->begin(topk_ids, options));
  state->fleet = state_;
  return Handle(std::move(state));
}

void Fleet::check(Stream stream) {
  const auto turn = state_->take_turn("check");
  state_->check(stream);
  state_->bad_id().raise();
}

void Fleet::resynchronize(const Bootstrap& bootstrap) {
  const auto turn = state_->take_turn("resynchronize");
  state_->resynchronize(bootstrap);
}

FaultMask& Fleet::faults() {
  const auto turn = state_->take_turn("faults");
  return state_->faults();
}

size_t Fleet::bytes() const {
  const auto turn = state_->take_turn("bytes");
  return state_->bytes();
}

void Fleet::destroy() {
  const auto turn = state_->take_turn("destroy");
  if (state_->is_destroyed()) return;
  try {
    state_->raise_if_new("destroy");
    state_->bad_id().raise();
  } catch (...) {
    state_->destroy();
    throw;
  }
  state_->destroy();
}

}  // namespace moe_ep
