#include "transports/fleet_state.h"

#include <cerrno>
#include <utility>

#include "core/arena.h"
#include "core/text.h"
#include "moe_ep/libraries.h"
#include "transports/arguments.h"
#include "world/launch_gate.h"
#include "world/waiting.h"

namespace moe_ep::transports {
namespace {

using Staged = HandleState::Staged;

/// Lays out `tables` from address `start`, and returns their bytes.
size_t place_tables(const FleetShape& shape, uintptr_t start, Tables& tables) {
  const auto buckets = static_cast<size_t>(shape.buckets());
  const size_t words = ceil_div(shape.max_tokens, kWordTokens) * buckets;
  Arena arena;
  const auto place = [&]<class T>(T*& table, size_t count) {
    table = reinterpret_cast<T*>(start + arena.take(count * sizeof(T)));
  };
  place(tables.failed, 1);
  place(tables.masked, 1);
  place(tables.history, 1);
  place(tables.total, 1);
  place(tables.counts, shape.counts());
  place(tables.marks, words);
  place(tables.earlier, words);
  place(tables.first_rows, buckets);
  place(tables.places, size_t{protocol::kMaxTopK} * shape.max_tokens);
  place(tables.received, buckets);
  return arena.size();
}

void require_library(TransportKind transport) {
  if (transport == TransportKind::kPeer) return;
  const LibraryStatus status =
      probe(transport == TransportKind::kNcclEp ? Library::kNccl : Library::kNixl);
  if (!status.available) throw NotBuiltError(status.detail);
}

// One rank has nothing to put on a wire.
bool uses_wire(const FleetShape& shape, const FleetOptions& options) {
  return options.transport != TransportKind::kPeer && shape.world_size > 1;
}

}  // namespace

size_t fleet_bytes(const FleetShape& shape, const FleetOptions& options) {
  Tables tables;
  return place_tables(shape, 0, tables) + (uses_wire(shape, options)
                                               ? all_to_all_transport_bytes(shape)
                                               : peer_transport_bytes(shape, options));
}

template <class Call>
void FleetState::run(const char* function, Stream stream, Call call) {
  const gpu::DeviceGuard guard(spec_.device);
  const bool capturing = gpu::is_capturing(spec_.device, stream);
  if (capturing && !transport_->is_queued()) {
    refuse(function, " is being captured in a CUDA graph, but backend ", spec_.options.transport,
           " waits for the host in the ", spec_.shape.layout,
           " layout. Use the backend \"peer\" or \"nixl_ep\", or call it outside the capture.");
  }
  if (!capturing) order_.before_call(stream);
  was_captured_ |= capturing;
  try {
    call();
  } catch (const TransportError&) {
    failure_->count_as_raised();
    error_ = std::current_exception();  // The ranks are no longer in step.
    throw;
  } catch (...) {  // Such as Ctrl-C, which must not be raised again.
    failure_->count_as_raised();
    error_ = std::make_exception_ptr(TransportError(
        function, EINTR,
        "this call was interrupted. To go on, call resynchronize on every rank's fleet.",
        kInterrupted));
    throw;
  }
  if (!capturing) order_.after_call(stream);
}

void FleetState::agree(world::Rendezvous& rendezvous, const FleetParams& params, Device device,
                       const FleetOptions& options) {
  validate_fleet(params, options, rendezvous.world_size());
  gpu::require_device(device);
  require_library(options.transport);
  gpu::refuse_capture("Building a fleet", device, rendezvous.bootstrap().stream);
  require_agreement(rendezvous, params, options, device);
  world::LaunchGate::reset(rendezvous.bootstrap());
}

FleetState::FleetState(world::Rendezvous& rendezvous, const FleetParams& params, Device device,
                       const FleetOptions& options)
    : spec_{shape_of(params, options, rendezvous.world_size()), options, device,
            rendezvous.bootstrap().stream},
      layout_(spec_.shape),
      failure_(std::in_place, device, "fleet"),
      bad_id_(std::in_place, device, spec_.shape.num_experts),
      waiting_stream_(gpu::borrow_stream(device)),
      order_(device),
      layers_(rendezvous) {
  Launcher(device).load<FleetSteps>();
  const size_t table_bytes = place_tables(spec_.shape, 0, spec_.tables);
  tables_ = world::allocate(spec_.request(table_bytes, table_bytes));
  place_tables(spec_.shape, reinterpret_cast<uintptr_t>(tables_.get()), spec_.tables);
  failure_->set_timeout(options.timeout_s);
  spec_.failure = &failure_->get();
  transport_ = (uses_wire(spec_.shape, options) ? make_all_to_all_transport : make_peer_transport)(
      rendezvous, spec_);
  views_memory_ =
      std::make_shared<std::pair<world::Buffer, world::Buffer>>(tables_, transport_->delivery());
  blank_ = {.shape = spec_.shape,
            .rank = rendezvous.rank(),
            .tables = spec_.tables,
            .failure = spec_.failure,
            .bad_id = bad_id_->get(),
            .delivery = transport_->delivery().get()};
  if (options.masks_ranks) masks_.emplace(rendezvous, device, lock_, mask_access());
}

FaultMask& FleetState::faults() {
  require_alive("faults");
  if (!masks_) world::refuse_faults("fleet");
  return *masks_;
}

void FleetState::require_alive(const char* function) const {
  if (!transport_) refuse(function, " was called, but the fleet is destroyed. Build a new one.");
}

void FleetState::require_usable(const char* function) {
  require_alive(function);
  try {
    if (!error_) transport_->throw_if_failed();
  } catch (const TransportError&) {
    error_ = std::current_exception();
  }
  error_is_new_ = false;
  if (error_) {
    failure_->count_as_raised();
    std::rethrow_exception(error_);
  }
  failure_->raise(function);
}

void FleetState::require_open_round(const char* function) {
  require_alive(function);
  if (error_ || spec_.device.type == DeviceType::kCpu) require_usable(function);
}

void FleetState::require_idle(const char* function) {
  require_usable(function);
  refuse_staged_call(function);
}

void FleetState::refuse_staged_call(const char* function) const {
  if (has_staged_call_) {
    refuse(function, " was called while a staged call of this fleet is under way. Call complete ",
           "on its handle first.");
  }
}

HandleState FleetState::begin(const TensorView& topk_ids, const HandleOptions& options) {
  require_usable("create_handle");
  HandleState handle{
      .round = blank_, .stages = options.staged, .weights_in_combine = options.weights_in_combine};
  bind_routing(handle.round, spec_.device, topk_ids, options);
  return handle;
}

void FleetState::dispatch(HandleState& handle, const TensorView& tokens, Half half, Stream stream) {
  require_idle("dispatch");
  Round round = handle.round;
  bind_tokens(round, spec_.device, layout_, tokens);
  run("dispatch", stream, [&] { transport_->dispatch(round, half, stream); });
  handle.round = round;
  handle.dispatch_number = ++dispatches_;
  has_staged_call_ = half == Half::kSend;
  handle.staged = has_staged_call_ ? Staged::kDispatch : Staged::kNothing;
  handle.staged_stream = stream;
  raise_on_cpu("dispatch");
}

void FleetState::combine(HandleState& handle, const TensorView& results, const TensorView& output,
                         Half half, Stream stream) {
  require_open_round("combine");
  refuse_staged_call("combine");
  if (handle.dispatch_number == 0) {
    refuse("combine was called before dispatch. Dispatch on this handle first.");
  }
  if (handle.dispatch_number != dispatches_) {
    refuse("combine was called on a handle whose rows a later dispatch has replaced. A fleet ",
           "carries one round at a time: combine first, or use a fleet for each.");
  }
  handle.results = check_results(handle.round, spec_.device, layout_, results, output);
  handle.results.weighted = spec_.shape.by_expert() && handle.weights_in_combine;
  run("combine", stream, [&] { transport_->combine(handle.round, handle.results, half, stream); });
  has_staged_call_ = half == Half::kSend;
  handle.staged = has_staged_call_ ? Staged::kCombine : Staged::kNothing;
  handle.staged_stream = stream;
  raise_on_cpu("combine");
}

void FleetState::complete(HandleState& handle, Stream stream) {
  require_open_round("complete");
  if (handle.staged == Staged::kNothing) return;
  if (handle.dispatch_number != dispatches_) {
    handle.staged = Staged::kNothing;
    refuse("complete was called on a handle whose round resynchronize has ended. Dispatch again.");
  }
  run("complete", stream, [&] {
    if (handle.staged == Staged::kDispatch) {
      transport_->dispatch(handle.round, Half::kReceive, stream);
    } else {
      transport_->combine(handle.round, handle.results, Half::kReceive, stream);
    }
  });
  has_staged_call_ = false;
  handle.staged = Staged::kNothing;
  raise_on_cpu("complete");
}

void FleetState::raise_on_cpu(const char* function) {
  if (spec_.device.type == DeviceType::kCpu) failure_->raise(function);
}

Received FleetState::received(const HandleState& handle) const {
  Received views = views_of(handle.round, spec_.device, layout_);
  views.memory = views_memory_;
  return views;
}

void FleetState::await(const char* function, Stream stream) {
  if (spec_.options.transport != TransportKind::kNcclEp) {  // Its own wait lets Ctrl-C in.
    order_.before_call(stream);
    world::await_stream(spec_.device, stream);
  }
  run(function, stream, [&] { transport_->synchronize(stream); });
}

void FleetState::check(Stream stream) {
  require_alive("check");
  if (error_) require_usable("check");
  const gpu::DeviceGuard guard(spec_.device);
  gpu::refuse_capture("check", spec_.device, stream);
  await("check", stream);
  require_usable("check");
}

void FleetState::raise_if_new(const char* function) {
  std::ignore = is_reusable();
  if (error_is_new_) require_usable(function);
  failure_->raise_if_new(function);
}

bool FleetState::is_reusable() noexcept {
  if (!lock_.is_at_home()) return false;
  const auto turn = take_turn("Building a layer");
  if (!transport_ || error_) return false;
  try {
    const gpu::DeviceGuard guard(spec_.device);
    order_.before_call(waiting_stream_.get());
    transport_->synchronize(waiting_stream_.get());
  } catch (...) {
    error_ = std::current_exception();
    error_is_new_ = true;
  }
  return !error_ && !failure_->is_recorded() && blank_.failure->masked == 0;
}

// Peers keep this rank's shared block alive for as long as they may address it.
void FleetState::destroy() noexcept {
  if (!lock_.is_at_home()) std::ignore = transport_.release();
  if (!transport_) return;
  comm::print_error([this] { raise_if_new("A call"); });
  try {
    const gpu::DeviceGuard guard(spec_.device);
    transport_.reset();
  } catch (const TransportError&) {
    transport_.reset();  // The GPU is lost.
  }
  views_memory_.reset();
  tables_.reset();
  failure_.reset();
  bad_id_.reset();
}

size_t FleetState::bytes() const {
  require_alive("bytes");
  return fleet_bytes(spec_.shape, spec_.options);
}

}  // namespace moe_ep::transports
