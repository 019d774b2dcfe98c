// The module moe_ep._core, and the mapping of the core's errors onto moe_ep.errors.
#include <exception>

#include "bindings.h"
#include "moe_ep/errors.h"

namespace moe_ep::python {
namespace {

template <class... Args>
void set_error(const char* class_name, const Args&... args) {
  const nb::object type = nb::module_::import_("moe_ep.errors").attr(class_name);
  PyErr_SetObject(type.ptr(), type(args...).ptr());
}

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const ArchError& error) {
    set_error("MoEEpArchError", error.what());
  } catch (const RoutingError& error) {
    set_error("MoEEpRoutingError", error.what());
  } catch (const ConfigError& error) {
    set_error("MoEEpConfigError", error.what());
  } catch (const NotBuiltError& error) {
    set_error("MoEEpNotBuiltError", error.what());
  } catch (const FaultToleranceUnsupportedError& error) {
    set_error("MoEEpFaultToleranceUnsupportedError", error.what());
  } catch (const RankEvictedError& error) {
    set_error("MoEEpRankEvictedError", error.what());
  } catch (const TransportError& error) {
    set_error("MoEEpTransportError", error.function(), error.code(), error.detail(),
              error.code_name());
  }
}

}  // namespace
}  // namespace moe_ep::python

NB_MODULE(_core, module) {
  using namespace moe_ep::python;
  // Layers usually live until the interpreter exits, which is no leak.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(&translate_error);
#ifdef MOE_EP_WITH_CUDA
  module.attr("WITH_CUDA") = true;
#else
  module.attr("WITH_CUDA") = false;
#endif
  bind_libraries(module);
  bind_arrays(module);
  bind_world(module);
  bind_weights(module);
  bind_faults(module);
  bind_layer(module);
  bind_fleet(module);
  bind_split_layer(module);
  bind_forecast(module);
  bind_router(module);
}
