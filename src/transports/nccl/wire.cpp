// The wire of `nccl_ep`: each exchange is one group of ncclSend and ncclRecv.
#include "transports/wire.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "core/cuda_device.h"
#include "core/text.h"
#include "transports/nccl/communicator.h"

#ifdef MOE_EP_WITH_CUDA
#include "core/cuda_release.h"
#include "transports/nccl/watchdog.h"
#endif

namespace moe_ep::transports {

#ifdef MOE_EP_WITH_CUDA

namespace nccl {
namespace {

using Event = std::shared_ptr<CUevent_st>;

Event make_event() {
  cudaEvent_t event = nullptr;
  MOE_EP_CUDA(cudaEventCreateWithFlags, &event, cudaEventDisableTiming);
  return {event, cudaEventDestroy};
}

/// Puts a GPU's exchanges in the order of the host's calls. Each fleet has a communicator, and NCCL
/// may deadlock unless the operations of all communicators run in one order on every GPU.
class ExchangeOrder {
 public:
  /// Never destroyed: a static object's destructor may yet complete a call.
  static ExchangeOrder& instance() {
    static auto* const kOrder = new ExchangeOrder;
    return *kOrder;
  }

  /// Makes `stream` wait for the GPU's last exchange. One of another capture is out of its reach.
  void await_last(Device device, cudaStream_t stream, const Event& own) {
    const std::scoped_lock lock(mutex_);
    const Last& last = last_[device.index];
    const Event done = last.done.lock();
    if (!done || done == own || last.capture != capture_of(stream)) return;
    MOE_EP_CUDA(cudaStreamWaitEvent, stream, done.get(), cudaEventWaitDefault);
  }

  /// Records `done` after the exchange on `stream`, which is now the GPU's last.
  void record(Device device, cudaStream_t stream, const Event& done) {
    const std::scoped_lock lock(mutex_);
    MOE_EP_CUDA(cudaEventRecord, done.get(), stream);
    last_[device.index] = {done, capture_of(stream)};
  }

 private:
  using Capture = std::optional<unsigned long long>;

  struct Last {
    std::weak_ptr<CUevent_st> done;
    Capture capture;
  };

  static Capture capture_of(cudaStream_t stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    MOE_EP_CUDA(cudaStreamGetCaptureInfo, stream, &status, &id);
    return status == cudaStreamCaptureStatusNone ? std::nullopt : Capture(id);
  }

  std::mutex mutex_;
  std::map<int, Last> last_;
};

/// Exchanges run on a stream of their own, beside the work queued between `begin` and `finish`.
class NcclWire final : public Wire {
 public:
  NcclWire(std::shared_ptr<Communicator> communicator, const WireSpec& spec)
      : spec_(spec),
        communicator_(std::move(communicator)),
        stream_(gpu::borrow_stream(spec.device)),
        watchdog_(*communicator_, spec.options.timeout_s, stream_.get()) {}

  // The watchdog stays until the last exchange has ended.
  ~NcclWire() override {
    gpu::release_on(spec_.device, [this] {
      while (watchdog_.is_watching() ||
             (!watchdog_.has_failed() && cudaStreamQuery(own_stream()) == cudaErrorNotReady)) {
        std::this_thread::sleep_for(std::chrono::microseconds(100));
      }
    });
  }

  void throw_if_failed() override { watchdog_.throw_if_failed(); }

  void begin(const Exchange& exchange, Stream stream) override {
    watchdog_.throw_if_failed();
    const auto is_zero = [](size_t bytes) { return bytes == 0; };
    if (std::ranges::all_of(exchange.send_bytes, is_zero) &&
        std::ranges::all_of(exchange.receive_bytes, is_zero)) {
      return;
    }
    MOE_EP_CUDA(cudaEventRecord, ready_.get(), static_cast<cudaStream_t>(stream));
    MOE_EP_CUDA(cudaStreamWaitEvent, own_stream(), ready_.get(), cudaEventWaitDefault);
    ExchangeOrder::instance().await_last(spec_.device, own_stream(), done_);
    watchdog_.mark_begin(own_stream());
    try {
      communicator_->exchange(exchange, spec_.outbox, spec_.inbox, own_stream());
    } catch (const TransportError&) {
      watchdog_.throw_if_failed();  // The cause, if the call failed because it was aborted.
      communicator_->abort();       // This rank is out of step, and its peers should learn of it.
      watchdog_.mark_end(own_stream());
      throw;
    }
    watchdog_.mark_end(own_stream());
    ExchangeOrder::instance().record(spec_.device, own_stream(), done_);
    unfinished_ = true;
  }

  void finish(Stream stream) override {
    if (std::exchange(unfinished_, false)) {
      MOE_EP_CUDA(cudaStreamWaitEvent, static_cast<cudaStream_t>(stream), done_.get(),
                  cudaEventWaitDefault);
    }
    watchdog_.throw_if_failed();
  }

  void synchronize(Stream stream) override {
    for (world::Pauses pauses; !watchdog_.has_failed() && !gpu::is_idle(spec_.device, stream);)
      pauses.next();
    watchdog_.throw_if_failed();
  }

 private:
  [[nodiscard]] cudaStream_t own_stream() const { return static_cast<cudaStream_t>(stream_.get()); }

  WireSpec spec_;
  std::shared_ptr<Communicator> communicator_;
  std::shared_ptr<void> stream_;
  Event ready_ = make_event();
  Event done_ = make_event();
  bool unfinished_ = false;
  Watchdog watchdog_;
};

std::shared_ptr<Communicator> open_communicator(world::Rendezvous& rendezvous,
                                                const WireSpec& spec) {
  void* const given = spec.options.nccl_comm;
  if (given == nullptr) return Communicator::create(rendezvous, spec.device, spec.options.channels);
  auto borrowed = Communicator::borrow(given, rendezvous.bootstrap());
  if (borrowed->device() != spec.device) {
    refuse("device is ", spec.device, ", but nccl_comm is on ", borrowed->device(),
           ". Build the fleet on the communicator's GPU.");
  }
  rendezvous.barrier("that its nccl_comm fits");  // A refusal must not cost the others theirs.
  return borrowed;
}

/// NCCL connects two ranks at their first message, on the host. That must not fall into a capture,
/// nor count against the deadline of an exchange.
void connect(world::Rendezvous& rendezvous, const std::shared_ptr<Communicator>& communicator) {
  const world::DetachedCall call(communicator->device(),
                                 [=] { std::ignore = communicator->gather(""); });
  try {
    rendezvous.wait_for("over NCCL", call);
  } catch (...) {
    communicator->abort();
    throw;
  }
}

}  // namespace
}  // namespace nccl

#endif

std::unique_ptr<Wire> make_nccl_wire([[maybe_unused]] world::Rendezvous& rendezvous,
                                     const WireSpec& spec) {
  std::ignore = nccl::api();  // Throws in a build without CUDA.
#ifdef MOE_EP_WITH_CUDA
  if (spec.device.type == DeviceType::kCuda) {
    gpu::require_device(spec.device);
    auto communicator = nccl::open_communicator(rendezvous, spec);
    nccl::connect(rendezvous, communicator);
    return std::make_unique<nccl::NcclWire>(std::move(communicator), spec);
  }
#endif
  refuse("device is ", spec.device, ", but the transport \"nccl_ep\" moves only GPU memory. Use a ",
         "GPU, or the transport \"peer\" or \"nixl_ep\".");
}

}  // namespace moe_ep::transports
