#include "transports/nixl/agent.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <mutex>

#include "core/text.h"
#include "moe_ep/world.h"
#include "world/libraries.h"
#include "world/posix.h"

namespace moe_ep::transports::nixl {
namespace {

// NIXL's wheel has no headers. These are the values and the layout of its C interface.
constexpr int kInProgress = 1;
constexpr int kHostMemory = 0;
constexpr int kGpuMemory = 1;
constexpr int kWrite = 1;
constexpr void* kNoOptions = nullptr;

struct AgentConfig {
  bool progress_thread = false;
  bool listener_thread = false;  // Metadata travels through the store.
  int listener_port = 0;
  int locking = 0;  // None.
  unsigned workers = 1;
  uint64_t progress_idle_us = 100'000;
  uint64_t listener_idle_us = 100'000;
  bool telemetry = false;
};

/// What follows nixl_capi_ in a function's name.
struct Name {
  char text[32] = {};

  // NOLINTNEXTLINE(google-explicit-constructor): a template argument is written as a literal.
  constexpr Name(const char* literal) { std::ranges::copy(std::string_view(literal), text); }
};

/// The arguments must have exactly the types of the function's parameters.
template <Name kName, class... Arguments>
int try_call(Arguments... arguments) {
  static auto* const kFunction =
      world::function<int(Arguments...)>(Library::kNixl, concat("nixl_capi_", kName.text).c_str());
  return kFunction(arguments...);
}

[[noreturn]] void fail(const char* name, int status, const std::string& detail,
                       const char* code_name = nullptr) {
  constexpr std::array kNames{"INVALID_PARAM", "BACKEND", "INVALID_STATE", "EXCEPTION"};
  const auto index = static_cast<size_t>(-status - 1);
  throw TransportError(
      concat("nixl_capi_", name), status,
      detail + " NIXL logs the cause; NIXL_LOG_LEVEL=DEBUG makes it say more.",
      code_name != nullptr
          ? code_name
          : concat("NIXL_CAPI_ERROR_", index < kNames.size() ? kNames.at(index) : "?"));
}

template <Name kName, class... Arguments>
void call(Arguments... arguments) {
  const int status = try_call<kName>(arguments...);
  if (status < 0) fail(kName.text, status, "NIXL refused the call.");
}

/// For a call that involves `peer`. Returns whether its work has ended.
template <Name kName, class... Arguments>
bool call_on(const std::string& peer, Arguments... arguments) {
  const int status = try_call<kName>(arguments...);
  if (status < 0) {
    fail(kName.text, status,
         concat("UCX cannot reach ", peer, ". Check that it is alive, that no firewall is in the ",
                "way, and that UCX_NET_DEVICES and UCX_TLS, if they are set, leave a path to it."),
         kPeerFailed);
  }
  return status != kInProgress;
}

template <Name kDestroy>
Object owned(void* object) {
  return {object, [](void* dropped) { try_call<kDestroy>(dropped); }};
}

/// Calls a function whose last parameter receives a new object.
template <Name kCreate, Name kDestroy, class... Arguments>
Object make(Arguments... arguments) {
  void* object = nullptr;
  call<kCreate>(arguments..., &object);
  return owned<kDestroy>(object);
}

int memory_type(const Block& block) {
  return block.device.type == DeviceType::kCuda ? kGpuMemory : kHostMemory;
}

uint64_t device_id(const Block& block) { return static_cast<uint64_t>(block.device.index); }

Object transfer_list(const Block& block) {
  Object list = make<"create_xfer_dlist", "destroy_xfer_dlist">(memory_type(block));
  call<"xfer_dlist_add_desc">(list.get(), block.address, block.bytes, device_id(block));
  return list;
}

/// As it loads, UCX takes SIGHUP for a request to log. The process would then outlive its terminal,
/// and lose its own handler.
class HangupKept {
 public:
  HangupKept() { sigaction(SIGHUP, nullptr, &action_); }
  HangupKept(const HangupKept&) = delete;
  HangupKept& operator=(const HangupKept&) = delete;
  ~HangupKept() { sigaction(SIGHUP, &action_, nullptr); }

