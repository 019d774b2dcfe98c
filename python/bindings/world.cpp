// Stores, bootstraps and thread ranks.
#include "moe_ep/world.h"

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <unistd.h>

#include <bit>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "records.h"
#include "relay/survey.h"
#include "transports/nccl/gather.h"
#include "world/rendezvous.h"
#include "world/waiting.h"

namespace moe_ep::python {
namespace {

/// Calls `set` and `get` of a Python object. The core uses it, and drops it, without the GIL.
class CallbackStore final : public Store {
 public:
  explicit CallbackStore(nb::object callbacks) : callbacks_(callbacks.release()) {}
  CallbackStore(const CallbackStore&) = delete;
  CallbackStore& operator=(const CallbackStore&) = delete;

  ~CallbackStore() override {
    if (!nb::is_alive()) return;
    const nb::gil_scoped_acquire locked;
    callbacks_.dec_ref();
  }

  void set(const std::string& key, const std::string& value) override {
    const nb::gil_scoped_acquire locked;
    callbacks_.attr("set")(key, nb::bytes(value.data(), value.size()));
  }

  std::optional<std::string> get(const std::string& key) override {
    const nb::gil_scoped_acquire locked;
    const nb::object value = callbacks_.attr("get")(key);
    if (value.is_none()) return std::nullopt;
    const auto bytes = nb::cast<nb::bytes>(value);
    return std::string(bytes.c_str(), bytes.size());
  }

 private:
  nb::handle callbacks_;
};

Bootstrap through_store(nb::object callbacks, std::string group) {
  return {.store = std::make_shared<CallbackStore>(std::move(callbacks)),
          .group = std::move(group)};
}

/// The rendezvous of `base`, for the rank that a BootstrapConfig describes.
Bootstrap for_rank(const Bootstrap& base, nb::handle config, GivenStream stream, double timeout_s) {
  Bootstrap bootstrap = base;
  bootstrap.world_size = read_field<int>(config, "world_size", "the number of ranks");
  bootstrap.rank = read_field<int>(config, "rank", "this rank's number");
  bootstrap.device = read_field<std::optional<int>>(config, "device", "a GPU's index or None");
  bootstrap.host =
      read_field<std::optional<std::string>>(config, "host", "a name or None").value_or("");
  bootstrap.stream = stream;
  bootstrap.timeout_s = timeout_s;
  return bootstrap;
}

std::vector<Bootstrap> create_thread_ranks(const std::vector<std::optional<int>>& gpus) {
  std::vector<Device> devices;
  devices.reserve(gpus.size());
  for (const auto& gpu : gpus) devices.push_back(device_at(gpu));
  return ThreadGroup::create(devices);
}

ThreadGroup& threads_of(const Bootstrap& bootstrap) {
  if (!bootstrap.threads) refuse("This rank is not a thread. Use run_ranks to start thread ranks.");
  return *bootstrap.threads;
}

std::vector<std::string> gather_over_nccl(uintptr_t comm, int rank, int world_size,
                                          double timeout_s, const std::string& text) {
  return transports::gather_over_nccl(
      std::bit_cast<void*>(comm), {.world_size = world_size, .rank = rank, .timeout_s = timeout_s},
      text);
}

/// Collective. Every rank's `text`, in rank order.
std::vector<std::string> all_gather(const Bootstrap& bootstrap, const std::string& text,
                                    const std::string& operation, const std::string& awaited) {
  std::vector<std::string> texts;
  world::Rendezvous::run(bootstrap, operation, [&](world::Rendezvous& rendezvous) {
    texts = rendezvous.all_gather(text, awaited);
  });
  return texts;
}

auto survey(const Bootstrap& bootstrap, std::optional<int> gpu) {
  std::vector<std::tuple<int, std::string, double, double>> rows;
  for (const relay::Reach& each : relay::survey(bootstrap, device_at(gpu))) {
    rows.emplace_back(each.peer, each.path, each.latency_us, each.gb_per_s);
  }
  return rows;
}

/// Python runs signal handlers only on its main thread, and only when asked.
void raise_pending_signal() {
  if (gettid() != getpid() || !nb::is_alive()) return;
  const nb::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace

void bind_world(nb::module_& module) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  world::set_interrupt_check(&raise_pending_signal);
  module.attr("PEER_FAILED") = kPeerFailed;
  module.def("gather_over_nccl", &gather_over_nccl, nb::arg("comm"), nb::arg("rank"),
             nb::arg("world_size"), nb::arg("timeout_s"), nb::arg("text"), Unlocked());
  nb::class_<Bootstrap>(module, "Bootstrap")
      .def(nb::init<>())
      .def_static("through_store", &through_store, nb::arg("callbacks"), nb::arg("group"))
      .def_static("for_threads", &create_thread_ranks, nb::arg("gpus"), Unlocked())
      .def("for_rank", &for_rank, nb::arg("config"), nb::arg("stream"), nb::arg("timeout_s"))
      .def("all_gather", &all_gather, Unlocked())
      .def("survey", &survey, nb::arg("gpu").none(), Unlocked())
      .def_ro("world_size", &Bootstrap::world_size)
      .def_ro("rank", &Bootstrap::rank)
      .def_prop_ro("stream",
                   [](const Bootstrap& self) { return std::bit_cast<uintptr_t>(self.stream); })
      .def(
          "enter", [](const Bootstrap& self) { threads_of(self).enter(self.rank); }, Unlocked())
      .def(
          "interrupt", [](const Bootstrap& self) { threads_of(self).interrupt(); }, Unlocked())
      .def(
          "leave",
          [](const Bootstrap& self, bool failed) { threads_of(self).leave(self.rank, failed); },
          nb::arg("failed"), Unlocked());
}

}  // namespace moe_ep::python
