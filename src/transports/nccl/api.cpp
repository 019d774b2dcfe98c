#include "transports/nccl/api.h"

#include "core/text.h"

namespace moe_ep::transports::nccl {

const Api& api() {
  static const Api kApi;
  return kApi;
}

TransportError error_of(const char* function, int result) {
  constexpr std::array kNames{"ncclSuccess",       "ncclUnhandledCudaError", "ncclSystemError",
                              "ncclInternalError", "ncclInvalidArgument",    "ncclInvalidUsage",
                              "ncclRemoteError"};
  const char* kind =
      world::function<const char*(int)>(Library::kNccl, "ncclGetErrorString")(result);
  const std::string cause =
      world::function<const char*(Comm)>(Library::kNccl, "ncclGetLastError")(nullptr);
  return {function, result, cause.empty() ? kind : concat(kind, ". NCCL last said: ", cause),
          result < std::ssize(kNames) ? kNames.at(result) : concat("ncclResult ", result)};
}

}  // namespace moe_ep::transports::nccl
