#include "world/buffer.h"

#include <iomanip>

#include "core/cuda_device.h"
#include "core/text.h"
#include "world/provider.h"

namespace moe_ep::world {
namespace {

std::string describe_bytes(size_t bytes) {
  constexpr double kGiB = 1 << 30;
  return concat(bytes, " bytes (", std::fixed, std::setprecision(2),
                static_cast<double>(bytes) / kGiB, " GiB)");
}

}  // namespace

std::unique_ptr<Provider> make_provider(Device device) {
  gpu::require_device(device);
#ifdef MOE_EP_WITH_CUDA
  if (device.type == DeviceType::kCuda) return make_cuda_provider(device);
#endif
  return make_host_provider();
}

void require_free_memory(const Allocation& request) {
  const size_t free = make_provider(request.device)->free_bytes();
  if (request.bytes <= free) return;
  refuse(request.what.empty() ? "an allocation" : request.what, " needs ",
         describe_bytes(request.bytes), " on ", request.device, ", but only ", describe_bytes(free),
         " are free. ", request.remedy.empty() ? "Free some memory." : request.remedy);
}

Buffer allocate(const Allocation& request) {
  if (request.bytes == 0) return nullptr;
  require_free_memory(request);
  return make_provider(request.device)->allocate(request);
}

Buffer allocate_mapped_host(Device device, size_t bytes) {
  return bytes == 0 ? nullptr : make_provider(device)->allocate_mapped_host(bytes);
}

}  // namespace moe_ep::world
