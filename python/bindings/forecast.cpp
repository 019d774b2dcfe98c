// The predictions of `moe-ep plan`, from the records of planning/forecast.py.
#include "layer/forecast.h"

#include "records.h"

namespace moe_ep::python {
namespace {

layer::Scenario to_scenario(const FleetParams& params, const MegaConfig& config,
                            nb::handle deployment, nb::handle constants) {
  const auto count = [&](const char* field) {
    return read_field<int>(deployment, field, "a count");
  };
  const auto giga = [&](const char* field) {
    return 1e9 * read_field<double>(deployment, field, "a number");
  };
  const auto constant = [&](const char* name) { return nb::cast<double>(constants[name]); };
  constexpr double kMicro = 1e-6;
  return {params,
          config,
          {.gpus = count("gpus"),
           .gpus_per_node = count("gpus_per_node"),
           .link_rate = giga("link_gb_per_s") * kMicro,
           .network_rate = giga("network_gb_per_s") * kMicro,
           .tokens = count("tokens"),
           .imbalance = read_field<double>(deployment, "imbalance", "a number"),
           .layers = count("layers"),
           .memory_bytes = giga("memory_gb"),
           .other_weight_bytes = giga("other_weights_gb")},
          {.launch_us = constant("launch_us"),
           .read_rate = constant("read_bytes_per_s") * kMicro,
           .flop_rate = constant("flop_per_s") * kMicro,
           .result_rate = constant("result_bytes_per_s") * kMicro,
           .padding_rows = constant("padding_rows"),
           .overlap = constant("overlap"),
           .mega_sync_us = constant("mega_sync_us"),
           .step_us = constant("step_us"),
           .meeting_us = constant("meeting_us"),
           .copy_rate = constant("copy_bytes_per_s") * kMicro}};
}

nb::dict to_record(const layer::Forecast& forecast) {
  nb::dict record;
  record["backend"] = forecast.path ? name_of(forecast.path->transport) : "mega";
  record["layout"] = forecast.path ? nb::cast(name_of(forecast.path->layout)) : nb::none();
  if (!forecast.obstacle.empty()) {
    record["obstacle"] = forecast.obstacle;
    return record;
  }
  record["graphs"] = forecast.graphs;
  record["fits"] = forecast.fits;
  record["us"] = forecast.us();
  record["dispatch_us"] = forecast.dispatch_us;
  record["experts_us"] = forecast.experts_us;
  record["combine_us"] = forecast.combine_us;
  record["dispatch_link_us"] = forecast.dispatch_link_us;
  record["combine_link_us"] = forecast.combine_link_us;
  if (!forecast.path) {
    record["dispatch_network_bytes"] = forecast.dispatch_network_bytes;
    record["combine_network_bytes"] = forecast.combine_network_bytes;
  }
  record["packed_weight_bytes"] = forecast.packed_weight_bytes;
  record["workspace_bytes"] = forecast.workspace_bytes;
  record["fleet_bytes"] = forecast.fleet_bytes;
  record["total_bytes"] = forecast.total_bytes;
  record["kv_cache_bytes"] = forecast.kv_cache_bytes;
  return record;
}

nb::dict forecast_path(const FleetParams& params, const MegaConfig& config, nb::handle deployment,
                       nb::handle constants, std::string_view backend, std::string_view layout) {
  layer::Path path;
  if (backend != "mega") {
    path = {.transport = parse_transport(backend), .layout = parse_dispatch_layout(layout)};
  }
  return to_record(layer::forecast(to_scenario(params, config, deployment, constants), path));
}

nb::list rank_paths(const FleetParams& params, const MegaConfig& config, nb::handle deployment,
                    nb::handle constants) {
  nb::list records;
  const auto scenario = to_scenario(params, config, deployment, constants);
  for (const auto& each : layer::rank_paths(scenario)) records.append(to_record(each));
  return records;
}

}  // namespace

void bind_forecast(nb::module_& module) {
  module.def("forecast", &forecast_path);
  module.def("rank_paths", &rank_paths);
}

}  // namespace moe_ep::python
