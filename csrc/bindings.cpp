// Python allocates every tensor and passes the stream and the thread count; see mid_fast/ops/ranking.py.
#include <climits>

#include "backends.h"
#include "tensor.h"
#include "vectors.h"

namespace py = pybind11;

namespace mid_fast {

void bind_augment(py::module_& module);
void bind_search(py::module_& module);

#ifndef MID_FAST_CUDA
const char* cuda_obstacle() { return "this build has no CUDA kernels"; }
template <class T>
void rank_cuda(const RankProblem<T>&, int, uintptr_t) {
  throw std::runtime_error(cuda_obstacle());
}
void reward_cuda(const RewardProblem&, int, uintptr_t) { throw std::runtime_error(cuda_obstacle()); }
#endif

namespace {

void rank_metrics(py::handle scores, py::handle query_ids, py::handle gallery_ids, py::handle query_cameras,
                  py::handle gallery_cameras, py::handle previous, py::handle ap, py::handle inp,
                  py::handle first_rank, bool drop_all, bool identity_cmc, bool distances, int threads,
                  uintptr_t stream) {
  const Tensor s = Tensor::of(scores);
  if (s.ndim != 3 || s.shape[2] > INT_MAX / 2) throw std::invalid_argument("scores must be (B, Q, G), G below 2^30");
  const int64_t batches = s.shape[0], queries = s.shape[1], gallery = s.shape[2];
  const auto labels = [&](py::handle h, int64_t count) { return Tensor::of(h).dense<int64_t>(s, {batches, count}); };

  const auto run = [&](auto zero) {
    using T = decltype(zero);
    const bool cameras = !query_cameras.is_none();
    const RankProblem<T> problem{s.elements<T>(), s.stride(0), s.stride(1), s.stride(2),
                                 batches, queries, int(gallery),
                                 labels(query_ids, queries), labels(gallery_ids, gallery),
                                 cameras ? labels(query_cameras, queries) : nullptr,
                                 cameras ? labels(gallery_cameras, gallery) : nullptr,
                                 drop_all, identity_cmc, T(distances ? -1 : 1),
                                 Tensor::of(previous).dense<int>(s, {batches, gallery}),
                                 Tensor::of(ap).dense<float>(s, {batches, queries}),
                                 Tensor::of(inp).dense<float>(s, {batches, queries}),
                                 labels(first_rank, queries)};
    py::gil_scoped_release unlocked;
    s.on_cpu() ? rank_cpu(problem, threads) : rank_cuda(problem, s.device.device_id, stream);
  };
  s.dtype.bits == 64 ? run(0.0) : run(0.0f);
}

void mixup_reward(py::handle gram, py::handle ids, py::handle reward, int pairs, int k, bool drop_source, bool margin,
                  int threads, uintptr_t stream) {
  const Tensor g = Tensor::of(gram);
  const RewardProblem problem{g.dense<float>(g, {3 * pairs, 3 * pairs}), Tensor::of(ids).dense<int64_t>(g, {pairs}),
                              pairs, k, drop_source, margin, Tensor::of(reward).dense<float>(g, {pairs})};
  py::gil_scoped_release unlocked;
  g.on_cpu() ? reward_cpu(problem, threads) : reward_cuda(problem, g.device.device_id, stream);
}

}  // namespace
}  // namespace mid_fast

PYBIND11_MODULE(_native, module) {
  module.def("rank_metrics", &mid_fast::rank_metrics);
  module.def("mixup_reward", &mid_fast::mixup_reward);
  module.def("cuda_obstacle", &mid_fast::cuda_obstacle);
  module.def("allow_avx512", [](bool allowed) { mid_fast::avx512_allowed = allowed; });
  mid_fast::bind_augment(module);
  mid_fast::bind_search(module);
}
