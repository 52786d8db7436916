#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "backends.h"
#include "reward.h"

namespace mid_fast {
namespace {

struct Warp {
  static constexpr int size = 32;
  static constexpr unsigned kAllLanes = 0xffffffff;
  int lane;

  __device__ Warp() : lane(threadIdx.x % size) {}
  __device__ int sum(int value) const {
    for (int step = size / 2; step; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
    return value;
  }
  __device__ int min(int value) const {
    for (int step = size / 2; step; step /= 2) value = ::min(value, __shfl_xor_sync(kAllLanes, value, step));
    return value;
  }
  __device__ void sync() const { __syncwarp(); }
};

constexpr int kWarps = kRewardTerms, kThreads = kWarps * Warp::size;

template <class T>
__global__ void link_identities(RankProblem<T> p) {
  const int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (index >= p.batches * p.gallery) return;
  const int item = index % p.gallery;
  const int64_t* ids = p.gallery_ids + (index - item);
  int earlier = item - 1;
  while (earlier >= 0 && ids[earlier] != ids[item]) --earlier;
  p.previous[index] = earlier;
}

// A warp for each query.
template <class T>
__global__ void rank_queries(RankProblem<T> p) {
  const int64_t index = int64_t(blockIdx.x) * kWarps + threadIdx.x / Warp::size;
  if (index >= p.batches * p.queries) return;
  const Warp warp;
  const Metrics metrics = rank_query(warp, QueryRow<T>(p, index), p.identity_cmc);
  if (warp.lane == 0) store(p, index, metrics);
}

// A block for each pair, a warp for each of its terms.
__global__ void reward_pairs(RewardProblem p) {
  extern __shared__ float scores[];
  __shared__ double terms[kRewardTerms];
  const Warp warp;
  const int term = threadIdx.x / Warp::size;
  const double value = reward_term(warp, p, blockIdx.x, term, scores + term * p.pairs);
  if (warp.lane == 0) terms[term] = value;
  __syncthreads();
  if (threadIdx.x == 0) p.reward[blockIdx.x] = float(combine_terms(terms));
}

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

unsigned blocks(int64_t work, int each) { return (work + each - 1) / each; }

}  // namespace

template <class T>
void rank_cuda(const RankProblem<T>& p, int device, uintptr_t stream) {
  const auto queue = reinterpret_cast<cudaStream_t>(stream);
  if (p.batches * p.queries == 0) return;
  check(cudaSetDevice(device));
  if (p.identity_cmc && p.gallery) link_identities<<<blocks(p.batches * p.gallery, kThreads), kThreads, 0, queue>>>(p);
  rank_queries<<<blocks(p.batches * p.queries, kWarps), kThreads, 0, queue>>>(p);
  check(cudaGetLastError());
}

template void rank_cuda(const RankProblem<float>&, int, uintptr_t);
template void rank_cuda(const RankProblem<double>&, int, uintptr_t);

void reward_cuda(const RewardProblem& p, int device, uintptr_t stream) {
  if (p.pairs == 0) return;
  check(cudaSetDevice(device));
  const size_t shared = sizeof(float) * kRewardTerms * p.pairs;
  reward_pairs<<<p.pairs, kThreads, shared, reinterpret_cast<cudaStream_t>(stream)>>>(p);
  check(cudaGetLastError());
}

const char* cuda_obstacle() {
  // Fails where the driver is older than the toolkit, or the GPU older than every compiled architecture.
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, reward_pairs);
  cudaGetLastError();
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

}  // namespace mid_fast
