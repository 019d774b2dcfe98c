#include "transports/nccl/gather.h"

#include <cerrno>

#include "core/text.h"
#include "transports/nccl/communicator.h"

namespace moe_ep::transports {

std::vector<std::string> gather_over_nccl(void* comm, const Bootstrap& place,
                                          const std::string& text) {
  const auto communicator = nccl::Communicator::borrow(comm, place);
  const auto texts = std::make_shared<std::vector<std::string>>();
  const world::DetachedCall call(communicator->device(),
                                 [=] { *texts = communicator->gather(text); });
  const auto deadline = world::deadline_after(place.timeout_s);
  try {
    for (world::Pauses pauses; !call.has_ended(); pauses.next()) {
      if (std::chrono::steady_clock::now() < deadline) continue;
      throw TransportError("ncclRecv", ETIMEDOUT,
                           concat("rank ", place.rank, " waited ", place.timeout_s,
                                  " s for the other ranks of nccl_comm. Check that all ",
                                  place.world_size, " are alive and make this call."),
                           kTimeout);
    }
  } catch (...) {
    communicator->abort();
    throw;
  }
  return *texts;
}

}  // namespace moe_ep::transports
