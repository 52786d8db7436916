#include <vector>

#include "backends.h"
#include "reward.h"
#include "vectors.h"

namespace mid_fast {
namespace {

struct Thread {
  static constexpr int size = 1, lane = 0;
  int sum(int value) const { return value; }
  int min(int value) const { return value; }
  void sync() const {}
};

MID_VECTORISED double pair_reward(const RewardProblem& p, int pair, float* scores) {
  double terms[kRewardTerms];
  for (int term = 0; term < kRewardTerms; ++term) terms[term] = reward_term(Thread{}, p, pair, term, scores);
  return combine_terms(terms);
}

}  // namespace

void reward_cpu(const RewardProblem& p, int threads) {
#pragma omp parallel num_threads(threads) if (int64_t(kRewardTerms) * p.pairs * p.pairs >= kFewestScoresToShare)
  {
    std::vector<float> scores(p.pairs);
#pragma omp for
    for (int pair = 0; pair < p.pairs; ++pair) p.reward[pair] = float(pair_reward(p, pair, scores.data()));
  }
}

}  // namespace mid_fast
