// What the bindings call. The CUDA functions queue their work on `stream` and return at once.
#pragma once

#include "rank.h"

namespace mid_fast {

// Below this many scores, waking a second thread costs more than it saves.
constexpr int64_t kFewestScoresToShare = 1 << 14;

template <class T>
void rank_cpu(const RankProblem<T>& problem, int threads);
void reward_cpu(const RewardProblem& problem, int threads);

template <class T>
void rank_cuda(const RankProblem<T>& problem, int device, uintptr_t stream);
void reward_cuda(const RewardProblem& problem, int device, uintptr_t stream);

// Why the CUDA kernels cannot run here, or an empty string.
const char* cuda_obstacle();

}  // namespace mid_fast
