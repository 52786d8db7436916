// Runs what the CUDA kernels run, with threads for a warp's lanes, and compares it with the CPU build.
#include <algorithm>
#include <barrier>
#include <cstdio>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "../csrc/backends.h"
#include "../csrc/reward.h"

using namespace mid_fast;

struct Lanes {
  static constexpr int size = 4;
  static inline std::barrier<> barrier{size};
  static inline int values[size];
  int lane;

  void sync() const { barrier.arrive_and_wait(); }
  template <class F>
  int reduce(int value, F combine) const {
    values[lane] = value;
    sync();
    const int result = std::accumulate(values + 1, values + size, values[0], combine);
    sync();
    return result;
  }
  int sum(int value) const { return reduce(value, std::plus<>()); }
  int min(int value) const { return reduce(value, [](int a, int b) { return std::min(a, b); }); }
};

template <class F>
void on_every_lane(F work) {
  std::vector<std::jthread> threads;
  for (int lane = 0; lane < Lanes::size; ++lane) threads.emplace_back(work, Lanes{lane});
}

int main() {
  constexpr int queries = 9, gallery = 43, pairs = 10;
  std::mt19937 random;
  const auto draw = [&](auto zero, int count, int most) {
    std::vector<decltype(zero)> values(count);
    for (auto& value : values) value = random() % most;
    return values;
  };
  int compared = 0, wrong = 0;
  const auto expect = [&](double actual, double expected) {
    ++compared;
    wrong += !(std::abs(actual - expected) < 1e-6 || (std::isnan(actual) && std::isnan(expected)));
  };

  for (int options = 0; options < 4; ++options) {
    auto scores = draw(0.f, queries * gallery, 12);
    scores[5] = NAN;
    const auto ids = draw(int64_t(), queries + gallery, 7), cameras = draw(int64_t(), queries + gallery, 3);
    int previous[gallery];
    float ap[queries], inp[queries];
    int64_t first[queries];
    const RankProblem<float> p{scores.data(), 0, gallery, 1, 1, queries, gallery, &ids[0], &ids[queries], &cameras[0],
                               &cameras[queries], bool(options & 1), bool(options & 2), options == 3 ? -1.f : 1.f,
                               previous, ap, inp, first};
    for (int item = 0; item < gallery; ++item) {
      previous[item] = item - 1;
      while (previous[item] >= 0 && ids[queries + previous[item]] != ids[queries + item]) --previous[item];
    }
    rank_cpu(p, 1);
    on_every_lane([&](Lanes team) {
      for (int q = 0; q < queries; ++q) {
        const Metrics m = rank_query(team, QueryRow<float>(p, q), p.identity_cmc);
        if (team.lane == 0) expect(m.ap, ap[q]), expect(m.inp, inp[q]), expect(m.first_rank, first[q]);
      }
    });

    auto gram = draw(0.f, 9 * pairs * pairs, 50);
    for (int i = 0; i < 3 * pairs; ++i) gram[i * (3 * pairs + 1)] = 64;
    const auto people = draw(int64_t(), pairs, 3);
    float reward[pairs], scratch[kRewardTerms][pairs];
    const RewardProblem r{gram.data(), people.data(), pairs, 4, bool(options & 1), bool(options & 2), reward};
    reward_cpu(r, 1);
    on_every_lane([&](Lanes team) {
      for (int pair = 0; pair < pairs; ++pair) {
        double terms[kRewardTerms];
        for (int term = 0; term < kRewardTerms; ++term) terms[term] = reward_term(team, r, pair, term, scratch[term]);
        if (team.lane == 0) expect(combine_terms(terms), reward[pair]);
      }
    });
  }
  std::printf("%d compared, %d wrong\n", compared, wrong);
}
