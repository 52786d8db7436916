// Ranking by counting, shared by the CPU and CUDA builds. A match's rank is one more than the number of
// items ahead of it, and the metrics need nothing else, so the gallery is never sorted.
//
// A query is ranked by a Team, whose lanes all take the same branches: one warp on a GPU, or one thread for the
// reward on a CPU. For whole galleries a CPU has loops of its own, in rank_cpu.cpp, that fill the same Tally.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define MID_SHARED __device__ inline
#else
#define MID_SHARED inline
#endif

namespace mid_fast {

// Ids and cameras are contiguous, (batches, queries) and (batches, gallery). Scores may have any strides.
template <class T>
struct RankProblem {
  const T* scores;
  int64_t batch_stride, query_stride, gallery_stride;
  int64_t batches, queries;
  int gallery;
  const int64_t *query_ids, *gallery_ids, *query_cameras, *gallery_cameras;  // cameras may be null
  bool drop_all;  // drop everything from the query's camera, not only its own identity
  bool identity_cmc;
  T sign;  // -1 where the scores are distances
  int* previous;  // a GPU's scratch, (batches, gallery): the last earlier item of the same identity, or -1
  float *ap, *inp;
  int64_t* first_rank;
};

struct RewardProblem {
  const float* gram;  // (3·pairs, 3·pairs): inner products of the visible, infrared and mixed features
  const int64_t* ids;
  int pairs, k;
  bool drop_source, margin;
  float* reward;
};

struct Metrics {
  double ap, inp;
  int first_rank;
};

// Gathers the matches' ranks, in any order.
struct Tally {
  double precision = 0;
  int matches = 0, first = 0, first_item = 0, last = 0;

  // `order` is the match's place among the matches, from 1.
  MID_SHARED void add(int item, int order, int rank) {
    precision += double(order) / rank;
    ++matches;
    first += (order == 1) * rank, first_item += (order == 1) * item;  // a branch would be a coin toss
    last = rank > last ? rank : last;
  }
  MID_SHARED Metrics metrics() const {
    if (!matches) return {0, 0, 0};
    return {precision / matches, double(matches) / last, first};
  }
};

MID_SHARED Metrics undefined_metrics() { return {NAN, NAN, -1}; }

// Equal scores rank in gallery order.
template <class T>
MID_SHARED bool ahead(T score, int item, T other_score, int other_item) {
  return (score > other_score) | ((score == other_score) & (item < other_item));
}

// One query of a RankProblem.
template <class T>
struct QueryRow {
  const T* scores;
  T sign;
  int64_t stride, id, camera;
  const int64_t *ids, *cameras;
  const int* previous;
  int size;
  bool drop_all;

  MID_SHARED QueryRow(const RankProblem<T>& p, int64_t index) {
    const int64_t batch = index / p.queries, start = batch * p.gallery;
    scores = p.scores + batch * p.batch_stride + index % p.queries * p.query_stride;
    sign = p.sign;
    stride = p.gallery_stride;
    id = p.query_ids[index];
    ids = p.gallery_ids + start;
    camera = p.query_cameras ? p.query_cameras[index] : 0;
    cameras = p.query_cameras ? p.gallery_cameras + start : nullptr;
    previous = p.previous + start;
    size = p.gallery;
    drop_all = p.drop_all;
  }
  MID_SHARED T score(int item) const { return sign * scores[item * stride]; }
  MID_SHARED bool same(int item) const { return ids[item] == id; }
  MID_SHARED bool kept(int item) const { return !cameras || cameras[item] != camera || !(drop_all || same(item)); }
};

template <class T>
MID_SHARED void store(const RankProblem<T>& p, int64_t index, Metrics m) {
  p.ap[index] = float(m.ap);
  p.inp[index] = float(m.inp);
  p.first_rank[index] = m.first_rank;
}

template <class Team, class Row>
MID_SHARED bool has_nan(Team team, const Row& row) {
  int found = 0;
  for (int item = team.lane; item < row.size; item += Team::size) {
    const auto score = row.score(item);
    found += score != score;
  }
  return team.sum(found) > 0;
}

template <class Team, class Row>
MID_SHARED int next_match(Team team, const Row& row, int from) {
  for (int base = from; base < row.size; base += Team::size) {
    const int item = base + team.lane;
    const int found = team.min(item < row.size && row.same(item) && row.kept(item) ? item : row.size);
    if (found < row.size) return found;
  }
  return row.size;
}

template <class Team, class Row>
MID_SHARED Tally count_ranks(Team team, const Row& row) {
  Tally tally;
  for (int match = next_match(team, row, 0); match < row.size; match = next_match(team, row, match + 1)) {
    const auto score = row.score(match);
    int items = 0, matches = 0;
    for (int item = team.lane; item < row.size; item += Team::size) {
      const bool counts = row.kept(item) && ahead(row.score(item), item, score, match);
      items += counts;
      matches += counts && row.same(item);
    }
    tally.add(match, team.sum(matches) + 1, team.sum(items) + 1);
  }
  return tally;
}

// The rank of `match` when each identity counts once: an item ahead of it counts unless an earlier item
// of the same identity is ahead too.
template <class Team, class Row>
MID_SHARED int identity_rank(Team team, const Row& row, int match) {
  const auto score = row.score(match);
  const auto leads = [&](int item) { return ahead(row.score(item), item, score, match) && row.kept(item); };
  int identities = 0;
  for (int item = team.lane; item < row.size; item += Team::size) {
    if (!leads(item)) continue;
    int earlier = row.previous[item];
    while (earlier >= 0 && !leads(earlier)) earlier = row.previous[earlier];
    identities += earlier < 0;
  }
  return team.sum(identities) + 1;
}

template <class Team, class Row>
MID_SHARED Metrics finish(Team team, const Row& row, const Tally& tally, bool identity_cmc) {
  Metrics metrics = tally.metrics();
  if (identity_cmc && metrics.first_rank > 1) metrics.first_rank = identity_rank(team, row, tally.first_item);
  return metrics;
}

template <class Team, class Row>
MID_SHARED Metrics rank_query(Team team, const Row& row, bool identity_cmc) {
  return has_nan(team, row) ? undefined_metrics() : finish(team, row, count_ranks(team, row), identity_cmc);
}

}  // namespace mid_fast
