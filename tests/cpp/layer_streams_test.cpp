// The layer on several CUDA streams, and in CUDA graphs.
#ifdef MOE_EP_WITH_CUDA

#include "core/cuda_check.h"
#include "layer_model.h"

namespace moe_ep::test::layer_streams_test {
namespace {

using LayerStreams = LayerFixture;

TEST_P(LayerStreams, OrdersCallsThatChangeStream) {
  const Model model = make_model();
  on_ranks([&](const Bootstrap& rank) {
    Model narrow = model;
    narrow.config.max_sms = 2;  // Leaves room for two calls to overlap, if nothing orders them.
    MegaLayer layer = narrow.build(rank, device());
    const std::shared_ptr<void> other = gpu::borrow_stream(device());
    std::vector<Tokens> batches;
    std::vector<Call> calls;
    for (int step = 0; step < 6; ++step) {
      batches.push_back(model.tokens(16 - step, step));
      calls.emplace_back(model, batches.back(), device(),
                         step % 2 == 0 ? rank.stream : other.get());
    }
    for (const Call& call : calls) call.forward(layer);
    layer.check(rank.stream);
    for (size_t step = 0; step < calls.size(); ++step) {
      EXPECT_TRUE(model.matches(batches[step], calls[step].output())) << "step " << step;
    }
  });
}

TEST_P(LayerStreams, ReplaysInAGraphOnNewInputs) {
  const Model model = make_model();
  on_ranks([&](const Bootstrap& rank) {
    MegaLayer layer = model.build(rank, device());
    const Call call(model, model.tokens(5, 0), device(), rank.stream);
    auto* stream = static_cast<cudaStream_t>(rank.stream);
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    barrier(rank);  // No rank frees memory while another captures.
    MOE_EP_CUDA(cudaStreamBeginCapture, stream, cudaStreamCaptureModeThreadLocal);
    call.forward(layer);
    EXPECT_TRUE(refuses([&] { layer.check(stream); }, {"check", "captured"}));
    MOE_EP_CUDA(cudaStreamEndCapture, stream, &graph);
    barrier(rank);
    size_t nodes = 0;
    MOE_EP_CUDA(cudaGraphGetNodes, graph, nullptr, &nodes);
    EXPECT_EQ(nodes, 1U);
    MOE_EP_CUDA(cudaGraphInstantiateWithFlags, &replay, graph, 0);
    MOE_EP_CUDA(cudaGraphUpload, replay, stream);

    for (int step = 0; step < 3; ++step) {
      const Tokens batch = model.tokens(5, (step * 8) + rank.rank);
      const auto refill = [&](const Tensor& tensor, const void* from) {
        gpu::copy(device(), tensor.view().data, from, extent_of(tensor.view()).bytes, stream);
      };
      refill(call.x, batch.x.data());
      refill(call.ids, batch.ids.data());
      refill(call.weights, batch.weights.data());
      barrier(rank);  // A replay passes no launch gate.
      MOE_EP_CUDA(cudaGraphLaunch, replay, stream);
      barrier(rank);
      layer.check(stream);
      EXPECT_TRUE(model.matches(batch, call.output())) << "step " << step;
      EXPECT_TRUE(computes(layer, model, model.tokens(2, step), stream));
    }
    MOE_EP_CUDA(cudaGraphExecDestroy, replay);
    MOE_EP_CUDA(cudaGraphDestroy, graph);
  });
}

const testing::PrintToStringParamName kName;
INSTANTIATE_TEST_SUITE_P(GpuOneRank, LayerStreams, settings(kGpu, {1}), kName);
INSTANTIATE_TEST_SUITE_P(GpuThreads, LayerStreams, settings(kGpu, {2}), kName);

}  // namespace
}  // namespace moe_ep::test::layer_streams_test

#endif