 private:
  static inline std::mutex mutex_;  // Or another thread could save UCX's handler.
  std::scoped_lock<std::mutex> lock_{mutex_};
  struct sigaction action_ = {};
};

/// Those that are set, as a sentence.
std::string describe_variables() {
  std::vector<std::string> set;
  for (const char* name : {"UCX_NET_DEVICES", "UCX_TLS", "NIXL_PLUGIN_DIR"}) {
    const std::string value = world::environment(name);
    if (!value.empty()) set.push_back(concat(name, "=", value));
  }
  return set.empty() ? "" : concat(" Correct or unset ", join(set, " and "), ".");
}

}  // namespace

Agent::Agent(const std::string& name, const std::string& ucx_settings,
             const std::string& adapters) {
  // The wheel of NIXL 1.5.2 has its own libnl, yet its UCX also loads the system's through libefa,
  // where that exists. Loaded second, the system's binds to the wheel's and crashes at exit.
  [[maybe_unused]] static const void* const kLoadedFirst = dlopen("libefa.so.1", RTLD_NOW);
  const HangupKept hangup;
  const AgentConfig config;
  agent_ = make<"create_configured_agent", "destroy_agent">(name.c_str(), &config);
  const Object settings = make<"create_params", "destroy_params">();
  call<"params_add">(settings.get(), "engine_config", ucx_settings.c_str());
  if (!adapters.empty()) call<"params_add">(settings.get(), "device_list", adapters.c_str());
  call<"params_add">(settings.get(), "ucx_error_handling_mode", "peer");
  void* backend = nullptr;
  const int status = try_call<"create_backend">(agent_.get(), "UCX", settings.get(), &backend);
  if (status < 0) {
    fail("create_backend", status,
         concat("NIXL cannot start UCX with ", ucx_settings, adapters.empty() ? "" : " on ",
                adapters, ".", describe_variables()));
  }
  backend_ = owned<"destroy_backend">(backend);
  arrived_ = make<"create_notif_map", "destroy_notif_map">();
}

void Agent::expose(const Block& block) {
  const Object list = make<"create_reg_dlist", "destroy_reg_dlist">(memory_type(block));
  const void* no_label = nullptr;
  call<"reg_dlist_add_desc">(list.get(), block.address, block.bytes, device_id(block), no_label,
                             size_t{0});
  const int status = try_call<"register_mem">(agent_.get(), list.get(), kNoOptions);
  if (status < 0) {
    fail("register_mem", status,
         concat("UCX cannot register ", block.bytes, " bytes on ", block.device,
                ". RDMA needs `ulimit -l unlimited`, and a GPU needs cuda in UCX_TLS, if set."));
  }
  registrations_.emplace_back(list.get(), [agent = agent_, list](void* registered) {
    try_call<"deregister_mem">(agent.get(), registered, kNoOptions);
  });
}

std::string Agent::metadata() const {
  void* data = nullptr;
  size_t bytes = 0;
  call<"get_local_md">(agent_.get(), &data, &bytes);
  const Object owner(data, std::free);
  return {static_cast<const char*>(data), bytes};
}

void Agent::add_peer(const std::string& peer, const std::string& metadata) {
  char* name = nullptr;
  call_on<"load_remote_md">(peer, agent_.get(), metadata.data(), metadata.size(), &name);
  std::free(name);
}

void Agent::notify(const std::string& peer, const std::string& text) {
  call_on<"gen_notif">(peer, agent_.get(), peer.c_str(), text.data(), text.size(), kNoOptions);
}

std::vector<Notification> Agent::notifications() {
  const Object& map = arrived_;
  call<"get_notifs">(agent_.get(), map.get(), kNoOptions);
  size_t senders = 0;
  call<"notif_map_size">(map.get(), &senders);
  std::vector<Notification> arrived;
  for (size_t index = 0; index < senders; ++index) {
    const char* sender = nullptr;
    size_t count = 0;
    call<"notif_map_get_agent_at">(map.get(), index, &sender);
    call<"notif_map_get_notifs_size">(map.get(), sender, &count);
    for (size_t position = 0; position < count; ++position) {
      const void* text = nullptr;
      size_t bytes = 0;
      call<"notif_map_get_notif">(map.get(), sender, position, &text, &bytes);
      arrived.push_back({sender, {static_cast<const char*>(text), bytes}});
    }
  }
  if (senders > 0) call<"notif_map_clear">(map.get());
  return arrived;
}

Object Agent::write(const Block& from, const std::string& peer, const Block& to,
                    const std::string& text) {
  const Object options = make<"create_opt_args", "destroy_opt_args">();
  if (!text.empty()) {
    call<"opt_args_set_has_notif">(options.get(), true);
    call<"opt_args_set_notif_msg">(options.get(), text.data(), text.size());
  }
  void* request = nullptr;
  call_on<"create_xfer_req">(peer, agent_.get(), kWrite, transfer_list(from).get(),
                             transfer_list(to).get(), peer.c_str(), &request, options.get());
  Object transfer(request, [agent = agent_](void* dropped) {
    try_call<"release_xfer_req">(agent.get(), dropped);
    try_call<"destroy_xfer_req">(dropped);
  });
  call_on<"post_xfer_req">(peer, agent_.get(), request, options.get());
  return transfer;
}

bool Agent::is_done(const Object& transfer, const std::string& peer) {
  return call_on<"get_xfer_status">(peer, agent_.get(), transfer.get());
}

}  // namespace moe_ep::transports::nixl
