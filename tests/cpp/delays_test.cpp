// Random shapes, routings and sequences of calls, with threads held up at the protocol's steps.
#include <thread>

#include "any_layer.h"
#include "comm/atomics.h"

namespace moe_ep::test::delays_test {
namespace {

std::atomic<unsigned> next_seed;
std::atomic<int> long_delays;

// Threads differ in how often they stall, so that some fall whole calls behind others.
void delay() {
  thread_local std::minstd_rand random(next_seed.fetch_add(1, std::memory_order_relaxed) * 7919UL);
  thread_local const unsigned rarity = 8U << (random() % 3 * 2);
  if (random() % 4 == 0) std::this_thread::yield();
  if (random() % rarity != 0) return;
  long_delays.fetch_add(1, std::memory_order_relaxed);
  std::this_thread::sleep_for(std::chrono::microseconds(random() % 1000));
}

class Dice {
 public:
  explicit Dice(unsigned seed) : random_(seed) {}

  int between(int least, int most) { return std::uniform_int_distribution(least, most)(random_); }

  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[between(0, static_cast<int>(choices.size()) - 1)];
  }

 private:
  std::mt19937 random_;
};

/// One call of one of two layers that share their buffers.
struct Step {
  int layer;
  std::vector<Tokens> batches;
};

Step draw_step(Dice& dice, const Model& model, int ranks, int capacity) {
  const auto experts = static_cast<int>(model.fleet.num_experts);
  const int routing = dice.between(0, 3);
  const int hot = dice.between(0, experts - 1);
  Step step{dice.between(0, 1), {}};
  for (int rank = 0; rank < ranks; ++rank) {
    const int count = dice.among({0, 1, capacity, dice.between(0, capacity)});
    Tokens& batch = step.batches.emplace_back(model.tokens(count, dice.between(0, 1 << 30)));
    for (int64_t& id : batch.ids) {
      if (routing == 1) id = hot;
      if (routing == 2 && dice.between(0, 3) > 0) id = -1;
    }
  }
  return step;
}

class Delays : public testing::TestWithParam<int> {
 protected:
  void TearDown() override { comm::delay_step = nullptr; }
};

// A token's bits depend on no schedule, so the run without delays is the reference, bit for bit.
TEST_P(Delays, ChangeNoBitOfAnyOutput) {
  Dice dice(GetParam());
  const int ranks = dice.between(2, 5);
  const int top_k = dice.between(1, 4);
  const bool may_pull = GetParam() % 4 == 2;
  const bool may_hold = GetParam() % 16 == 6;
  const int tokens = may_pull ? 640 / top_k : dice.among({1, 7, 40});
  const FleetParams fleet{.num_experts = int64_t{ranks} * dice.between(1, 3),
                          .max_tokens_per_rank = may_hold ? 48'000 / top_k / (ranks - 1) : tokens,
                          .token_hidden_size = int64_t{32} * dice.between(may_pull ? 5 : 1, 5)};
  // Seeds go through the paths in turn, and then again with masks. With room for many tokens,
  // those hold their results.
  const Path path = std::to_array<Path>(
      {{}, FleetOptions{}, {}, FleetOptions{.layout = DispatchLayout::kRankMajor}})[GetParam() % 4];
  const MegaConfig config{.intermediate_size = int64_t{32} * dice.between(2, 5),
                          .top_k = top_k,
                          .max_sms = dice.between(1, 3),
                          .masks_ranks = GetParam() / 4 % 2 == 1};
  const std::array models{Model(WeightFormat::kBf16, fleet, config, 1),
                          Model(WeightFormat::kBf16, fleet, config, 2)};
  std::vector<Step> steps(8);
  for (Step& step : steps) step = draw_step(dice, models[0], ranks, tokens);

  const auto run = [&] {
    std::vector<std::vector<std::vector<uint16_t>>> outputs(ranks);
    run_ranks(
        [&](const Bootstrap& rank) {
          AnyLayer first(models[0], rank, kHost, path);
          AnyLayer second(models[1], rank, kHost, path);
          for (const Step& step : steps) {
            const Call call(models[0], step.batches[rank.rank], kHost, nullptr);
            (step.layer == 0 ? first : second).forward(call);
            outputs[rank.rank].push_back(call.output());
          }
          first.check();
        },
        ranks);
    return outputs;
  };
  const auto expected = run();
  for (int rank = 0; rank < ranks; ++rank) {
    for (size_t i = 0; i < steps.size(); ++i) {
      EXPECT_TRUE(models.at(steps[i].layer).matches(steps[i].batches[rank], expected[rank][i]));
    }
  }
  next_seed = 1 + (GetParam() * 1000);
  long_delays = 0;
  comm::delay_step = &delay;
  EXPECT_EQ(run(), expected);
  EXPECT_GT(long_delays, 0);
}

INSTANTIATE_TEST_SUITE_P(Cpu, Delays, testing::Range(0, count_from("MOE_EP_SEEDS", 16)));

}  // namespace
}  // namespace moe_ep::test::delays_test
